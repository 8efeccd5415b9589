"""Move every control of every explorer in this kernel. `conftest.py` runs it after a chapter."""

import gc
from typing import Any

from tinyengine.viz import Explorer


def other_values(control: Any) -> list[Any]:
    """Both ends of a control's range, or every one of its choices."""
    if hasattr(control, "options"):
        options = control.options
        options = options.items() if isinstance(options, dict) else options
        values = [option[1] if isinstance(option, tuple) else option for option in options]
    elif hasattr(control, "max"):
        values = [control.min, control.max]
    elif isinstance(control.value, bool):
        values = [False, True]
    else:
        values = [control.value + " <b>$x$ {}"]
    return [value for value in values if value != control.value]


def move_controls(explorer: Explorer) -> None:
    for name, control in explorer.controls.items():
        start, pictures = control.value, {explorer.picture.png}
        for value in other_values(control):
            control.value = value
            # In a kernel, ipywidgets swallows a callback's exception. The view still shows it.
            assert explorer.view.value == explorer.picture.to_html(), explorer.view.value
            pictures.add(explorer.picture.png)
        assert len(pictures) > 1, f"moving {name} does not change the picture"
        control.value = start


def move_all_controls(num_shown: int) -> None:
    explorers = [thing for thing in gc.get_objects() if type(thing) is Explorer]
    assert len(explorers) >= num_shown, "an explorer that the notebook shows is not alive"
    for explorer in explorers:
        move_controls(explorer)
