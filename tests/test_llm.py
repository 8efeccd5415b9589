"""The public API, on toy models in float64."""

import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import tinyengine
from tests.helpers import DISTILGPT2, ids, random_prompts
from tests.toy_tokenizers import BOS, KINDS, decode, save_text_model, toy_tokenizer
from tinyengine import LLM, Completion, SamplingParams, output_hash, shortcut
from tinyengine.verification.reference import Reference

PROMPTS = random_prompts(5, 20, 9)
EIGHT = SamplingParams(max_tokens=8)
TOKENIZER = toy_tokenizer("byte_level")
TEXT = "then a"


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    return {kind: save_text_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture
def writer(make_llm, writers):
    return make_llm(writers["byte_level"])


@pytest.fixture
def story(writers, expected):
    """transformers' 40 tokens after TEXT."""
    prompt = TOKENIZER.encode(TEXT)
    return expected(writers["byte_level"], [prompt], SamplingParams(max_tokens=40))[0]


def text_of(tokens):
    return decode(TOKENIZER, tokens)


def test_one_prompt_gives_one_completion(writer, story):
    out = writer.generate(TEXT, max_tokens=40)
    assert out == Completion(text_of(story), story, TOKENIZER.encode(TEXT), "length", None)
    assert str(out) == out.text != ""
    assert writer.generate(torch.tensor(out.prompt_token_ids), max_tokens=40) == out


def test_a_batch_gives_a_list_in_order(toy, make_llm, expected):
    llm, params = make_llm(), [SamplingParams(max_tokens=n) for n in (30, 1, 8)]
    outs = llm.generate(map(np.array, PROMPTS), params)
    assert ids(outs) == expected(toy(), PROMPTS, params)
    assert [out.prompt_token_ids for out in outs] == PROMPTS
    assert llm.generate(PROMPTS[:1], params[0]) == outs[:1]
    assert llm.generate([]) == llm.chat([]) == []


def test_keywords_override_params(toy, make_llm, expected):
    llm, penalised = make_llm(), SamplingParams(max_tokens=2, repetition_penalty=0.5)
    wanted = expected(toy(), PROMPTS, replace(penalised, max_tokens=8))
    for params in (penalised, [penalised] * 3):
        assert ids(llm.generate(PROMPTS, params, max_tokens=8)) == wanted


@pytest.mark.parametrize(
    ("prompts", "options", "error", "cause"),
    [
        (PROMPTS, {"params": [EIGHT] * 2}, ValueError, "2 SamplingParams for 3 prompts"),
        (PROMPTS, {"params": {"max_tokens": 8}}, TypeError, "params must be"),
        (PROMPTS, {"use_tqdm": "no"}, TypeError, "use_tqdm"),
        (PROMPTS, {"stop_token_ids": [200]}, ValueError, "stop_token_ids .* 199"),
        ([[1], [200]], {}, ValueError, "^prompt 1: a token id"),
        ([[1], [0.5]], {}, TypeError, "^prompt 1: a token id"),
        ([200], {}, ValueError, "^a token id"),
        ("text", {}, ValueError, "no tokenizer"),
        ([1], {"stop": "x"}, ValueError, "need a tokenizer"),
    ],
)
def test_a_bad_call_is_refused_before_any_work(make_llm, prompts, options, error, cause):
    llm = make_llm()
    with pytest.raises(error, match=cause):
        llm.generate(prompts, **options)
    assert llm.stats.scheduler_calls == 0


def test_a_folder_without_a_tokenizer(toy, make_llm):
    llm = make_llm(str(toy()))
    assert llm.generate([1], EIGHT).text == "".join(llm.stream([1], EIGHT)) == ""
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat([{"role": "user", "content": "hello"}])


def test_a_model_that_is_not_one(tmp_path):
    with pytest.raises(OSError, match="config.json"):
        LLM(tmp_path)
    with pytest.raises(TypeError, match="model"):
        LLM(None)


def test_chat_applies_the_template(writer):
    chats = [[{"role": "user", "content": content}] for content in ("a", "the")]
    wanted = writer.generate(["user: a\nbot:", "user: the\nbot:"], EIGHT)
    assert writer.chat(chats, EIGHT) == wanted
    assert writer.chat(chats[1], max_tokens=8) == wanted[1]
    assert wanted[0].prompt_token_ids.count(BOS) == 1


def test_stream_yields_pieces_before_the_end(writer, story):
    stream = writer.stream(TEXT, max_tokens=40)
    pieces = [next(stream)]
    assert writer.stats.generated_tokens < 40
    pieces += stream
    assert all(pieces) and "".join(pieces) == text_of(story)


def test_stream_refuses_at_the_call(writer):
    with pytest.raises(TypeError, match="one prompt"):
        writer.stream(["a", "b"])
    with pytest.raises(ValueError, match="top_p"):
        writer.stream("a", top_p=2)


def test_a_stop_token_is_in_the_ids_and_not_in_the_text(writer, story):
    end = story.index(story[5]) + 1
    out = writer.generate(TEXT, stop_token_ids=[story[5]], max_tokens=end)
    assert (out.token_ids, out.finish_reason) == (story[:end], "stop")
    assert out.text == text_of(story[: end - 1])


def test_of_the_generation_config_only_the_end_of_sequence_ids_apply(tmp_path, make_llm, story):
    settings = {"do_sample": True, "repetition_penalty": 0.1, "max_new_tokens": 2}
    settings["eos_token_id"] = [1, story[5]]
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    llm = make_llm(save_text_model(tmp_path, "byte_level"))
    out = llm.generate(TEXT)
    assert (out.token_ids, out.finish_reason) == (story[: story.index(story[5]) + 1], "stop")
    assert llm.generate(TEXT, max_tokens=40, ignore_eos=True).text == text_of(story)


def test_seeds(make_llm):
    llm = make_llm()

    def draw(**options):
        return ids(llm.generate([[1], [1]], temperature=2, max_tokens=12, **options))

    lowest, highest, unseeded = draw(seed=0), draw(seed=2**63 - 1), draw()
    assert lowest[0] == lowest[1] != highest[0] == highest[1]
    assert unseeded[0] != unseeded[1]
    assert draw(seed=0, top_k=200) == draw(seed=0, top_k=10**6) == lowest


@pytest.mark.parametrize("count", [0, 2, 200])
def test_logprobs_are_the_raw_distribution_and_include_the_chosen_token(toy, make_llm, count):
    options = {"temperature": 3, "seed": 0, "repetition_penalty": 2, "logprobs": count}
    out = make_llm().generate([1], EIGHT, **options)
    rows = Reference(toy(), "float64").logits([1, *out.token_ids[:-1]]).log_softmax(-1)
    for token, entry, row in zip(out.token_ids, out.logprobs, rows, strict=True):
        wanted = {t: row[t].item() for t in [token, *row.topk(count).indices.tolist()]}
        assert entry == pytest.approx(wanted, abs=1e-4)


def test_stats_count_since_construction(make_llm):
    llm = make_llm()
    before = llm.stats
    for _ in range(2):
        llm.generate(PROMPTS[1], max_tokens=17)  # a prefill and a window
    assert not any(vars(before).values())
    counts = {"scheduler_calls": 4, "readbacks": 4, "forward_passes": 34, "generated_tokens": 34}
    assert llm.stats == replace(before, **counts, cached_tokens=16)


def test_the_default_pool_and_dtype_on_a_cpu(make_llm):
    llm = make_llm(dtype="auto")
    assert llm.engine.runner.model.dtype == torch.float32
    assert llm.engine.scheduler.num_blocks == 8192 // 16
    assert make_llm(max_num_seqs=3, max_model_len=40).engine.scheduler.num_blocks == 3 * 3


def test_output_hash():
    a, b = [50_000] * 9, [7, 0, 3]
    wanted = sum(token * 23**power for power, token in enumerate(reversed(a + b))) % 1_000_000_007
    completions = [Completion("", tokens, [1], "length") for tokens in (a, b)]
    assert output_hash(completions) == output_hash([np.array(a, np.int32), b]) == wanted
    assert output_hash(completions[1]) == output_hash(b) == 7 * 23**2 + 3
    assert output_hash([b, a]) != wanted
    assert output_hash([[1, 23]]) == output_hash([[2, 0]])
    with pytest.raises(TypeError, match="token id"):
        output_hash(["text"])


@pytest.mark.parametrize("graph_mode", ["off", "replay"])
def test_close_frees_the_memory_without_the_garbage_collector(writers, graph_mode):
    gc.disable()
    try:
        with LLM(writers["byte_level"], device="cpu", graph_mode=graph_mode) as llm:
            runner = llm.engine.runner
            held = [
                weakref.ref(part) for part in (runner.model, runner.kv_cache[0].untyped_storage())
            ]
            stream = llm.stream(TEXT)
            while llm.stats.generated_tokens < 3:
                next(stream)
            assert all(ref() is not None for ref in held)
        assert [ref() for ref in held] == [None, None]
    finally:
        gc.enable()
    llm.close()
    assert llm.stats.used_blocks == 0
    for use in (lambda: llm.generate(TEXT), lambda: list(stream)):
        with pytest.raises(RuntimeError, match="closed"):
            use()


@pytest.fixture
def events(monkeypatch):
    """The loads and closes that `tinyengine.generate` makes."""
    log = []

    class Logged(LLM):
        def __init__(self, *args, **options):
            log.append("load")
            super().__init__(*args, **options)

        def close(self):
            log.append("close")
            super().close()

    tinyengine.release()
    monkeypatch.setattr(shortcut, "LLM", Logged)
    yield log
    tinyengine.release()


def test_the_shortcut_keeps_one_engine(toy, expected, events):
    options = {"device": "cpu", "dtype": "float64", "max_tokens": 8}
    wanted = expected(toy(), PROMPTS, EIGHT)
    assert ids(tinyengine.generate(iter(PROMPTS), model=toy(), **options)) == wanted
    again = tinyengine.generate(PROMPTS[0], model=str(toy()), seed=1, block_size=16, **options)
    assert (again.token_ids, events) == (wanted[0], ["load"])
    tinyengine.generate([1], model=toy(), block_size=4, **options)
    tinyengine.generate([1], model=toy("gpt2"), block_size=4, **options)
    tinyengine.release()
    tinyengine.release()
    assert events == ["load", "close"] * 3


def test_the_shortcut_follows_the_working_directory(toy, expected, events, monkeypatch):
    for folder in (toy(), toy("gpt2")):
        monkeypatch.chdir(folder)
        outs = tinyengine.generate(PROMPTS, model=".", device="cpu", dtype="float64", max_tokens=8)
        assert ids(outs) == expected(folder, PROMPTS, EIGHT)


@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        (None, {}),
        (["a", b"b"], {}),
        ("a", {"top_p": "1"}),
        ("a", {"use_tqdm": 0}),
        ("a", {"best_of": 2}),
    ],
)
def test_the_shortcut_refuses_before_it_loads(toy, events, prompts, options):
    with pytest.raises(TypeError):
        tinyengine.generate(prompts, model=toy(), **options)
    assert events == []


@pytest.mark.parametrize("max_tokens", [3, 40])
def test_stop_string(writer, story, max_tokens):
    stop = text_of(story[1:3])
    out = writer.generate(TEXT, stop=stop, logprobs=2, max_tokens=max_tokens)
    assert (out.token_ids, len(out.logprobs), out.finish_reason) == (story[:3], 3, "stop")
    assert out.text == text_of(story[:1])
    assert (writer.stats.generated_tokens, writer.stats.used_blocks) == (3, 0)


def test_streamed_stop_string(writer, story):
    stop = text_of(story[15:18])  # the prefill gives one token, so the first window ends at 17
    pieces = list(writer.stream(TEXT, stop=stop))
    assert writer.stats.scheduler_calls == 3
    assert "".join(pieces) == text_of(story[:15]) == writer.generate(TEXT, stop=stop).text


def test_a_stop_string_that_never_completes_loses_no_text(writer, story):
    stop = [text_of(story[37:]) + "more", TEXT]
    assert "".join(writer.stream(TEXT, stop=stop, max_tokens=40)) == text_of(story)


def test_lost_spaces(writers, make_llm, expected):
    tokenizer, folder = toy_tokenizer("sentencepiece"), writers["sentencepiece"]
    prompt, params = tokenizer.encode(TEXT), SamplingParams(max_tokens=40)
    tokens = prompt + expected(folder, [prompt], params)[0]
    whole, llm = decode(tokenizer, tokens), make_llm(folder)
    assert TEXT + "".join(llm.stream(TEXT, params)) == whole
    # And with a prompt that ends right before a token that starts with a space.
    names = tokenizer.convert_ids_to_tokens(tokens)
    end = next(n for n in range(len(prompt), len(tokens)) if names[n].startswith("▁"))
    rest = "".join(llm.stream(tokens[:end], max_tokens=len(tokens) - end))
    assert rest.startswith(" ") and decode(tokenizer, tokens[:end]) + rest == whole


def test_more_logprobs_than_tokens(make_llm):
    with pytest.raises(ValueError, match="logprobs.* 200, not 1000"):
        make_llm().generate([1], logprobs=1000)


def test_nothing_asked_for(toy, make_llm, expected):
    llm = make_llm()
    with pytest.raises(ValueError, match="max_tokens must be at least 1"):
        llm.generate(PROMPTS, max_tokens=0)
    assert ids(llm.generate(PROMPTS, EIGHT)) == expected(toy(), PROMPTS, EIGHT)


@pytest.mark.download
def test_empty_prompt(make_llm, expected):
    llm = make_llm(DISTILGPT2, dtype="float32", num_blocks=4)
    with pytest.raises(ValueError, match="empty"):
        llm.generate("", EIGHT)
    out = llm.generate("Hello", EIGHT)
    assert [out.token_ids] == expected(DISTILGPT2, [out.prompt_token_ids], EIGHT, "float32")


def test_cannot_ever_fit(toy, make_llm, expected):
    llm = make_llm(num_blocks=2)
    with pytest.raises(ValueError, match="32 prompt tokens.*max_tokens=8.*3 blocks.*num_blocks=2"):
        llm.generate(random_prompts(32), EIGHT)
    just_fits = random_prompts(24, 24)
    assert ids(llm.generate(just_fits, EIGHT)) == expected(toy(), just_fits, EIGHT)
