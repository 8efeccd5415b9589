"""A progress bar for long work: shown in a terminal and in Jupyter, and silent in a pipe."""

import sys
import threading
import time
import warnings
from typing import Any

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # in Jupyter without ipywidgets, the text bar will do
    from tqdm.auto import tqdm


TICK_SECONDS = 0.5


class ProgressBar(tqdm):
    monitor_interval = 0  # or tqdm would start a thread, even for a bar that is never shown

    def __init__(self, *args: Any, disable: bool | None = None, **options: Any) -> None:
        in_jupyter = type(sys.stderr).__module__.startswith("ipykernel")
        in_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        options.pop("name", None)  # huggingface_hub's own addition to tqdm's arguments
        options |= {"delay": 1.0, "leave": False, "miniters": 1}
        options["disable"] = bool(disable) or not (in_jupyter or in_terminal)
        self._closed = threading.Event()
        super().__init__(*args, **options)
        if in_terminal and not self.disable:
            threading.Thread(target=self._tick, name="tinyengine-progress", daemon=True).start()

    def _tick(self) -> None:
        """tqdm draws only when it is updated, and one forward pass can take a minute."""
        self._closed.wait(self.delay)
        while not self._closed.is_set():
            with self.get_lock():
                if not self._closed.is_set():
                    self.last_print_t = time.time()  # tqdm wipes only a bar that it has drawn
                    self.refresh(nolock=True)
            self._closed.wait(TICK_SECONDS)

    def close(self) -> None:
        self._closed.set()
        if not self.disable:
            with self.get_lock():  # a tick may be under way
                super().close()
        # In Jupyter, tqdm leaves the parts of its widget open: they would pile up, call by call.
        if box := getattr(self, "container", None):
            for widget in (*box.children, box):
                for part in (widget, widget.layout, getattr(widget, "style", widget)):
                    part.close()
