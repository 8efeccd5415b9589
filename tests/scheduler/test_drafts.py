"""What is guessed, and how much of it gets into a plan. There is no model here."""

import random

import pytest

from tests.scheduler.test_scheduler import add, make_scheduler, step
from tinyengine.scheduler.drafts import NgramProposer

TEXT = [1, 2, 3, 4, 5, 6, 7, 8, 1, 2]  # once 3 is sampled, the drafts are 4, 5, 6, 7, 8


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 1], [2]),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4]),
        (
            [1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 1, 2, 3],
            [4, 5, 6, 7],
        ),  # the longest match, not the latest
        ([1, 2, 3, 4, 1, 2, 3, 5, 6, 7, 8, 1, 2, 3], [5, 6, 7, 8]),  # of equals, the latest
        ([7, 7, 7, 7], [7, 7, 7, 7]),
        ([1, 2, 1, 2, 1], [2, 1, 2, 1]),
    ],
)
def test_guesses(tokens, guess):
    assert NgramProposer().propose(tokens, 4) == guess


def test_an_index_that_grows_agrees_with_a_search():
    rng, tokens, proposer = random.Random(0), [], NgramProposer()
    for _ in range(100):
        tokens += rng.choices(range(6), k=rng.randint(1, 4))
        matches = [
            (n, end)
            for n in (1, 2, 3)
            for end in range(n, len(tokens))
            if tokens[end - n : end] == tokens[-n:]
        ]
        assert proposer.propose(tokens, 1) == ([tokens[max(matches)[1]]] if matches else [])


def plan_after_prefill(prompts, max_tokens=40, **options):
    scheduler = make_scheduler(**{"num_speculative_tokens": 5, "mega_step_size": 16} | options)
    for index, prompt in enumerate(prompts):
        add(scheduler, index, prompt, max_tokens=max_tokens)
    step(scheduler, {index: [3] for index in range(len(prompts))})
    plan = scheduler.schedule()
    assert scheduler.stats.preemptions == 0
    return [entry.draft_token_ids for entry in plan.scheduled], plan.num_steps


def test_drafts_are_cut_to_max_tokens():
    assert plan_after_prefill([TEXT], max_tokens=4) == ([[4, 5]], 1)
    assert plan_after_prefill([TEXT], max_tokens=2) == ([[]], 1)


def test_drafts_are_cut_to_the_free_blocks_and_never_preempt():
    # Each holds 11 tokens in 3 blocks of 4. There is one more block, and the older takes it.
    assert plan_after_prefill([TEXT, TEXT], 10, num_blocks=7) == ([[4, 5, 6, 7, 8], [4]], 1)


def test_requests_share_the_budget():
    drafts, _ = plan_after_prefill([[3] * 3] * 3, max_num_batched_tokens=10)
    assert [len(guess) for guess in drafts] == [5, 2, 0]


def test_a_short_match_is_enough_only_in_a_small_batch():
    one, two = [3, 4, 5], [2, 3, 4, 5, 2]  # how many tokens match, once 3 is sampled
    assert plan_after_prefill([one]) == ([[4]], 1)
    assert plan_after_prefill([one, two]) == ([[], [4, 5]], 1)
    assert plan_after_prefill([two] * 3) == ([[]] * 3, 16)


def test_a_window_is_planned_unless_half_the_requests_have_a_guess():
    novel, guess = [9], [4, 5, 6, 7, 8]
    assert plan_after_prefill([novel]) == ([[]], 16)
    assert plan_after_prefill([TEXT, novel]) == ([guess, []], 1)
    assert plan_after_prefill([TEXT, novel, novel]) == ([[], [], []], 16)
    assert plan_after_prefill([TEXT, novel, novel], mega_step_size=1) == ([guess, [], []], 1)
