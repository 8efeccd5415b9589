"""The whole engine against transformers, on toy models in float64."""

import functools

import pytest

from tests.helpers import FAMILIES, ids, random_prompts
from tinyengine import LLM, SamplingParams

# The last two share 29 tokens with the second, so they can hit the prefix cache.
PROMPTS = random_prompts(1, 37, 16, 5, 15)
PROMPTS += [PROMPTS[1][:29] + tail for tail in random_prompts(4, 9, seed=1)]
LIMITS = [40, 33, 17, 1, 35, 18, 21]
GREEDY = [SamplingParams(max_tokens=n) for n in LIMITS]
SEEDED = [
    SamplingParams(
        max_tokens=n,
        temperature=0.7 + 0.2 * i,
        seed=i,
        top_k=[None, 20, 3][i % 3],
        top_p=[0.9, 1.0][i % 2],
        repetition_penalty=[1.0, 1.0, 1.4, 0.8][i % 4],
        min_p=[0.1, 0, 0][i % 3],
        frequency_penalty=[0, 0.5, 0][i % 3],
        presence_penalty=[0, 0, -1][i % 3],
        logit_bias={7: 5} if i == 4 else None,
    )
    for i, n in enumerate(LIMITS)
]


@functools.cache
def seeded_one_at_a_time(folder):
    plain = {"mega_step_size": 1, "max_num_seqs": 1, "enable_prefix_caching": False}
    with LLM(folder, device="cpu", dtype="float64", **plain) as llm:
        return ids(llm.generate(PROMPTS, SEEDED))


# Windows and blocks meet in the scheduler and the metadata, which are the same for every family.
SHAPES = [("llama", window, size) for window in (1, 2, 5, 16, 32) for size in (1, 4, 7, 16)]
SHAPES += [(family, 16, 7) for family in FAMILIES if family != "llama"]


@pytest.mark.parametrize(("family", "window", "block_size"), SHAPES)
def test_scheduling_never_changes_the_answer(toy, make_llm, expected, family, window, block_size):
    folder = toy(family)
    greedy = expected(folder, PROMPTS, GREEDY)
    seeded = seeded_one_at_a_time(folder)
    assert seeded != greedy

    shape = {"mega_step_size": window, "block_size": block_size}
    roomy = make_llm(folder, **shape)
    tight = make_llm(folder, **shape, num_blocks=80 // block_size, max_num_batched_tokens=11)
    for llm in (roomy, tight):
        assert ids(llm.generate(PROMPTS, GREEDY)) == greedy
        assert ids(llm.generate(PROMPTS, SEEDED)) == seeded
        assert llm.stats.cached_tokens > 0
        assert llm.stats.used_blocks == 0
    assert roomy.stats.preemptions == 0 < tight.stats.preemptions
