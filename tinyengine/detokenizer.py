"""Turn tokens into text as they arrive, and find stop strings in it."""

from collections.abc import Sequence
from typing import Any

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # how the first bytes of a character decode
CONTEXT = 8  # tokens kept, so that a token costs the same however long the text is


class Detokenizer:
    """A token cannot be decoded alone: its leading space depends on what came before, and it
    may hold only part of a character. So this decodes the last few, and takes what is new.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self.tokenizer = tokenizer
        self.stop = stop
        self.stopped = False
        self.recent = list(prompt)
        self.num_taken = len(self._shorten())  # characters of `recent` that are not new
        self.held = ""  # text that may yet turn out to start a stop string
        self.num_to_hold = max(map(len, stop), default=1) - 1

    def add(self, token: int) -> str:
        """Return the text that this token makes final. Sets `stopped` at a stop string."""
        self.recent.append(token)
        text = self._decode(self.recent)
        if len(text) == self.num_taken and text == self._decode(self.recent[:-1]) != "":
            self.recent.pop()  # a special token adds nothing, and must not displace the context
            return ""
        complete = len(text.rstrip(INCOMPLETE))
        overdue = len(self.recent) > 8 * CONTEXT
        if overdue:  # those are invalid bytes: a character has four at most
            complete = max(complete, len(text) - 3)
        new = text[self.num_taken : complete]
        self.num_taken += len(new)
        if overdue or (complete == len(text) and len(self.recent) > 2 * CONTEXT):
            self.num_taken += len(self._shorten()) - len(text)
        return self._release(new, self.num_to_hold)

    def flush(self) -> str:
        """Return what was held back, now that no token will follow."""
        if self.stopped:
            return ""
        return self._release(self._decode(self.recent)[self.num_taken :], 0)

    def _release(self, new: str, num_to_hold: int) -> str:
        text = self.held + new
        if matches := [index for string in self.stop if (index := text.find(string)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        cut = max(0, len(text) - num_to_hold)
        self.held = text[cut:]
        return text[:cut]

    def _shorten(self) -> str:
        """Drop old tokens, cutting between characters if possible. Returns the text of the rest."""
        for length in range(CONTEXT, CONTEXT + 4):
            text = self._decode(self.recent[-length:])
            if not text.startswith(INCOMPLETE):
                break
        self.recent = self.recent[-length:]
        return text

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self.tokenizer.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
