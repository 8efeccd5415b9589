"""What a program could count on in the last release, and a faster path could break unnoticed."""

import math
import multiprocessing

import pytest
import torch

from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams, trace
from tinyengine.verification.reference import Reference

PROMPTS, PARAMS = random_prompts(14, 3), SamplingParams(max_tokens=20)


@pytest.fixture
def check(llm, toy, expected):
    """Generate, and compare with transformers. The engine has run before, so it is warm."""

    def generate():
        llm.engine.reset()
        assert ids(llm.generate(PROMPTS, PARAMS)) == expected(toy(), PROMPTS, PARAMS)

    generate()
    return generate


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}], ids=str)
def test_an_execute_of_your_own_gets_every_plan(make_llm, toy, expected, options):
    llm, plans = make_llm(dtype="auto", **options), []
    execute = llm.engine.runner.execute
    llm.engine.runner.execute = lambda plan: plans.append(plan.num_steps) or execute(plan)
    assert ids(llm.generate(PROMPTS, PARAMS)) == expected(toy(), PROMPTS, PARAMS)
    assert plans == [1, 16, 3]


def test_a_trace_sees_every_forward_pass(llm, check):
    with trace.record(llm) as run:
        check()
    check()
    positions = [max(forward.positions) for step in run.steps for forward in step.forwards]
    assert positions == list(range(13, 33))


def test_the_cache_is_indexed_by_layer_block_offset_and_head(llm, toy):
    [prompt] = random_prompts(21)
    with trace.record(llm) as run:
        llm.generate(prompt, max_tokens=1)
    blocks = run.steps[0].after_schedule.requests[0].block_ids
    theirs = Reference(toy()).model(torch.tensor([prompt])).past_key_values.layers[1]
    for position in range(21):
        ours = llm.engine.runner.kv_cache[1, :, blocks[position // 16], position % 16, 1]
        wanted = torch.stack([theirs.keys[0, 1, position], theirs.values[0, 1, position]])
        torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=0)


def splitmix64(x):
    x += 1
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        x = x * factor % 2**64
        x ^= x >> shift
    return x


@pytest.mark.parametrize("dtype", ["auto", "float64"])
@pytest.mark.parametrize("options", [{}, {"top_k": 7}, {"top_p": 0.8}], ids=str)
def test_a_seed_gives_the_same_tokens(make_llm, toy, dtype, options):
    """The noise function and the filters, written out in plain Python."""
    params = SamplingParams(max_tokens=20, temperature=2.5, seed=2**63 - 5, **options)
    tokens = make_llm(dtype=dtype).generate(PROMPTS[0], params).token_ids
    all_logits = Reference(toy(), "float64").logits(PROMPTS[0] + tokens)[13:-1].double()
    for position, (token, logits) in enumerate(zip(tokens, all_logits, strict=True), 14):
        probs, ranked = (logits / 2.5).softmax(-1).sort(descending=True)
        kept = ranked[probs.cumsum(0) - probs < params.top_p][: params.top_k].tolist()
        row = splitmix64(splitmix64(params.seed) + position)
        uniform = {t: (splitmix64(row + t) % 2**52 + 0.5) / 2**52 for t in kept}
        assert token == max(kept, key=lambda t: logits[t] / 2.5 - math.log(-math.log(uniform[t])))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_generate_at_one_thread(llm, check):
    def child():
        torch.set_num_threads(1)
        check()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # so that the parent has a pool of threads, which a fork loses
    try:
        llm.generate(random_prompts(300), max_tokens=2)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
    finally:
        torch.set_num_threads(threads)
    assert process.exitcode == 0
    check()
