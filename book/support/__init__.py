"""What the chapters share. Each chapter's own figures and checkers are in `support.chNN`."""

import sys
from pathlib import Path

# The book explains the engine that stands beside it, whether or not that one is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from support.example import (  # noqa: E402
    PARAMS,
    PROMPTS,
    assert_reference,
    real_llm,
    reference_tokens,
    run_example,
    toy_folder,
    toy_llm,
)
from support.source import show_source  # noqa: E402

__all__ = [
    "PARAMS",
    "PROMPTS",
    "assert_reference",
    "real_llm",
    "reference_tokens",
    "run_example",
    "show_source",
    "toy_folder",
    "toy_llm",
]
