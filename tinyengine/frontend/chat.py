"""A conversation becomes text by the model's own template, which must not lose any of it."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Message = dict[str, Any]
# What a model is meant to read. Other keys, such as an id or a name, are the template's to ignore.
PAYLOADS = ("tool_calls", "function_call", "images", "audio")


def end_of_turn(tokenizer: Any) -> list[int]:
    """Many a tuned model keeps its base's end token in its configs, and has its own only here."""
    token = getattr(tokenizer, "eos_token_id", None)
    return [] if token is None else [token]


def read_message(message: Any) -> Message:
    """A copy whose content is a string, unless it is a tool's result or a bare tool call."""
    fields = dict(message) if isinstance(message, Mapping) else {}
    role, content = fields.get("role"), fields.get("content")
    if isinstance(content, list | tuple):
        fields["content"] = content = "\n".join(map(_text_of, content))  # as vLLM joins them
    is_call = content is None and any(map(fields.get, PAYLOADS))
    is_result = isinstance(content, Mapping) and role in ("tool", "ipython")
    if not isinstance(role, str) or not (isinstance(content, str) or is_call or is_result):
        raise TypeError("each message must be a dict with a 'role' and a 'content' string")
    if not re.fullmatch("[a-z_]+", role):
        raise ValueError(f"a role is a lower-case word such as 'user', not {role[:40]!r}")
    if is_call and "content" in fields:
        fields["content"] = ""  # a template would print "None"
    return fields


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind != "text":
        raise ValueError(f"the model reads only text, and not a part of type {kind[:40]!r}")
    if kind != "text" or not isinstance(part.get("text"), str):
        raise TypeError("give a 'content' string, or parts such as {'type': 'text', 'text': ...}")
    return part["text"]


class Template:
    """The chat template, with one call's tools and variables."""

    def __init__(self, tokenizer: Any, tools: Any = None, variables: Any = None) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError("this model has no chat template; give it a plain prompt instead")
        if not isinstance(tools, list | tuple | None):
            raise TypeError(f"tools must be a list, not {type(tools).__name__}")
        if not isinstance(variables, Mapping | None):
            raise TypeError(f"chat_template_kwargs must be a dict, not {type(variables).__name__}")
        self.tokenizer, self.tools, self.variables = tokenizer, tools or None, variables or {}
        for name in self.variables:
            self._check_variable(str(name))

    def render(self, messages: Sequence[Message], with_tools: bool = True) -> str:
        options = {"tools": self.tools if with_tools else None, **self.variables}
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the model's chat template refused the messages: {error}") from error

    def encode(self, messages: Sequence[Message], tokenizer: Any) -> list[int]:
        """Not the ids of `render`'s text: a tokenizer may keep special tokens out of a content."""
        options = {"tools": self.tools, "tokenizer_kwargs": {"verbose": False}, **self.variables}
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False, **options
        )

    def check_nothing_is_dropped(self, messages: list[Message], text: str) -> None:
        """A part is dropped if changing it leaves `text` as it is. Rewriting it is fine."""

        def is_dropped(index: int, key: str, other: Any) -> bool:
            changed = {k: v for k, v in (messages[index] | {key: other}).items() if v is not None}
            return self._or_none([*messages[:index], changed, *messages[index + 1 :]]) == text

        # Most templates copy the contents, and then one rendering clears all the messages at once.
        contents = [str(message.get("content", "")) for message in messages]
        marked = [m | {"content": f"{contents[i]}~{i}~{i}~"} for i, m in enumerate(messages)]
        copied = set(re.findall(r"~(\d+)~\1~", self._or_none(marked) or ""))
        copied -= set(re.findall(r"~(\d+)~\1~", text))
        for index, message in enumerate(messages):
            probes: dict[str, Any] = {key: None for key in PAYLOADS if message.get(key)}
            if contents[index].strip() and str(index) not in copied:
                probes["content"] = "1" if contents[index].startswith("0") else "0"
            for key, other in probes.items():
                if is_dropped(index, key, other):
                    raise ValueError(
                        f"the model's chat template drops the {key} of message {index}, whose role "
                        f"is {message['role']!r}; move that into the text of a 'user' message"
                    )
        if self.tools and self._or_none(messages, with_tools=False) == text:
            raise ValueError("the model's chat template drops tools; describe them in a message")

    def _or_none(self, messages: list[Message], with_tools: bool = True) -> str | None:
        try:
            return self.render(messages, with_tools)
        except ValueError:  # it noticed the change
            return None

    def _check_variable(self, name: str) -> None:
        apply: Callable[..., Any] = self.tokenizer.apply_chat_template
        reserved = {"messages", *inspect.signature(apply).parameters} - {"documents"}
        if name in reserved:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}, which is not a variable")
        # People send one set of switches to many models, so one that is unknown is no error.
        if name not in re.findall(r"\w+", self.tokenizer.get_chat_template(tools=self.tools)):
            message = f"the model's chat template never reads {name[:40]!r}"
            if name == "documents":
                raise ValueError(f"{message}; put them in a message")
            warnings.warn(f"{message}, so it has no effect", stacklevel=2)
