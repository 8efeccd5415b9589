"""How single tokens are shown, and where each one lies in a text.

A token is a run of bytes, and may start or end inside a character. A stop string cuts the text
short of the tokens, and a stream holds text back, so the tokens can also be ahead of the text.
"""

import codecs
from collections import deque
from functools import cache, partial
from typing import Any, NamedTuple

from tinyengine.frontend.async_calls import Delivery
from tinyengine.frontend.detokenizer import token_bytes


class Spelling:
    """A token's bytes and its name, for one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.as_bytes = cache(partial(token_bytes, tokenizer))

    def text(self, token: int) -> str:
        """A special token adds nothing to a text, and here has its name."""
        text = spell(self.as_bytes(token))
        return text or self.tokenizer.convert_ids_to_tokens(token) or f"token_id:{token}"

    def offsets(self, tokens: list[int], text: str) -> list[int]:
        """For each token of a prompt, the index in `text` of the character that it starts in."""
        data, position, offsets = text.encode(), 0, []
        characters = [index for index, char in enumerate(text) for _ in char.encode()]
        for token in tokens:
            offsets.append(characters[position] if position < len(data) else len(text))
            # A tokenizer may add a special token, or a space, that is not in the text.
            spelled = self.as_bytes(token) or self.text(token).encode()
            forms = (spelled, spelled.removeprefix(b" "), self.as_bytes(token))
            position += len(next((f for f in forms if data.startswith(f, position)), forms[-1]))
        return offsets


def spell(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Placed(NamedTuple):
    position: int  # of the token, in the output
    offset: int  # of the character that it starts in
    data: bytes  # those of its bytes that are in the text


class Alignment:
    """Places one sample's output tokens in its text, as both arrive."""

    def __init__(self) -> None:
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._num_decoded = 0  # characters that the tokens have completed
        self._num_begun = 0  # those, and one that still lacks bytes
        self._text_length = 0
        self._held: deque[tuple[Placed, list[int]]] = deque()  # with the character of each byte

    def add(self, delivery: Delivery) -> list[Placed]:
        """The tokens whose text has now been delivered; at the end, all that are left."""
        _, sample, new, has_ended = delivery
        assert sample.detokenizer is not None
        if new.start == 0:
            self._characters(sample.detokenizer.carried)
        added = sample.detokenizer.added
        for position in range(new.start, new.stop):
            data = added[position] if position < len(added) else b""  # a stop token adds none
            characters = self._characters(data)
            offset = characters[0] if data else self._num_begun
            self._held.append((Placed(position, offset, data), characters))
        length = self._text_length = self._text_length + sum(map(len, sample.pieces[new]))

        placed = []
        while self._held:
            token, characters = self._held[0]
            num_inside = sum(character < length for character in characters)
            if not has_ended and (num_inside < len(characters) or token.offset > length):
                break
            self._held.popleft()
            placed.append(
                Placed(token.position, min(token.offset, length), token.data[:num_inside])
            )
        return placed

    def _characters(self, data: bytes) -> list[int]:
        """For each of the next bytes, the index of the character that it belongs to."""
        indices = []
        for byte in data:
            self._num_decoded += len(self._utf8.decode(bytes([byte])))
            self._num_begun = self._num_decoded + bool(self._utf8.getstate()[0])
            indices.append(self._num_begun - 1)
        return indices
