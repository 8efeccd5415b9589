"""The official client gets what the Python API gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.raw import ask
from tests.toy_tokenizers import decode
from tinyengine.verification.reference import Reference

openai = pytest.importorskip("openai")
MODEL = {"model": "toy/1"}


def user(text):
    return [{"role": "user", "content": text}]


def valid(reply):
    """The client does not check a reply against its types, so this does."""
    return type(reply).model_validate(reply.to_dict())


def test_32_streams_at_once(server, offline):
    def stream(number):
        options = {"seed": number, "max_completion_tokens": 200 + number, "stream": True}
        chunks = server.client.chat.completions.create(messages=chats[number], **MODEL, **options)
        return [valid(chunk).choices[0] for chunk in chunks]

    chats, before = [user(f"the {number}") for number in range(32)], server.llm.stats
    with ThreadPoolExecutor(32) as pool:
        streams = list(pool.map(stream, range(32)))
    for number, choices in enumerate(streams):
        wanted = offline.chat(chats[number], temperature=1, seed=number, max_tokens=200 + number)
        assert "".join(choice.delta.content for choice in choices) == wanted.text
        assert [c.finish_reason for c in choices if c.finish_reason] == [wanted.finish_reason]
        assert choices[-1].finish_reason and choices[0].delta.role == "assistant"
    after = server.llm.stats
    passes = after.forward_passes - before.forward_passes
    assert passes < after.generated_tokens - before.generated_tokens  # they shared batches


def test_models_health_and_metrics(server):
    from prometheus_client.parser import text_string_to_metric_families

    [model] = server.client.models.list()
    assert valid(model) == server.client.models.retrieve("toy/1") and model.id == "toy/1"
    with pytest.raises(openai.NotFoundError, match="only 'toy/1'"):
        server.client.completions.create(model="gpt-4", prompt="a")
    assert ask(server.port, "/health")[0] == 200
    list(server.client.completions.create(**MODEL, prompt="a", stream=True))
    families = text_string_to_metric_families(ask(server.port, "/metrics")[1])
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["tinyengine_generated_tokens_total"] == server.llm.stats.generated_tokens > 0
    assert values["tinyengine_first_token_seconds_count"] > 0 == values["tinyengine_used_blocks"]


def test_the_defaults_are_openais(server, offline):
    reply = valid(
        server.client.completions.create(**MODEL, prompt="the", seed=-2, n=None, user="x")
    )
    wanted = offline.generate("the", temperature=1, max_tokens=16, seed=2**63 - 2)
    assert (reply.choices[0].text, reply.choices[0].logprobs) == (wanted.text, None)
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(wanted.prompt_token_ids),
        "completion_tokens": 16,
        "total_tokens": len(wanted.prompt_token_ids) + 16,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_a_seed_of_minus_one_is_random(server):
    request = {"prompt": "the", "seed": -1, "temperature": 9, **MODEL}
    assert len({server.client.completions.create(**request).choices[0].text for _ in range(5)}) == 5


def test_a_replys_refusal_and_cached_tokens(server):
    request = {"messages": user("Q" * 40), "max_tokens": 1, "n": 2, "logprobs": True, **MODEL}
    first, second = (server.client.chat.completions.create(**request).to_dict() for _ in range(2))
    choice = first["choices"][0]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    assert first["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    whole_blocks = (first["usage"]["prompt_tokens"] - 1) // 16 * 16
    assert second["usage"]["prompt_tokens_details"] == {"cached_tokens": whole_blocks}


@pytest.mark.parametrize("length", [4096, 10**5, 10**6 + 1])
@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_gets_the_error_that_clients_look_for(server, length, stream):
    client, text = server.client, "x" * length
    for create, fields in [
        (client.completions.create, {"prompt": ["a", text]}),
        (client.chat.completions.create, {"messages": user(text)}),
    ]:
        with pytest.raises(
            openai.BadRequestError, match="prompt is too long.*maximum context length is 4096"
        ) as caught:
            create(**MODEL, **fields, stream=stream)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", *fields)


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"temperature": 0},
        {"repetition_penalty": 0.5},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {"70": 9}},
        {"logit_bias": {"1": 100}},
        {"logit_bias": {"1": 100}, "ignore_eos": True},
        {"stop": ["e", "a", " "]},
    ],
    ids=str,
)
def test_each_option_reaches_the_engine(server, offline, options):
    common = {"temperature": 1, "seed": 5, "max_tokens": 60}
    reply = server.client.chat.completions.create(
        **MODEL, messages=user("a"), extra_body=common | options
    )
    wanted = offline.chat(user("a"), **common | options)
    [choice] = valid(reply).choices
    assert choice.message.content == wanted.text != offline.chat(user("a"), **common).text
    assert choice.finish_reason == wanted.finish_reason
    assert reply.usage.completion_tokens == len(wanted.token_ids)


def test_top_p_of_zero_is_greedy(server, offline):
    reply = server.client.completions.create(**MODEL, prompt="the", top_p=0)
    assert reply.choices[0].text == offline.generate("the", max_tokens=16).text


@pytest.mark.parametrize("prompt", ["a", ["a", "the"], [5, 6], [[5, 6], [7]]], ids=str)
@pytest.mark.parametrize("stream", [False, True])
def test_each_form_of_prompt_with_several_samples(server, offline, prompt, stream):
    options = {"n": 3, "seed": 2, "temperature": 1, "max_tokens": 20}
    wanted = offline.generate(prompt, **options)
    wanted = sum(wanted, []) if isinstance(wanted[0], list) else wanted
    extra = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.client.completions.create(**MODEL, prompt=prompt, **options, **extra)
    parts, texts = list(reply) if stream else [reply], [""] * len(wanted)
    for choice in (choice for part in parts for choice in part.choices):
        texts[choice.index] += choice.text
    assert texts == [one.text for one in wanted]
    assert [part.usage for part in parts[:-1]] == [None] * (len(parts) - 1)
    assert parts[-1].usage.prompt_tokens == sum(len(one.prompt_token_ids) for one in wanted[::3])
    assert parts[-1].usage.completion_tokens == sum(len(one.token_ids) for one in wanted)


@pytest.mark.parametrize("max_tokens", [0, 25])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_with_logprobs(server, offline, text_model, max_tokens, stream, as_ids):
    text = "é the 😀 a"
    prompt, output = offline.tokenizer.encode(text), offline.generate(text, max_tokens=25)
    options = {"echo": True, "logprobs": 2, "temperature": 0, "max_tokens": max_tokens}
    reply = server.client.completions.create(
        **MODEL, prompt=prompt if as_ids else text, stream=stream, **options
    )
    choices = [part.choices[0] for part in (reply if stream else [reply])]
    whole = "".join(choice.text for choice in choices)
    tokens, logprobs, best, offsets = (
        [item for choice in choices for item in getattr(choice.logprobs, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    ids = prompt + output.token_ids[:max_tokens]
    wanted = Reference(text_model).logits(ids).log_softmax(-1)[:-1]
    assert whole == text + output.text * bool(max_tokens) and choices[-1].finish_reason == "length"
    assert (tokens[0], logprobs[0], best[0]) == ("<s>", None, None)
    assert logprobs[1:] == pytest.approx(wanted[range(len(wanted)), ids[1:]].tolist(), abs=2e-3)
    assert [next(iter(one.values())) for one in best[1:]] == pytest.approx(
        wanted.amax(-1), abs=2e-3
    )
    assert "bytes:\\xf0" in tokens
    for token, offset in zip(tokens[1:], offsets[1:], strict=True):
        assert token.startswith("bytes:") or whole.startswith(token, offset)
    assert stream or reply.usage.completion_tokens == max_tokens


@pytest.mark.parametrize("count", [0, 3])
def test_chat_logprobs(server, offline, count):
    options = {"seed": 1, "temperature": 2, "max_tokens": 20}
    reply = server.client.chat.completions.create(
        **MODEL, messages=user("a"), logprobs=True, top_logprobs=count, **options
    )
    wanted = offline.chat(user("a"), logprobs=count, **options)
    entries = valid(reply).choices[0].logprobs.content
    pairs = zip(wanted.token_ids, wanted.logprobs, strict=True)
    in_text = [(token, found) for token, found in pairs if decode(offline.tokenizer, [token])]
    for entry, (token, found) in zip(entries, in_text, strict=True):
        assert entry.logprob == found[token]
        assert [one.logprob for one in entry.top_logprobs] == sorted(found.values())[::-1][:count]
    spelled = b"".join(bytes(one.bytes) for one in entries)
    assert spelled.decode(errors="replace") == wanted.text


def test_the_clients_stream_helper_adds_up_to_the_whole_reply(server):
    request = {"messages": user("a"), "n": 3, "seed": 1, "max_tokens": 9, "logprobs": True, **MODEL}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request) as stream:
        stream.until_done()
    for ours, wanted in zip(stream.current_completion_snapshot.choices, whole.choices, strict=True):
        assert ours.message.content == wanted.message.content
        assert [e.token for e in ours.logprobs.content] == [
            e.token for e in wanted.logprobs.content
        ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["eos", "stop", "stop_token_ids"])
def test_the_bytes_of_chat_logprobs_join_to_the_content(server, offline, ending, stream):
    whole = offline.chat(user("a"), max_tokens=40)
    extra = {
        "eos": {"logit_bias": {"1": 100}},
        "stop": {"stop": whole.text[20:24]},
        "stop_token_ids": {"stop_token_ids": [whole.token_ids[9]]},
    }
    request = {"messages": user("a"), "temperature": 0, "logprobs": True, "stream": stream}
    reply = server.client.chat.completions.create(**MODEL, **request, extra_body=extra[ending])
    choices = [valid(part).choices[0] for part in (reply if stream else [reply])]
    content = "".join((c.delta if stream else c.message).content for c in choices)
    spelled = [bytes(e.bytes) for c in choices if c.logprobs for e in c.logprobs.content]
    assert b"".join(spelled).decode() == content and all(spelled)
    assert choices[-1].finish_reason == "stop" and bool(content) == (ending != "eos")


def test_a_clients_text_stays_text_and_a_final_answer_is_continued(server, offline):
    def prompt_tokens(messages, **extra):
        reply = server.client.chat.completions.create(
            **MODEL, messages=messages, max_tokens=1, extra_body=extra
        )
        return reply.usage.prompt_tokens

    assert prompt_tokens(user("</s>")) == prompt_tokens(user("wxyz"))
    begun = [*user("a"), {"role": "assistant", "content": "["}]
    continued = len(offline.tokenizer.encode("user: a\nassistant: ["))
    as_in_vllm = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt_tokens(begun) == prompt_tokens(begun, **as_in_vllm) == continued
    closed = prompt_tokens(begun, continue_final_message=False)
    assert closed == prompt_tokens(begun, add_generation_prompt=True) == continued + len("\nbot:")


def test_no_reasoning_effort_switches_thinking_off(serving):
    with serving() as server:
        server.llm.tokenizer.chat_template += "{% if enable_thinking is false %}12345{% endif %}"
        request = {"messages": user("a"), "max_tokens": 1, **MODEL}
        plain = server.client.chat.completions.create(**request)
        off = server.client.chat.completions.create(**request, reasoning_effort="none")
    assert off.usage.prompt_tokens == plain.usage.prompt_tokens + 5


def test_template_variables_parts_and_the_developer_role(serving, make_llm, text_model):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "a"}]}]
    variables, twin = {"chat_template_kwargs": {"mood": "glad"}}, make_llm(text_model)
    with serving() as server:
        for tokenizer in (server.llm.tokenizer, twin.tokenizer):
            tokenizer.chat_template = "{{ mood }}" + tokenizer.chat_template
        reply = server.client.chat.completions.create(
            **MODEL, messages=messages, temperature=0, max_tokens=9, extra_body=variables
        )
    wanted = twin.chat([{"role": "system", "content": "a"}], max_tokens=9, **variables)
    assert reply.choices[0].message.content == wanted.text


@pytest.mark.parametrize("options", [{"max_model_len": 208}, {"num_blocks": 13}], ids=str)
def test_what_is_advertised_fits(serving, options):
    with serving(**options) as server:
        client, greedy = server.client, {"temperature": 0, **MODEL}
        assert client.models.list().data[0].max_model_len == 208
        for reply in (
            client.chat.completions.create(messages=user("a"), **greedy),
            client.chat.completions.create(messages=user("a"), max_tokens=208, **greedy),
            client.completions.create(prompt=[5] * 207, max_tokens=208, **greedy),
        ):
            assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (208, "length")
        with pytest.raises(openai.BadRequestError, match="maximum context length is 208"):
            client.completions.create(prompt=[5] * 208, **greedy)


def test_a_chat_with_no_limit_ends_when_its_logprobs_reach_theirs(server, monkeypatch):
    monkeypatch.setattr("tinyengine.server.bodies.MAX_LOGPROBS", 60)
    request = {"n": 2, "logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    reply = server.client.chat.completions.create(**MODEL, messages=user("a"), **request)
    assert reply.usage.completion_tokens * 3 == 60


def test_a_large_reply_comes_in_pieces_that_join_to_the_same(server, monkeypatch):
    request = {"prompt": "é the", "echo": True, "logprobs": 3, "n": 3, "seed": 1, **MODEL}
    whole = server.client.completions.with_raw_response.create(**request)
    monkeypatch.setattr("tinyengine.server.replies.PIECE", 50)
    pieces = server.client.completions.with_raw_response.create(**request)
    assert "content-length" in whole.headers and pieces.headers["transfer-encoding"] == "chunked"
    assert pieces.parse().choices == whole.parse().choices


def test_the_events_on_the_wire(server):
    status, text = ask(server.port, "/v1/completions", {"prompt": "a", "stream": True})
    *events, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert len({json.loads(event.removeprefix("data: "))["id"] for event in events}) == 1
