import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tinyengine.cli.main import main
from tinyengine.models.toy import save_toy_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A toy model with one token for each byte, so it writes control codes and broken UTF-8."""
    folder = save_toy_model(tmp_path_factory.mktemp("bytes"), vocab_size=256)
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    wrapped.save_pretrained(folder)
    return folder


@pytest.fixture
def cli(model, capsys):
    def run(command, *arguments):
        options = ["--model", model, "--device", "cpu", "--dtype", "float64"]
        status = main([str(word) for word in (command, *options, *arguments)])
        return status, *capsys.readouterr()

    return run
