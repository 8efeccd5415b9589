"""Ctrl-C in the middle of a large import leaves a half-made module, until Python is restarted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the end. It is for a few seconds of importing or compiling."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # no KeyboardInterrupt can come here
        return
    held: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *args: held.append(args))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
