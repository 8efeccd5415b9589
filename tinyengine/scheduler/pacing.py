"""Keep windows short while someone is waiting for text.

Text arrives, and new requests join, only between windows. Sixteen steps take a few milliseconds on
a GPU and can take a second on a CPU, so the limit is in seconds. A window's length is set before it
runs, so its time has to be predicted from the last window's.
"""

from collections.abc import Collection

from tinyengine.protocol import SchedulerOutput
from tinyengine.scheduler.request import Request

MAX_SECONDS = 0.1
HEADROOM = 0.75  # the share of that to plan for, since no two steps take the same time
MIN_STEPS = 2
SHORT_CONTEXT = 256  # below this many tokens, a row's length hardly changes its cost


class Pacer:
    """Bounds the inter-token latency of streams. With no stream open, it does nothing."""

    def __init__(self) -> None:
        self.stream_ids: set[int] = set()
        self._measured: tuple[float, int, int] | None = None  # a step's seconds, rows and context

    def shorten(self, num_steps: int, requests: Collection[Request]) -> int:
        """How many of these steps the next window should have."""
        if not self.stream_ids:
            return num_steps
        if self._measured is None:
            return min(num_steps, MIN_STEPS)
        # A step's time is a constant, a cost for each row and a cost for each token of context.
        # So at worst it grows as the one of those that has grown most.
        seconds, rows, old_context = self._measured
        context = sum(max(request.num_computed_tokens, SHORT_CONTEXT) for request in requests)
        seconds *= max(1, len(requests) / rows, context / old_context)
        return min(num_steps, max(MIN_STEPS, int(HEADROOM * MAX_SECONDS / seconds)))

    def note(self, plan: SchedulerOutput, steps_run: int, seconds: float) -> None:
        """Learn from how long a plan took, if it was a window."""
        if self.stream_ids and steps_run > 1 and seconds > 0:
            context = sum(max(one.num_computed_tokens, SHORT_CONTEXT) for one in plan.scheduled)
            self._measured = seconds / steps_run, len(plan.scheduled), context
