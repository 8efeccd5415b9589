"""Text in, text out."""

import ctypes
import os
import platform
from collections.abc import Generator
from functools import partial
from typing import Any, Self

from tinyengine.config import DEFAULT_MODEL, ENGINE_OPTIONS, EngineConfig, SamplingParams
from tinyengine.engine import Engine
from tinyengine.frontend import calls
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.forks import drop_lost_threads
from tinyengine.frontend.intake import Intake, Params, take_each
from tinyengine.frontend.option_names import check_option_names
from tinyengine.frontend.prompts import PromptEncoder, split_conversations, split_prompts
from tinyengine.interrupts import uninterrupted
from tinyengine.loading.checkpoint import Checkpoint, open_checkpoint
from tinyengine.protocol import Stats
from tinyengine.startup.builder import load_runner, new_scheduler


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
        self.dispatcher = Dispatcher(_start_engine(self.checkpoint, self.config))
        self.intake = Intake(self.encoder, self.checkpoint.eos_token_ids, self.engine)

    def generate(
        self, prompts: Any, params: Params = None, *, use_tqdm: bool = True, **options: Any
    ) -> Any:
        """One prompt, as text or token ids, gives a `Completion`. A batch gives a list of them."""
        items, alone = split_prompts(prompts)
        generations = take_each(self.intake.from_prompt, items, params, options)
        completions = list(calls.complete(self.dispatcher, generations, use_tqdm))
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
        take = partial(
            self.intake.from_chat, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        generations = take_each(take, items, params, options)
        completions = list(calls.complete(self.dispatcher, generations, use_tqdm))
        return completions[0] if alone else completions

    def stream(
        self, prompt: Any, params: SamplingParams | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """Yield pieces of text that join to what `generate` would give."""
        items, alone = split_prompts(prompt)
        if not alone:
            raise TypeError("stream takes one prompt; use generate for a batch")
        self.dispatcher.check_open()  # now, and not at the first piece
        [generation] = take_each(self.intake.from_prompt, items, params, options)
        return calls.stream(self.dispatcher, generation)

    @property
    def engine(self) -> Engine:
        return self.dispatcher.engine

    @property
    def stats(self) -> Stats:
        """A snapshot of the counts since this LLM was made."""
        return self.engine.stats

    def close(self) -> None:
        """Release the weights, the KV cache and any workers."""
        self.dispatcher.close()
        if platform.libc_ver()[0] == "glibc":  # it keeps freed memory until it is asked for it
            ctypes.CDLL(None).malloc_trim(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _start_engine(checkpoint: Checkpoint, config: EngineConfig) -> Engine:
    load: Any = load_runner
    if config.pipeline_parallel_size > 1:
        with uninterrupted():
            from tinyengine.pipeline.runner import PipelineRunner

        load = PipelineRunner  # each of its stages calls load_runner
    runner = load(checkpoint, config)
    return Engine(new_scheduler(config, runner.num_blocks), runner)
