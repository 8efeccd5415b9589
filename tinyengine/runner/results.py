"""From the tensors that a plan sampled to each request's tokens, with drafts accepted or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tinyengine.kernels.scoring import ReadScores, as_dicts
from tinyengine.protocol import NO_TOKEN, ModelRunnerOutput
from tinyengine.runner.batch import RequestState
from tinyengine.runner.device import ReadBack


class Owner(NamedTuple):
    request: RequestState
    samples: slice  # which of the plan's are this request's
    drafts: Sequence[int] = ()


@dataclass(frozen=True)
class Results:
    """A plan that has been launched. Its samples are on their way to the host."""

    owners: list[Owner]
    wait: ReadBack | None  # None if nothing was sampled
    num_steps: int = 1
    scores: ReadScores | None = None

    def read(self) -> ModelRunnerOutput:
        sampled: dict[int, list[int]] = {owner.request.request_id: [] for owner in self.owners}
        output = ModelRunnerOutput(
            sampled, {}, self.num_steps, self.scores() if self.scores else {}
        )
        if self.wait is None:
            return output
        all_tokens, all_logprobs = self.wait()
        for request, samples, drafts in self.owners:
            tokens = [token for token in all_tokens[samples].tolist() if token != NO_TOKEN]
            if drafts:
                tokens = tokens[: 1 + count_accepted(drafts, tokens)]
            sampled[request.request_id] = tokens
            if tokens and (count := request.params.logprobs) is not None:
                pairs = all_logprobs[samples][: len(tokens), : 1 + count]
                output.logprobs[request.request_id] = as_dicts(pairs.tolist())
        return output


def count_accepted(drafts: Sequence[int], sampled: Sequence[int]) -> int:
    """A draft stands if it is the very token drawn at its position, so drafts change no output."""
    misses = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return next(misses, len(drafts))
