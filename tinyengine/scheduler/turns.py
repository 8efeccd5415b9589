"""Which waiting request is admitted next, when several calls share the engine."""

from collections import Counter, deque

from tinyengine.scheduler.request import Request


def next_in_line(waiting: deque[Request], running: list[Request]) -> Request:
    """The first request of the call that has fewest running, or else has gone unserved longest.

    So a small call passes a large one that is under way, and neither can starve the other.
    """
    call = waiting[0].call
    if call is None or call.num_requests == len(waiting) + len(running):  # it is the only one
        return waiting[0]
    num_running = Counter(request.call for request in running)
    firsts = {request.call: request for request in reversed(waiting)}

    def claim(request: Request) -> tuple[int, int, int]:
        last_served = request.call.last_plan if request.call else -1
        unserved_since = max(request.num_earlier_plans, last_served)
        return num_running[request.call], unserved_since, last_served

    return min(reversed(firsts.values()), key=claim)
