"""A call from start to end: submit its generations, hand over what they make, and clean up."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tinyengine.completion import Completion
from tinyengine.config import check_type
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.generation import Generation, all_samples
from tinyengine.progress import ProgressBar


def complete(
    dispatcher: Dispatcher, generations: Sequence[Generation], use_tqdm: bool
) -> list[Completion | list[Completion]]:
    """Each prompt's result, in order."""
    with keeping_results(generations):
        try:
            _start(dispatcher, generations, use_tqdm)
            with progress_bar(generations, use_tqdm):
                for sample in all_samples(generations):
                    dispatcher.wait(sample.has_ended)
                    if sample.error:
                        raise sample.error
        finally:
            dispatcher.cancel(generations)
        return [generation.result() for generation in generations]


def as_ended(
    dispatcher: Dispatcher, generations: Sequence[Generation], use_tqdm: bool
) -> Generator[int, None, None]:
    """Yield each prompt's index as soon as all its samples have ended, even with an error."""
    news: deque[int] = deque()  # a sample of each of these prompts has ended

    def note(index: int, sample: Generation) -> None:
        if sample.has_ended():
            news.append(index)

    for index, generation in enumerate(generations):
        for sample in generation.samples:
            sample.on_news = partial(note, index, sample)
    left = set(range(len(generations)))
    try:
        _start(dispatcher, generations, use_tqdm)
        with progress_bar(generations, use_tqdm):
            while left:
                dispatcher.wait(lambda: news)
                index = news.popleft()
                if index in left and all(one.has_ended() for one in generations[index].samples):
                    left.remove(index)
                    yield index
    finally:
        dispatcher.cancel(generations)


@contextmanager
def keeping_results(generations: Sequence[Generation]) -> Iterator[None]:
    """Put what has finished on whichever exception ends the call, Ctrl-C included."""
    try:
        yield
    except BaseException as error:
        results = [one.result() if one.is_complete() else None for one in generations]
        error.completions = results  # type: ignore[attr-defined]
        if count := len(results) - results.count(None):
            where = "their results are in this exception's `completions`"
            error.add_note(f"{count} of {len(results)} prompts had finished; {where}")
        raise


@contextmanager
def progress_bar(generations: Sequence[Generation], use_tqdm: bool) -> Iterator[None]:
    check_type("use_tqdm", use_tqdm, bool)
    samples = all_samples(generations)
    # An early stop counts as all of its max_tokens, so a count or a rate would mislead.
    total = sum(sample.request.params.max_tokens for sample in samples)
    done = sum(s.request.params.max_tokens if s.finish_reason else s.num_ready for s in samples)
    layout = "Generating {percentage:3.0f}%|{bar}| {elapsed}"
    with ProgressBar(total=total, initial=done, bar_format=layout, disable=not use_tqdm) as bar:
        for sample in samples:
            sample.on_progress = bar.update
        yield


def _start(dispatcher: Dispatcher, generations: Sequence[Generation], use_tqdm: bool) -> None:
    """Submit them, and wait for the first token. Until then, a bar shows the prefill's progress."""
    check_type("use_tqdm", use_tqdm, bool)
    dispatcher.submit(generations)
    if not generations:
        return
    generation, total = generations[0], len(generations[0].prompt)
    layout = "Prefill {n:,} of {total:,} tokens|{bar}| {elapsed}"
    with ProgressBar(total=total, bar_format=layout, disable=not use_tqdm) as bar:

        def has_first_token() -> bool:
            bar.update(min(generation.request.num_computed_tokens, total) - bar.n)
            return generation.num_ready > 0 or generation.has_ended()

        dispatcher.wait(has_first_token)


class Stream(Generator[str, None, None]):
    """A generator of pieces of text. Nothing starts until the first is asked for."""

    def __init__(self, dispatcher: Dispatcher, generation: Generation, use_tqdm: bool) -> None:
        self._generation = generation
        self._pieces = _pieces(dispatcher, generation, use_tqdm)  # once collected, it cancels

    @property
    def completion(self) -> Completion | None:
        return self._generation.completion_if_done()

    def send(self, value: None) -> str:
        return self._pieces.send(value)

    def throw(self, *exception: Any) -> str:
        return self._pieces.throw(*exception)


def _pieces(
    dispatcher: Dispatcher, generation: Generation, use_tqdm: bool
) -> Generator[str, None, None]:
    generation.is_paced, num_read = True, 0

    def has_news() -> bool:
        return generation.has_ended() or generation.num_ready > num_read

    try:
        _start(dispatcher, [generation], use_tqdm)
        while not generation.has_ended() or generation.num_ready > num_read:
            dispatcher.wait(has_news)
            start, num_read = num_read, generation.num_ready
            yield from filter(None, generation.pieces[start:num_read])
        if generation.error:
            raise generation.error
    finally:
        dispatcher.cancel([generation])
