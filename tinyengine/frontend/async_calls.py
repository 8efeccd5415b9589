"""Calls for asyncio. The event loop must never step the engine, so a thread does it for them."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from tinyengine.frontend.completion import Completion
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.generation import (
    Generation,
    Result,
    all_samples,
    keeping_results,
    progress_bar,
)
from tinyengine.utils.threads import release_threads


class Delivery(NamedTuple):
    """Some new tokens of one sample."""

    number: int  # of the sample, among all those of its call
    sample: Generation
    tokens: slice
    finish_reason: str | None


class AsyncCalls:
    """Its thread is one more caller of the dispatcher, and lives only while it has work."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self._awaited: deque[tuple[Generation, asyncio.AbstractEventLoop]] = deque()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    async def complete(self, generations: Sequence[Generation], use_tqdm: bool) -> list[Result]:
        with keeping_results(generations), progress_bar(generations, use_tqdm):
            async with self._running(generations) as (samples, news):
                for sample in samples:
                    while not sample.has_ended():
                        await news.wait()
                        news.clear()
            return [generation.result() for generation in generations]

    async def deliveries(self, generations: Sequence[Generation]) -> AsyncGenerator[Delivery, None]:
        """Yield the tokens of all the samples as they come."""
        async with self._running(generations) as (samples, news):
            num_read = dict.fromkeys(range(len(samples)), 0)  # of those that have not ended
            while num_read:
                await news.wait()
                news.clear()
                for number, start in list(num_read.items()):
                    sample = samples[number]
                    # In this order, since the other thread writes them in the opposite one.
                    reason, error, end = sample.finish_reason, sample.error, sample.num_ready
                    num_read[number] = end
                    if end > start or (reason and not error):
                        yield Delivery(number, sample, slice(start, end), None if error else reason)
                    if error:
                        raise error
                    if reason:
                        del num_read[number]

    @asynccontextmanager
    async def _running(
        self, generations: Sequence[Generation]
    ) -> AsyncIterator[tuple[list[Generation], asyncio.Event]]:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed, which must not fail the step
                loop.call_soon_threadsafe(news.set)

        samples = all_samples(generations)
        for sample in samples:
            sample.on_news = wake
        self.dispatcher.submit(generations)
        try:
            self._drive(samples, loop)
            yield samples, news
        finally:
            if not all(sample.finish_reason for sample in samples):
                # Shielded, so that a second cancellation cannot keep it from running.
                await asyncio.shield(loop.run_in_executor(None, self._abort, generations))

    def _abort(self, generations: Sequence[Generation]) -> None:
        self.dispatcher.cancel(generations)
        with suppress(RuntimeError):  # it was closed, which frees everything
            self.dispatcher.wait(lambda: not any(map(self.dispatcher.holds, generations)))

    def _drive(self, samples: Sequence[Generation], loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            # Those that have ended would otherwise be kept for as long as an older one runs.
            self._awaited = deque(pair for pair in self._awaited if not pair[0].has_ended())
            self._awaited.extend((sample, loop) for sample in samples)
            if not (self._thread and self._thread.is_alive()):  # a fork leaves a dead one
                release_threads()
                self._thread = threading.Thread(target=self._wait_for_each, name="tinyengine")
                self._thread.start()

    def _wait_for_each(self) -> None:
        while True:
            with self._lock:
                if not self._awaited:
                    self._thread = None
                    return
                sample, loop = self._awaited.popleft()
            try:
                self.dispatcher.wait(partial(_is_over, sample, loop))
            except Exception as error:
                sample.fail(error)
            sample.on_news()  # in case Ctrl-C stopped another thread just short of it


def _is_over(sample: Generation, loop: asyncio.AbstractEventLoop) -> bool:
    """A stream that was left open must not keep its program from exiting."""
    return sample.has_ended() or not (loop.is_running() or threading.main_thread().is_alive())


class AsyncStream(AsyncGenerator[str, None]):
    """An asynchronous generator of pieces of text. `take` makes its generation, on a thread."""

    def __init__(self, calls: AsyncCalls, take: Callable[[], Generation]) -> None:
        self._taken: list[Generation] = []  # the generator must not hold `self`, or be in a cycle
        self._pieces = _pieces(calls, take, self._taken)

    @property
    def completion(self) -> Completion | None:
        return self._taken[0].completion_if_done() if self._taken else None

    async def asend(self, value: None) -> str:
        return await self._pieces.asend(value)

    async def athrow(self, *exception: Any) -> str:
        return await self._pieces.athrow(*exception)


async def _pieces(
    calls: AsyncCalls, take: Callable[[], Generation], taken: list[Generation]
) -> AsyncGenerator[str, None]:
    taken.append(generation := await asyncio.to_thread(take))
    generation.request.is_streamed = True
    async with aclosing(calls.deliveries([generation])) as deliveries:
        async for delivery in deliveries:
            for piece in filter(None, generation.pieces[delivery.tokens]):
                yield piece
