from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from tests.checkpoints import read_tensors, write_tensors
from tests.helpers import random_prompts
from tinyengine import SamplingParams
from tinyengine.models.toy import save_toy_model
from tinyengine.verification.reference import Reference
from tinyengine.verification.verifier import Verifier

PARAMS = SamplingParams(max_tokens=12)


def test_a_wrong_token_is_named_with_its_margin(make_llm, toy):
    llm, prompts = make_llm(), random_prompts(4, 9)
    outputs, verifier = llm.generate(prompts, PARAMS), Verifier(toy(), prompts, PARAMS, llm.config)
    assert verifier.differences(outputs) == []

    right = outputs[1].token_ids
    best = Reference(toy(), "float64").logits(prompts[1] + right[:5])[-1].topk(2)
    outputs[1] = replace(outputs[1], token_ids=[*right[:5], best.indices[1].item()])
    [found] = verifier.differences(outputs)
    assert (found.request, found.position, found.expected) == (1, 5, right[5])
    assert found.margin == pytest.approx(best.values[0] - best.values[1])
    assert not found.is_near_tie


def test_a_near_tie_excuses_only_the_tokens_that_tie(make_llm, tmp_path):
    weights = load_file(save_toy_model(tmp_path) / "model.safetensors")
    weights["lm_head.weight"][100:] = weights["lm_head.weight"][:100]  # every token has a twin
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    llm, prompts = make_llm(tmp_path), random_prompts(4)
    [output] = llm.generate(prompts, PARAMS)
    verifier = Verifier(tmp_path, prompts, PARAMS, llm.config)
    first = verifier.expected[0][0]
    for tokens, excused in [
        ([(first + 100) % 200], True),
        ([(first + 1) % 200], False),
        ([], False),
    ]:
        [found] = verifier.differences([replace(output, token_ids=tokens)])
        assert found.margin == pytest.approx(0, abs=1e-9)
        assert found.is_near_tie == excused


def test_an_offset_of_all_logits_excuses_nothing_in_half_precision(make_llm, copy_of):
    """GPT-2's logits share one of about -100. Here the last norm's bias adds it."""
    folder, prompts = copy_of("gpt2", weight_std=0.1), random_prompts(9)
    weights = read_tensors(folder)
    weights["transformer.ln_f.weight"][0], weights["transformer.ln_f.bias"][0] = 0, -100
    weights["lm_head.weight"][:, 0] = 1
    write_tensors(folder, weights)
    llm = make_llm(folder, dtype="bfloat16")
    [output] = llm.generate(prompts, PARAMS, logprobs=5)
    exact = Reference(folder, "float64").logits(prompts[0])[-1].log_softmax(-1)
    first = output.logprobs[0]
    assert list(first.values()) == pytest.approx(exact[list(first)].tolist(), abs=0.03)

    verifier = Verifier(folder, prompts, PARAMS, llm.config)
    assert all(found.is_near_tie for found in verifier.differences([output]))
    wrong = next(
        token for token in exact.argsort(descending=True) if exact[token] < exact.max() - 0.3
    )
    [found] = verifier.differences([replace(output, token_ids=[wrong.item()])])
    assert not found.is_near_tie


def test_rounding_by_batch(make_llm, toy):
    folder = toy(weight_std=0.1)  # the usual toy magnifies rounding, as it does any other change
    llm = make_llm(folder, dtype="bfloat16", enable_prefix_caching=False)
    prompts, params = random_prompts(9, 3, 40, 17, 5, 25, 12, 31), SamplingParams(max_tokens=40)
    verifier = Verifier(folder, prompts, params, llm.config)
    found = verifier.differences(llm.generate(prompts, params))
    found += verifier.differences([llm.generate(prompt, params) for prompt in prompts])
    assert found, "half precision should have flipped a token somewhere"
    assert [str(difference) for difference in found if not difference.is_near_tie] == []
