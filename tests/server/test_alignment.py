"""Tokens are placed in their text, however they split its characters and however it is cut."""

import random

import pytest

from tests.toy_tokenizers import KINDS, toy_tokenizer
from tinyengine import SamplingParams
from tinyengine.frontend.async_calls import Delivery
from tinyengine.frontend.detokenizer import Detokenizer
from tinyengine.frontend.generation import Generation
from tinyengine.scheduler.request import Request, RequestUpdate
from tinyengine.server.alignment import Alignment, Spelling

TEXT = "the train goes to 東京 then é😀 a"


def place(tokenizer, prompt, tokens, at_a_time, stop=()):
    """The text, and its tokens as they are placed when a few arrive at a time."""
    request = Request(0, prompt, SamplingParams())
    sample = Generation(request, Detokenizer(tokenizer, prompt, stop), "the prompt")
    alignment, placed = Alignment(), []
    while not sample.finish_reason:
        start = sample.num_ready
        reason = "length" if start + at_a_time >= len(tokens) else None
        sample.add(RequestUpdate(0, tokens[start : start + at_a_time], [], reason))
        new = slice(start, sample.num_ready)
        placed += alignment.add(Delivery(0, sample, new, sample.finish_reason))
    assert [one.position for one in placed] == list(range(sample.num_ready))
    return "".join(sample.pieces), placed


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_are_the_tokenizers_own(kind):
    tokenizer = toy_tokenizer(kind)
    encoded = tokenizer(TEXT, return_offsets_mapping=True)
    tokens, wanted = encoded.input_ids, [start for start, _ in encoded.offset_mapping]
    assert wanted.count(TEXT.index("京")) == 3
    assert Spelling(tokenizer).offsets(tokens, TEXT) == wanted
    text, placed = place(tokenizer, tokens[:1], tokens[1:], 1)
    assert (text, [one.offset for one in placed]) == (TEXT, wanted[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_a_special_token_in_a_prompt_counts_only_if_it_is_in_the_text(kind):
    tokenizer, text = toy_tokenizer(kind), "ab the 中 a</s>"
    offsets = Spelling(tokenizer).offsets([*tokenizer.encode(text), 5], text)
    assert (offsets[:2], offsets[-2:]) == ([0, 0], [10, len(text)])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("at_a_time", [1, 3, 99])
@pytest.mark.parametrize("stop", ["hen", "京", "the", "never"])
def test_the_bytes_end_where_a_stop_string_cuts_the_text(kind, at_a_time, stop):
    bos, *tokens = toy_tokenizer(kind).encode(TEXT)
    text, placed = place(toy_tokenizer(kind), [bos], tokens, at_a_time, [stop])
    assert b"".join(one.data for one in placed).decode() == text == TEXT.partition(stop)[0]
    assert max(one.offset for one in placed) <= len(text)


def test_bytes_that_form_no_character():
    tokenizer, rng = toy_tokenizer("byte_level"), random.Random(0)
    for _ in range(200):
        tokens = rng.choices(range(len(tokenizer)), k=12)
        text, placed = place(tokenizer, [0], tokens, rng.randint(1, 5))
        assert b"".join(one.data for one in placed).decode(errors="replace") == text
        for one in placed:
            assert not one.data.isascii() or text.startswith(one.data.decode(), one.offset)
