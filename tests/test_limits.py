"""Input past a limit is refused without the memory that it would have taken."""

import itertools
import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.toy_tokenizers import save_text_model
from tinyengine import LLM
from tinyengine.config import MAX_STOPS

HEADROOM = 256 * 2**20


@contextmanager
def memory_cap():
    """Let the heap grow by HEADROOM at most."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's RLIMIT_DATA")
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + HEADROOM, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = save_text_model(tmp_path_factory.mktemp("text"), "byte_level")
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1]}))
    return path


def user(content):
    return {"role": "user", "content": content}


REFUSALS = {
    "100 MB of text": (lambda llm: llm.generate("x" * 10**8), "characters.*max_model_len=4096"),
    "100 MB in a message": (lambda llm: llm.chat([user("x" * 10**8)]), "characters"),
    "a million emoji": (lambda llm: llm.generate("😀" * 10**6), "tokens.*max_model_len=4096"),
    "a billion samples": (lambda llm: llm.generate("a", n=10**9), "n must be"),
    "a million messages": (lambda llm: llm.chat([user("")] * 10**6), "max_model_len=4096"),
    "a huge range": (lambda llm: llm.generate(range(10**12)), "max_model_len=4096"),
    "a huge tensor": (lambda llm: llm.generate(torch.tensor(1).expand(10**10)), "max_model_len"),
    "a huge row": (lambda llm: llm.generate(torch.tensor(1).expand(2, 10**10)), "max_model_len"),
    "endless ids": (lambda llm: llm.generate(itertools.count()), "iterator of more than"),
    "endless prompts": (lambda llm: llm.generate(itertools.repeat("a")), "iterator of more than"),
    "endless messages": (lambda llm: llm.chat(itertools.repeat(user("a"))), "iterator of more"),
    "a long stop string": (lambda llm: llm.generate("a", stop="x" * 10**8), "stop string.*1024"),
    "many stop strings": (lambda llm: llm.generate("a", stop=["x"] * 10**7), "stop .*256"),
    "many stop ids": (lambda llm: llm.generate("a", stop_token_ids=range(10**12)), "ids .*256"),
    "logprobs": (lambda llm: llm.generate("a", logprobs=10**9), "logprobs.*1024"),
}


def test_the_cap_is_real():
    with memory_cap(), pytest.raises(MemoryError):
        bytearray(2 * HEADROOM)


@pytest.mark.parametrize("case", REFUSALS)
def test_a_call_past_a_limit(folder, make_llm, case):
    llm, (call, cause) = make_llm(folder), REFUSALS[case]
    before = llm.generate("a", max_tokens=2)
    with memory_cap(), pytest.raises(ValueError, match=cause):
        call(llm)
    assert llm.generate("a", max_tokens=2) == before


def test_a_huge_prompt_never_reaches_the_tokenizer(folder, make_llm, monkeypatch):
    llm = make_llm(folder)
    monkeypatch.setattr(llm.tokenizer, "encode", lambda *_, **__: pytest.fail("it was tokenised"))
    with pytest.raises(ValueError, match="1,000,001 characters, and the limit is 1,000,000"):
        llm.generate("x" * 1_000_001)


@pytest.mark.parametrize(
    ("name", "value"),
    [("num_blocks", 10**11), ("mega_step_size", 10**9), ("max_model_len", 10**9)],
)
def test_an_engine_past_a_limit(toy, name, value):
    folder = toy()
    with memory_cap(), pytest.raises(ValueError, match=name):
        LLM(folder, device="cpu", **{name: value})


def test_end_of_sequence_ids_count_as_stop_ids(folder, make_llm):
    llm = make_llm(folder)
    assert llm.generate("a", stop_token_ids=range(MAX_STOPS)).finish_reason == "stop"
    others = range(2, MAX_STOPS + 2)
    assert llm.generate("a", stop_token_ids=others, ignore_eos=True).finish_reason == "stop"
    with pytest.raises(ValueError, match="EOS tokens.* 256, not 258"):
        llm.generate("a", stop_token_ids=others)


def test_max_tokens_is_cut_to_the_context(make_llm):
    out = make_llm(max_model_len=32, num_blocks=2).generate([1] * 31, max_tokens=2**63 - 1)
    assert (len(out.token_ids), out.finish_reason) == (1, "length")
