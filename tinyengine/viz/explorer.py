"""Controls and a picture that follows them."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets

from tinyengine.viz.style import Picture


class Explorer:
    """Show `draw(**values)`, and draw again whenever one of the ipywidgets `controls` moves.

    Where no kernel runs, as on GitHub, the picture for the starting values is shown instead.
    """

    def __init__(self, draw: Callable[..., Picture], **controls: Any) -> None:
        self.draw, self.controls = draw, controls
        self.picture = draw(**self.values)
        self.view = ipywidgets.HTML(self.picture.to_html())
        for name, control in controls.items():
            control.description = control.description or name.replace("_", " ")
            control.style.description_width = "initial"
            control.observe(self._redraw, names="value")
        # A row of buttons has its label above it, so the controls line up along the bottom.
        layout = {"flex_flow": "row wrap", "align_items": "flex-end"}
        row = ipywidgets.HBox(list(controls.values()), layout=layout)
        self.widget = ipywidgets.VBox([row, self.view])

    @property
    def values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _redraw(self, _change: object) -> None:
        try:
            self.picture = self.draw(**self.values)
        except Exception as error:
            # Jupyter hides a callback's traceback, and the old picture would pass for the new.
            self.view.value = f"<pre>{html.escape(f'{type(error).__name__}: {error}')}</pre>"
            raise
        self.view.value = self.picture.to_html()

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = self.picture._repr_mimebundle_()
        data["text/plain"] = f"Explorer ({', '.join(self.controls)}). {self.picture.alt}"
        return self.widget._repr_mimebundle_() | data, metadata


def slider(low: int, high: int, value: int | None = None) -> Any:
    """A control for an integer from `low` to `high`, both included."""
    start = low if value is None else value
    return ipywidgets.IntSlider(start, min=low, max=high, layout={"width": "380px"})
