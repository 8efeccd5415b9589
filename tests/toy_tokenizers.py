"""Small tokenizers of the two kinds that real checkpoints have, built with no network."""

import functools

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tinyengine.models.toy import save_toy_model

KINDS = ["byte_level", "sentencepiece"]
BOS, EOS = 0, 1
VOCAB_SIZE = 320  # for a model; as in Qwen, its last few ids have no token
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)
WORDS = [" the", " then", " a", " is", " .", " ,", "   ", "ab", "é", " 中", "\ufffd"]


@functools.cache
def toy_tokenizer(kind):
    """Both add a BOS and have a chat template that writes one. Do not change them."""
    if kind == "byte_level":
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = sorted(splitter.alphabet())
        words = [splitter.pre_tokenize_str(word)[0][0] for word in [*WORDS, "文😀"]]
    else:
        words = [word.replace(" ", "▁") for word in WORDS]
        alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(words)))
    # Every prefix of a word is a token, so byte-level ones start and end inside characters.
    merges = list(dict.fromkeys((w[:n], w[n]) for w in words for n in range(1, len(w))))
    names = ["<s>", "</s>", *alphabet, *map("".join, merges)]
    vocab = {name: index for index, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocab, merges, byte_fallback=kind == "sentencepiece"))
    if kind == "byte_level":
        core.pre_tokenizer, core.decoder = splitter, decoders.ByteLevel()
    else:  # as in Llama 2's tokenizer.json
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(["<think>"])  # added, but not special
    assert len(tokenizer) < VOCAB_SIZE
    return tokenizer


def decode(tokenizer, token_ids):
    return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def save_text_model(folder, kind, **config):
    """A toy model with a tokenizer. It writes only whole characters, so its text can be read."""
    tokenizer = toy_tokenizer(kind)
    save_toy_model(folder, vocab_size=VOCAB_SIZE, **config)
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for token in range(VOCAB_SIZE):
        text = decode(tokenizer, [token, token])
        is_byte = kind == "sentencepiece" and token < 258
        if is_byte or not text or "\ufffd" in text:
            weights["lm_head.weight"][token] = 0
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
