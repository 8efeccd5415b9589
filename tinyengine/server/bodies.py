"""The two kinds of request, as OpenAI's schema has them, and the engine's requests for each."""

from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tinyengine.config import MAX_INT, SAMPLING_OPTIONS, SamplingParams
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.intake import Intake, take_each
from tinyengine.frontend.prompts import split_prompts
from tinyengine.server.errors import ApiError

MAX_N = 128
MAX_TOP_LOGPROBS = 20
MAX_ECHOED_LOGPROBS = 2**20  # each takes some 100 bytes, and `n` multiplies them for no work

# These go to `SamplingParams` as they are, and are checked there.
PASSED_ON = {*SAMPLING_OPTIONS} - {"n", "max_tokens", "seed", "logprobs", "prompt_logprobs"}
# These cannot change the answer.
IGNORED = {
    *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("parallel_tool_calls", "request_id"),
}
# We lack these, but clients send them with values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "min_tokens": [0],
    "use_beam_search": [False],
    "skip_special_tokens": [True],
    "add_generation_prompt": [True],
    "echo": [False],
}


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_N)
    seed: int | None = Field(None, ge=-(2**63), le=2**64)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, fields: Any) -> Any:
        is_object = isinstance(fields, dict)
        return {k: v for k, v in fields.items() if v is not None} if is_object else fields

    def num_choices(self) -> int:
        return self.n

    def take(self, intake: Intake) -> list[Generation]:
        raise NotImplementedError

    def _params(self, **own: Any) -> SamplingParams:
        options: dict[str, Any] = {"temperature": 1.0, "n": self.n}
        for name, value in (self.model_extra or {}).items():
            if name in PASSED_ON:
                options[name] = value
            elif name not in IGNORED and value not in NEUTRAL.get(name, []):
                raise ApiError(400, f"{name[:80]!r} is not supported", name[:80], "unsupported")
        if options.get("top_p") == 0:  # only the likeliest token is left
            options["top_p"] = 1e-30
        seed = None if self.seed is None else self.seed % 2**63
        return SamplingParams(**options, **own, seed=seed)


class CompletionBody(Body):
    prompt: Any
    max_tokens: int = Field(16, ge=0, le=MAX_INT)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    def num_choices(self) -> int:
        is_batch = isinstance(self.prompt, list) and self.prompt and type(self.prompt[0]) is not int
        return self.n * (len(self.prompt) if is_batch else 1)

    def prompts(self) -> list[Any]:
        return split_prompts(self.prompt)[0]

    def take(self, intake: Intake) -> list[Generation]:
        if self.prompt == []:
            raise ApiError(400, "prompt is empty", "prompt")
        params = self._params(
            max_tokens=max(1, self.max_tokens),  # the last pass over a prompt gives a token anyway
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        generations = take_each(intake.from_prompt, self.prompts(), params, {})
        if params.prompt_logprobs is not None:
            num_tokens = self.n * sum(len(generation.prompt) for generation in generations)
            if (count := num_tokens * (1 + params.prompt_logprobs)) > MAX_ECHOED_LOGPROBS:
                message = f"echo would give {count} logprobs; the limit is {MAX_ECHOED_LOGPROBS}"
                raise ApiError(400, message, "echo")
        return generations


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(fail_fast=True)  # or each bad item would get an error
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_INT)
    max_tokens: int | None = Field(None, ge=1, le=MAX_INT)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    chat_template_kwargs: dict[str, Any] | None = None

    def take(self, intake: Intake) -> list[Generation]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        limit = self.max_completion_tokens or self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        params = self._params(max_tokens=limit or MAX_INT, logprobs=logprobs)
        # "developer" is OpenAI's newer name for a role that open models know as "system".
        system = {"role": "system"}
        messages = [m | system if m.get("role") == "developer" else m for m in self.messages]
        variables = self.chat_template_kwargs
        take = partial(intake.from_chat, chat_template_kwargs=variables, within_pool=not limit)
        return take_each(take, [messages], params, {})
