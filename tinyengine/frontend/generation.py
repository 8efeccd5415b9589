"""How a `Completion` is put together from the engine's updates."""

from collections import deque
from collections.abc import Callable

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
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.pieces: list[str] = []
        self.unread: deque[str] = deque()  # the pieces that no stream has taken
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.on_progress: Callable[[int], object] = lambda num_tokens: None

    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.error)

    def add(self, update: RequestUpdate) -> int:
        """Take the update's tokens up to a stop string, and return how many came after it."""
        before, num_pieces = len(self.token_ids), len(self.pieces)
        reason, detokenizer = update.finish_reason, self.detokenizer
        for token in update.token_ids:
            self.token_ids.append(token)
            is_stop_token = token in self.request.params.stop_token_ids
            if detokenizer and (not is_stop_token or token in detokenizer.marks):
                self.pieces.append(detokenizer.add(token))
                if detokenizer.stopped:
                    break
        if detokenizer and (reason or detokenizer.stopped):
            self.pieces.append(detokenizer.flush())
            reason = "stop" if detokenizer.stopped else reason
        self.unread.extend(filter(None, self.pieces[num_pieces:]))
        num_taken = len(self.token_ids) - before
        self.logprobs += update.logprobs[:num_taken]
        self.on_progress(self.request.params.max_tokens - before if reason else num_taken)
        if reason == "error":
            self.error = FloatingPointError(
                f"{self.name}: the logits for output token {len(self.token_ids)} are not finite; "
                "the weights may be damaged, or the dtype too narrow for this model"
            )
        self.finish_reason = reason  # last, because another thread may be waiting for it
        return len(update.token_ids) - num_taken

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        assert self.finish_reason is not None
        logprobs = None if self.request.params.logprobs is None else self.logprobs
        text = "".join(self.pieces)
        return Completion(text, self.token_ids, self.prompt, self.finish_reason, logprobs)
