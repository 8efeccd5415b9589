"""A call from start to end: submit its generations, hand over what they make, and clean up."""

from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from tinyengine.config import check_type
from tinyengine.engine import Engine
from tinyengine.frontend.async_calls import AsyncCalls, AsyncStream, Delivery
from tinyengine.frontend.completion import Completion
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.generation import Generation, Result, keeping_results, progress_bar
from tinyengine.frontend.intake import Intake
from tinyengine.frontend.prompts import PromptEncoder
from tinyengine.utils.progress import ProgressBar


class Frontend(Intake):
    """The one handle on an engine that `LLM`, the server and the command line all use.

    The methods of `Intake` turn prompts into generations. Those here run the generations.
    """

    def __init__(self, encoder: PromptEncoder, eos: Sequence[int], engine: Engine) -> None:
        super().__init__(encoder, eos, engine)
        self._dispatcher = Dispatcher(engine)
        self._async_calls = AsyncCalls(self._dispatcher)
        self.status = self._dispatcher.status

    def complete(self, generations: Sequence[Generation], use_tqdm: bool) -> list[Result]:
        """Run them as one call, and return each one's result, or else raise the first error."""
        with keeping_results(generations), closing(self.as_ended(generations, use_tqdm)) as ended:
            list(ended)  # this steps the engine until every generation has ended
            return [generation.result() for generation in generations]

    def as_ended(
        self, generations: Sequence[Generation], use_tqdm: bool
    ) -> Generator[int, None, None]:
        """Run them as one call, and yield each one's index as soon as its samples have ended."""
        news: deque[int] = deque()  # these prompts have new tokens, or an error
        for index, generation in enumerate(generations):
            for sample in generation.samples:
                sample.on_news = partial(news.append, index)
        left = set(range(len(generations)))
        try:
            self._start(generations, use_tqdm)
            with progress_bar(generations, use_tqdm):
                while left:
                    self._dispatcher.wait(lambda: news)
                    index = news.popleft()
                    if index in left and all(s.has_ended() for s in generations[index].samples):
                        left.remove(index)
                        yield index
        finally:
            self._dispatcher.cancel(generations)

    def stream(self, generation: Generation, use_tqdm: bool) -> "Stream":
        """The generation's text, piece by piece."""
        self._dispatcher.check_open()  # now, and not at the first piece
        return Stream(generation, self._pieces(generation, use_tqdm))

    async def acomplete(self, generations: Sequence[Generation], use_tqdm: bool) -> list[Result]:
        """`complete`, for asyncio."""
        return await self._async_calls.complete(generations, use_tqdm)

    def astream(self, take: Callable[[], Generation]) -> AsyncStream:
        """`take` makes the generation. It runs on a thread, since tokenising can be slow."""
        return AsyncStream(self._async_calls, take)

    def deliveries(self, generations: Sequence[Generation]) -> AsyncGenerator[Delivery, None]:
        """Run them as one call, and yield each sample's new tokens as they come."""
        return self._async_calls.deliveries(generations)

    def close(self) -> None:
        """Close the engine. Calls that are still open raise an error."""
        self._dispatcher.close()

    def _start(self, generations: Sequence[Generation], use_tqdm: bool) -> None:
        """Submit them, and step the engine through the first one's prefill, with a progress bar."""
        check_type("use_tqdm", use_tqdm, bool)
        self._dispatcher.submit(generations)
        if not generations:
            return
        first, total = generations[0], len(generations[0].prompt)
        layout = "Prefill {n:,} of {total:,} tokens|{bar}| {elapsed}"
        with ProgressBar(total=total, bar_format=layout, disable=not use_tqdm) as bar:

            def has_first_token() -> bool:
                bar.update(min(first.request.num_computed_tokens, total) - bar.n)
                return first.has_news(0)

            self._dispatcher.wait(has_first_token)

    def _pieces(self, generation: Generation, use_tqdm: bool) -> Generator[str, None, None]:
        generation.request.is_streamed, num_read = True, 0
        try:
            self._start([generation], use_tqdm)
            while not generation.has_ended() or generation.num_ready > num_read:
                self._dispatcher.wait(partial(generation.has_news, num_read))
                start, num_read = num_read, generation.num_ready
                yield from filter(None, generation.pieces[start:num_read])
            if generation.error:
                raise generation.error
        finally:  # this also runs if the stream is garbage-collected
            self._dispatcher.cancel([generation])


class Stream(Generator[str, None, None]):
    """A generator of pieces of text. Nothing starts until the first is asked for."""

    def __init__(self, generation: Generation, pieces: Generator[str, None, None]) -> None:
        self._generation, self._pieces = generation, pieces

    @property
    def completion(self) -> Completion | None:
        """The whole result, or None until the request has ended."""
        return self._generation.completion_if_done()

    def send(self, value: None) -> str:
        return self._pieces.send(value)

    def throw(self, *exception: Any) -> str:
        return self._pieces.throw(*exception)
