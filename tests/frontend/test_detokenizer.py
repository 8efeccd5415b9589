"""Streamed text against the tokenizer's own decoding of the whole.

Set PROPERTY_EXAMPLES for a longer run.
"""

import os
import random

import pytest

pytest.importorskip("hypothesis")

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.helpers import DISTILGPT2, SMOLLM
from tests.toy_tokenizers import (
    BOS,
    EOS,
    KINDS,
    VOCAB_SIZE,
    WORDS,
    decode,
    save_text_model,
    toy_tokenizer,
)
from tinyengine.frontend import detokenizer
from tinyengine.frontend.detokenizer import Detokenizer

BAD = "\N{REPLACEMENT CHARACTER}"
PROPERTY = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 150)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
FRAGMENTS = st.sampled_from([*WORDS, " ", "\n", "文😀", "😀" * 9, "<think>", "</s>", "<0x41>"])
TEXTS = st.lists(FRAGMENTS | st.text(max_size=6), max_size=12).map("".join)


def stream(tokenizer, prompt, output, stop=()):
    """The joined pieces, how many tokens were taken, and whether a stop string ended it."""
    detokenizer, pieces = Detokenizer(tokenizer, prompt, stop), []
    for token in output:
        pieces.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    return "".join(pieces) + detokenizer.flush(), len(pieces), detokenizer.stopped


def completed_lengths(tokenizer, tokens):
    """After each number of tokens, how many characters are complete."""
    lengths = [0]
    for end in range(1, len(tokens) + 1):
        head = decode(tokenizer, tokens[:end])
        # Looking for U+FFFD would not do, since the text may hold a real one.
        following = next((t for t in tokens[end:] if decode(tokenizer, [t, t])), None)
        if following is not None and starts_inside_a_character(tokenizer, following):
            byte_level = tokenizer is toy_tokenizer("byte_level")
            lengths.append(len(head) - 1 if byte_level else lengths[-1])
        else:
            lengths.append(len(head))
    return lengths


def starts_inside_a_character(tokenizer, token):
    """Such a token starts with a byte that can finish 0xC2, which is how "£" starts."""
    lead = tokenizer.encode("£")[-2]
    return not decode(tokenizer, [lead, token]).startswith(BAD)


@pytest.mark.parametrize("kind", KINDS)
@seed(0)
@PROPERTY
@given(text=TEXTS, data=st.data())
def test_streamed_text_is_the_whole_text_up_to_the_first_stop_string(kind, text, data):
    tokenizer = toy_tokenizer(kind)
    tokens = tokenizer.encode(text)
    for place in data.draw(st.lists(st.integers(1, len(tokens)), max_size=2)):
        tokens[place:place] = [EOS, VOCAB_SIZE - 1] * 2  # no text, even inside a character
    split = data.draw(st.integers(1, len(tokens)))  # the prompt may end inside a character
    whole, lengths = decode(tokenizer, tokens), completed_lengths(tokenizer, tokens)
    spans = st.tuples(st.integers(0, len(whole)), st.integers(1, 8))
    from_text = spans.map(lambda span: whole[span[0] : sum(span)] or "ab")
    stop = data.draw(st.lists(from_text | st.text(min_size=1, max_size=3), max_size=3))

    wanted = whole[lengths[split] :], len(tokens) - split, False
    for end in range(split, len(tokens) + 1):
        so_far = whole[lengths[split] : lengths[end]]
        if found := [so_far.index(string) for string in stop if string in so_far]:
            wanted = so_far[: min(found)], end - split, True
            break
    assert stream(tokenizer, tokens[:split], tokens[split:], stop) == wanted


@seed(0)
@PROPERTY
@given(st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=60))
def test_any_byte_level_tokens_stream_as_they_decode(tokens):
    tokenizer = toy_tokenizer("byte_level")
    assert stream(tokenizer, [BOS], tokens)[0] == decode(tokenizer, tokens)


@seed(0)
@PROPERTY
@given(st.lists(st.binary(max_size=4) | st.text(max_size=2).map(str.encode)).map(b"".join))
def test_invalid_fallback_bytes_spoil_no_character_around_them(data):
    """The tokenizer turns the whole run into U+FFFD, but a stream cannot take text back."""
    tokenizer = toy_tokenizer("sentencepiece")
    tokens = tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
    assert stream(tokenizer, tokenizer.encode("a"), tokens)[0] == data.decode(errors="replace")


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_invalid_bytes_is_not_held_back(kind):
    tokenizer = toy_tokenizer(kind)
    detokenizer, stray = Detokenizer(tokenizer, [BOS]), tokenizer.encode("£")[-1]
    assert [detokenizer.add(stray) for _ in range(200)] == [BAD] * 200


@pytest.mark.parametrize("kind", KINDS)
def test_output_that_ends_inside_a_character_keeps_those_before(kind):
    tokenizer = toy_tokenizer(kind)
    assert stream(tokenizer, [BOS], tokenizer.encode("😀😀")[:-1])[0] == "😀" + BAD


def test_a_space_survives_any_number_of_special_tokens():
    tokenizer = toy_tokenizer("sentencepiece")
    prompt = tokenizer.encode("a") + [EOS] * 100
    assert stream(tokenizer, prompt, [EOS] * 100 + tokenizer.encode("the"))[0] == " the"


@pytest.mark.download
@pytest.mark.parametrize("model", [SMOLLM, DISTILGPT2])
def test_real_tokenizers_stream_as_they_decode(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = random.Random(0).choices([*range(300)] * 100 + [*range(len(tokenizer))], k=3000)
    tokens += tokenizer.encode("naïve 中文 😀 \ufffd , it 's") + tokenizer.all_special_ids
    prompt = tokenizer.encode("Say")
    assert "Say" + stream(tokenizer, prompt, tokens)[0] == decode(tokenizer, prompt + tokens)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("stop", "text", "is_found"),
    [
        (["</s>"], "ab", True),
        (["b</s>"], "a", True),
        (["</s><s>c"], "ab", True),
        (["never", "<s>"], "ab", True),
        (["d</s>"], "abcd", False),  # its mark leaves no trace in the text
        (["s", ">"], "abcd", False),  # part of a special token's name is not that token
        (["bc"], "a", True),
    ],
)
def test_a_stop_string_that_holds_a_special_token(kind, stop, text, is_found):
    tokenizer = toy_tokenizer(kind)
    a, b, c, d = (tokenizer.encode(f"x{letter}")[-1] for letter in "abcd")
    detokenizer, pieces = Detokenizer(tokenizer, [a], stop), []
    for token in [a, b, EOS, BOS, c, d]:
        pieces.append("" if detokenizer.stopped else detokenizer.add(token))
    assert ("".join(pieces) + detokenizer.flush(), detokenizer.stopped) == (text, is_found)


def test_a_special_token_that_the_model_spells_out_stops_it_too():
    tokenizer = toy_tokenizer("byte_level")
    detokenizer = Detokenizer(tokenizer, [BOS], ["</s>"])
    pieces = [detokenizer.add(tokenizer.encode(letter)[-1]) for letter in "a</s>"]
    assert ("".join(pieces), detokenizer.stopped) == ("a", True)


def test_an_engine_decodes_a_token_once_until_its_tokenizer_changes(
    tmp_path, make_llm, monkeypatch
):
    llm, asked = make_llm(save_text_model(tmp_path, "byte_level")), []
    real = detokenizer.token_bytes
    monkeypatch.setattr(detokenizer, "token_bytes", lambda t, n: asked.append(n) or real(t, n))
    first, second = (llm.generate("one", max_tokens=40) for _ in range(2))
    assert first == second and len(asked) == len(set(asked))

    letter = next(n for n in llm.tokenizer.convert_ids_to_tokens(first.token_ids) if n in "DOsp")
    llm.tokenizer.add_special_tokens({"pad_token": letter})
    again = llm.generate(first.prompt_token_ids, max_tokens=40)
    assert again.text.count(letter) < first.text.count(letter)
