"""Turn whatever a caller passes as prompts or conversations into checked lists of token ids."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from jinja2 import TemplateError

from tinyengine.config import check_number

MAX_PROMPT_CHARS = 1_000_000  # about a second of tokenising; longer contexts get 8 for each token


def split_prompts(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts as a list, and whether the caller gave one alone and not a batch."""
    if isinstance(prompts, str) or getattr(prompts, "ndim", None) == 1 and _holds_ids(prompts):
        return [prompts], True
    _check_ordered("prompts", prompts)
    items = prompts if isinstance(prompts, Sequence) else list(prompts)
    return ([items], True) if _holds_ids(items) else (list(items), False)


def split_conversations(messages: Any) -> tuple[list[Any], bool]:
    """The conversations as a list, and whether the caller gave one alone and not a batch."""
    _check_ordered("messages", messages)
    items = list(messages)
    return ([items], True) if items and isinstance(items[0], Mapping) else (items, False)


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int, max_model_len: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len

    def encode(self, prompt: Any) -> list[int]:
        """`prompt` is text or token ids."""
        if isinstance(prompt, str):
            return self._check_ids(self._tokenize(prompt, add_special_tokens=True))
        _check_ordered("a prompt", prompt)
        return self._check_ids(prompt)

    def encode_chat(self, messages: Any) -> list[int]:
        _check_ordered("a conversation", messages)
        messages = list(messages)
        if not messages:
            raise ValueError("the conversation is empty")
        for message in messages:
            fields = message if isinstance(message, Mapping) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise TypeError("each message must be a dict with a 'role' and a 'content' string")
        self._check_size(sum(len(message["content"]) for message in messages))
        if not getattr(self.tokenizer, "chat_template", None):
            raise ValueError("this model has no chat template; give it a plain prompt instead")
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refused the messages: {error}") from error
        # The template writes its own special tokens. Adding them again would double the BOS.
        return self._check_ids(self._tokenize(text, add_special_tokens=False))

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError("this model has no tokenizer, so it takes token ids and not text")
        self._check_size(len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"character {error.start} is a lone surrogate, not text") from None
        ids: list[int] = self.tokenizer.encode(
            text, add_special_tokens=add_special_tokens, verbose=False
        )
        return ids

    def _check_size(self, num_chars: int) -> None:
        limit = max(MAX_PROMPT_CHARS, 8 * self.max_model_len)
        if num_chars > limit:
            raise ValueError(
                f"the prompt has {num_chars:,} characters, and the limit is {limit:,} "
                f"with max_model_len={self.max_model_len}"
            )

    def _check_ids(self, ids: Any) -> list[int]:
        ids = ids if hasattr(ids, "__len__") else list(ids)
        if len(ids) == 0:
            raise ValueError("the prompt is empty; the model needs at least one token")
        if len(ids) >= self.max_model_len:
            raise ValueError(
                f"the prompt has {len(ids):,} tokens, which leaves no room for output within "
                f"max_model_len={self.max_model_len}"
            )
        name, highest = "a token id of this vocabulary", self.vocab_size - 1
        return [check_number(name, _plain(token), int, 0, highest) for token in _plain(ids)]


def _plain(value: Any) -> Any:
    """Arrays and tensors as Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _holds_ids(items: Any) -> bool:
    return len(items) > 0 and isinstance(_plain(items[0]), int | float)


def _check_ordered(name: str, value: Any) -> None:
    """Mappings, sets and bytes can be iterated, but never give what the caller meant."""
    wrong = isinstance(value, str | bytes | bytearray | memoryview | Mapping | Set)
    if wrong or not isinstance(value, Iterable) or getattr(value, "ndim", None) == 0:
        hint = "; pass its input_ids" if isinstance(value, Mapping) and "input_ids" in value else ""
        raise TypeError(f"{name} cannot be of type {type(value).__name__}{hint}")
