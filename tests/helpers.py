import random

from tinyengine.loading import families

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
FAMILIES = list(families.FAMILIES)


def random_prompts(*lengths, seed=0, vocab_size=200):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


def ids(completions):
    return [completion.token_ids for completion in completions]
