"""Solutions for chapter 3. Each `_wrong` is a plausible mistake that its checker must catch."""

from mine.ch01 import commit

ticks = (
    8 * 4,  # each of the 8 chunks crosses all 4 stages alone
    7 + 4,  # the last chunk starts 7 ticks after the first, and takes 4
)

ticks_wrong = (32, 8)


def num_landed(request, in_flight):
    # Each entry records where it started, so the oldest marks the end of the finished work.
    for plan in in_flight:
        for entry in plan.scheduled:
            if entry.request_id == request.request_id:
                return entry.num_computed_tokens
    return request.num_computed_tokens


def num_landed_wrong(request, in_flight):
    """Takes off only the newest plan."""
    return num_landed(request, in_flight[::-1])


def take_in(request, entry, tokens):
    # An empty result is a chunk of a prompt. The last chunk may be in flight behind it,
    # and lowering the counter would have the prompt's last token run, and sampled, twice.
    if tokens:
        commit(request, tokens)
        newest = len(request.token_ids) - 1
        request.num_computed_tokens = min(request.num_computed_tokens, newest)


def take_in_wrong(request, entry, tokens):
    """Spares the chunk in flight, but does not take back all the rejected drafts."""
    commit(request, tokens)
    request.num_computed_tokens = min(request.num_computed_tokens, len(request.token_ids))
