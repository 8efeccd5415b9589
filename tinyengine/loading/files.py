"""Read files that someone else wrote: a damaged one gives a one-line error that names it."""

import json
import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any


def read_json(file: Path) -> dict[str, Any]:
    refuse_lfs_pointer(file)
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(file, one_line(error)) from error
    if not isinstance(content, dict):
        raise damaged(file, "it holds no JSON object")
    return content


def refuse_lfs_pointer(file: Path) -> None:
    """`git clone` without Git LFS leaves a few lines of text in place of each large file."""
    with file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{file} is only a Git LFS pointer; run `git lfs pull` in its folder")


def damaged(file: Path, cause: str) -> ValueError:
    return ValueError(f"{file} is damaged or cut off ({cause}); download or save it again")


def one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back the libraries' advice. Whatever matters in it, we raise as an error."""
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("transformers", "huggingface_hub")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
