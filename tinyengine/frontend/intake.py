"""From a prompt or a conversation, and its options, to a request that the engine can take."""

import itertools
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tinyengine.config import MAX_STOPS, SAMPLING_OPTIONS, SamplingParams, check_number
from tinyengine.engine import Engine
from tinyengine.frontend.chat import end_of_turn
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.option_names import check_option_names
from tinyengine.frontend.prompts import PromptEncoder
from tinyengine.scheduler.request import Request

Params = SamplingParams | Sequence[SamplingParams] | None


class Intake:
    """All checks are made here, so that a bad prompt is refused before any of its call starts."""

    def __init__(self, encoder: PromptEncoder, eos: Sequence[int], engine: Engine) -> None:
        self.encoder, self.eos, self.engine = encoder, eos, engine
        self.request_ids = itertools.count()

    def from_prompt(self, prompt: Any, params: SamplingParams) -> Generation:
        return self._from_ids(self.encoder.encode(prompt), params, self.eos)

    def from_chat(
        self,
        messages: Any,
        params: SamplingParams,
        tools: Any = None,
        chat_template_kwargs: Any = None,
    ) -> Generation:
        prompt = self.encoder.encode_chat(messages, tools, chat_template_kwargs)
        return self._from_ids(prompt, params, [*self.eos, *end_of_turn(self.encoder.tokenizer)])

    def _from_ids(
        self, prompt: list[int], params: SamplingParams, eos: Sequence[int]
    ) -> Generation:
        encoder, vocab_size = self.encoder, self.encoder.vocab_size
        check_number("logprobs, for this vocabulary,", params.logprobs or 0, int, 0, vocab_size)
        for token in params.stop_token_ids:
            encoder.check_token("each of stop_token_ids", token)
        if params.stop and encoder.tokenizer is None:
            raise ValueError("stop strings need a tokenizer; use stop_token_ids with this model")
        # From here on nothing is implicit, so a request's tokens follow from its params alone.
        eos_token_ids = () if params.ignore_eos else eos
        stops = {*params.stop_token_ids, *(t for t in eos_token_ids if 0 <= t < vocab_size)}
        counted = "the number of stop_token_ids, with the model's end-of-sequence ids,"
        check_number(counted, len(stops), int, 0, MAX_STOPS)
        params = replace(
            params,
            max_tokens=min(params.max_tokens, encoder.max_model_len - len(prompt)),
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            stop_token_ids=sorted(stops),
        )
        request = Request(next(self.request_ids), prompt, params)
        self.engine.scheduler.check_fits(request)
        return Generation(request, encoder.new_detokenizer(prompt, params.stop))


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
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"prompt {index}: {error}") from error.__cause__
        generations[-1].name = f"prompt {index}"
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
