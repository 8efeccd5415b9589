"""Solutions for chapter 7. Each `_wrong` is a plausible mistake that its checker must catch."""

by_hand = (
    [7, 6],  # positions 10 to 19 are written: 20 tokens, 5 blocks
    6 * 4 + 3,  # position 19 is the last of the fifth block
    10 + 4,  # four steps ran, and the stop token itself has no KV
)

by_hand_wrong = ([7, 6, 3], 12, 15)


def ends_on_pair(window, tokens, pairs):
    matches = (window.input_ids[:, None] == pairs[..., 0]) & (tokens[:, None] == pairs[..., 1])
    return matches.any(dim=1)  # [R, P] -> [R]


def ends_on_pair_wrong(window, tokens, pairs):
    """Takes the first token from one pair, and the second from another."""
    first = (window.input_ids[:, None] == pairs[..., 0]).any(dim=1)
    return first & (tokens[:, None] == pairs[..., 1]).any(dim=1)


def ends_now(window, tokens):
    stopped = (tokens[:, None] == window.stop_token_ids).any(dim=1)
    # positions + 1 is the new token's position. The length, with that token, is one more.
    # With the bug, C stays active in step 11, and so step 12 runs its position 20.
    # A stays active in step 16 too, but the window closes before it can write.
    return stopped | (window.positions + 2 >= window.max_lens)


def ends_now_wrong(window, tokens):
    """Corrects twice, and ends a token early."""
    stopped = (tokens[:, None] == window.stop_token_ids).any(dim=1)
    return stopped | (window.seq_lens + 2 >= window.max_lens)
