"""Exercises. A checker never raises, so a notebook runs on past one that is unsolved.

A checker `check_x` in `support/chNN.py` has its solution, `x`, in `solutions/chNN.py`. Beside it
stands `x_wrong`, a plausible mistake that the tests require the checker to catch.
"""

import ast
import html
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SOLUTIONS = Path(__file__).resolve().parents[1] / "solutions"
UNSOLVED, WRONG, CORRECT = "Not solved yet", "Not right yet", "Correct"


class Mismatch(AssertionError):
    """An answer differs from what was expected."""


def expect(got: Any, wanted: Any, what: str, reveal: bool = True) -> None:
    """Raise at the first difference between two values, tensors or nested lists."""
    got, wanted = (x.tolist() if hasattr(x, "tolist") else x for x in (got, wanted))
    if got is ...:
        raise NotImplementedError
    if isinstance(got, list | tuple) and isinstance(wanted, list | tuple):
        for index, pair in enumerate(zip(got, wanted, strict=False)):
            expect(pair[0], pair[1], f"{what}[{index}]", reveal)
        if len(got) != len(wanted):
            raise Mismatch(f"{what} has {len(got)} entries, and should have {len(wanted)}")
    elif got != wanted:
        raise Mismatch(
            f"{what} is {got!r}, and should be {wanted!r}" if reveal else f"{what} is not {got!r}"
        )


@dataclass(frozen=True, repr=False)
class Verdict:
    status: str
    detail: str
    hint: str
    solution: str

    def __repr__(self) -> str:
        return f"{self.status}. {self.detail}".strip()

    def _repr_html_(self) -> str:
        edge = {UNSOLVED: "#66727F", WRONG: "#C43E00", CORRECT: "#009E73"}[self.status]
        return (
            f'<div style="border-left:4px solid {edge};padding:2px 10px">'
            f"<b>{self.status}.</b> {html.escape(self.detail)}"
            f"<details><summary>Hint</summary>{html.escape(self.hint)}</details>"
            f"<details><summary>Solution</summary><pre>{html.escape(self.solution)}</pre></details>"
            "</div>"
        )


class Exercise:
    """Call it with an answer to get a `Verdict`."""

    def __init__(self, check: Callable[[Any], str | None], hint: str) -> None:
        self.check, self.hint = check, hint
        self.name = check.__name__.removeprefix("check_")
        self.file = SOLUTIONS / f"{check.__module__.rpartition('.')[2]}.py"

    def __call__(self, answer: Any) -> Verdict:
        try:
            if answer is ...:
                raise NotImplementedError
            status, detail = CORRECT, self.check(answer) or ""
        except NotImplementedError:
            status, detail = UNSOLVED, "Fill in the cell and run it again."
        except Mismatch as error:
            status, detail = WRONG, f"{error}."
        except Exception as error:
            status, detail = WRONG, f"It raised {type(error).__name__}: {error}"
        return Verdict(status, detail, self.hint, self.solution())

    def solution(self) -> str:
        text = self.file.read_text(encoding="utf-8")
        for node in ast.parse(text).body:
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else None
            if getattr(node, "name", name) == self.name:
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
                return "\n".join(text.splitlines()[first - 1 : node.end_lineno])
        raise LookupError(f"solutions/{self.file.name} does not define {self.name}")


def exercise(hint: str) -> Callable[[Callable[[Any], str | None]], Exercise]:
    """Decorate a checker: it calls `expect`, and may return a remark for a correct answer."""
    return lambda check: Exercise(check, hint)
