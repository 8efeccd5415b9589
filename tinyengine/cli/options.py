"""The Python options as flags, spelled with dashes. Their values are checked in `config`."""

import argparse
from collections.abc import Iterable
from typing import Any

from tinyengine.config import CHOICES, EngineConfig, SamplingParams

NUMBER, FRACTION = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}
SWITCH = {"action": argparse.BooleanOptionalAction}

FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    "device": ({}, "auto, cpu, cuda or cuda:N"),
    "dtype": ({"choices": CHOICES["dtype"]}, "auto is float32 on a CPU, half precision on CUDA"),
    "mega_step_size": (NUMBER, "decode steps per scheduler call; 1 is the ordinary loop"),
    "block_size": (NUMBER, "tokens per block of the KV cache"),
    "num_blocks": (NUMBER, "blocks in the KV cache"),
    "max_num_seqs": (NUMBER, "requests that run at once"),
    "max_num_batched_tokens": (NUMBER, "the token budget of one forward pass"),
    "max_model_len": (NUMBER, "the longest prompt plus output"),
    "enable_prefix_caching": (SWITCH, "reuse the KV of prompts that start alike"),
    "kernels": ({"choices": CHOICES["kernels"]}, "the kernels for everything but attention"),
    "attention_backend": ({"choices": CHOICES["attention_backend"]}, "the attention kernels"),
    "graph_mode": ({"choices": CHOICES["graph_mode"]}, "how the decode step is captured"),
    "compile": (SWITCH, "changes nothing: compiled kernels are the default"),
    "num_speculative_tokens": (NUMBER, "the most draft tokens to check per step"),
    "pipeline_parallel_size": (NUMBER, "processes to split the layers over"),
    "max_tokens": (NUMBER, "the most tokens to generate"),
    "temperature": (FRACTION, "0 is greedy"),
    "top_k": (NUMBER, "sample from the N likeliest tokens"),
    "top_p": (FRACTION, "sample from the likeliest tokens that add up to X"),
    "repetition_penalty": (FRACTION, "above 1 discourages tokens that have appeared"),
    "seed": (NUMBER, "makes sampling repeatable"),
    "stop": ({"action": "append", "metavar": "TEXT"}, "end before this text; repeat it for more"),
    "stop_token_ids": (NUMBER | {"action": "extend", "nargs": "+"}, "end at any of these tokens"),
    "ignore_eos": (SWITCH, "go on past the end-of-sequence token"),
    "logprobs": (NUMBER, "report the N likeliest tokens at each position, with --json"),
}


def add_flags(parser: argparse.ArgumentParser, title: str, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    defaults = vars(EngineConfig()) | vars(SamplingParams())
    for name in names:
        settings, text = FLAGS[name]
        if defaults[name] not in (None, ()):
            text += f" (default: {defaults[name]})"
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, default=argparse.SUPPRESS, help=text, **settings)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named options that were on the command line."""
    return {name: getattr(args, name) for name in names if name in args}
