"""Real checkpoints in float32 give transformers' tokens."""

import pytest

from tests.helpers import DISTILGPT2, SMOLLM, ids
from tinyengine import LLM, SamplingParams

pytestmark = pytest.mark.download

PARAMS = SamplingParams(max_tokens=24)
PROMPTS = [
    "Hello",
    "The capital of France is",
    "Größe, 東京 and 🙂 are three things that a tokenizer has to split into bytes, because",
]


@pytest.mark.parametrize("model", [SMOLLM, DISTILGPT2])
def test_plain_prompts_alone_and_in_a_ragged_batch(expected, model):
    with LLM(model, device="cpu", enable_prefix_caching=False) as llm:
        wanted = expected(model, llm.tokenizer(PROMPTS).input_ids, PARAMS, "float32")
        outputs = llm.generate(PROMPTS, PARAMS)
        assert ids(outputs) == wanted
        assert ids(llm.generate(prompt, PARAMS) for prompt in PROMPTS) == wanted
        texts = llm.tokenizer.batch_decode(wanted, skip_special_tokens=True)
        assert [output.text for output in outputs] == texts


def test_chat_alone_and_in_a_ragged_batch(expected):
    chats = [
        [{"role": "user", "content": "What is the capital of France?"}],
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Name a colour."},
            {"role": "assistant", "content": "Blue."},
            {"role": "user", "content": "Now explain at length how rainbows form."},
        ],
    ]
    with LLM(SMOLLM, device="cpu") as llm:
        prompts = llm.tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
        wanted = expected(SMOLLM, prompts, PARAMS, "float32")
        outputs = llm.chat(chats, PARAMS)
        assert ids(outputs) == wanted
        assert ids(llm.chat(chat, PARAMS) for chat in chats) == wanted
    assert (outputs[0].finish_reason, outputs[0].token_ids[-1]) == ("stop", 2)
    assert outputs[0].text.endswith("Paris.")
