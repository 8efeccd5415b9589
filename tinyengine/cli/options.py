"""The Python options as flags, spelled with dashes. Their values are checked in `config`."""

import argparse
from collections.abc import Iterable
from typing import Any

from tinyengine.config import OPTIONS, Option

METAVARS = {int: "N", float: "X", str: "TEXT"}


class _AddPair(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, text: Any, flag: Any = None) -> None:
        token, _, value = text.partition("=")
        try:
            setattr(args, self.dest, getattr(args, self.dest, {}) | {int(token): float(value)})
        except ValueError:
            parser.error(f"{flag} takes a token id and a number, such as 42=-100, not {text!r}")


def add_flags(parser: argparse.ArgumentParser, title: str, names: Iterable[str]) -> None:
    group = parser.add_argument_group(title)
    for name in names:
        option, flag = OPTIONS[name], "--" + name.replace("_", "-")
        text = option.help + f" (default: {option.default})" * (option.default not in (None, ()))
        text = text.replace("%", "%%")  # argparse formats it
        group.add_argument(flag, default=argparse.SUPPRESS, help=text, **_how_to_parse(option))


def _how_to_parse(option: Option) -> dict[str, Any]:
    if option.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if option.choices:
        return {"choices": option.choices}
    if option.kind is dict:
        return {"action": _AddPair, "metavar": "ID=X"}
    one = {"type": option.kind, "metavar": METAVARS[option.kind]}
    if option.default != ():
        return one
    # Several strings after one flag could not be told from the prompts.
    return one | (
        {"action": "append"} if option.kind is str else {"action": "extend", "nargs": "+"}
    )


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named options that were on the command line."""
    return {name: getattr(args, name) for name in names if name in args}
