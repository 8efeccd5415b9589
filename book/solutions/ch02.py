"""Solutions for chapter 2. Each `_wrong` is a plausible mistake that its checker must catch."""

after_drafts = {
    "returned": [5, 6, 9],  # the 8 matches too, but it was chosen after the wrong token, 7
    "num_computed_tokens": 22,  # of 23 tokens: only the 9 has not been through the model
    "new_token_ids": [5, 6, 9],  # a stage never keeps a draft, so it needs all three
}

after_drafts_wrong = {"returned": [5, 6, 9], "num_computed_tokens": 22, "new_token_ids": [9]}


def look_up(token_ids):
    for start in reversed(range(len(token_ids) - 2)):
        if token_ids[start : start + 2] == token_ids[-2:]:
            return token_ids[start + 2 : start + 5]
    return []


def look_up_wrong(token_ids):
    """Takes the earliest match, not the latest."""
    starts = [i for i in range(len(token_ids) - 2) if token_ids[i : i + 2] == token_ids[-2:]]
    return token_ids[starts[0] + 2 : starts[0] + 5] if starts else []


def next_inputs(tokens, entry):
    # Drafts stay out of the list. Those that are accepted arrive later, in new_token_ids.
    tokens += entry.new_token_ids
    start = entry.num_computed_tokens
    return (tokens + entry.draft_token_ids)[start : start + entry.num_scheduled_tokens]


def next_inputs_wrong(tokens, entry):
    """Cuts off the rejected drafts, but then gets the accepted ones twice."""
    start = entry.num_computed_tokens
    if entry.new_token_ids:
        del tokens[start:]
    tokens += entry.new_token_ids + entry.draft_token_ids
    return tokens[start : start + entry.num_scheduled_tokens]
