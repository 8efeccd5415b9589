"""How a `Completion` is put together from the engine's updates."""

from collections.abc import Callable, Iterable

from tinyengine.completion import Completion
from tinyengine.frontend.detokenizer import Detokenizer
from tinyengine.protocol import Logprobs
from tinyengine.scheduler.request import Request, RequestUpdate


class Generation:
    """One request on its way to becoming a `Completion`."""

    def __init__(self, request: Request, detokenizer: Detokenizer | None) -> None:
        self.request = request
        self.detokenizer = detokenizer
        self.name = "the prompt"  # what error messages call it
        self.prompt = list(request.token_ids)
        # With `n`, the prompt's other samples. They start once this one has cached the prompt.
        self.followers: list[Generation] = []
        self.scored = request  # the one that has the prompt's logprobs: for a follower, the first
        self.is_paced = False  # whether windows are to be kept short while it runs

        # Each has an entry for each token. Another thread may read the first `num_ready`.
        self.token_ids: list[int] = []
        self.pieces: list[str] = []  # the text that the token made final, often none
        self.logprobs: list[Logprobs] = []  # if they were asked for
        self.num_ready = 0

        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.on_progress: Callable[[int], object] = lambda num_tokens: None
        self.on_news: Callable[[], object] = lambda: None

    @property
    def samples(self) -> list["Generation"]:
        return [self, *self.followers]

    def rename(self, name: str) -> None:
        for sample in self.samples:
            sample.name = name

    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    def is_complete(self) -> bool:
        """Whether every sample of the prompt has its completion."""
        return all(sample.finish_reason and not sample.error for sample in self.samples)

    def add(self, update: RequestUpdate) -> int:
        """Take the update's tokens up to a stop string, and return how many came after it."""
        before, reason, detokenizer = len(self.token_ids), update.finish_reason, self.detokenizer
        for token in update.token_ids:
            self.token_ids.append(token)
            self.pieces.append("")
            is_stop_token = token in self.request.params.stop_token_ids
            if detokenizer and (not is_stop_token or token in detokenizer.marks):
                self.pieces[-1] = detokenizer.add(token)
                if detokenizer.stopped:
                    break
        num_taken = len(self.token_ids) - before
        if detokenizer and num_taken and (reason or detokenizer.stopped):
            self.pieces[-1] += detokenizer.flush()
            reason = "stop" if detokenizer.stopped else reason
        self.logprobs += update.logprobs[:num_taken]
        self.num_ready = len(self.token_ids)
        self.on_progress(self.request.params.max_tokens - before if reason else num_taken)
        if reason == "error":
            self.error = FloatingPointError(
                f"{self.name}: the logits for output token {len(self.token_ids)} are not finite; "
                "the weights may be damaged, or the dtype too narrow for this model"
            )
        self.finish_reason = reason  # last, because another thread may be waiting for it
        self.on_news()
        return len(update.token_ids) - num_taken

    def fail(self, error: Exception) -> None:
        if not self.has_ended():
            self.error = error
            self.on_news()

    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        """They are all there once it has a token."""
        if self.scored.params.prompt_logprobs is None:
            return None
        return [None, *(self.scored.prompt_logprobs[at] for at in range(1, len(self.prompt)))]

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        assert self.finish_reason is not None
        text, scores = "".join(self.pieces), self.prompt_logprobs()
        logprobs = None if self.request.params.logprobs is None else self.logprobs
        return Completion(text, self.token_ids, self.prompt, self.finish_reason, logprobs, scores)

    def completion_if_done(self) -> Completion | None:
        return self.completion() if self.finish_reason and not self.error else None

    def result(self) -> Completion | list[Completion]:
        """What a call gives for this prompt."""
        return [one.completion() for one in self.samples] if self.followers else self.completion()


def all_samples(generations: Iterable[Generation]) -> list[Generation]:
    return [sample for generation in generations for sample in generation.samples]
