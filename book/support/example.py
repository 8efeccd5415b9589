"""The book's running example: three requests, a toy model, and blocks of four tokens."""

import atexit
import contextlib
import functools
import io
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from support.edits import describe_edits
from support.exercises import Mismatch, expect
from support.tracing import record
from tinyengine import LLM, SamplingParams, output_hash, trace
from tinyengine.config import DEFAULT_MODEL
from tinyengine.loading.checkpoint import open_checkpoint
from tinyengine.models.base import Model
from tinyengine.models.toy import save_toy_model
from tinyengine.startup.builder import open_model
from tinyengine.verification.reference import Reference

PROMPTS = [
    [11, 12, 13, 14, 15, 16],  # A
    [21, 22, 23],  # B
    [31, 32, 33, 34, 35, 36, 37, 38, 39],  # C
]
PARAMS = [
    SamplingParams(max_tokens=17),  # one token from the prompt, then a whole window
    SamplingParams(max_tokens=17, stop_token_ids=[44]),  # its seventh token
    SamplingParams(max_tokens=12),
]

# Windows and prefix caching stay off until a chapter has explained them.
TOY_OPTIONS = {
    "device": "cpu",
    "dtype": "float64",
    "block_size": 4,
    "num_blocks": 19,
    "mega_step_size": 1,
    "enable_prefix_caching": False,
}

Params = SamplingParams | Sequence[SamplingParams]


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Hide download bars and library notices, which differ from one machine to the next."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        yield


@functools.cache
def toy_folder() -> Path:
    """A two-layer Llama with random weights and a vocabulary of 200, saved once per kernel."""
    folder = tempfile.mkdtemp(prefix="tinyengine-toy-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with silence():
        return save_toy_model(folder)


@functools.cache
def real_folder() -> Path:
    """SmolLM2-135M-Instruct's files. The first call downloads them."""
    with silence():
        return open_checkpoint(DEFAULT_MODEL).folder


@functools.cache
def toy_model(dtype: str = "float64", kernels: str = "torch") -> Model:
    """The package's model, for your engine to run until you write your own."""
    with silence():
        return open_model(toy_folder(), "cpu", dtype, kernels)


@functools.cache
def real_model(dtype: str = "float32", kernels: str = "auto") -> Model:
    """SmolLM2, by default on the package's CPU kernels, which a recording sees as ops."""
    with silence():
        return open_model(real_folder(), "cpu", dtype, kernels)


@functools.cache
def real_tokenizer() -> Any:
    with silence():
        return open_checkpoint(DEFAULT_MODEL).load_tokenizer()


def toy_llm(**options: Any) -> LLM:
    """The package's engine, on the toy model."""
    with silence():
        return LLM(toy_folder(), **TOY_OPTIONS | options)


def one_each(prompts: Any, params: Any) -> list[Any]:
    return list(params) if isinstance(params, Sequence) else [params] * len(prompts)


def run_example(
    engine: Any, prompts: Any = PROMPTS, params: Any = PARAMS
) -> tuple[list[list[int]], trace.Run]:
    """Generate with your engine, or an `LLM`. Returns each request's output, and the trace."""
    if isinstance(engine, LLM):
        with trace.record(engine) as run:
            outputs = engine.generate(prompts, params, use_tqdm=False)
        return [output.token_ids for output in outputs], run
    with record(engine) as run:
        return engine.generate(prompts, one_each(prompts, params)), run


@functools.cache
def _reference(real: bool) -> Reference:
    with silence():
        return Reference(DEFAULT_MODEL) if real else Reference(toy_folder(), "float64")


@functools.cache
def _reference_output(prompt: tuple[int, ...], params: SamplingParams, real: bool) -> list[int]:
    with silence():
        return _reference(real).generate(prompt, params)


def reference_tokens(
    prompts: Sequence[Sequence[int]] = PROMPTS, params: Params = PARAMS, real: bool = False
) -> list[list[int]]:
    """What transformers generates for each prompt of token ids, on the toy or the real model."""
    each = [
        p if isinstance(p, SamplingParams) else SamplingParams(**vars(p))
        for p in one_each(prompts, params)
    ]
    return [list(_reference_output(tuple(p), q, real)) for p, q in zip(prompts, each, strict=True)]


def reference_logits(token_ids: Sequence[int], real: bool = False) -> torch.Tensor:
    """[len(token_ids), vocab] transformers' logits after each token."""
    with silence():
        return _reference(real).logits(token_ids)


def expect_reference(tokens: Any, prompts: Any, params: Any, real: bool = False) -> None:
    try:
        expect(tokens, reference_tokens(prompts, params, real), "outputs")
    except Mismatch as error:
        if edits := describe_edits():
            error.add_note(edits)
        raise


def assert_reference(
    outputs: Any, prompts: Any = PROMPTS, params: Params = PARAMS, real: bool = False
) -> None:
    """Raise at the first token that is not transformers'; else print the count and the hash."""
    tokens = [list(getattr(output, "token_ids", output)) for output in outputs]
    expect_reference(tokens, prompts, params, real)
    print(f"All {sum(map(len, tokens))} tokens match transformers. Hash: {output_hash(tokens)}")
