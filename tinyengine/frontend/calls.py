"""A call from start to end: submit its generations, hand over what they make, and clean up."""

from collections.abc import Generator, Sequence

from tinyengine.completion import Completion
from tinyengine.config import check_type
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.generation import Generation
from tinyengine.progress import ProgressBar


def complete(
    dispatcher: Dispatcher, generations: Sequence[Generation], use_tqdm: bool
) -> Generator[Completion, None, None]:
    """Yield the completions in order, each as soon as it and those before it are done."""
    check_type("use_tqdm", use_tqdm, bool)
    total = sum(generation.request.params.max_tokens for generation in generations)
    # An early stop counts as all of its max_tokens, so a count or a rate would mislead.
    layout = "Generating {percentage:3.0f}%|{bar}| {elapsed}"
    with ProgressBar(total=total, bar_format=layout, disable=not use_tqdm) as bar:
        for generation in generations:
            generation.on_progress = bar.update
        try:
            dispatcher.submit(generations)
            for generation in generations:
                dispatcher.wait(generation.has_ended)
                yield generation.completion()
        finally:
            dispatcher.cancel(generations)


def stream(dispatcher: Dispatcher, generation: Generation) -> Generator[str, None, None]:
    """Yield the text piece by piece. Nothing starts until the first is asked for."""
    unread = generation.unread
    try:
        dispatcher.submit([generation])
        while not generation.has_ended() or unread:
            dispatcher.wait(lambda: unread or generation.has_ended())
            while unread:
                yield unread.popleft()
        generation.completion()  # it raises the error, if there was one
    finally:
        dispatcher.cancel([generation])
