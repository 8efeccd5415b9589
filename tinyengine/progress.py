"""A progress bar for long work: shown in a terminal and in Jupyter, and silent in a pipe."""

import sys
import warnings
from typing import Any

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # in Jupyter without ipywidgets, the text bar will do
    from tqdm.auto import tqdm


class ProgressBar(tqdm):
    monitor_interval = 0  # or tqdm would start a thread, even for a bar that is never shown

    def __init__(self, *args: Any, disable: bool | None = None, **options: Any) -> None:
        in_jupyter = type(sys.stderr).__module__.startswith("ipykernel")
        watched = in_jupyter or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
        options.pop("name", None)  # huggingface_hub's own addition to tqdm's arguments
        options |= {"delay": 1.0, "leave": False, "miniters": 1}
        options["disable"] = bool(disable) or not watched
        super().__init__(*args, **options)

    def close(self) -> None:
        super().close()
        # In Jupyter, tqdm leaves the parts of its widget open: they would pile up, call by call.
        if box := getattr(self, "container", None):
            for widget in (*box.children, box):
                for part in (widget, widget.layout, getattr(widget, "style", widget)):
                    part.close()
