"""Small inputs that have broken other engines. Those of graphs, pipelines, checkpoints and text
are tested beside their own modules."""

import pytest
import torch

from tests.helpers import check_pool, ids, random_prompts
from tinyengine import SamplingParams
from tinyengine.scheduler.request import Request

TWENTY = SamplingParams(max_tokens=20)


@pytest.fixture
def same(expected, toy):
    """same(llm, prompts, params) generates, and asserts that the tokens are transformers'."""

    def check(llm, prompts, params=TWENTY):
        outputs = llm.generate(prompts, params)
        assert ids(outputs) == expected(toy(), prompts, params)
        assert llm.stats.used_blocks == 0
        return outputs

    return check


def submit(llm, request_id, prompt, params=TWENTY):
    request = Request(request_id, prompt, params)
    llm.engine.scheduler.add_request(request)
    return request


def finish(llm):
    while llm.engine.scheduler.requests:
        llm.engine.step()


@pytest.mark.parametrize("stop_at, length, reason", [(3, 3, "stop"), (7, 5, "length")])
def test_stop_inside_a_window(make_llm, same, stop_at, length, reason):
    llm, prompts = make_llm(), random_prompts(6)
    stop = same(llm, prompts)[0].token_ids[stop_at - 1]
    [output] = same(llm, prompts, SamplingParams(max_tokens=5, stop_token_ids=[stop]))
    assert (len(output.token_ids), output.finish_reason) == (length, reason)


@pytest.mark.parametrize("graph_mode", ["off", "replay"])
def test_lookahead_past_the_end(make_llm, expected, toy, graph_mode):
    prompts = random_prompts(60, 3)  # the second keeps the window open after the first has ended
    outputs = make_llm(max_model_len=64, graph_mode=graph_mode).generate(prompts, TWENTY)
    assert ids(outputs) == expected(toy(), prompts, [SamplingParams(max_tokens=4), TWENTY])
    assert outputs[0].finish_reason == "length"


def test_lookahead_past_the_last_learned_position(make_llm, expected, toy):
    folder, prompts = toy("gpt2", max_position_embeddings=64), random_prompts(60, 3)
    assert ids(make_llm(folder).generate(prompts, TWENTY)) == expected(folder, prompts, TWENTY)


def test_logprobs_in_a_window(make_llm):
    windowed, single = (
        make_llm(mega_step_size=size).generate([1, 2, 3], logprobs=2, max_tokens=18).logprobs
        for size in (16, 1)
    )
    assert len(windowed) == 18
    assert windowed == [pytest.approx(entry) for entry in single]


def test_counter_drift(make_llm):
    llm = make_llm()
    request = submit(llm, 0, [1, 2, 3, 4, 5], SamplingParams(max_tokens=50))
    counters = []
    while llm.engine.step()[0].finish_reason is None:
        counters.append((request.num_computed_tokens, request.num_tokens))
    assert counters == [(5, 6), (21, 22), (37, 38), (53, 54)]


def test_features_together(make_llm, same, expected, toy):
    llm, prompts = make_llm(max_num_batched_tokens=16), random_prompts(33, 5)
    same(llm, prompts[:1])
    other = submit(llm, 10, prompts[1])
    llm.engine.step()
    again = submit(llm, 11, prompts[0])
    finish(llm)
    assert [again.token_ids[33:], other.token_ids[5:]] == expected(toy(), prompts, TWENTY)
    assert llm.stats.cached_tokens == 32


def test_wide_batch(make_llm, same):
    llm = make_llm(
        max_num_seqs=512,
        block_size=1,
        num_blocks=40_000,
        max_num_batched_tokens=40_000,
        enable_prefix_caching=False,
    )
    same(llm, random_prompts(70, 33, 2, 51) * 128, SamplingParams(max_tokens=6))
    assert llm.stats.scheduler_calls == 2


@pytest.mark.parametrize("in_flight", [False, True])
def test_abort(make_llm, expected, toy, in_flight):
    llm, prompts, params = make_llm(), random_prompts(9, 20), SamplingParams(max_tokens=50)
    scheduler, runner = llm.engine.scheduler, llm.engine.runner
    submit(llm, 0, prompts[0], params)
    other = submit(llm, 1, prompts[1], params)
    llm.engine.step()
    llm.engine.step()
    plan = scheduler.schedule() if in_flight else None
    scheduler.abort(0)
    if plan:
        scheduler.update_from_output(plan, runner.execute(plan))
    check_pool(scheduler.pool, [other])
    finish(llm)
    assert [other.token_ids[20:]] == expected(toy(), prompts[1:], params)
    check_pool(scheduler.pool, [])


def test_thrashing(make_llm, same):
    llm = make_llm(num_blocks=8, max_num_batched_tokens=16)
    same(llm, random_prompts(80, 80), SamplingParams(max_tokens=32))
    assert (llm.stats.preemptions, llm.stats.forward_passes) == (0, 2 * (5 + 31))


def test_fully_cached_prompt(make_llm, same):
    llm = make_llm()
    same(llm, random_prompts(16))
    same(llm, random_prompts(16))


def test_stale_cache_hit(make_llm, same):
    llm, (cached, filler) = make_llm(num_blocks=6), random_prompts(40, 76)
    same(llm, [cached])
    same(llm, [filler, cached])
    assert llm.stats.cached_tokens == 0


def test_nan_in_unused_slots(make_llm, same):
    llm = make_llm(max_num_batched_tokens=8)
    llm.engine.runner.kv_cache.fill_(torch.nan)
    same(llm, random_prompts(13, 2, 40))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("temperature", [2e-4, 1e-4, 1e-300])  # only the first is really sampled
def test_tiny_temperature(make_llm, toy, dtype, temperature):
    """Logits over 13 overflow float16 when they are divided by it. Only a tie may go either way."""
    llm, options = make_llm(toy(weight_std=1), dtype=dtype), {"logprobs": 1, "seed": 0}
    for output in llm.generate(random_prompts(5, 9), TWENTY, temperature=temperature, **options):
        assert len(output.token_ids) == 20
        for token, logprobs in zip(output.token_ids, output.logprobs, strict=True):
            assert logprobs[token] > max(logprobs.values()) - 0.005


@pytest.mark.parametrize("top_p", [1e-9, 1e-300])
def test_tiny_top_p(make_llm, expected, toy, top_p):
    prompts = random_prompts(5, 9)
    outputs = make_llm().generate(prompts, TWENTY, temperature=5, top_p=top_p)
    assert ids(outputs) == expected(toy(), prompts, TWENTY)


def test_mixed_sampling(make_llm, expected, toy):
    prompts = random_prompts(5, 9, 12, 12, 3)
    prompts[3] = prompts[2]
    params = [
        SamplingParams(max_tokens=20, temperature=1, seed=1),
        SamplingParams(max_tokens=20, temperature=1, seed=2, top_k=4),
        SamplingParams(max_tokens=20, temperature=2),
        SamplingParams(max_tokens=20, temperature=2),
        TWENTY,
    ]
    tokens, alone = ids(make_llm().generate(prompts, params)), make_llm(mega_step_size=1)
    assert tokens[:2] == [alone.generate(prompts[i], params[i]).token_ids for i in range(2)]
    assert tokens[2] != tokens[3]  # each unseeded request draws a seed of its own
    assert tokens[4:] == expected(toy(), prompts[4:], TWENTY)


def test_partly_cached_prompt(make_llm, same):
    llm, [prompt] = make_llm(max_num_batched_tokens=16), random_prompts(40)
    same(llm, [prompt[:32] + [0]])
    before = llm.stats
    same(llm, [prompt])
    assert llm.stats.cached_tokens == 32
    assert llm.stats.forward_passes - before.forward_passes == 20  # the other 8 in one pass


def test_second_turn(make_llm, same):
    llm, (prompt, more) = make_llm(), random_prompts(12, 5)
    [first] = same(llm, [prompt], SamplingParams(max_tokens=4))
    same(llm, [prompt + first.token_ids + more])
    assert llm.stats.cached_tokens == 0  # the sixteenth token never had its KV written
