"""A progress bar for long work: shown in a terminal and in Jupyter, and silent in a pipe."""

import sys
import warnings
from typing import Any

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # in Jupyter without ipywidgets, the text bar will do
    from tqdm.auto import tqdm


class ProgressBar(tqdm):
    def __init__(self, *args: Any, disable: bool | None = None, **options: Any) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        options.pop("name", None)  # huggingface_hub's own addition to tqdm's arguments
        options |= {"delay": 1.0, "leave": False}
        super().__init__(*args, disable=bool(disable) or not watched, **options)
