"""The options, frozen and checked when they are made."""

import numbers
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Past these, a slip of the keyboard would cost minutes or gigabytes before it showed.
MAX_WINDOW = 1024
MAX_LOGPROBS = 1024
MAX_STOPS = 256  # stop strings, and stop token ids, per request
MAX_STOP_CHARS = 1024
MAX_SEED = 2**63 - 1

CHOICES = {
    "dtype": ("auto", "float16", "bfloat16", "float32", "float64"),
    "kernels": ("auto", "torch", "numba"),
    "attention_backend": ("auto", "torch", "numba", "triton", "flashinfer"),
    "graph_mode": ("auto", "off", "cuda", "replay"),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request picks its tokens, and when it ends."""

    max_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None  # None keeps every token, and so do vLLM's 0 and -1
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()  # one string, or several
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None

    def __post_init__(self) -> None:
        _check_field(self, "max_tokens", int, 1)
        _check_field(self, "temperature", float, 0, 1e6)
        _check_field(self, "top_k", int, -1, optional=True)
        _check_field(self, "top_p", float, 0, 1)
        if self.top_p == 0:
            raise ValueError("top_p must be above 0; use temperature=0 for greedy decoding")
        _check_field(self, "repetition_penalty", float, 1e-6, 1e6)
        _check_field(self, "seed", int, 0, MAX_SEED, optional=True)
        _check_field(self, "logprobs", int, 0, MAX_LOGPROBS, optional=True)
        check_type("ignore_eos", self.ignore_eos, bool)

        stop = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        for string in stop:
            check_type("each stop string", string, str)
            check_number("the length of a stop string", len(string), int, 1, MAX_STOP_CHARS)
        ids = _as_tuple("stop_token_ids", self.stop_token_ids)
        ids = tuple(check_number("each of stop_token_ids", token, int, 0) for token in ids)
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", ids)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The engine options. What is "auto" or None is settled when the model is loaded."""

    device: str = "auto"
    dtype: str = "auto"
    mega_step_size: int = 16
    block_size: int = 16
    num_blocks: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    enable_prefix_caching: bool = True
    kernels: str = "auto"
    attention_backend: str = "auto"
    graph_mode: str = "auto"
    compile: bool = False  # it changes nothing, since compiled kernels are the default
    num_speculative_tokens: int = 0
    pipeline_parallel_size: int = 1

    def __post_init__(self) -> None:
        for name in ("device", "dtype"):
            value = getattr(self, name)
            if type(value).__module__ == "torch":  # a torch.device or a torch.dtype
                object.__setattr__(self, name, str(value).removeprefix("torch."))
        check_type("device", self.device, str)
        if not re.fullmatch(r"auto|cpu|cuda(:[1-9]?[0-9])?", self.device):
            raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            check_type(name, value, str)
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        _check_field(self, "mega_step_size", int, 1, MAX_WINDOW)
        _check_field(self, "block_size", int, 1, 2**16)
        _check_field(self, "num_blocks", int, 1, optional=True)
        _check_field(self, "max_num_seqs", int, 1, 2**14)
        _check_field(self, "max_num_batched_tokens", int, 1, optional=True)
        _check_field(self, "max_model_len", int, 2, optional=True)
        _check_field(self, "num_speculative_tokens", int, 0, MAX_WINDOW)
        _check_field(self, "pipeline_parallel_size", int, 1)
        check_type("enable_prefix_caching", self.enable_prefix_caching, bool)
        check_type("compile", self.compile, bool)

    @property
    def token_budget(self) -> int:
        """Tokens per plan. A pipeline's default is small, as its stages overlap chunk by chunk."""
        return self.max_num_batched_tokens or (2048 if self.pipeline_parallel_size == 1 else 256)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)


ENGINE_OPTIONS = tuple(field.name for field in fields(EngineConfig))
SAMPLING_OPTIONS = tuple(field.name for field in fields(SamplingParams))


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {reprlib.repr(value)}")


def check_number(name: str, value: Any, kind: type, low: float, high: float = 2**63 - 1) -> Any:
    """Return `value` as a plain `kind` (int or float), if it is one and lies in the range."""
    wanted, noun = (numbers.Integral, "an integer") if kind is int else (numbers.Real, "a number")
    if isinstance(value, bool) or not isinstance(value, wanted):
        raise TypeError(f"{name} must be {noun}, not {type(value).__name__}")
    number: Any = value
    if not low <= number <= high:  # NaN fails this too
        bound = f"at least {low}" if number < low else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bound}, not {reprlib.repr(value)}")
    return kind(value)


def _check_field(
    options: object, name: str, kind: type, *bounds: float, optional: bool = False
) -> None:
    value = getattr(options, name)
    if value is not None or not optional:
        object.__setattr__(options, name, check_number(name, value, kind, *bounds))


def _as_tuple(name: str, values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    is_flat = hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1
    if not is_flat or isinstance(values, str | bytes | Mapping):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    check_number(f"the number of entries in {name}", len(values), int, 0, MAX_STOPS)
    return tuple(values.tolist() if hasattr(values, "tolist") else values)
