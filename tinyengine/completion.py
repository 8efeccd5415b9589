"""What a caller gets back, and its fingerprint."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tinyengine.config import check_number
from tinyengine.protocol import Logprobs


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # a stop token is the last of these, and is not in `text`
    prompt_token_ids: list[int]
    finish_reason: str  # "stop" or "length"
    logprobs: list[Logprobs] | None = None

    def __str__(self) -> str:
        return self.text


def output_hash(outputs: Completion | Iterable[Completion | Iterable[int]]) -> int:
    """The prototype's fingerprint of all output tokens, in request order. It can collide:

    >>> output_hash([[1, 23]]), output_hash([[2], [0]])
    (46, 46)
    """
    fingerprint = 0
    for output in [outputs] if isinstance(outputs, Completion) else outputs:
        tokens: Any = output.token_ids if isinstance(output, Completion) else output
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        for token in tokens if isinstance(tokens, Iterable) else [tokens]:
            token = check_number("a token id", token, int, 0)
            fingerprint = (fingerprint * 23 + token) % 1_000_000_007
    return fingerprint
