"""Check that the mega-step loop, the one-step loop and transformers give the same tokens."""

import argparse
import random
from typing import Any

from tinyengine.cli.options import add_flags, given
from tinyengine.cli.terminal import show
from tinyengine.completion import Completion, output_hash
from tinyengine.config import EngineConfig, SamplingParams
from tinyengine.llm import LLM
from tinyengine.verify import Verifier

GREEDY_OPTIONS = ("max_tokens", "repetition_penalty", "stop_token_ids", "ignore_eos")
ONE_STEP_LOOP = {"mega_step_size": 1, "num_speculative_tokens": 0, "pipeline_parallel_size": 1}
QUESTIONS = (
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Give me one tip for a good night's sleep.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="default: four questions")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    add_flags(parser, "sampling options", GREEDY_OPTIONS)


def run(args: argparse.Namespace, engine_options: dict[str, Any]) -> int:
    params = SamplingParams(**given(args, GREEDY_OPTIONS))
    config = EngineConfig(**engine_options)

    # One model at a time, so that verifying needs no more memory than running.
    with LLM(args.model, **engine_options) as llm:
        prompts, outputs = _first_run(llm, args, params)
    for prompt, output in zip(prompts, outputs, strict=True):
        show(f"> {prompt}\n{output.text.strip() or output.token_ids}\n")
    runs = [(_describe(config), outputs, llm.stats.scheduler_calls)]
    prompt_ids = [output.prompt_token_ids for output in outputs]
    with LLM(args.model, **engine_options | ONE_STEP_LOOP) as llm:
        outputs = llm.generate(prompt_ids, params)
    runs.append((_describe(llm.config), outputs, llm.stats.scheduler_calls))
    verifier = Verifier(args.model, prompt_ids, params, config)

    width = max(len(name) for name, _, _ in runs)
    show(f"{'':{width}}  {'output hash':>12}  {'scheduler calls':>15}")
    for name, outputs, calls in runs:
        show(f"{name:{width}}  {output_hash(outputs):12}  {calls:15}")
    show(f"{'transformers':{width}}  {output_hash(verifier.expected):12}\n")

    # The hash can collide, so it is the tokens that decide.
    found = [(name, d) for name, outputs, _ in runs for d in verifier.differences(outputs)]
    for name, difference in found:
        show(f"{name}: {difference}")
    if not all(difference.is_near_tie for _, difference in found):
        show("FAILED: the tokens differ by more than rounding can explain.")
        return 1
    if found:
        show("Only near-ties differ. Tokens after one are not compared; a wider --dtype has fewer.")
    else:
        show(f"All {sum(map(len, verifier.expected))} tokens are the same in all three.")
    return 0


def _first_run(
    llm: LLM, args: argparse.Namespace, params: SamplingParams
) -> tuple[list[Any], list[Completion]]:
    prompts: list[Any] = args.prompts or list(QUESTIONS)
    if args.chat or (not args.prompts and getattr(llm.tokenizer, "chat_template", None)):
        return prompts, llm.chat([[{"role": "user", "content": p}] for p in prompts], params)
    if not args.prompts and llm.tokenizer is None:
        vocabulary = range(llm.encoder.vocab_size)
        prompts = [random.Random(length).choices(vocabulary, k=length) for length in (1, 7, 15, 18)]
    return prompts, llm.generate(prompts, params)


def _describe(config: EngineConfig) -> str:
    stages, drafts = config.pipeline_parallel_size, config.num_speculative_tokens
    loop = f"{config.mega_step_size} step{'s' * (config.mega_step_size > 1)} per call"
    return (f"{stages} stages" if stages > 1 else loop) + (f", {drafts} drafts" if drafts else "")
