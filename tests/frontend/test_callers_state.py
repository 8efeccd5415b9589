"""What else goes on in the caller's process does not reach the engine."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.checkpoints import edit_json
from tests.helpers import ids, random_prompts
from tests.toy_tokenizers import save_text_model, toy_tokenizer
from tinyengine import SamplingParams
from tinyengine.verification.reference import Reference

ROOT = Path(__file__).parents[2]
PROMPTS, PARAMS = random_prompts(19, 3), SamplingParams(max_tokens=20)
TEXT = "The quick brown fox jumps over <s> the lazy dog."


@contextlib.contextmanager
def setting(set_to, value, before):
    set_to(value)
    try:
        yield
    finally:
        set_to(before)


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "default bfloat16": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": lambda: setting(torch.set_default_device, "meta", None),
    "device block": lambda: torch.device("meta"),
    "deterministic": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "inference mode": torch.inference_mode,
    "dispatch mode": lambda: FlopCounterMode(display=False),
}


@pytest.mark.filterwarnings("error:.*start-up check")
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("kernels", ["torch", "auto"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_pytorchs_state(toy, make_llm, expected, family, kernels, state):
    folder, options = (
        toy(family),
        {"dtype": "auto", "kernels": kernels, "attention_backend": kernels},
    )
    options["enable_prefix_caching"] = False
    sampled = SamplingParams(
        temperature=1, top_k=9, top_p=0.9, repetition_penalty=2, logprobs=1, seed=1
    )

    def run(llm):
        return ids(llm.generate(PROMPTS, PARAMS)), llm.generate(PROMPTS, sampled, max_tokens=5)

    wanted = expected(folder, PROMPTS, PARAMS), run(make_llm(folder, **options))[1]
    made_before, random_state = make_llm(folder, **options), torch.get_rng_state()
    with STATES[state]():
        made_inside = make_llm(folder, **options)
        found = [run(made_before), run(made_inside)]
    assert [*found, run(made_before), run(made_inside)] == [wanted] * 4
    assert torch.equal(torch.get_rng_state(), random_state)


def test_autocast_is_the_callers_again_between_the_pieces_of_a_stream(text_model, make_llm):
    with torch.autocast("cpu", torch.bfloat16):
        for _ in make_llm(text_model, dtype="auto").stream("a", max_tokens=20):
            assert torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled()
        assert Reference(text_model).logits([1, 2]).dtype == torch.float32


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), "byte_level")


@pytest.mark.parametrize(
    "options",
    [
        {"truncation": True, "max_length": 8},
        {"padding": "max_length", "max_length": 99},
        {"split_special_tokens": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["generate", "chat"])
def test_another_threads_tokenizer_call(text_model, make_llm, options, method):
    """The other call comes at the worst moment: after transformers has set the encoder up."""
    llm, tokenizer = make_llm(text_model), toy_tokenizer("byte_level")
    llm.tokenizer.pad_token = "</s>"
    prompt, wanted, strikes = TEXT, tokenizer.encode(TEXT), []
    if method == "chat":
        prompt = [{"role": "user", "content": TEXT}]
        wanted = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=False, sanitize_control_tokens=True
        )

    def strike(frame, event, function):
        if event == "c_call" and function.__name__.startswith("encode_batch"):
            strikes.append(threading.Thread(target=llm.tokenizer, args=[TEXT], kwargs=options))
            strikes[-1].start()
            strikes[-1].join()

    sys.setprofile(strike)
    try:
        output = getattr(llm, method)(prompt, max_tokens=1)
    finally:
        sys.setprofile(None)
    assert strikes and output.prompt_token_ids == wanted


def test_truncation_that_was_saved_with_the_tokenizer(tmp_path, make_llm):
    saved = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(save_text_model(tmp_path, "byte_level") / "tokenizer.json", truncation=saved)
    output = make_llm(tmp_path).generate(TEXT, max_tokens=1)
    assert output.prompt_token_ids == toy_tokenizer("byte_level").encode(TEXT)


def test_what_the_caller_changes_on_purpose_still_applies(text_model, make_llm):
    llm, seen = make_llm(text_model), set()
    for change in (
        lambda: None,
        lambda: llm.tokenizer.add_tokens(["quick"]),
        lambda: setattr(llm.tokenizer, "add_eos_token", True),
        lambda: (setattr(llm.tokenizer, "eos_token", "<s>"), llm.tokenizer.update_post_processor()),
    ):
        change()
        prompt = llm.generate(TEXT, max_tokens=1).prompt_token_ids
        assert prompt == llm.tokenizer.encode(TEXT)
        seen.add(tuple(prompt))
    assert len(seen) == 4


CTRL_C_IN_IMPORTS = """
import signal, sys, traceback
import tinyengine

class Striker:
    count = 0
    def find_spec(self, *_):
        self.count += 1
        if self.count % 7 == 0:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Striker())
for tries in range(1, 100):
    try:
        llm = tinyengine.LLM(sys.argv[1], device="cpu", pipeline_parallel_size=int(sys.argv[2]))
        print(llm.chat([{"role": "user", "content": "a"}], max_tokens=20).token_ids)
        break
    except KeyboardInterrupt as error:
        # No module's own code was under way, so none is left half made.
        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        assert "<module>" not in frames[1:], "".join(traceback.format_exception(error))
assert tries > 2
"""


@pytest.mark.parametrize("stages", [1, 2])
def test_ctrl_c_during_the_first_load(text_model, make_llm, stages):
    command = [sys.executable, "-c", CTRL_C_IN_IMPORTS, text_model, str(stages)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    wanted = make_llm(text_model).chat([{"role": "user", "content": "a"}], max_tokens=20).token_ids
    assert (done.returncode, done.stdout) == (0, f"{wanted}\n"), done.stderr
