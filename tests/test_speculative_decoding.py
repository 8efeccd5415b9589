"""Drafts change how many passes it takes, and nothing else."""

from dataclasses import replace

import pytest
import torch

from tests.helpers import SMOLLM, ids, random_prompts
from tinyengine import SamplingParams, output_hash, trace
from tinyengine.scheduler.drafts import NgramProposer
from tinyengine.scheduler.request import Request
from tinyengine.verification.reference import Reference

# With so few tokens, a random model repeats itself by chance: some guesses hold and some do not.
PROMPTS = random_prompts(30, 9, 41, 17, vocab_size=4)
GREEDY = SamplingParams(max_tokens=40)
PROMPT = random_prompts(10)[0]

PARAGRAPH = (
    "The lighthouse stood on a shelf of black rock at the northern end of the island. Every "
    "evening the keeper climbed its ninety steps, trimmed the wick and wound the clockwork that "
    "turned the lens. In winter the supply boat came only once a month, and he learned to make "
    "the flour and the lamp oil last. He kept a record of the weather, of passing ships and of "
    "the birds that struck the glass on foggy nights."
)


@pytest.fixture
def foresee(monkeypatch):
    """foresee(tokens, wrong) makes every guess come true, but at the positions in `wrong`."""

    def plant(tokens, wrong=()):
        def propose(self, token_ids, max_drafts, min_match):
            positions = range(len(token_ids), len(token_ids) + max_drafts)
            return [(tokens[i] + (i in wrong)) % 200 for i in positions]

        monkeypatch.setattr(NgramProposer, "propose", propose)

    return plant


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_same_tokens_as_without_drafts(toy, make_llm, expected, family, window, tight):
    folder = toy(family, vocab_size=4)
    seeded = [replace(GREEDY, temperature=1.5, top_k=3, seed=seed) for seed in range(4)]
    plain = ids(make_llm(folder, mega_step_size=1).generate(PROMPTS, seeded))
    limits = {"num_blocks": 24, "max_num_batched_tokens": 11} if tight else {}
    for params, right in ((GREEDY, expected(folder, PROMPTS, GREEDY)), (seeded, plain)):
        llm = make_llm(
            folder, num_speculative_tokens=3, mega_step_size=window, block_size=4, **limits
        )
        assert ids(llm.generate(PROMPTS, params)) == right
        assert 0 < llm.stats.accepted_tokens < llm.stats.drafted_tokens
        assert (llm.stats.preemptions > 0) == tight
        assert llm.stats.used_blocks == 0


@pytest.mark.parametrize("penalty", [0.7, 3.0])
def test_the_penalty_counts_the_drafts_before_each_position(
    toy, make_llm, expected, foresee, penalty
):
    params = replace(GREEDY, repetition_penalty=penalty)
    [right, unpenalised] = expected(toy(), [PROMPT] * 2, [params, GREEDY])
    foresee(PROMPT + right)
    llm = make_llm(num_speculative_tokens=40)
    assert llm.generate(PROMPT, params).token_ids == right != unpenalised
    assert llm.stats.forward_passes == 2  # the prompt, and one run that holds all the rest


def test_logprobs_inside_a_run(toy, make_llm, expected, foresee):
    [right] = expected(toy(), [PROMPT], GREEDY)
    foresee(PROMPT + right, wrong={14, 15, 30})
    llm = make_llm(num_speculative_tokens=5)
    output = llm.generate(PROMPT, GREEDY, logprobs=2)
    logits = Reference(toy(), "float64").logits(PROMPT + right)[len(PROMPT) - 1 : -1]
    values, tokens = torch.log_softmax(logits, -1).topk(2)
    pairs = zip(tokens.tolist(), values.tolist(), strict=True)
    assert output.logprobs == [pytest.approx(dict(zip(*p, strict=True)), abs=1e-4) for p in pairs]
    assert 20 < llm.stats.accepted_tokens < llm.stats.drafted_tokens


def test_a_stop_token_inside_a_run(toy, make_llm, expected, foresee):
    [right] = expected(toy(), [PROMPT], GREEDY)
    assert right.index(right[3]) == 3
    foresee(PROMPT + right)
    llm = make_llm(num_speculative_tokens=8)
    output = llm.generate(PROMPT, GREEDY, stop_token_ids=[right[3]], logprobs=1)
    assert (output.token_ids, output.finish_reason, len(output.logprobs)) == (right[:4], "stop", 4)
    assert (llm.stats.forward_passes, llm.stats.accepted_tokens) == (2, 3)


def test_drafts_are_cut_to_max_model_len(toy, make_llm, expected, foresee):
    [right] = expected(toy(), [PROMPT], GREEDY)
    foresee(PROMPT + right)
    llm = make_llm(num_speculative_tokens=20, max_model_len=16, num_blocks=1)
    output = llm.generate(PROMPT, GREEDY)
    assert (output.token_ids, output.finish_reason) == (right[:6], "length")
    assert llm.stats.drafted_tokens == llm.stats.accepted_tokens == 4


def test_rejected_drafts_never_enter_the_prefix_cache(toy, make_llm, expected, foresee):
    """Each wrong guess fills whole blocks with its KV. No later prompt may be served from them."""
    [right] = expected(toy(), [PROMPT], GREEDY)
    foresee(PROMPT + right, wrong=range(100))
    llm = make_llm(num_speculative_tokens=6, block_size=2)
    with trace.record(llm) as run:
        llm.generate(PROMPT, GREEDY, stop_token_ids=[right[3]])
    assert llm.stats.drafted_tokens == 18 and llm.stats.accepted_tokens == 0
    # Only the tokens before the newest have their KV: 10, 11, 12 and then 13 of them.
    assert [len(step.after_update.cached_blocks) for step in run.steps] == [5, 5, 6, 6]

    rejected = run.steps[-1].plan.scheduled[0].draft_token_ids
    for prompt in (PROMPT + right[:9], PROMPT + right[:3] + rejected):
        before = llm.stats.cached_tokens
        assert ids(llm.generate([prompt], max_tokens=1)) == expected(
            toy(), [prompt], SamplingParams(max_tokens=1)
        )
        assert llm.stats.cached_tokens - before == 12


@pytest.mark.parametrize("planted", [False, True])
def test_a_missing_rollback_changes_the_hash(toy, make_llm, expected, foresee, planted):
    """Without it, the counter is past the newest token, and the request seems to have no work."""
    [right] = expected(toy(), [PROMPT], GREEDY)
    foresee(PROMPT + right, wrong={16})
    engine = make_llm(num_speculative_tokens=3).engine
    request, update = Request(0, PROMPT, GREEDY), engine.scheduler.update_from_output

    def update_without_rollback(plan, output):
        counter = request.num_computed_tokens
        updates = update(plan, output)
        request.num_computed_tokens = counter
        return updates

    if planted:
        engine.scheduler.update_from_output = update_without_rollback
    engine.scheduler.add_request(request)
    tokens = [token for _ in range(40) for new in engine.step() for token in new.token_ids]
    assert (output_hash([tokens]) != output_hash([right])) == planted
    assert tokens == (right[:7] if planted else right)  # all is well until the first rejection


@pytest.mark.download
def test_smollm_copies_a_paragraph_in_half_the_passes(make_llm):
    llm = make_llm(SMOLLM, dtype="float32", num_speculative_tokens=8)
    messages = [{"role": "user", "content": f"Repeat this paragraph exactly:\n\n{PARAGRAPH}"}]
    output = llm.chat(messages)
    assert output.text.endswith("on foggy nights.")
    assert 2 * llm.stats.forward_passes <= len(output.token_ids)  # without drafts, one pass each
    logits = Reference(SMOLLM).logits(output.prompt_token_ids + output.token_ids[:-1])
    assert output.token_ids == logits[len(output.prompt_token_ids) - 1 :].argmax(-1).tolist()

    # Stop strings are found above the scheduler, which has by then committed the whole run.
    with trace.record(llm) as run:
        cut = llm.chat(messages, stop=" lamp")
    assert cut.text == output.text[: output.text.index(" lamp")]
    assert cut.token_ids == output.token_ids[: len(cut.token_ids)]
    [last_run] = run.steps[-1].output.sampled_token_ids.values()
    assert cut.token_ids[-1] in last_run[:-1] and run.steps[-1].plan.scheduled[0].draft_token_ids
