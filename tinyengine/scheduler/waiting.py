"""The queue of waiting requests, in which several calls are scheduled fairly."""

from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Iterator
from itertools import chain

from tinyengine.scheduler.request import Request


class WaitingQueue:
    """The waiting requests. Each call has a line of its own, so no choice has to walk them all."""

    def __init__(self) -> None:
        # The call that has gone unserved longest is first. Each line is an ordered set.
        self._lines: OrderedDict[object, OrderedDict[Request, None]] = OrderedDict()
        self._length = 0

    def next_in_line(self, running: Iterable[Request]) -> Request:
        """The first request of the call that has fewest running, or else has waited longest.

        So a small call passes a large one that is under way, and neither can starve the other.
        """
        counts = Counter(request.call for request in running if len(self._lines) > 1)
        if first := next(self.firsts(without=counts), None):
            return first
        return min(self.firsts(), key=lambda request: counts[request.call])

    def firsts(self, without: Container[object] = ()) -> Iterator[Request]:
        """The first request of each call, leaving out some calls."""
        return (next(iter(line)) for call, line in self._lines.items() if call not in without)

    def note_served(self, call: object) -> None:
        """One of the call's requests has left the batch, so the other calls now come first."""
        if call in self._lines:
            self._lines.move_to_end(call)

    def reorder(self, requests: Iterable[Request]) -> None:
        """Hold these requests instead, in this order within each call."""
        lines = OrderedDict((call, OrderedDict[Request, None]()) for call in self._lines)
        for request in requests:
            lines.setdefault(request.call, OrderedDict())[request] = None
        self._lines = OrderedDict((call, line) for call, line in lines.items() if line)
        self._length = sum(map(len, lines.values()))

    def append(self, request: Request) -> None:
        """Put a request at the end of its call's line."""
        self._lines.setdefault(request.call, OrderedDict())[request] = None
        self._length += 1

    def appendleft(self, request: Request) -> None:
        """Put a request at the front of its call's line."""
        self.append(request)
        self._lines[request.call].move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        """Take out a request that has been admitted or aborted."""
        del self._lines[request.call][request]
        self._length -= 1
        if not self._lines[request.call]:
            del self._lines[request.call]

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self._lines.values())

    def __len__(self) -> int:
        return self._length
