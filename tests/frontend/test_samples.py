"""`n`: several samples of one prompt, which is computed once."""

from dataclasses import replace

import pytest

from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams, output_hash

PROMPTS = random_prompts(50, 35, 3)
FOUR = SamplingParams(n=4, max_tokens=12, temperature=1.5, seed=7)


@pytest.mark.parametrize(
    "options",
    [{}, {"async_scheduling": True}, {"max_num_batched_tokens": 9}, {"max_num_seqs": 1}],
    ids=str,
)
def test_samples_differ_repeat_and_share_their_prompt(make_llm, options):
    llm = make_llm(**options)
    results = llm.generate(PROMPTS, FOUR)
    assert llm.stats.cached_tokens == 3 * (48 + 32)
    assert llm.stats.used_blocks == 0
    assert len({tuple(one.token_ids) for samples in results for one in samples}) == 12
    plain = make_llm(enable_prefix_caching=False)
    assert [plain.generate(prompt, FOUR) for prompt in PROMPTS] == results
    assert [samples[0] for samples in results] == plain.generate(PROMPTS, FOUR, n=1)
    assert output_hash(results) == output_hash([one for samples in results for one in samples])


def test_the_other_samples_run_before_later_prompts_push_theirs_out_of_the_cache(make_llm):
    llm = make_llm(num_blocks=8, max_num_seqs=1)
    llm.generate(random_prompts(*[50] * 10), FOUR, max_tokens=1)
    assert llm.stats.cached_tokens == 10 * 3 * 48


def test_neighbouring_seeds_share_no_sample_and_no_seed_gives_fresh_ones(make_llm):
    each = [replace(FOUR, seed=seed) for seed in (1, 2, None, None)]
    results = make_llm().generate([PROMPTS[0]] * 4, each)
    assert len({tuple(tokens) for samples in results for tokens in ids(samples)}) == 16


def test_n_can_differ_within_a_batch(make_llm):
    one, two = make_llm().generate(PROMPTS[:2], [replace(FOUR, n=1), replace(FOUR, n=2)])
    assert (len(one.token_ids), len(two)) == (12, 2)


def test_the_prompt_is_scored_once_for_all(make_llm):
    llm = make_llm()
    samples = llm.generate(PROMPTS[0], FOUR, prompt_logprobs=1)
    assert llm.stats.cached_tokens == 3 * 48
    alone = llm.generate(PROMPTS[0], prompt_logprobs=1).prompt_logprobs
    assert [one.prompt_logprobs for one in samples] == [alone] * 4


def test_greedy_samples_are_all_the_same_and_say_so(make_llm):
    with pytest.warns(UserWarning, match="temperature 0"):
        first, second = make_llm().generate([1], n=2)
    assert first == second


@pytest.mark.parametrize("num_plans", [0, 1, 2, 3])
def test_a_failed_step_leaves_no_sample_behind(make_llm, num_plans):
    llm = make_llm(max_num_batched_tokens=30, mega_step_size=2)
    execute, left = llm.engine.runner.execute, iter(range(num_plans, -99, -1))
    llm.engine.runner.execute = lambda plan: execute(plan) if next(left) else 1 / 0
    with pytest.raises(ZeroDivisionError):
        llm.generate(PROMPTS[0], FOUR)
    assert not llm.frontend._dispatcher._live and not llm.engine.scheduler.requests
    assert llm.generate(PROMPTS[0], FOUR) == make_llm().generate(PROMPTS[0], FOUR)
