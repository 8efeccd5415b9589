"""Solutions for chapter 2. Each `_wrong` is a plausible mistake that its checker must catch."""

import copy

from mine import ch01

ids_sent = (
    4 * 1000 + sum(range(1001, 1200)),  # four chunks of the prompt, then 199 decodes
    1000 + 199,  # the last token ends the request, so no plan carries it
)

ids_sent_wrong = (sum(range(1000, 1200)), 1200)


def commit_with_tool(request, tokens):
    # Neither counter moves: the answer has been neither sent nor run.
    # So the next plan sends four tokens, and runs them like a piece of prompt.
    ch01.commit(request, tokens + [7, 8, 9] if tokens == [170] else tokens)


def commit_with_tool_wrong(request, tokens):
    """Appends the answer itself, and so runs past max_tokens."""
    ch01.commit(request, tokens)
    if tokens == [170]:
        request.token_ids += [7, 8, 9]


def apply_plan(lists, plan):
    for request_id in plan.finished_ids:
        del lists[request_id]
    for new in plan.new_requests:
        # Without a copy, += below would grow the list inside the plan.
        lists[new.request_id] = list(new.token_ids)
    for entry in plan.scheduled:
        lists[entry.request_id] += entry.new_token_ids


def apply_plan_wrong(lists, plan):
    """Copies the NewRequest, but not the list inside it."""
    for request_id in plan.finished_ids:
        del lists[request_id]
    for new in plan.new_requests:
        lists[new.request_id] = copy.copy(new).token_ids
    for entry in plan.scheduled:
        lists[entry.request_id] += entry.new_token_ids
