"""Complete prompts. One prompt is streamed; several are printed in order as they finish."""

import argparse
import json
import sys
from contextlib import closing
from dataclasses import asdict
from typing import Any

from tinyengine.cli.options import add_flags, given
from tinyengine.cli.prompt_file import PromptRow, errors_at, read_prompt_file
from tinyengine.cli.terminal import show
from tinyengine.config import SAMPLING_OPTIONS, SamplingParams
from tinyengine.frontend import calls
from tinyengine.frontend.generation import Generation
from tinyengine.frontend.option_names import advice
from tinyengine.llm import LLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    parser.add_argument(
        "--prompts-file", metavar="FILE", help="a .txt, .jsonl or .json, or - for standard input"
    )
    parser.add_argument("--encoding", help="the file's encoding, if it is not UTF-8, -16 or -32")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    add_flags(parser, "sampling options", SAMPLING_OPTIONS)


def run(args: argparse.Namespace, engine_options: dict[str, Any]) -> int:
    rows = _read_rows(args)
    with LLM(args.model, **engine_options) as llm:
        generations = [_prepare(llm, row, args.chat) for row in rows]
        if len(rows) == 1 and rows[0].params.n == 1 and not args.json:
            with closing(calls.Stream(llm.dispatcher, generations[0])) as pieces:
                for piece in pieces:
                    show(piece, end="")
            show("")
            return 0
        with closing(calls.complete(llm.dispatcher, generations, use_tqdm=True)) as results:
            for index, result in enumerate(results):
                samples = result if isinstance(result, list) else [result]
                for number, completion in enumerate(samples):
                    place = {"index": index, "sample": number, "extra": rows[index].extra}
                    label = f"[{index}.{number}]" if len(samples) > 1 else f"[{index}]"
                    text = f"{label} {completion}"
                    show(json.dumps(asdict(completion) | place) if args.json else text)
    return 0


def _read_rows(args: argparse.Namespace) -> list[PromptRow]:
    params = SamplingParams(**given(args, SAMPLING_OPTIONS))
    if bool(args.prompts) == (args.prompts_file is not None):
        raise ValueError("give either prompts or --prompts-file")
    if args.prompts:
        return [
            PromptRow(f"prompt {index}", params, text) for index, text in enumerate(args.prompts)
        ]
    rows = read_prompt_file(args.prompts_file, args.encoding, params)
    for key in dict.fromkeys(k for row in rows for k, v in row.extra.items() if v is not None):
        if hint := advice(key, SAMPLING_OPTIONS):  # a slip, or a column with a similar name
            show(f"tinyengine: {key!r} is not an option, and has no effect{hint}", file=sys.stderr)
    return rows


def _prepare(llm: LLM, row: PromptRow, chat: bool) -> Generation:
    messages = row.messages
    if chat and messages is None:
        messages = [{"role": "user", "content": row.prompt}]
    with errors_at(row.where):
        if messages is not None:
            generation = llm.intake.from_chat(messages, row.params, **row.chat_options)
        elif any(row.chat_options.values()):
            raise ValueError(
                f'{" and ".join(row.chat_options)} can go only with "messages" or --chat'
            )
        else:
            generation = llm.intake.from_prompt(row.prompt, row.params)
    generation.rename(row.where)
    return generation
