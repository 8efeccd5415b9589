"""Previous, play and next buttons for a slider, and its arrow keys."""

from pathlib import Path
from typing import Any

import anywidget
import ipywidgets


class Stepper(anywidget.AnyWidget):
    """The browser's half asks for a move. This half makes it, and answers once it is drawn."""

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")

    def __init__(self, slider: Any) -> None:
        super().__init__()
        self._slider = slider
        self.on_msg(self._move)

    def _move(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        slider = self._slider
        if isinstance(slider, ipywidgets.SelectionSlider):
            name, stops = "index", range(len(slider.options))
        else:
            name, stops = "value", range(slider.min, slider.max + 1, slider.step)
        index = (getattr(slider, name) - stops.start) // stops.step + message["by"]
        index = index % len(stops) if message["wrap"] else min(max(index, 0), len(stops) - 1)
        setattr(slider, name, stops[index])
        self.send({"at_end": index == len(stops) - 1})


def with_buttons(control: Any) -> Any:
    if isinstance(control, ipywidgets.IntSlider | ipywidgets.SelectionSlider):
        return ipywidgets.HBox([control, Stepper(control)])
    return control
