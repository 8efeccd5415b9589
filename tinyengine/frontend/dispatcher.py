"""Let any number of calls share one engine, and keep it sound however they end.

There is no thread of our own. A call leaves its requests in an inbox, and whichever caller is
waiting steps the engine for all. So Ctrl-C, a debugger and a profiler work as in any other code.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch

from tinyengine.engine import Engine
from tinyengine.frontend.forks import drop_lost_threads
from tinyengine.frontend.generation import Generation
from tinyengine.phases import profiler_range, watch_phases
from tinyengine.scheduler.request import Call, RequestUpdate


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.closed = self._is_released = False
        self._inbox: deque[Generation] = deque()  # to be added, or dropped if they have ended
        self._live: dict[int, Generation] = {}
        # Each turn has a new lock, and holds it. With one lock for all, the thread that has just
        # let go would take it again before any other had woken.
        self._turn = threading.Lock()
        self._turns_thread: int | None = None
        self._guard = threading.RLock()  # held only to start a turn
        self._cut_short = False
        self._pid = os.getpid()

    def submit(self, generations: Sequence[Generation]) -> None:
        """The one way in. It never waits. Whoever submits must `cancel` in the end."""
        self.check_open()
        call = Call()
        for generation in generations:
            generation.request.call = call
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
        unfinished = [generation for generation in generations if not generation.has_ended()]
        for generation in unfinished:
            generation.error = RuntimeError(f"{generation.name} was cancelled")
        self._inbox.extend(unfinished)
        self._tidy()
        if self.closed:
            self.close()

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
        if torch.autograd._profiler_enabled():
            with watch_phases(self.engine, self, profiler_range):
                return self._advance()
        return self._advance()

    def _advance(self) -> None:
        updates = self.engine.step()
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
        self._live[generation.request.request_id] = generation
        self.engine.scheduler.add_request(generation.request)

    def _drop(self, generation: Generation) -> None:
        if self._live.pop(generation.request.request_id, None):
            self.engine.scheduler.abort(generation.request.request_id)

    def _start_afresh(self) -> None:
        for generation in self._live.values():
            generation.error = RuntimeError(
                f"{generation.name} was dropped, because another call on the same LLM failed or "
                "was interrupted in the middle of a step; send it again"
            )
        self._live.clear()
        self.engine.reset()

    def _is_lost_to_a_fork(self) -> bool:
        """The thread that had the turn does not exist in a child, so its turn will never end."""
        if self._pid != os.getpid() and not self._turn.locked():
            drop_lost_threads()
            self._guard, self._pid = threading.RLock(), os.getpid()
        return self._pid != os.getpid()
