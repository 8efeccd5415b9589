"""Guess a request's next tokens from what followed the same few tokens earlier."""

from collections.abc import Sequence
from itertools import cycle, islice

NGRAM = 3  # a match of this many tokens is trusted; a shorter one is often chance


class NgramProposer:
    """An index of one request's n-grams, which grows with the request.

    The longest match wins, and of those the latest. A short match risks only as many tokens as
    it matched:

    >>> NgramProposer().propose([5, 6, 7, 8, 9, 1, 5, 6, 7], 4)
    [8, 9, 1, 5]
    >>> NgramProposer().propose([5, 6, 7, 8, 9, 1, 7], 4)
    [8]
    """

    def __init__(self) -> None:
        self.follower: dict[tuple[int, ...], int] = {}  # n-gram -> index of the token after it
        self.num_indexed = 0

    def propose(self, token_ids: Sequence[int], max_drafts: int, min_match: int = 1) -> list[int]:
        """Up to `max_drafts` guesses, if the last `min_match` tokens have appeared before."""
        for end in range(self.num_indexed, len(token_ids)):
            for start in range(max(0, end - NGRAM), end):
                self.follower[tuple(token_ids[start:end])] = end
        self.num_indexed = len(token_ids)
        for n in range(NGRAM, min_match - 1, -1):
            if follower := self.follower.get(tuple(token_ids[-n:])):
                count = max_drafts if n == NGRAM else min(n, max_drafts)
                # If the text runs out, it is in a loop: guess that it goes round again.
                return list(islice(cycle(token_ids[follower : follower + count]), count))
        return []
