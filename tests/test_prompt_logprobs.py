"""A prompt's scores are transformers', however the prompt is cut up or interrupted."""

import pytest

from tests.helpers import FAMILIES, ids, random_prompts
from tests.test_limits import memory_cap
from tinyengine import SamplingParams
from tinyengine.verification.reference import Reference

PROMPTS = random_prompts(1, 150, 17, 2, 33)
COUNTS = [2, 3, 0, None, 1]
PARAMS = [SamplingParams(max_tokens=30, prompt_logprobs=count) for count in COUNTS]


def assert_scored(folder, output, count):
    if count is None:
        assert output.prompt_logprobs is None
        return
    prompt, (first, *scores) = output.prompt_token_ids, output.prompt_logprobs
    logprobs = Reference(folder, "float64").logits(prompt).log_softmax(-1)[:-1]
    assert first is None
    for token, found, row in zip(prompt[1:], scores, logprobs, strict=True):
        wanted = {i: row[i].item() for i in [token, *row.topk(count).indices.tolist()]}
        assert found == pytest.approx(wanted, abs=2e-3) and list(found) == list(wanted)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float32"},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 16},  # the last chunk of two prompts is one token
        {"max_num_batched_tokens": 7, "async_scheduling": True},
        {"num_speculative_tokens": 2},
        {"max_num_batched_tokens": 9, "pipeline_parallel_size": 2},
    ],
    ids=str,
)
def test_chunks_and_prefix_hits_change_no_score(make_llm, toy, expected, options):
    llm = make_llm(block_size=4, **options)
    for _ in range(2):  # the second time, every prompt is in the prefix cache
        outputs = llm.generate(PROMPTS, PARAMS)
        assert ids(outputs) == expected(toy(), PROMPTS, PARAMS)
        for output, count in zip(outputs, COUNTS, strict=True):
            assert_scored(toy(), output, count)
    llm.generate(PROMPTS[1], max_tokens=1)
    assert llm.stats.cached_tokens == 148  # a scored prompt takes no blocks, but leaves its own


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(make_llm, toy, family):
    assert_scored(toy(family), make_llm(toy(family)).generate(PROMPTS[4], PARAMS[1]), 3)


@pytest.mark.parametrize(("budget", "has_output"), [(2, False), (64, True)])
def test_a_preemption_inside_the_prompt_or_after_it(make_llm, toy, budget, has_output):
    llm = make_llm(block_size=2, num_blocks=18 + 4 * has_output, max_num_batched_tokens=budget)
    scheduler, victims = llm.engine.scheduler, []
    preempt = scheduler._preempt
    scheduler._preempt = lambda request: (victims.append(request.has_output), preempt(request))
    each = [SamplingParams(max_tokens=30), SamplingParams(max_tokens=10, prompt_logprobs=2)]
    assert_scored(toy(), llm.generate(random_prompts(3, 25), each)[1], 2)
    assert victims[0] == has_output


def test_memory_does_not_grow_with_the_prompt_times_the_vocabulary(make_llm, toy):
    llm = make_llm(toy(vocab_size=50_000), dtype="float32")
    llm.generate([1, 2], max_tokens=1, prompt_logprobs=1)
    with memory_cap():  # all the logits of one chunk would take 400 MB
        output = llm.generate(random_prompts(3000)[0], max_tokens=1, prompt_logprobs=1)
    assert len(output.prompt_logprobs) == 3000


def test_more_tokens_than_the_vocabulary_has_are_refused(make_llm):
    with pytest.raises(ValueError, match="prompt_logprobs, for this vocabulary"):
        make_llm().generate([1], prompt_logprobs=201)
    with pytest.raises(ValueError, match="token id of logit_bias"):
        make_llm().generate([1], logit_bias={200: 1})
