"""compile=True gives transformers' tokens, compiles only at start-up, and says when it cannot."""

import shutil

import pytest
import torch

from tinyengine import SamplingParams
from tinyengine.loading.compiled import load_compiled_model
from tinyengine.models.linear import Linear

PROMPTS = [[5, 6, 7], [8], list(range(40))]


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="needs C++")
@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "float32"), ("gpt2", "float64")])
def test_same_tokens_with_no_second_compile(toy, make_llm, expected, monkeypatch, family, dtype):
    llm = make_llm(toy(family), dtype=dtype, compile=True)
    params = [SamplingParams(max_tokens=count) for count in (5, 80, 20)]
    wanted = expected(toy(family), PROMPTS, params)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [output.token_ids for output in llm.generate(PROMPTS, params)] == wanted
        # One token a pass from the first, so nothing may reach the ordinary product.
        monkeypatch.delattr(Linear, "__call__")
        assert llm.generate(PROMPTS[1], params[1]).token_ids == wanted[1]


def test_no_compiler_is_a_clear_error_and_the_default_needs_none(make_llm, monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(config.cpp, "cxx", ("/no/such/compiler",))
    with pytest.raises(OSError, match=r"needs a C\+\+ compiler"):
        make_llm(compile=True)
    assert len(make_llm(dtype="float32").generate([1], max_tokens=3).token_ids) == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"graph_mode": "replay"}, "cannot record"),
        ({"dtype": "bfloat16"}, "float32 or float64"),
        ({"pipeline_parallel_size": 2}, "compile=True"),
    ],
)
def test_combinations_that_are_refused(make_llm, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_llm(compile=True, **options)


def test_a_gpu_is_refused():
    with pytest.raises(ValueError, match="CUDA graphs"):
        load_compiled_model(None, torch.float32, torch.device("cuda"))
