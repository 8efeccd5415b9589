"""Continue some prompts with your engine.

It needs: pip install torch safetensors tokenizers huggingface_hub
"""

import argparse
import math
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from mine.ch01 import output_hash
from mine.ch10 import Llama
from mine.ch11 import SamplingParams
from mine.ch13 import build_engine
from tokenizers import Tokenizer

BLOCK_SIZE = 16


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="+")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama's folder or Hub id"
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "bfloat16"])
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not all(args.prompts) or args.max_tokens < 1:
        parser.error("a prompt cannot be empty, and --max-tokens must be 1 or more")
    if not (args.temperature >= 0 and 0 < args.top_p <= 1):
        parser.error("--temperature cannot be negative, and --top-p must be above 0 and at most 1")
    return args


def main():
    args = parse_arguments()
    folder = Path(args.model)
    if not folder.is_dir():
        wanted = ["config.json", "tokenizer.json", "model*.safetensors"]
        folder = Path(snapshot_download(args.model, allow_patterns=wanted))
    model = Llama(folder, getattr(torch, args.dtype))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    prompts = [tokenizer.encode(text).ids for text in args.prompts]
    params = SamplingParams(args.max_tokens, (), args.temperature, args.top_p, args.seed)
    eos = getattr(model.config, "eos_token_id", None)  # one id, a list of them, or none
    engine = build_engine(
        model,
        block_size=BLOCK_SIZE,
        num_blocks=sum(math.ceil((len(p) + args.max_tokens) / BLOCK_SIZE) for p in prompts),
        eos_token_ids=(eos,) if isinstance(eos, int) else tuple(eos or ()),
    )
    outputs = engine.generate(prompts, [params] * len(prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        print(tokenizer.decode(prompt + output), end="\n\n")
    print("Hash:", output_hash(outputs))


if __name__ == "__main__":
    main()
