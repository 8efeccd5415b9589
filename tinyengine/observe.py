"""The one way to watch an engine: shadow a method of one live object, for one `with` block.

Traces, profiles and benchmarks all do it. The engine has no hooks, so unwatched it pays nothing,
and a reader's own scheduler or runner is seen just as ours is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class _Shadow(partial[Any]):
    """A watcher, bound to the method that it watches."""


@contextmanager
def around(owner: Any, name: str, watcher: Callable[..., Any]) -> Iterator[None]:
    """Send `owner.name(...)` to `watcher(method, ...)`. A name that is missing is an error."""
    own, shadow = vars(owner).get(name), _Shadow(watcher, getattr(owner, name))
    try:
        setattr(owner, name, shadow)
        yield
    finally:
        if vars(owner).get(name) is shadow:  # else the caller has put something there since
            delattr(owner, name)
            if own is not None:
                setattr(owner, name, own)


def unwatched(method: Any) -> Any:
    """The method under any watchers. They change nothing, so they are not a reader's override."""
    while isinstance(method, _Shadow):
        method = method.args[0]
    return method
