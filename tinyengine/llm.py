"""Text in, text out."""

import ctypes
import itertools
import os
import platform
import secrets
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Self

from tinyengine.completion import Completion
from tinyengine.config import (
    DEFAULT_MODEL,
    ENGINE_OPTIONS,
    MAX_STOPS,
    SAMPLING_OPTIONS,
    EngineConfig,
    SamplingParams,
    check_number,
    check_type,
)
from tinyengine.engine import Engine
from tinyengine.frontend.chat import end_of_turn
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.forks import drop_lost_threads
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.option_names import check_option_names
from tinyengine.frontend.progress import ProgressBar
from tinyengine.frontend.prompts import PromptEncoder, split_conversations, split_prompts
from tinyengine.interrupts import uninterrupted
from tinyengine.loading.checkpoint import Checkpoint, open_checkpoint
from tinyengine.protocol import Stats
from tinyengine.scheduler.request import Request
from tinyengine.scheduler.scheduler import Scheduler
from tinyengine.startup.builder import load_runner

Params = SamplingParams | Sequence[SamplingParams] | None
Encode = Callable[[Any], list[int]]


class LLM:
    """A loaded model and its engine. `model` is a Hub id or a folder."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        check_option_names(options, ENGINE_OPTIONS)
        self.config = EngineConfig(**options)
        drop_lost_threads()
        self.checkpoint = open_checkpoint(model)
        self.max_model_len = self.checkpoint.max_model_len(self.config.max_model_len)
        self.tokenizer = self.checkpoint.load_tokenizer()
        vocab_size = self.checkpoint.config.vocab_size
        self.encoder = PromptEncoder(self.tokenizer, vocab_size, self.max_model_len)
        self._dispatcher = Dispatcher(_start_engine(self.checkpoint, self.config))
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Any, params: Params = None, *, use_tqdm: bool = True, **options: Any
    ) -> Any:
        """One prompt, as text or token ids, gives a `Completion`. A batch gives a list of them."""
        items, alone = split_prompts(prompts)
        generations = self._prepare(items, self.encoder.encode, params, options)
        completions = list(self._complete(generations, use_tqdm))
        return completions[0] if alone else completions

    def chat(
        self,
        messages: Any,
        params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        **options: Any,
    ) -> Any:
        """Like `generate`, for a list of {"role": ..., "content": ...} or a batch of such lists."""
        items, alone = split_conversations(messages)
        generations = self._prepare_chats(items, params, options, tools, chat_template_kwargs)
        completions = list(self._complete(generations, use_tqdm))
        return completions[0] if alone else completions

    def stream(
        self, prompt: Any, params: SamplingParams | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """Yield pieces of text that join to what `generate` would give."""
        items, alone = split_prompts(prompt)
        if not alone:
            raise TypeError("stream takes one prompt; use generate for a batch")
        return self._stream(self._prepare(items, self.encoder.encode, params, options))

    @property
    def engine(self) -> Engine:
        return self._dispatcher.engine

    @property
    def stats(self) -> Stats:
        """A snapshot of the counts since this LLM was made."""
        return self.engine.stats

    def close(self) -> None:
        """Release the weights, the KV cache and any workers."""
        self._dispatcher.close()
        if platform.libc_ver()[0] == "glibc":  # it keeps freed memory until it is asked for it
            ctypes.CDLL(None).malloc_trim(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare_chats(
        self,
        items: list[Any],
        params: Params,
        options: dict[str, Any],
        tools: Any = None,
        chat_template_kwargs: Any = None,
    ) -> list[Generation]:
        encode = partial(self.encoder.encode_chat, tools=tools, variables=chat_template_kwargs)
        return self._prepare(items, encode, params, options, end_of_turn(self.tokenizer))

    def _prepare(
        self,
        items: list[Any],
        encode: Encode,
        params: Params,
        options: dict[str, Any],
        more_eos: Sequence[int] = (),
    ) -> list[Generation]:
        """Check every prompt before any of them starts."""
        self._dispatcher.check_open()
        generations, eos = [], (*self.checkpoint.eos_token_ids, *more_eos)
        for index, one in enumerate(_params_for_each(params, options, len(items))):
            name = f"prompt {index}"
            try:
                generations.append(self._new_generation(encode(items[index]), one, eos, name))
            except (TypeError, ValueError) as error:
                if len(items) == 1:
                    raise
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{name}: {error}") from error.__cause__
        return generations

    def _new_generation(
        self, prompt: list[int], params: SamplingParams, eos: Sequence[int], name: str
    ) -> Generation:
        vocab_size = self.encoder.vocab_size
        check_number("logprobs, for this vocabulary,", params.logprobs or 0, int, 0, vocab_size)
        for token in params.stop_token_ids:
            self.encoder.check_token("each of stop_token_ids", token)
        if params.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer; use stop_token_ids with this model")
        # From here on nothing is implicit, so a request's tokens follow from its params alone.
        eos_token_ids = () if params.ignore_eos else eos
        stops = {*params.stop_token_ids, *(t for t in eos_token_ids if 0 <= t < vocab_size)}
        counted = "the number of stop_token_ids, with the model's end-of-sequence ids,"
        check_number(counted, len(stops), int, 0, MAX_STOPS)
        params = replace(
            params,
            max_tokens=min(params.max_tokens, self.max_model_len - len(prompt)),
            seed=secrets.randbits(63) if params.seed is None else params.seed,
            stop_token_ids=sorted(stops),
        )
        request = Request(next(self._request_ids), prompt, params)
        self.engine.scheduler.check_fits(request)
        return Generation(request, self.tokenizer, name)

    def _complete(
        self, generations: list[Generation], use_tqdm: bool
    ) -> Generator[Completion, None, None]:
        """Yield the completions in order, each as soon as it and those before it are done."""
        check_type("use_tqdm", use_tqdm, bool)
        total = sum(generation.request.params.max_tokens for generation in generations)
        # An early stop counts as all of its max_tokens, so a count or a rate would mislead.
        layout = "Generating {percentage:3.0f}%|{bar}| {elapsed}"
        with ProgressBar(total=total, bar_format=layout, disable=not use_tqdm) as bar:
            for generation in generations:
                generation.on_progress = bar.update
            with closing(self._dispatcher.run(generations)) as steps:
                yield from (generation.completion() for generation, done in steps if done)

    def _stream(self, generations: list[Generation]) -> Generator[str, None, None]:
        num_sent = 0
        with closing(self._dispatcher.run(generations)) as steps:
            for generation, _ in steps:
                new = generation.pieces[num_sent:]
                num_sent += len(new)
                yield from filter(None, new)


def _start_engine(checkpoint: Checkpoint, config: EngineConfig) -> Engine:
    if config.pipeline_parallel_size > 1:
        with uninterrupted():
            from tinyengine.pipeline.engine import PipelineEngine
            from tinyengine.pipeline.runner import PipelineRunner

        stages = PipelineRunner(checkpoint, config)
        return PipelineEngine(Scheduler(config, stages.num_blocks), stages)
    runner = load_runner(checkpoint, config)
    return Engine(Scheduler(config, runner.num_blocks), runner)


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
