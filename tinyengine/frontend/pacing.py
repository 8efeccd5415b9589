"""Keep windows short while someone is waiting for text.

Text arrives, and new requests join, only between windows. Sixteen steps are a blink on a GPU and
can be a second on a CPU, so the limit is in seconds. A window's length is set before it runs, and
its time has to be predicted from the last one's.
"""

from collections.abc import Collection
from time import perf_counter
from typing import NamedTuple

from tinyengine.engine import Engine
from tinyengine.scheduler.request import Request, RequestUpdate

MAX_SECONDS = 0.1
HEADROOM = 0.75  # the share of that to plan for, since no two steps take the same time
MIN_STEPS = 2
SHORT_CONTEXT = 256  # below this many tokens, a row's length hardly changes its cost


class Load(NamedTuple):
    rows: int
    context_tokens: int


class Pacer:
    def __init__(self) -> None:
        self.stream_ids: set[int] = set()  # with none, windows are left alone
        self._planned = Load(1, SHORT_CONTEXT)
        self._measured: tuple[float, Load] | None = None  # the seconds of a step, and its load

    def add_stream(self, request_id: int, engine: Engine) -> None:
        self.stream_ids.add(request_id)
        engine.scheduler._shorten_window = self.shorten

    def shorten(self, num_steps: int, requests: Collection[Request]) -> int:
        if not self.stream_ids:
            return num_steps
        context = sum(max(request.num_tokens, SHORT_CONTEXT) for request in requests)
        self._planned = Load(len(requests), context)
        if self._measured is None:
            return min(num_steps, MIN_STEPS)
        # A step's time is a constant, a cost for each row and a cost for each token of context.
        # So at worst it grows as the one of those that has grown most.
        seconds, before = self._measured
        seconds *= max(1, len(requests) / before.rows, context / before.context_tokens)
        return min(num_steps, max(MIN_STEPS, int(HEADROOM * MAX_SECONDS / seconds)))

    def timed_step(self, engine: Engine) -> list[RequestUpdate]:
        started, passes_before = perf_counter(), engine.runner.stats.forward_passes
        updates = engine.step()
        seconds, passes = perf_counter() - started, engine.runner.stats.forward_passes
        # Drafts give several tokens in one pass, and with overlap the passes may be a later plan's.
        most_tokens = max((len(update.token_ids) for update in updates), default=0)
        if (num_steps := min(most_tokens, passes - passes_before)) > 1:  # so it was a window
            self._measured = seconds / num_steps, self._planned
        return updates
