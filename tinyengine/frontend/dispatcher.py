"""Let any number of calls share one engine, and keep it sound however they end.

It has no thread of its own. A call leaves its requests in an inbox, and whichever caller is
waiting steps the engine for all. So Ctrl-C, a debugger and a profiler work as in any other code.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from tinyengine.engine import Engine
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.pacing import Pacer
from tinyengine.phases import profiler_range, watch_phases
from tinyengine.scheduler.request import Call, RequestUpdate


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.closed = self._is_released = False
        self._inbox: deque[Generation] = deque()  # to be added, or dropped if they have ended
        self._live: dict[int, Generation] = {}
        self._pacer = Pacer()
        # Each turn has a new lock, and holds it. With one lock for all, the thread that has just
        # let go would take it again before any other had woken.
        self._turn = threading.Lock()
        self._turns_thread: int | None = None
        self._guard = threading.RLock()  # held only to start a turn
        self._cut_short = False
        self._pid = os.getpid()
        # For a server's health check.
        self.last_step_failed = False
        self.step_started: float | None = None  # on `time.monotonic`'s clock, while one runs

    def submit(self, generations: Sequence[Generation]) -> None:
        """The one way in. It never waits. Whoever submits must `cancel` in the end."""
        self.check_open()
        call = Call()
        for generation in generations:
            for sample in generation.samples:
                sample.request.call = call
        self._inbox.extend(generations)

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Step the engine, or let another thread step it, until `is_ready()` and no longer."""
        while not is_ready():
            self.check_open()
            if not self._take_turn(lambda: None if is_ready() else self._step()):
                with self._turn:
                    pass
        self._tidy()

    def cancel(self, generations: Sequence[Generation]) -> None:
        """Abort those that have not ended, and free their blocks."""
        unfinished = [s for one in generations for s in one.samples if not s.has_ended()]
        for sample in unfinished:
            sample.fail(RuntimeError(f"{sample.name} was cancelled"))
        self._inbox.extend(unfinished)
        self._tidy()
        if self.closed:
            self.close()

    def holds(self, generation: Generation) -> bool:
        return any(sample.request.request_id in self._live for sample in generation.samples)

    def close(self) -> None:
        if self._is_lost_to_a_fork():
            return
        with self._guard:
            self.closed = True
        if stop_waiting := getattr(self.engine.runner, "stop_waiting", None):
            stop_waiting()  # for a pipeline's stage, which may hang
        if self._turn.locked() and self._turns_thread == threading.get_ident():
            return  # a signal handler, in the middle of a step: that call's `cancel` will finish
        with self._turn:
            if not self._is_released:
                self._is_released = True
                self._live.clear()
                self.engine.close()

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this LLM has been closed; make a new one")
        if self._is_lost_to_a_fork():
            raise RuntimeError(
                "this process was forked while another thread was stepping the LLM; "
                "make a new one here, or fork while it is idle"
            )

    def detokenize(self, updates: list[RequestUpdate]) -> None:
        for update in updates:
            generation = self._live[update.request_id]
            if num_past_stop_string := generation.add(update):
                self.engine.scheduler.count_as_wasted(num_past_stop_string)
            if generation.finish_reason:
                self._drop(generation)

    def _step(self) -> None:
        is_profiled = torch.autograd._profiler_enabled()
        try:
            self.step_started = time.monotonic()
            with watch_phases(self.engine, self, profiler_range) if is_profiled else nullcontext():
                self._advance()
            self.last_step_failed = False
        except Exception:
            self.last_step_failed = True
            raise
        finally:
            self.step_started = None

    def _advance(self) -> None:
        pacer = self._pacer
        updates = pacer.timed_step(self.engine) if pacer.stream_ids else self.engine.step()
        self._start_followers(updates)
        self.engine.launch_ahead()
        self.detokenize(updates)
        self.engine.drain_if_idle()

    def _tidy(self) -> None:
        """Free what ended calls left behind, unless a turn is under way.

        The garbage collector can close a stream in the middle of this thread's own turn, and
        waiting would then deadlock. Whoever has the turn tidies up later.
        """
        while (self._inbox or self._cut_short) and not self._is_lost_to_a_fork():
            if not self._take_turn(self.engine.drain_if_idle):
                return

    def _take_turn(self, action: Callable[[], object]) -> bool:
        """Empty the inbox and act, unless someone else has the turn."""
        with (mine := threading.Lock()):
            with self._guard:
                if self.closed or self._turn.locked():
                    return False
                self._turn, self._turns_thread = mine, threading.get_ident()
            # Ctrl-C can strike between any two lines, so a half-done turn is never repaired.
            if self._cut_short:
                self._start_afresh()
            self._cut_short = True
            while self._inbox:
                (self._drop if self._inbox[0].has_ended() else self._add)(self._inbox[0])
                self._inbox.popleft()  # only now, or Ctrl-C could lose another thread's request
            action()
            self._cut_short = False
        return True

    def _add(self, generation: Generation) -> None:
        for sample in generation.samples:
            self._live[sample.request.request_id] = sample
            if generation.is_paced:
                self._pacer.add_stream(sample.request.request_id, self.engine)
        self.engine.scheduler.add_request(generation.request)

    def _start_followers(self, updates: list[RequestUpdate]) -> None:
        """A first token shows that its prompt is in the prefix cache, for the other samples."""
        updated = (self._live[update.request_id] for update in updates)
        followers = [f for one in updated if not one.token_ids for f in one.followers]
        if followers := [follower for follower in followers if not follower.has_ended()]:
            for follower in followers:
                self.engine.scheduler.add_request(follower.request)
            self.engine.scheduler.waiting.rotate(len(followers))  # first in line, while it is there

    def _drop(self, generation: Generation) -> None:
        if (request_id := generation.request.request_id) in self._live:
            self.engine.scheduler.abort(request_id)
            self._pacer.stream_ids.discard(request_id)
            del self._live[request_id]

    def _start_afresh(self) -> None:
        cause = "another call on the same LLM failed or was interrupted in the middle of a step"
        for one in self._live.values():
            one.fail(RuntimeError(f"{one.name} was dropped, because {cause}; send it again"))
        self.engine.reset()
        self._pacer.stream_ids.clear()
        self._live.clear()

    def _is_lost_to_a_fork(self) -> bool:
        """The thread that had the turn does not exist in a child, so its turn will never end."""
        if self._pid != os.getpid() and not self._turn.locked():
            self._guard, self._pid = threading.RLock(), os.getpid()
        return self._pid != os.getpid()
