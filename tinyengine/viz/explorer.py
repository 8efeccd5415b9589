"""Controls and a picture that follows them."""

import html
import inspect
from collections.abc import Callable
from typing import Any

import ipywidgets

from tinyengine.viz.stepper import with_buttons
from tinyengine.viz.style import Picture


class Explorer:
    """Show `draw(**values)`, and draw again whenever one of the ipywidgets `controls` moves.

    Where no kernel runs, as on GitHub, the picture for the starting values is shown instead.
    """

    def __init__(self, draw: Callable[..., Picture], **controls: Any) -> None:
        self.draw, self.controls = draw, controls
        self._fit_sliders()
        self.picture = draw(**self.values)
        self.view = ipywidgets.HTML(self.picture.to_html())
        for name, control in controls.items():
            control.description = control.description or name.replace("_", " ")
            control.style.description_width = "initial"
            control.observe(self._redraw, names="value")
        # A row of buttons has its label above it, so the controls line up along the bottom.
        layout = {"flex_flow": "row wrap", "align_items": "flex-end", "grid_gap": "0 24px"}
        row = ipywidgets.HBox(list(map(with_buttons, controls.values())), layout=layout)
        self.widget = ipywidgets.VBox([row, self.view])

    @property
    def values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _fit_sliders(self) -> None:
        earlier: dict[str, Any] = {}
        for name, control in self.controls.items():
            if isinstance(control, FittedSlider):
                control.max = control.end(earlier)  # ipywidgets pulls the value in with it
            earlier[name] = control.value

    def _redraw(self, _change: object) -> None:
        try:
            self._fit_sliders()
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


class FittedSlider(ipywidgets.IntSlider):
    """A slider whose upper end is a function of the controls before it."""

    high: Callable[..., int]

    def end(self, earlier: dict[str, Any]) -> int:
        names = inspect.signature(self.high).parameters
        if unknown := [name for name in names if name not in earlier]:
            raise ValueError(f"a slider ends by {unknown[0]!r}, which is not a control before it")
        return self.high(**{name: earlier[name] for name in names})


def slider(
    low: int, high: int | Callable[..., int], value: int | None = None, step: int = 1
) -> Any:
    """A control for an integer from `low` to `high`, both included.

    So that it ends with the data, `high` can be a function of earlier controls, by their names:
    `Explorer(draw, size=slider(1, 4), plan=slider(0, lambda size: len(runs[size].steps) - 1))`.
    """
    start = low if value is None else value
    options = {"min": low, "step": step, "layout": {"width": "340px"}}
    if not callable(high):
        return ipywidgets.IntSlider(start, max=high, **options)
    control = FittedSlider(start, max=max(low, start), **options)
    control.high = high
    return control
