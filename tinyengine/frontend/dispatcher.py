"""Let any number of calls share one engine, and keep it sound however they end."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import partial

from tinyengine.engine import Engine
from tinyengine.frontend.forks import drop_lost_threads
from tinyengine.frontend.generation import Generation

Steps = Generator[tuple[Generation, bool], None, None]


class Dispatcher:
    """Callers take turns to step the engine, and each update goes to whoever asked for it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.closed = False
        self._lock = threading.Lock()
        self._live: dict[int, Generation] = {}
        self._abandoned: deque[int] = deque()
        self._cut_short = False
        self._pid = os.getpid()

    def run(self, generations: Sequence[Generation]) -> Steps:
        """Follow each generation in turn, yielding it and whether it is done, step by step."""
        try:
            self._take_turn(partial(self._submit, generations))
            for generation in generations:
                while not (generation.finish_reason or generation.error):
                    yield generation, False
                    self._take_turn(self._step)
                if generation.error:
                    raise generation.error
                yield generation, True
        finally:
            self._abandoned.extend(generation.request.request_id for generation in generations)
            self._tidy()

    def close(self) -> None:
        if self._is_lost_to_a_fork():
            return
        self.engine.stop_waiting()
        with self._lock:
            if not self.closed:
                self.closed = True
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

    def _is_lost_to_a_fork(self) -> bool:
        """The thread that had the turn does not exist in a child, so its turn will never end."""
        if self._pid != os.getpid() and not self._lock.locked():
            drop_lost_threads()
            self._pid = os.getpid()
        return self._pid != os.getpid()

    def _tidy(self) -> None:
        """Free what ended calls left behind, unless a turn is under way.

        The garbage collector can close a stream in the middle of this thread's own turn, and
        waiting would then deadlock. Whoever has the turn tidies up later.
        """
        while (self._abandoned or self._cut_short) and not (self._lock.locked() or self.closed):
            self._take_turn(lambda: None)

    def _take_turn(self, action: Callable[[], None]) -> None:
        self.check_open()
        with self._lock:
            self.check_open()
            # Ctrl-C can strike between any two lines, so a half-done turn is never repaired.
            if self._cut_short:
                self._start_afresh()
            self._cut_short = True
            while self._abandoned:
                self._drop(self._abandoned.popleft())
            action()
            self._cut_short = False

    def _submit(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            self._live[generation.request.request_id] = generation
            self.engine.scheduler.add_request(generation.request)

    def _step(self) -> None:
        stats = self.engine.scheduler.stats
        for update in self.engine.step() if self._live else []:
            generation = self._live[update.request_id]
            num_past_stop_string = generation.add(update)
            stats.generated_tokens -= num_past_stop_string
            stats.wasted_tokens += num_past_stop_string
            if generation.finish_reason:
                self._drop(update.request_id)

    def _drop(self, request_id: int) -> None:
        if self._live.pop(request_id, None):
            self.engine.scheduler.abort(request_id)

    def _start_afresh(self) -> None:
        for generation in self._live.values():
            generation.error = RuntimeError(
                f"{generation.name} was dropped, because another call on the same LLM failed or "
                "was interrupted in the middle of a step; send it again"
            )
        self._live.clear()
        self.engine.reset()
