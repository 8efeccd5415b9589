"""When something fails, say which of the reader's engine cells are no longer the book's."""

import difflib
import hashlib
import json
import linecache
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from IPython import get_ipython
from mine import engine_cells, notebooks

HEADING = "These engine cells, which this chapter imports, are not as the book has them."


def describe_edits() -> str:
    """The saved edits to the chapters that have been imported, or nothing if there are none."""
    imported = {name.partition(",")[0] for name in list(linecache.cache)}
    edits = [
        edit for path in notebooks().values() if path.name in imported for edit in _edits(path)
    ]
    advice = "Then save that notebook, and restart this one's kernel."
    return "\n\n".join([HEADING, *edits, advice]) if edits else ""


def _edits(path: Path) -> Iterator[str]:
    committed = _committed(path)
    if committed is None:
        yield from _edits_by_id(path)
        return
    theirs, yours = list(engine_cells(committed).values()), engine_cells(path.read_bytes())
    numbers, sources = list(yours), list(yours.values())
    changes = difflib.SequenceMatcher(None, sources, theirs, autojunk=False).get_opcodes()
    for kind, start, end, their_start, their_end in changes:
        if kind == "equal":
            continue
        cells = ", ".join(f"cell [{number}]" for number in numbers[start:end])
        now = "".join(sources[start:end]).splitlines()
        book = "".join(theirs[their_start:their_end]).splitlines()
        lines = list(difflib.unified_diff(now, book, n=2, lineterm=""))[2:]
        diff = "\n".join("    ..." if line.startswith("@@") else f"  {line}" for line in lines)
        yield (
            f"{path.name}, {cells or 'a cell that is gone or has lost its `engine` tag'}:\n{diff}\n"
            "To restore it, take out the lines marked - and put in those marked +. Or drop all "
            f"your changes to the chapter, answers too, with: git restore book/{path.name}"
        )


def _committed(path: Path) -> bytes | None:
    command = ["git", "show", f"HEAD:./{path.name}"]
    try:
        return subprocess.run(command, cwd=path.parent, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def _edits_by_id(path: Path) -> Iterator[str]:
    """Without git: `rebuild.py` names a cell by a hash of its source, and an edit keeps it."""
    text = path.read_bytes()
    code = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    for number, source in engine_cells(text).items():
        if hashlib.sha256(f"0{source[:-1]}".encode()).hexdigest()[:8] != code[number - 1].get("id"):
            yield (
                f"{path.name}, cell [{number}], which begins `{source.splitlines()[0]}`.\n"
                "To restore it, copy that cell from a fresh download of the book."
            )


def explain_failures() -> None:
    """In a notebook, follow any exception with the edits that may have caused it."""

    def explain(result: Any) -> None:
        error = result.error_in_exec
        is_explained = any(HEADING in note for note in getattr(error, "__notes__", ()))
        if error and not is_explained and (edits := describe_edits()):
            print(edits, file=sys.stderr)

    if shell := get_ipython():
        shell.events.register("post_run_cell", explain)
