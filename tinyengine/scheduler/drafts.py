"""Guess a request's next tokens from what followed the same few tokens earlier."""

from collections.abc import Sequence

NGRAM = 3  # shorter matches are mostly chance, and a wrong guess costs time


class NgramProposer:
    """An index of one request's n-grams, which grows with the request.

    >>> NgramProposer().propose([5, 6, 7, 8, 9, 1, 5, 6, 7], 2)
    [8, 9]
    """

    def __init__(self) -> None:
        self.follower: dict[tuple[int, ...], int] = {}  # n-gram -> index of the token after it
        self.num_indexed = NGRAM

    def propose(self, token_ids: Sequence[int], max_drafts: int) -> list[int]:
        for end in range(self.num_indexed, len(token_ids)):
            self.follower[tuple(token_ids[end - NGRAM : end])] = end
        self.num_indexed = max(self.num_indexed, len(token_ids))
        start = self.follower.get(tuple(token_ids[-NGRAM:]))
        return [] if start is None else list(token_ids[start : start + max_drafts])
