"""The model families. One file has a family's forward pass, and how its config.json is read."""

from tinyengine.models import gpt2, llama

FAMILIES = llama.FAMILIES | gpt2.FAMILIES  # by `model_type`
