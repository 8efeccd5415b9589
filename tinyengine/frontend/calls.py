"""A call from start to end: submit its generations, hand over what they make, and clean up."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tinyengine.completion import Completion
from tinyengine.config import check_type
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.generation import Generation
from tinyengine.progress import ProgressBar


def complete(
    dispatcher: Dispatcher, generations: Sequence[Generation], use_tqdm: bool
) -> Generator[Completion | list[Completion], None, None]:
    """Yield each prompt's result in order, as soon as it and those before it are done."""
    with progress_bar(generations, use_tqdm):
        try:
            dispatcher.submit(generations)
            for generation in generations:
                for sample in generation.samples:
                    dispatcher.wait(sample.has_ended)
                    if sample.error:
                        raise sample.error
                yield generation.result()
        finally:
            dispatcher.cancel(generations)


@contextmanager
def progress_bar(generations: Sequence[Generation], use_tqdm: bool) -> Iterator[None]:
    check_type("use_tqdm", use_tqdm, bool)
    samples = [sample for generation in generations for sample in generation.samples]
    total = sum(sample.request.params.max_tokens for sample in samples)
    # An early stop counts as all of its max_tokens, so a count or a rate would mislead.
    layout = "Generating {percentage:3.0f}%|{bar}| {elapsed}"
    with ProgressBar(total=total, bar_format=layout, disable=not use_tqdm) as bar:
        for sample in samples:
            sample.on_progress = bar.update
        yield


class Stream(Generator[str, None, None]):
    """A generator of pieces of text. Nothing starts until the first is asked for."""

    def __init__(self, dispatcher: Dispatcher, generation: Generation) -> None:
        self._generation = generation
        self._pieces = _pieces(dispatcher, generation)  # when it is collected, it cancels

    @property
    def completion(self) -> Completion | None:
        return self._generation.completion_if_done()

    def send(self, value: None) -> str:
        return self._pieces.send(value)

    def throw(self, *exception: Any) -> str:
        return self._pieces.throw(*exception)


def _pieces(dispatcher: Dispatcher, generation: Generation) -> Generator[str, None, None]:
    generation.is_paced, num_read = True, 0

    def has_news() -> bool:
        return generation.has_ended() or generation.num_ready > num_read

    try:
        dispatcher.submit([generation])
        while not generation.has_ended() or generation.num_ready > num_read:
            dispatcher.wait(has_news)
            start, num_read = num_read, generation.num_ready
            yield from filter(None, generation.pieces[start:num_read])
        if generation.error:
            raise generation.error
    finally:
        dispatcher.cancel([generation])
