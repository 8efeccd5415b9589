"""Watch the reader's engine, which has no hooks: shadow one method for a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class _Shadow:
    watcher: Callable[..., Any] | None  # None once its block has ended
    method: Callable[..., Any]
    was_objects_own: bool  # and not its class's

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if watcher := self.watcher:
            return watcher(self.method, *args, **kwargs)
        return self.method(*args, **kwargs)


@contextmanager
def around(owner: Any, name: str, watcher: Callable[..., Any]) -> Iterator[None]:
    """Send `owner.name(...)` to `watcher(method, ...)`. A name that is missing is an error."""
    shadow = _Shadow(watcher, getattr(owner, name), name in vars(owner))
    try:
        setattr(owner, name, shadow)
        yield
    finally:
        # Another thread's watcher, or the caller's patch, may lie on top of this one by now.
        shadow.watcher = None
        while isinstance(top := vars(owner).get(name), _Shadow) and top.watcher is None:
            if top.was_objects_own:
                setattr(owner, name, top.method)
            else:
                delattr(owner, name)
