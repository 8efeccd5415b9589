"""What a stream gives, and how long its windows are: by a clock of the test's own."""

from collections.abc import Generator

import pytest

from tests.toy_tokenizers import save_text_model
from tinyengine import SamplingParams

MESSAGES = [{"role": "user", "content": "the then a"}]
PARAMS = SamplingParams(max_tokens=60, temperature=1, seed=3, logprobs=1, prompt_logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), "byte_level")


def test_a_conversation_is_streamed_and_ends_with_its_completion(make_llm, folder):
    llm = make_llm(folder, dtype="float32")
    llm.tokenizer.chat_template = "{{ mood }}{{ tools }}" + llm.tokenizer.chat_template
    template = {"chat_template_kwargs": {"mood": "glad"}, "tools": [{"name": "f"}]}
    stream = llm.stream(MESSAGES, PARAMS, **template)
    first = next(stream)
    assert stream.completion is None
    text = first + "".join(stream)
    assert stream.completion == llm.chat(MESSAGES, PARAMS, **template) != llm.chat(MESSAGES, PARAMS)
    assert text == stream.completion.text


def test_it_acts_as_a_generator(make_llm, folder):
    llm = make_llm(folder)
    stream = llm.stream("a", PARAMS)
    assert isinstance(stream, Generator) and iter(stream) is stream and stream.send(None)
    with pytest.raises(KeyError):
        stream.throw(KeyError())
    assert (list(stream), stream.completion, llm.stats.used_blocks) == ([], None, 0)
    with pytest.raises(ValueError, match="n=1"):
        llm.stream("a", PARAMS, n=2)


@pytest.fixture
def timed(make_llm, folder, monkeypatch):
    """timed(cost) is an LLM whose step takes cost(plan) seconds, and its windows as they ran."""

    def make(cost, **options):
        llm, now, windows = make_llm(folder, **options), [0.0], []
        update = llm.engine.scheduler.update_from_output

        def landing(plan, output):
            now[0] += plan.num_steps * cost(plan)
            if plan.num_steps > 1:
                windows.append((plan.num_steps, plan.num_steps * cost(plan)))
            return update(plan, output)

        llm.engine.scheduler.update_from_output = landing
        monkeypatch.setattr("tinyengine.engine.perf_counter", lambda: now[0])
        return llm, windows

    return make


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("seconds", "steps"), [(0.001, 16), (0.012, 6), (0.3, 2)])
def test_a_window_is_as_long_as_a_tenth_of_a_second_allows(timed, seconds, steps, overlap):
    llm, windows = timed(lambda plan: seconds, async_scheduling=overlap)
    list(llm.stream("a", max_tokens=100))
    lengths = [num_steps for num_steps, _ in windows]
    assert (lengths[0], set(lengths[2:-1])) == (2, {steps})


def rows(plan):
    return 0.002 + 0.002 * len(plan.scheduled)


def context(plan):
    return 0.004 + 1e-5 * sum(entry.num_computed_tokens for entry in plan.scheduled)


@pytest.mark.parametrize(("cost", "others"), [(rows, [[5]] * 9), (context, [[5] * 3000])])
def test_the_limit_holds_when_a_plain_call_joins_and_ends_with_the_stream(timed, cost, others):
    llm, windows = timed(cost)
    stream = llm.stream("a", max_tokens=900)
    while len(windows) < 3:
        next(stream)
    llm.generate(others, max_tokens=40)
    assert max(seconds for _, seconds in windows) <= 0.1
    assert windows[2][0] > 10 > windows[-1][0]
    stream.close()
    windows.clear()
    llm.generate(others, max_tokens=33)
    assert [num_steps for num_steps, _ in windows] == [16, 16]
