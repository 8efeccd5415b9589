"""A program that uses every member on the API page of the last release, in the page's order."""

from dataclasses import asdict

import pytest
import torch

import tinyengine
from tests.helpers import random_prompts
from tests.toy_tokenizers import save_text_model
from tinyengine import LLM, SamplingParams, trace
from tinyengine.attention.metadata import AttentionMetadata, advance_metadata, build_metadata
from tinyengine.engine import Engine
from tinyengine.protocol import (
    SCRATCH_BLOCK,
    ModelRunnerOutput,
    NewRequest,
    ScheduledRequest,
    SchedulerOutput,
)
from tinyengine.scheduler.request import Request, RequestUpdate
from tinyengine.scheduler.scheduler import Scheduler

PROMPTS, PARAMS = random_prompts(6, 3), SamplingParams(max_tokens=5)
ENGINE_DEFAULTS = {
    "device": "auto",
    "dtype": "auto",
    "mega_step_size": 16,
    "block_size": 16,
    "num_blocks": None,
    "max_num_seqs": 128,
    "max_num_batched_tokens": None,
    "max_model_len": None,
    "enable_prefix_caching": True,
    "attention_backend": "auto",
    "graph_mode": "auto",
    "num_speculative_tokens": 0,
    "pipeline_parallel_size": 1,
}
SAMPLING_DEFAULTS = {
    "max_tokens": 128,
    "temperature": 0.0,
    "top_k": None,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "seed": None,
    "stop": (),
    "stop_token_ids": (),
    "ignore_eos": False,
    "logprobs": None,
}


@pytest.fixture
def wanted(toy, expected):
    return expected(toy(), PROMPTS, PARAMS)


def has_fields(record, names):
    return set(names.split()) <= vars(record).keys()


def test_functions(toy, wanted):
    options = {"device": "cpu", "max_tokens": 5, "use_tqdm": False}
    outputs = tinyengine.generate(PROMPTS, model=toy(), **options)
    tinyengine.release()
    assert tinyengine.output_hash(outputs) == tinyengine.output_hash(wanted)


def test_llm_options_completion_and_stats(tmp_path, expected):
    assert SamplingParams(**SAMPLING_DEFAULTS) == SamplingParams()
    with LLM(model=save_text_model(tmp_path, "byte_level"), **ENGINE_DEFAULTS) as llm:
        assert ENGINE_DEFAULTS.items() <= asdict(llm.engine.scheduler.config).items()
        output = llm.generate(prompts="one", params=PARAMS, use_tqdm=False, logprobs=1)
        assert output.prompt_token_ids == llm.tokenizer("one").input_ids
        assert [output.token_ids] == expected(tmp_path, [output.prompt_token_ids], PARAMS)
        assert [next(iter(step)) for step in output.logprobs] == output.token_ids
        assert output.finish_reason == "length"
        stats = llm.stats
        assert (stats.scheduler_calls, stats.forward_passes, stats.readbacks) == (2, 5, 2)
        assert (stats.generated_tokens, stats.wasted_tokens, stats.cached_tokens) == (5, 0, 0)
        assert (stats.preemptions, stats.drafted_tokens, stats.accepted_tokens) == (0, 0, 0)
        assert stats.used_blocks == 0
        assert "".join(llm.stream(prompt="one", params=PARAMS)) == output.text == str(output)
        llm.tokenizer.chat_template = "{{ messages[0].content }}"
        chat = llm.chat(messages=[{"role": "user", "content": "one"}], params=PARAMS)
        assert [chat.token_ids] == expected(tmp_path, [chat.prompt_token_ids], PARAMS)
    llm.close()


def test_traces_and_figures(llm):
    viz = pytest.importorskip("tinyengine.viz")
    with trace.record(llm) as run:
        llm.generate(PROMPTS, PARAMS)
    step = run.steps[1]
    assert has_fields(run, "block_size num_blocks steps events names")
    assert has_fields(step, "plan output forwards before_schedule after_schedule before_update")
    assert has_fields(step.after_update, "requests free_blocks cached_blocks")
    request = step.after_update.requests[0]
    assert has_fields(request, "token_ids num_prompt_tokens num_computed_tokens block_ids status")
    assert has_fields(step.forwards[0], "request_ids input_ids positions slot_mapping seq_lens")
    assert has_fields(step.forwards[0], "query_start_loc block_table active sampled after")

    @viz.picture
    def own(size):
        from matplotlib.figure import Figure

        return Figure(figsize=(size, size)), "nothing"

    for picture in (
        viz.step_grid(run=run, title="Title"),
        viz.token_tape(run=run, step=1, moment="before_update"),
        viz.pool_map(run=run, step=1, moment="before_schedule"),
        viz.flat_batch(run=run, step=0, token=1),
        viz.window_step(run=run, number=2, step=1),
        own(1),
    ):
        assert isinstance(picture, viz.Picture) and picture.png[1:4] == b"PNG" and picture.alt
    assert isinstance(viz.window_scrubber(run=run, step=1, start=2), viz.Explorer)
    viz.Explorer(own, size=viz.slider(low=1, high=3, value=2))


def test_the_scheduler_by_hand(llm, wanted):
    scheduler = Scheduler(llm.engine.scheduler.config, 4)
    engine, request = Engine(scheduler, llm.engine.runner), Request(7, PROMPTS[0], PARAMS)
    scheduler.add_request(request)
    assert (list(scheduler.waiting), scheduler.requests) == ([request], {7: request})
    assert (request.request_id, request.params, request.max_len) == (7, PARAMS, 11)

    plan = scheduler.schedule()
    new = NewRequest(request_id=7, token_ids=PROMPTS[0], params=PARAMS, max_len=11)
    entry = ScheduledRequest(7, 0, 6, new_token_ids=[], new_block_ids=[1], draft_token_ids=[])
    assert plan == SchedulerOutput([entry], new_requests=[new], finished_ids=[], num_steps=1)
    output = engine.runner.execute(plan)
    assert output == ModelRunnerOutput({7: wanted[0][:1]}, logprobs={}, num_steps=1)
    update = RequestUpdate(request_id=7, token_ids=wanted[0][:1], logprobs=[], finish_reason=None)
    assert scheduler.update_from_output(plan, output) == [update]
    assert (request.num_tokens, request.num_tokens_left, request.num_computed_tokens) == (7, 4, 6)
    assert (scheduler.running, request.block_ids) == ([request], [1])

    assert engine.step() == [RequestUpdate(7, wanted[0][1:], [], "length")]
    assert (request.token_ids, request.finish_reason) == (PROMPTS[0] + wanted[0], "length")
    assert scheduler.finished_ids == [7]
    assert engine.stats.generated_tokens == scheduler.stats.generated_tokens == 5
    scheduler.add_request(Request(8, PROMPTS[1], PARAMS))
    scheduler.abort(8)
    assert not engine.scheduler.waiting
    scheduler.reset()

    pool, request = scheduler.pool, Request(request_id=9, prompt=[1] * 20, params=PARAMS)
    assert pool.admit(request) and pool.grow(request, 40) and pool.num_free == 1
    pool.cache_full_blocks(request, 20)
    pool.release(request)
    assert pool.num_free == scheduler.num_blocks == 4
    assert request.commit([3] * 9) == [3] * 5


def test_the_runner_by_hand(llm, wanted):
    runner, prompt = llm.engine.runner, PROMPTS[0]
    assert (runner.device.type, runner.config.block_size) == ("cpu", 16)
    assert runner.kv_cache.shape == (2, 2, 1 + runner.num_blocks, 16, 2, 16)

    new = NewRequest(0, prompt, PARAMS, 11)
    prefill = runner.execute(SchedulerOutput([ScheduledRequest(0, 0, 6, [], [1])], [new]))
    assert prefill.sampled_token_ids == {0: wanted[0][:1]}
    window = SchedulerOutput([ScheduledRequest(0, 6, 1, wanted[0][:1])], num_steps=4)
    assert runner.execute(window).sampled_token_ids == {0: wanted[0][1:]}
    assert runner.stats.forward_passes == 5
    runner.reset()


def test_the_model_with_attention_of_your_own(llm, wanted):
    def attend(layer, *qkv):
        heads_first = (tensor.transpose(0, 1) for tensor in qkv)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads_first, is_causal=True, enable_gqa=True).transpose(0, 1)

    model, tokens = llm.engine.runner.model, PROMPTS[0] + wanted[0][:-1]
    positions = torch.arange(len(tokens), dtype=torch.int32)
    embedded = model.embed(torch.tensor(tokens), positions)
    before = embedded.clone()
    logits = model.logits(model.run_layers(embedded, positions, attend))
    assert logits[5:].argmax(dim=-1).tolist() == wanted[0]
    assert torch.equal(embedded, before)


def test_the_metadata():
    metadata = build_metadata([3, 4], [1, 1], [[4, 9], [1, 5]], block_size=4, max_seq_lens=[8, 8])
    advance_metadata(metadata, torch.tensor([True, False]))
    rebuilt = AttentionMetadata(
        positions=[4, 4],
        slot_mapping=[36, SCRATCH_BLOCK],
        query_start_loc=[0, 1, 2],
        seq_lens=[5, 5],
        block_table=[[4, 9], [1, 5]],
        block_size=4,
        query_lens=(1, 1),
        max_seq_lens=(8, 8),
    )
    for name, value in vars(rebuilt).items():
        found = getattr(metadata, name)
        assert (found.tolist() if torch.is_tensor(found) else found) == value
