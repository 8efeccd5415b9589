import dataclasses
from contextlib import nullcontext

import pytest

from tests.devices import CUDA, need_triton
from tests.helpers import FAMILIES, ids, random_prompts
from tinyengine import SamplingParams, output_hash
from tinyengine.protocol import NO_TOKEN, SCRATCH_BLOCK
from tinyengine.runner import mega_step, model_runner
from tinyengine.runner.observer import Observer

PROMPTS = random_prompts(3, 16, 29, 14, 7, 22, 10, 31)


def on_triton(device):
    """The options for the fused step. Attention is PyTorch's, quicker than interpreting."""
    need_triton(device)
    options = {"kernels": "triton", "attention_backend": "torch", "graph_mode": "off"}
    return options | {"device": device, "dtype": "float32", "num_blocks": 200}


@pytest.mark.parametrize(
    ("block_size", "fused_on"),
    [*((size, None) for size in (1, 4, 7, 16)), (7, "cpu"), pytest.param(7, "cuda", marks=CUDA)],
)
def test_each_delta_equals_a_full_rebuild(make_llm, expected, toy, block_size, fused_on):
    [free_run] = expected(toy(), PROMPTS[:1], SamplingParams(max_tokens=40))
    params = [
        SamplingParams(max_tokens=40, stop_token_ids=[free_run[6]]),
        SamplingParams(max_tokens=21),
        SamplingParams(max_tokens=40),
    ]
    llm = make_llm(block_size=block_size, **on_triton(fused_on) if fused_on else {})
    seen_active = set()

    def checked_window(plan, requests, window, step):
        def checked_step():
            step()
            metadata = window.metadata
            for row, request in enumerate(requests):
                # Rebuilt in plain Python, from the tokens so far and the scheduler's own blocks.
                new = [token for token in window.tokens[:, row].tolist() if token != NO_TOKEN]
                tokens = request.token_ids + new
                ended = new[-1] in request.params.stop_token_ids or len(tokens) == request.max_len
                position = len(tokens) - (2 if ended else 1)
                assert window.active[row] == (not ended)
                assert window.input_ids[row] == tokens[position]
                assert metadata.positions[row] == position
                assert metadata.seq_lens[row] == position + 1
                blocks = llm.engine.scheduler.requests[request.request_id].block_ids
                slots = [block * block_size + i for block in blocks for i in range(block_size)]
                if ended:
                    assert metadata.slot_mapping[row] // block_size == SCRATCH_BLOCK
                elif window.step < plan.num_steps:  # the next plan brings the next block
                    assert metadata.slot_mapping[row] == slots[position]
                seen_active.add(not ended)
            assert metadata.query_start_loc.tolist() == list(range(len(requests) + 1))

        return nullcontext(checked_step)

    llm.engine.observers.append(observer := Observer())
    observer.window = checked_window
    assert ids(llm.generate(PROMPTS[:3], params)) == expected(toy(), PROMPTS[:3], params)
    assert seen_active == {True, False}


@pytest.mark.parametrize("window, calls", [(16, 9), (1, 128)])
def test_scheduler_calls_and_readbacks(make_llm, monkeypatch, window, calls):
    llm, copies, to_host = make_llm(mega_step_size=window), [], model_runner.start_read_back
    monkeypatch.setattr(model_runner, "start_read_back", lambda *t: copies.append(1) or to_host(*t))
    llm.generate(PROMPTS, max_tokens=128)
    assert llm.stats.scheduler_calls == llm.stats.readbacks == len(copies) == calls
    assert (llm.stats.forward_passes, llm.stats.generated_tokens) == (128, 8 * 128)


def test_the_loop_leaves_early_and_counts_wasted_rows(make_llm, expected, toy):
    [free_run] = expected(toy(), PROMPTS[:1], SamplingParams(max_tokens=40))
    assert free_run.index(free_run[6]) == 6
    llm = make_llm()
    params = [SamplingParams(stop_token_ids=[free_run[6]]), SamplingParams(max_tokens=3)]
    llm.generate(PROMPTS[:2], params)
    assert (llm.stats.forward_passes, llm.stats.wasted_tokens) == (7, 4)


BUGS = {
    "slot_mapping += 1": lambda w, old: w.metadata.slot_mapping.copy_(old["slot_mapping"] + 1),
    "frozen positions": lambda w, old: w.metadata.positions.copy_(old["positions"]),
    "frozen seq_lens": lambda w, old: w.metadata.seq_lens.copy_(old["seq_lens"]),
    "token not fed back": lambda w, old: w.input_ids.copy_(old["input_ids"]),
    "none": lambda w, old: None,
}


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize(
    ("family", "fused_on"),
    [*((f, None) for f in FAMILIES), ("llama", "cpu"), pytest.param("llama", "cuda", marks=CUDA)],
)
def test_a_planted_bug_changes_the_hash(
    make_llm, expected, toy, monkeypatch, family, fused_on, bug
):
    llm = make_llm(toy(family), **on_triton(fused_on) if fused_on else {})
    params = SamplingParams(max_tokens=17)
    runner = llm.engine.runner
    runner.kv_cache.zero_()  # so that a slot which was never written reads as numbers

    def buggy_step(window):
        old = dataclasses.asdict(window.metadata) | {"input_ids": window.input_ids.clone()}
        mega_step.decode_step(window, runner._window_logits, runner.model.kernels)
        BUGS[bug](window, old)

    monkeypatch.setattr(runner, "_decode", buggy_step)
    reference = output_hash(expected(toy(family), PROMPTS[:3], params))
    assert (output_hash(llm.generate(PROMPTS[:3], params)) == reference) == (bug == "none")


def test_a_fresh_runner_needs_only_the_plans(make_llm, monkeypatch):
    options = {"block_size": 4, "num_blocks": 24, "max_num_batched_tokens": 16}
    llm, record = make_llm(**options), []
    execute = llm.engine.runner.execute

    def recording(plan):
        record.append((plan, execute(plan)))
        return record[-1][1]

    monkeypatch.setattr(llm.engine.runner, "execute", recording)
    llm.generate(PROMPTS, max_tokens=30, temperature=1.0, repetition_penalty=1.3, logprobs=1)
    assert llm.stats.preemptions > 0
    fresh = make_llm(**options).engine.runner
    for plan, output in record:
        assert fresh.execute(plan).sampled_token_ids == output.sampled_token_ids
    assert any([] in output.sampled_token_ids.values() for _, output in record)  # a partial prompt


@pytest.mark.parametrize("window", [1, 16])
def test_a_runner_follows_the_plan_and_not_its_own_samples(make_llm, toy, expected, window):
    """The scheduler is told of another token than the one that was sampled."""
    llm, forged = make_llm(mega_step_size=window), []
    execute = llm.engine.runner.execute

    def forging(plan):
        output = execute(plan)
        [tokens] = output.sampled_token_ids.values()
        if llm.stats.scheduler_calls == 2:
            forged.append(tokens[-1] ^ 1)
            return dataclasses.replace(output, sampled_token_ids={0: tokens[:-1] + forged})
        return output

    llm.engine.runner.execute = forging
    prompt, params = PROMPTS[0], SamplingParams(max_tokens=9)
    tokens = llm.generate(prompt, max_tokens=1 + window + 9).token_ids
    assert tokens[window] == forged[0]
    assert [tokens[-9:]] == expected(toy(), [prompt + tokens[:-9]], params)
    honest = [*tokens[:window], forged[0] ^ 1]
    assert [tokens[-9:]] != expected(toy(), [prompt + honest], params)
