"""Solutions for chapter 7. Each `_wrong` is a plausible mistake that its checker must catch."""

by_hand = (
    [7, 6],  # positions 10 to 19 are written: 20 tokens, 5 blocks
    6 * 4 + 3,  # position 19 is the last of the fifth block
    10 + 4,  # four steps ran, and the stop token itself has no KV
)

by_hand_wrong = ([7, 6, 3], 12, 15)


def longest_window(requests, num_free):
    def blocks_missing(steps):
        return sum(
            max(0, -(-(computed + min(steps, left)) // 4) - held)
            for computed, left, held in requests
        )

    steps = min(16, max(left for _, left, _ in requests))
    while blocks_missing(steps) > num_free:
        steps -= 1
    return steps


def longest_window_wrong(requests, num_free):
    """Reserves for steps that a request will never run."""
    steps = min(16, max(left for _, left, _ in requests))
    while sum(-(-(computed + steps) // 4) - held for computed, _, held in requests) > num_free:
        steps -= 1
    return steps


def ends_now(window, tokens):
    stopped = (tokens[:, None] == window.stop_token_ids).any(dim=1)
    # positions + 1 is the new token's position. The length, with that token, is one more.
    # With the bug, step 12 ran C's position 20, for which it has no block.
    return stopped | (window.metadata.positions + 2 >= window.max_lens)


def ends_now_wrong(window, tokens):
    """Corrects twice, and ends a token early."""
    stopped = (tokens[:, None] == window.stop_token_ids).any(dim=1)
    return stopped | (window.metadata.seq_lens + 2 >= window.max_lens)
