"""Text in, text out."""

import asyncio
import ctypes
import os
import platform
from functools import partial
from typing import Any, Self

from tinyengine.config import DEFAULT_MODEL, ENGINE_OPTIONS, EngineConfig, SamplingParams
from tinyengine.engine import Engine
from tinyengine.forks import drop_lost_threads
from tinyengine.frontend import calls
from tinyengine.frontend.async_calls import AsyncCalls, AsyncStream
from tinyengine.frontend.chat import CHAT_OPTIONS, ChatOptions
from tinyengine.frontend.dispatcher import Dispatcher
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.intake import Intake, Params, take_each
from tinyengine.frontend.option_names import check_option_names
from tinyengine.frontend.prompts import (
    PromptEncoder,
    is_conversation,
    split_conversations,
    split_prompts,
)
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
        self.dispatcher = Dispatcher(_start_engine(self.checkpoint, self.config))
        if self.config.max_model_len is None and self.config.num_blocks is None:
            # Both were left to us, so they must agree: the context ends where the KV cache does.
            pool_tokens = self.engine.scheduler.num_blocks * self.config.block_size
            self.max_model_len = min(self.max_model_len, pool_tokens)
        vocab_size = self.checkpoint.config.vocab_size
        self.encoder = PromptEncoder(self.tokenizer, vocab_size, self.max_model_len)
        self.intake = Intake(self.encoder, self.checkpoint.eos_token_ids, self.engine)
        self.async_calls = AsyncCalls(self.dispatcher)

    def generate(
        self, prompts: Any, params: Params = None, *, use_tqdm: bool = True, **options: Any
    ) -> Any:
        """One prompt, as text or token ids, gives a `Completion`. A batch gives a list of them."""
        generations, alone = self._take_prompts(prompts, params, options)
        results = calls.complete(self.dispatcher, generations, use_tqdm)
        return results[0] if alone else results

    def chat(
        self,
        messages: Any,
        params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        continue_final_message: bool | None = None,
        sanitize_control_tokens: bool = True,
        **options: Any,
    ) -> Any:
        """Like `generate`, for a list of {"role": ..., "content": ...} or a batch of such lists."""
        chat = ChatOptions(
            tools, chat_template_kwargs, continue_final_message, sanitize_control_tokens
        )
        generations, alone = self._take_chats(messages, params, options, chat)
        results = calls.complete(self.dispatcher, generations, use_tqdm)
        return results[0] if alone else results

    def stream(
        self,
        prompt: Any,
        params: SamplingParams | None = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> calls.Stream:
        """For one prompt or conversation, yield pieces of text that join to the completion's."""
        return calls.Stream(self.dispatcher, self._take_one(prompt, params, options), use_tqdm)

    async def agenerate(
        self, prompts: Any, params: Params = None, *, use_tqdm: bool = False, **options: Any
    ) -> Any:
        """`generate`, for asyncio. Cancelling it aborts its requests."""
        generations, alone = await asyncio.to_thread(self._take_prompts, prompts, params, options)
        results = await self.async_calls.complete(generations, use_tqdm)
        return results[0] if alone else results

    async def achat(
        self,
        messages: Any,
        params: Params = None,
        *,
        use_tqdm: bool = False,
        tools: Any = None,
        chat_template_kwargs: Any = None,
        continue_final_message: bool | None = None,
        sanitize_control_tokens: bool = True,
        **options: Any,
    ) -> Any:
        """`chat`, for asyncio."""
        chat = ChatOptions(
            tools, chat_template_kwargs, continue_final_message, sanitize_control_tokens
        )
        generations, alone = await asyncio.to_thread(
            self._take_chats, messages, params, options, chat
        )
        results = await self.async_calls.complete(generations, use_tqdm)
        return results[0] if alone else results

    def astream(
        self, prompt: Any, params: SamplingParams | None = None, **options: Any
    ) -> AsyncStream:
        """`stream`, for `async for`."""
        return AsyncStream(self.async_calls, partial(self._take_one, prompt, params, options))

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

    def _take_prompts(
        self, prompts: Any, params: Params, options: dict[str, Any]
    ) -> tuple[list[Generation], bool]:
        """The generations, and whether the caller gave one prompt alone and not a batch."""
        items, alone = split_prompts(prompts)
        return take_each(self.intake.from_prompt, items, params, options), alone

    def _take_chats(
        self, messages: Any, params: Params, options: dict[str, Any], chat: ChatOptions
    ) -> tuple[list[Generation], bool]:
        items, alone = split_conversations(messages)
        take = partial(self.intake.from_chat, options=chat)
        return take_each(take, items, params, options), alone

    def _take_one(self, prompt: Any, params: Params, options: dict[str, Any]) -> Generation:
        self.dispatcher.check_open()  # now, and not at the first piece
        if is_conversation(prompt):
            chat = ChatOptions(
                **{name: options.pop(name) for name in CHAT_OPTIONS if name in options}
            )
            generations, alone = self._take_chats(prompt, params, options, chat)
        else:
            generations, alone = self._take_prompts(prompt, params, options)
        if not alone or generations[0].followers:
            kind = ValueError if alone else TypeError
            raise kind("stream takes one prompt, with n=1; use generate for a batch or samples")
        return generations[0]


def _start_engine(checkpoint: Checkpoint, config: EngineConfig) -> Engine:
    load: Any = load_runner
    if config.pipeline_parallel_size > 1:
        with uninterrupted():
            from tinyengine.pipeline.runner import PipelineRunner

        load = PipelineRunner  # each of its stages calls load_runner
    runner = load(checkpoint, config)
    return Engine(new_scheduler(config, runner.num_blocks), runner)
