"""What a program could count on in commit c51e47d, and a faster path could break unnoticed."""

import math
import multiprocessing
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.attention.dense import dense_attention
from tests.helpers import ids, random_prompts
from tinyengine import SamplingParams, trace
from tinyengine.attention.backend import AttentionBackend
from tinyengine.attention.metadata import build_metadata
from tinyengine.engine import Engine
from tinyengine.reference import Reference
from tinyengine.runner import mega_step
from tinyengine.runner.model_runner import ModelRunner
from tinyengine.scheduler.request import Request

PROMPTS, PARAMS = random_prompts(14, 3), SamplingParams(max_tokens=20)
# For one pass over the prompts, and windows of 16 and 3.
CALLS = {"execute": 3, "execute_window": 2, "decode_step": 19, "forward": 20, "get_logits": 19}


@pytest.fixture
def check(llm, toy, expected):
    """Generate, and compare with transformers. The engine has run before, so it is warm."""

    def generate():
        llm.engine.reset()
        assert ids(llm.generate(PROMPTS, PARAMS)) == expected(toy(), PROMPTS, PARAMS)

    generate()
    return generate


def spying_on(function, calls):
    def spy(*args):
        calls.append([arg.tolist() for arg in args if torch.is_tensor(arg)])  # it reads values
        return function(*args)

    return spy


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("where", ["a subclass", "the object", "the class"])
def test_a_runners_method_of_your_own_is_called(llm, check, monkeypatch, name, where):
    old, calls = llm.engine.runner, []
    if where == "a subclass":
        mine = type("Mine", (ModelRunner,), {name: spying_on(getattr(ModelRunner, name), calls)})
        parts = old.model, old.config, old.max_model_len, old.num_blocks, old.backend, old.graphs
        llm.engine.runner = mine(*parts)
    else:
        owner = old if where == "the object" else ModelRunner
        monkeypatch.setattr(owner, name, spying_on(getattr(owner, name), calls))
    check()
    assert len(calls) == CALLS[name]


@pytest.mark.parametrize("name", ["embed", "run_layers", "logits", "prepare"])
def test_a_patched_model_or_back_end_is_called(llm, check, monkeypatch, name):
    runner, calls = llm.engine.runner, []
    owner = runner.backend if name == "prepare" else runner.model
    monkeypatch.setattr(owner, name, spying_on(getattr(owner, name), calls))
    check()
    assert len(calls) == 20


@pytest.mark.parametrize("in_a_new_runner", [False, True])
def test_a_model_of_your_own_needs_only_the_offered_members(llm, check, in_a_new_runner):
    old = llm.engine.runner
    members = "embed", "run_layers", "logits", "vocab_size", "device", "layer_ids"
    model = types.SimpleNamespace(**{name: getattr(old.model, name) for name in members})
    if in_a_new_runner:
        parts = old.config, old.max_model_len, old.num_blocks, old.backend, old.graphs
        llm.engine.runner = type(old)(model, *parts)
    else:
        old.model = model
    check()


def test_a_patched_delta_is_called_until_it_is_taken_out(check, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(mega_step, "advance_metadata", spying_on(mega_step.advance_metadata, calls))
        check()
    check()
    assert calls == [[[True, True]]] * 18 + [[[False, False]]]


def test_logits_of_your_own_may_have_any_dtype_and_strides(llm, check):
    get_logits = llm.engine.runner.get_logits
    llm.engine.runner.get_logits = lambda *args: get_logits(*args).double().T.contiguous().T
    check()


def test_a_back_end_of_your_own_reads_values_and_writes_through_views(llm, check):
    class Mine(AttentionBackend):
        def prepare(self, metadata, kv_cache):
            passes.append(metadata.seq_lens.tolist())

            def attend(layer, query, key, value):
                cache = kv_cache[layer].flatten(1, 2)
                cache[:, metadata.slot_mapping] = torch.stack([key, value])
                outputs = []
                for row, rows_query in enumerate(query.split(metadata.query_lens)):
                    pages = kv_cache[layer][:, metadata.block_table[row]].flatten(1, 2)
                    outputs.append(dense_attention(rows_query, *pages[:, : passes[-1][row]]))
                return torch.cat(outputs).float()

            return attend

    runner, passes = llm.engine.runner, []
    runner.backend = Mine(runner.backend.spec)
    check()
    assert len(passes) == 20


def test_a_tape_of_your_own_can_replay_the_model(llm):
    """Chapter 6's."""

    class Tape(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            entries.append((op, args, kwargs or {}, op(*args, **(kwargs or {}))))
            return entries[-1][-1]

    entries, input_ids, runner = [], torch.tensor([5]), llm.engine.runner
    metadata = build_metadata([0], [1], [[1]], 16)
    with Tape():
        logits = runner.get_logits(input_ids, metadata)
    input_ids += 1
    for op, args, kwargs, result in entries:
        for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
            if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                old.copy_(new)
    torch.testing.assert_close(logits, runner.get_logits(torch.tensor([6]), metadata))


def test_a_runner_needs_only_execute_and_stats_and_nothing_stays_in_flight(llm, toy, expected):
    class Least:
        execute, stats = llm.engine.runner.execute, llm.engine.runner.stats

    engine, request = Engine(llm.engine.scheduler, Least()), Request(0, PROMPTS[0], PARAMS)
    engine.scheduler.add_request(request)
    engine.step()
    while not request.finish_reason:
        assert request.num_computed_tokens == request.num_tokens - 1
        engine.step()
    assert [request.token_ids[14:]] == expected(toy(), PROMPTS[:1], PARAMS)
    assert engine.stats.forward_passes == 20


def test_a_trace_sees_every_forward_pass(llm, check):
    with trace.record(llm) as run:
        check()
    check()
    positions = [max(forward.positions) for step in run.steps for forward in step.forwards]
    assert positions == list(range(13, 33))


def test_a_trace_takes_a_runner_that_keeps_no_batch(llm, check):
    class Mine(ModelRunner):
        def reset(self):
            old.reset()

        def execute(self, plan):
            return old.execute(plan)

    old = llm.engine.runner
    llm.engine.runner = Mine(old.model, old.config, old.max_model_len, 1, old.backend, None)
    with trace.record(llm) as run:
        check()
    assert len(run.steps) == 3


def test_the_cache_is_indexed_by_layer_block_offset_and_head(llm, toy):
    [prompt] = random_prompts(21)
    with trace.record(llm) as run:
        llm.generate(prompt, max_tokens=1)
    blocks = run.steps[0].after_schedule.requests[0].block_ids
    theirs = Reference(toy()).model(torch.tensor([prompt])).past_key_values.layers[1]
    for position in range(21):
        ours = llm.engine.runner.kv_cache[1, :, blocks[position // 16], position % 16, 1]
        wanted = torch.stack([theirs.keys[0, 1, position], theirs.values[0, 1, position]])
        torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=0)


def splitmix64(x):
    x += 1
    for factor, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        x = x * factor % 2**64
        x ^= x >> shift
    return x


@pytest.mark.parametrize("dtype", ["auto", "float64"])
@pytest.mark.parametrize("options", [{}, {"top_k": 7}, {"top_p": 0.8}], ids=str)
def test_a_seed_gives_the_same_tokens(make_llm, toy, dtype, options):
    """The noise function and the filters, written out in plain Python."""
    params = SamplingParams(max_tokens=20, temperature=2.5, seed=2**63 - 5, **options)
    tokens = make_llm(dtype=dtype).generate(PROMPTS[0], params).token_ids
    all_logits = Reference(toy(), "float64").logits(PROMPTS[0] + tokens)[13:-1].double()
    for position, (token, logits) in enumerate(zip(tokens, all_logits, strict=True), 14):
        probs, ranked = (logits / 2.5).softmax(-1).sort(descending=True)
        kept = ranked[probs.cumsum(0) - probs < params.top_p][: params.top_k].tolist()
        row = splitmix64(splitmix64(params.seed) + position)
        uniform = {t: (splitmix64(row + t) % 2**52 + 0.5) / 2**52 for t in kept}
        assert token == max(kept, key=lambda t: logits[t] / 2.5 - math.log(-math.log(uniform[t])))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_generate_at_one_thread(llm, check):
    def child():
        torch.set_num_threads(1)
        check()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)  # so that the parent has a pool of threads, which a fork loses
    try:
        llm.generate(random_prompts(300), max_tokens=2)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
    finally:
        torch.set_num_threads(threads)
    assert process.exitcode == 0
    check()
