"""The tokenizer is the one that transformers would load, or the refusal says why there is none."""

import shutil
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.checkpoints import edit_json, refusal
from tests.toy_tokenizers import VOCAB_SIZE, save_text_model
from tinyengine.loading.checkpoint import open_checkpoint

TEXT = " the  quick\nbrown fox, é 中文"
DEEPSEEK = "deepseek-ai/DeepSeek-R1-Distill-Llama-toy"


@pytest.mark.parametrize("name", [DEEPSEEK, Path(DEEPSEEK), f"./{DEEPSEEK}", "plain"], ids=repr)
@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "GPT2Tokenizer", None])
def test_the_ids_are_those_of_autotokenizer(tmp_path, monkeypatch, make_llm, name, kind):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir(parents=True)
    edit_json(
        save_text_model(Path(name), "byte_level") / "tokenizer_config.json", tokenizer_class=kind
    )
    ours, theirs = open_checkpoint(name).load_tokenizer(), AutoTokenizer.from_pretrained(name)
    assert type(ours) is type(theirs)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    if name == DEEPSEEK:
        assert ours.decode(ours.encode(TEXT), skip_special_tokens=True) == TEXT


@pytest.mark.parametrize(
    ("family", "saved_by", "is_fixed"),
    [("mistral", "4.50.0", True), ("mistral", "5.1.0", False), ("qwen2", "4.50.0", False)],
)
def test_an_old_mistrals_regex_is_fixed_and_no_other_is_touched(
    copy_of, family, saved_by, is_fixed
):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    names = [*sorted(alphabet), "'T", "Th", "The", *(f"<{n}>" for n in range(100_000))]
    merges = [("'", "T"), ("T", "h"), ("Th", "e")]
    core = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, merges))
    splitter = pre_tokenizers.Split(Regex(r"\p{L}+|\P{L}"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [splitter, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    folder = copy_of(family)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    edit_json(folder / "config.json", transformers_version=saved_by)
    ours = open_checkpoint(folder).load_tokenizer().encode("'The")
    plain = AutoTokenizer.from_pretrained(folder).encode("'The")
    assert ours == ([names.index(name) for name in ("'T", "h", "e")] if is_fixed else plain)
    assert (ours != plain) == is_fixed


def test_a_name_in_config_json_is_not_the_models_name(tmp_path):
    folder = save_text_model(tmp_path, "byte_level")
    edit_json(folder / "config.json", _name_or_path=DEEPSEEK)
    assert open_checkpoint(folder).transformers_config.name_or_path == str(folder)


@pytest.mark.parametrize("with_config", [False, True])
def test_tokenizer_model_alone(folder, with_config):
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15")
    if with_config:
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert "tiktoken" not in refusal(folder, ValueError, "sentencepiece and protobuf")


def test_the_old_files_of_a_bpe_tokenizer_load(copy_of, tmp_path):
    folder, source = copy_of("gpt2", vocab_size=VOCAB_SIZE), save_text_model(tmp_path, "byte_level")
    for file in AutoTokenizer.from_pretrained(source).backend_tokenizer.model.save(str(source)):
        shutil.copy(file, folder)
    ours, theirs = open_checkpoint(folder).load_tokenizer(), AutoTokenizer.from_pretrained(folder)
    assert ours.decode(theirs.encode(TEXT)) == TEXT


@pytest.mark.parametrize("way", ["text", "chat", "ids", "stop_token_ids"])
def test_an_added_token_beyond_the_embedding_is_named_by_its_text(tmp_path, make_llm, way):
    tokenizer = AutoTokenizer.from_pretrained(save_text_model(tmp_path, "byte_level"))
    tokenizer.add_tokens([*(f"<{n}>" for n in range(VOCAB_SIZE - len(tokenizer))), "[PAD\x1b]"])
    tokenizer.save_pretrained(tmp_path)
    llm = make_llm(tmp_path)
    call = {
        "text": lambda: llm.generate("a [PAD\x1b]"),
        "chat": lambda: llm.chat([{"role": "user", "content": "[PAD\x1b]"}]),
        "ids": lambda: llm.generate([3, VOCAB_SIZE]),
        "stop_token_ids": lambda: llm.generate("a", stop_token_ids=[VOCAB_SIZE]),
    }
    with pytest.raises(ValueError, match=rf"'\[PAD\\x1b\]' has the id {VOCAB_SIZE}"):
        call[way]()
