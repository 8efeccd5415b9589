"""Show code that lives in a file, so that the book never holds a stale copy of it."""

import inspect
import textwrap
from typing import Any

from IPython.display import Markdown


class Source(Markdown):
    def __repr__(self) -> str:
        return str(self.data)


def show_source(thing: Any, start: str = "", stop: str = "") -> Source:
    """A function or class, or its lines from the one holding `start` to just before `stop`."""
    lines = inspect.getsource(thing).splitlines()

    def find(text: str, after: int) -> int:
        for index in range(after, len(lines)):
            if text in lines[index]:
                return index
        raise ValueError(f"the source of {thing.__name__} has no line with {text!r}")

    first = find(start, 0)
    code = "\n".join(lines[first : find(stop, first + 1) if stop else None])
    return Source(f"```python\n{textwrap.dedent(code).rstrip()}\n```")
