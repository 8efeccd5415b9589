import io
import json
import sys

import pytest

from tinyengine import SamplingParams
from tinyengine.cli import prompt_file
from tinyengine.cli.prompt_file import read_prompt_file

DEFAULTS = SamplingParams(max_tokens=7, seed=3)
PROMPTS = [
    "Café 東京",
    "  indented, with a line separator \u2028 and a form feed \f ",
    "[INST] {x}",
]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
TEXTS = {
    "txt": "\n".join(PROMPTS),
    "jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False),
}
SAVED_AS = {
    "clean": lambda text: (text + "\n").encode(),
    "no final newline": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n") + "\n\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, data, encoding=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompt_file(str(tmp_path / name), encoding, DEFAULTS)

    return read


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("kind", TEXTS)
def test_every_way_of_saving_reads_the_same(read, monkeypatch, kind, form):
    data = SAVED_AS[form](TEXTS[kind])
    assert [row.prompt for row in read(f"a.{kind.upper()}", data)] == PROMPTS
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert [row.prompt for row in read_prompt_file("-", None, DEFAULTS)] == PROMPTS


def test_a_legacy_encoding_is_refused_until_it_is_named(read):
    data = "plain\ncafé “x”".encode("cp1252")
    with pytest.raises(ValueError, match="line 2.*--encoding"):
        read("a.txt", data)
    assert read("a.txt", data, "cp1252")[1].prompt == "café “x”"
    with pytest.raises(ValueError, match="not a known text encoding"):
        read("a.txt", data, "klingon")


def test_a_rows_options_override_the_flags(read):
    messages = [{"role": "user", "content": "hi"}]
    row = {"messages": messages, "prompt": None, "max_tokens": 2.0, "stop": "x", "seed": None}
    [found] = read("a.jsonl", json.dumps(row))
    assert found.messages == messages
    assert found.params == SamplingParams(max_tokens=2, stop=["x"], seed=3)


@pytest.mark.parametrize(
    "row, cause",
    [
        ('{"prompt": "a"', "not valid JSON"),
        ('"a"', "expected an object"),
        ("{}", 'either "prompt" or "messages"'),
        ('{"prompt": "a", "messages": []}', "not both"),
        ('{"promt": "a"}', "did you mean 'prompt'"),
        ('{"prompt": "a", "Temperature": 1}', "did you mean 'temperature'"),
        ('{"prompt": "a", "max-tokens": 1}', "did you mean 'max_tokens'"),
        ('{"prompt": "a", "topP": 1}', "did you mean 'top_p'"),
        ('{"prompt": "a", "Messages": []}', "did you mean 'messages'"),
        ('{"prompt": "a", "max_new_tokens": 1}', "equivalent is 'max_tokens'"),
        ('{"prompt": "a", "Length-Penalty": 1}', "no equivalent"),
        ('{"prompt": "a", "dtype": "float16"}', "engine option"),
        ('{"prompt": "a", "prompt": "b"}', "appears twice"),
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"prompt": "a", "max_tokens": "5"}', "max_tokens"),
        ('{"prompt": ' + "[" * 32 + "]" * 32 + "}", "nested more than 32"),
        ('{"prompt": ' + "[" * 100_000, "nested more than 32"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize(
    "name, layout",
    [("a.jsonl", '{"prompt": "ok"}\n\n%s\n'), ("a.json", '[\n{"prompt": "ok"},\n%s\n]')],
)
def test_a_bad_row_is_named_by_its_line(read, name, layout, row, cause):
    with pytest.raises(ValueError, match=f"{name}, line 3: .*{cause}"):
        read(name, layout % row)


@pytest.mark.parametrize(
    "name, data, cause",
    [
        ("a.txt", " \n\n", "holds no prompts"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2: the array does not end"),
        ("a.csv", "prompt\nhello", "use .txt, .jsonl or .json"),
        ("a.txt", "PK\3\4\0\0", "NUL bytes"),
        ("a.txt", "a\n" * 11, "limit of 10 prompts"),
        ("a.txt", "a" * 101, "over the limit of .* MiB"),
    ],
)
def test_a_bad_file_is_refused(read, monkeypatch, name, data, cause):
    monkeypatch.setattr(prompt_file, "MAX_BYTES", 100)
    monkeypatch.setattr(prompt_file, "MAX_PROMPTS", 10)
    with pytest.raises(ValueError, match=cause):
        read(name, data)
