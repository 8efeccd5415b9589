"""Ctrl-C in the middle of a large import leaves a half-made module, until Python is restarted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the end. It is for a few seconds of work at most."""
    is_main = threading.current_thread() is threading.main_thread()  # only it runs handlers
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    ours: dict[int, Any] = {number: one for number, one in handlers.items() if callable(one)}
    held: list[Any] = []
    try:
        for number in ours:
            signal.signal(number, lambda *args: held.append(args))
        yield
    finally:
        for number, handler in ours.items():
            signal.signal(number, handler)
        if held:
            ours[held[0][0]](*held[0])
