"""Print text that we did not write."""

import re
import sys
from typing import TextIO

from tinyengine.utils.progress import ProgressBar

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def show(text: str, end: str = "\n", file: TextIO | None = None) -> None:
    """Print at once. What the terminal would obey, or cannot encode, is shown as an escape."""
    file = file or sys.stdout
    text = CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    encoding = file.encoding or "utf-8"
    ProgressBar.write(text.encode(encoding, "backslashreplace").decode(encoding), file, end)
    file.flush()


def notify(text: str) -> None:
    show(f"tinyengine: {text}", file=sys.stderr)
