"""From a prompt or a conversation, and its options, to a request that the engine can take."""

import itertools
import random
import secrets
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tinyengine.config import MAX_STOPS, SAMPLING_OPTIONS, SamplingParams, check_number
from tinyengine.engine import Engine
from tinyengine.frontend.chat import ChatOptions, end_of_turn
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.option_names import check_option_names
from tinyengine.frontend.prompts import ContextLengthError, PromptEncoder, check_leaves_room
from tinyengine.scheduler.request import Request

Params = SamplingParams | Sequence[SamplingParams] | None


class Intake:
    """All checks are made here, so that a bad prompt is refused before any of its call starts."""

    def __init__(self, encoder: PromptEncoder, eos: Sequence[int], engine: Engine) -> None:
        self.encoder, self.eos, self.engine = encoder, eos, engine
        self.request_ids = itertools.count()

    @property
    def context_length(self) -> int:
        """The longest prompt plus output that both the model and the KV cache can hold."""
        scheduler = self.engine.scheduler
        return min(self.encoder.max_model_len, scheduler.num_blocks * scheduler.config.block_size)

    def from_prompt(
        self, prompt: Any, params: SamplingParams, within_pool: bool = False
    ) -> Generation:
        """With `within_pool`, a `max_tokens` that the pool cannot hold is cut, and not refused."""
        return self._from_ids(self.encoder.encode(prompt), params, self.eos, within_pool)

    def from_chat(
        self, messages: Any, params: SamplingParams, options: ChatOptions, within_pool: bool = False
    ) -> Generation:
        prompt = self.encoder.encode_chat(messages, options)
        eos = [*self.eos, *end_of_turn(self.encoder.tokenizer)]
        return self._from_ids(prompt, params, eos, within_pool)

    def _from_ids(
        self, prompt: list[int], params: SamplingParams, eos: Sequence[int], within_pool: bool
    ) -> Generation:
        if within_pool:
            check_leaves_room(len(prompt), self.context_length)
            room = self.context_length - len(prompt)
            params = replace(params, max_tokens=min(params.max_tokens, room))
        params = self._settle(params, len(prompt), eos)
        first = self._new_generation(prompt, params)
        if params.n > 1 and not params.temperature:
            warnings.warn("at temperature 0, all n samples are the same", stacklevel=2)
        for number in range(1, params.n):
            # Not seed + number, or the samples of seed 1 would be those of seed 2 but for one.
            seed = random.Random(f"{params.seed} {number}").getrandbits(63)
            follower = self._new_generation(
                prompt, replace(params, seed=seed, prompt_logprobs=None)
            )
            follower.scored = first.request
            first.followers.append(follower)
        return first

    def _new_generation(self, prompt: list[int], params: SamplingParams) -> Generation:
        request = Request(next(self.request_ids), prompt, params)
        self.engine.scheduler.check_fits(request)
        return Generation(request, self.encoder.new_detokenizer(prompt, params.stop))

    def _settle(
        self, params: SamplingParams, prompt_len: int, eos: Sequence[int]
    ) -> SamplingParams:
        """Check the options against the model, and fill in what they leave to it."""
        encoder, vocab_size = self.encoder, self.encoder.vocab_size
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            check_number(f"{name}, for this vocabulary,", count, int, 0, vocab_size)
        for token in params.logit_bias or ():
            encoder.check_token("each token id of logit_bias", token)
        for token in params.stop_token_ids:
            encoder.check_token("each of stop_token_ids", token)
        if params.stop and encoder.tokenizer is None:
            raise ValueError("stop strings need a tokenizer; use stop_token_ids with this model")
        # From here on nothing is implicit, so a request's tokens follow from its params alone.
        eos_token_ids = () if params.ignore_eos else eos
        stops = {*params.stop_token_ids, *(t for t in eos_token_ids if 0 <= t < vocab_size)}
        counted = "the number of stop_token_ids, with the model's end-of-sequence ids,"
        check_number(counted, len(stops), int, 0, MAX_STOPS)
        return replace(
            params,
            max_tokens=min(params.max_tokens, encoder.max_model_len - prompt_len),
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            stop_token_ids=sorted(stops),
        )


def take_each(
    take: Callable[[Any, SamplingParams], Generation],
    items: list[Any],
    params: Params,
    options: dict[str, Any],
) -> list[Generation]:
    """`take` is one of `Intake`'s methods. In a batch, an error names its prompt."""
    generations = []
    for index, one in enumerate(_params_for_each(params, options, len(items))):
        try:
            generations.append(take(items[index], one))
        except (TypeError, ValueError) as error:
            if len(items) == 1:
                raise
            kinds = (ContextLengthError, TypeError, ValueError)
            kind = next(kind for kind in kinds if isinstance(error, kind))
            raise kind(f"prompt {index}: {error}") from error.__cause__
        generations[-1].rename(f"prompt {index}")
    return generations


def _params_for_each(params: Params, options: dict[str, Any], count: int) -> list[SamplingParams]:
    """Keyword options override the fields of `params`."""
    check_option_names(options, SAMPLING_OPTIONS)
    if params is None or isinstance(params, SamplingParams):
        return [replace(params or SamplingParams(), **options)] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise TypeError("params must be a SamplingParams, or a list with one for each prompt")
    if len(params) != count:
        raise ValueError(f"there are {len(params)} SamplingParams for {count} prompts")
    return [replace(one, **options) for one in params]
