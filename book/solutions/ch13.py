"""Solutions for chapter 13. Each `_wrong` is a plausible mistake that its checker must catch."""

from collections import deque

token_times = (
    9 + 2,  # they take turns
    (9 + 3 * 2) / 3,
    max(9, 2),  # they overlap, and the slower sets the pace
    max(9, 3 * 2) / 3,  # a window of 3 is still too short to hide the plan
)

token_times_wrong = (11, 5, 2, 2)  # as if any host could be hidden


def stream(engine, prompt, params):
    request, num_sent = engine.scheduler.add_request(prompt, params), 0
    try:
        while num_sent < len(request.output) or not request.finish_reason:
            if num_sent == len(request.output):
                engine.step()  # which may bring this request no token, or many
            else:
                yield request.output[num_sent]
                num_sent += 1
    finally:
        engine.scheduler.abort(request.request_id)  # harmless if it has ended


def stream_wrong(engine, prompt, params):
    """Never aborts, and misses the tokens that another stream's plans bring."""
    request = engine.scheduler.add_request(prompt, params)
    while not request.finish_reason:
        seen = len(request.output)
        engine.step()
        yield from request.output[seen:]


def first_token_times(engine, arrivals, clock):
    arrivals, began, waits = deque(arrivals), {}, {}
    while arrivals or engine.scheduler.requests:
        if not engine.scheduler.requests:
            clock.sleep(max(0, arrivals[0][0] - clock.perf_counter()))
        while arrivals and arrivals[0][0] <= clock.perf_counter():
            arrival, prompt, params = arrivals.popleft()
            # The user's wait began when they came, not when the loop noticed.
            began[engine.scheduler.add_request(prompt, params)] = arrival
        engine.step()
        for request, start in began.items():
            if request.output and request not in waits:
                waits[request] = clock.perf_counter() - start
    return [waits[request] for request in began]


def first_token_times_wrong(engine, arrivals, clock):
    """Lets each request in only when the last has ended, so that none of them waits."""
    waits = []
    for _, prompt, params in arrivals:
        start = clock.perf_counter()
        engine.scheduler.add_request(prompt, params)
        engine.step()
        waits.append(clock.perf_counter() - start)
        while engine.scheduler.requests:
            engine.step()
    return waits
