"""On the CPU kernels, nothing about how a request is run changes one bit of its logprobs."""

import dataclasses
import random
from collections import Counter

import pytest
import torch

from tests.helpers import FAMILIES, random_prompts
from tinyengine import SamplingParams
from tinyengine.cli.main import main
from tinyengine.kernels.cpu import matmul as cpu

# Sizes with tails, groups of three heads, and matmuls large enough to be shared among threads.
ODD = {"hidden_size": 132, "num_attention_heads": 6, "vocab_size": 203}
SHAPES = {family: ODD | {"head_dim": 22, "intermediate_size": 150} for family in FAMILIES}
SHAPES["gpt2"] = ODD
ALONE = {"mega_step_size": 1, "enable_prefix_caching": False, "graph_mode": "off"}


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def draw_requests(rng):
    """Some share a prefix, some cross a span of 128 keys, and a few tokens make drafts likely."""
    lengths = rng.randint(100, 127), rng.randint(129, 280), *rng.choices(range(1, 40), k=8)
    prompts = random_prompts(*lengths, seed=rng.random())
    prompts += [prompts[1][: rng.randint(20, 128)] + tail for tail in prompts[2:4]]
    params = [
        SamplingParams(
            max_tokens=rng.randint(1, 40),
            temperature=rng.choice([0, 0, 0.9]),
            top_k=rng.choice([None, 20]),
            top_p=rng.choice([1, 0.8]),
            repetition_penalty=rng.choice([1, 0.5]),
            seed=rng.randrange(100),
            logprobs=rng.choice([0, 3]),
        )
        for _ in prompts
    ]
    return prompts, params


def draw_options(rng):
    block_size = rng.choice([1, 3, 16, 50])
    return {
        "mega_step_size": rng.choice([1, 2, 5, 16]),
        "block_size": block_size,
        "num_blocks": rng.choice([350, 350, 4000]) // block_size,
        "max_num_batched_tokens": rng.choice([13, 70, 2048]),
        "max_num_seqs": rng.choice([3, 128, 128]),
        "num_speculative_tokens": rng.choice([0, 4]),
        "graph_mode": rng.choice(["auto", "off"]),
    }


@pytest.fixture
def check(toy, make_llm):
    """Runs each request alone, and then all of them under each set of options."""

    def run(family, rng, all_options):
        folder, (prompts, params) = toy(family, **SHAPES[family]), draw_requests(rng)
        torch.set_num_threads(1)
        plain, totals = make_llm(folder, dtype="auto", **ALONE), Counter()
        wanted = [plain.generate(*request) for request in zip(prompts, params, strict=True)]
        for options in all_options:
            torch.set_num_threads(rng.randint(1, 3))
            with make_llm(folder, dtype="auto", **options) as llm:
                # A completion's logprobs are floats, and == allows them no difference at all.
                assert llm.generate(prompts, params) == wanted, f"other bits with {options}"
                totals.update(dataclasses.asdict(llm.stats))
        return totals

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_any_schedule_gives_the_same_bits(check, family):
    rng = random.Random(family)
    totals = check(family, rng, [draw_options(rng) for _ in range(12)])
    assert totals["preemptions"] and totals["cached_tokens"] and totals["drafted_tokens"]
    assert totals["accepted_tokens"] or family != "llama"  # not every toy repeats itself


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_stages_give_the_same_bits(check, family):
    rng = random.Random(family)
    check(family, rng, [draw_options(rng) | {"pipeline_parallel_size": 2}])


@pytest.fixture
def batch_dependent_matmul(monkeypatch):
    """As a BLAS library does, it splits the summed axis when there are too few rows to share."""
    real = cpu.matmul

    def matmul(x, weight, bias):
        if len(x) > 1:
            return real(x, weight, bias)
        front = torch.arange(x.shape[1]) < x.shape[1] // 2
        return real(x * front, weight, bias) + real(x * ~front, weight, None)

    monkeypatch.setattr(cpu, "matmul", matmul)


def test_a_sum_whose_order_depends_on_the_batch_fails_that_test(check, batch_dependent_matmul):
    rng = random.Random("llama")
    with pytest.raises(AssertionError, match="other bits"):
        check("llama", rng, [draw_options(rng)])


def verify(toy, capsys, *flags):
    status = main(["verify", "--model", str(toy()), "--device", "cpu", "--max-tokens", "9", *flags])
    out = capsys.readouterr().out
    assert "All 36 tokens are the same in all three." in out
    return status, out.splitlines()[-1]


def test_verify_reports_the_same_bits(toy, capsys):
    status, verdict = verify(toy, capsys)
    assert status == 0 and verdict.startswith("The logprobs are bit-identical")


def test_verify_fails_for_other_bits_only_where_they_are_promised(
    toy, capsys, batch_dependent_matmul
):
    status, verdict = verify(toy, capsys)
    assert status == 1 and verdict.startswith("FAILED: 4 of 4 requests have other logprobs")
    status, verdict = verify(toy, capsys, "--attention-backend", "torch")
    assert status == 0 and verdict.endswith("Only the Numba kernels are batch-invariant.")
