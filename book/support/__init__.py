"""What the chapters share. Each chapter's own figures and checkers are in `support.chNN`."""

import sys
from pathlib import Path

# The book explains the engine that stands beside it, whether or not that one is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.edits import explain_failures  # noqa: E402
from support.example import (  # noqa: E402
    PARAMS,
    PROMPTS,
    assert_reference,
    real_folder,
    real_model,
    real_tokenizer,
    reference_logits,
    reference_tokens,
    run_example,
    toy_folder,
    toy_llm,
    toy_model,
)
from support.ladder import draw_ladders, time_windows  # noqa: E402
from support.scores import scoreboard  # noqa: E402
from support.source import show_source  # noqa: E402
from support.tracing import record  # noqa: E402

__all__ = [
    "PARAMS",
    "PROMPTS",
    "assert_reference",
    "draw_ladders",
    "real_folder",
    "real_model",
    "real_tokenizer",
    "record",
    "reference_logits",
    "reference_tokens",
    "run_example",
    "scoreboard",
    "show_source",
    "time_windows",
    "toy_folder",
    "toy_llm",
    "toy_model",
]

explain_failures()
