"""Which of the messages that `sync` is given are ones that the context has, and what was taken out of them."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from difflib import SequenceMatcher

from vestige.context.history import Turn
from vestige.context.messages import values_of
from vestige.core.conversation import Message, as_mapping, with_arguments
from vestige.core.text import shared_ends

_WORD = re.compile(r"\w+")


def identity(message: Message) -> str:
    """The same for the forms that clients give to one message."""
    held = {key: value for key, value in with_arguments(message, as_mapping).items() if value}
    return json.dumps(held, sort_keys=True)


def flat_text(message: Message) -> str:
    return "\n".join(values_of(message))


def pair(old: Sequence[Turn], new: Sequence[Message]) -> dict[int, int]:
    """For each new message that has one, the index of the old turn that it is, or is an edit of."""
    before, after = [identity(turn.message) for turn in old], list(map(identity, new))
    head, tail = shared_ends(before, after)
    pairs = {at: at for at in range(head)} | {len(new) - at: len(old) - at for at in range(1, tail + 1)}

    waiting: dict[str, deque[int]] = defaultdict(deque)
    for index in range(head, len(old) - tail):
        waiting[before[index]].append(index)
    for index in range(head, len(new) - tail):
        if waiting[after[index]]:
            pairs[index] = waiting[after[index]].popleft()

    free = {at: set(_WORD.findall(flat_text(old[at].message))) for at in sorted(set().union(*waiting.values()))}
    for index, message in enumerate(new):
        if index in pairs:
            continue
        words = set(_WORD.findall(flat_text(message)))
        likeness = {
            at: 2 * len(words & others) / max(1, len(words) + len(others))
            for at, others in free.items()
            if old[at].message["role"] == message["role"]
        }
        # A fresh reply may come back in another form, such as a parsed tool call.
        place = pairs.get(index - 1, -2) + 1 if index else 0
        following = pairs.get(index + 1) if index + 1 < len(new) else len(old)
        if place in likeness and (old[place].is_fresh or following == place + 1):
            pairs[index] = place
        elif likeness and max(likeness.values()) >= 0.5:
            pairs[index] = max(likeness, key=likeness.__getitem__)
        free.pop(pairs.get(index, -1), None)
    return pairs


def removed_text(before: str, after: str) -> list[str]:
    """The runs of words that an edit took out."""
    found = list(_WORD.finditer(before))
    old, new = [match[0] for match in found], _WORD.findall(after)
    head, tail = shared_ends(old, new)
    matcher = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
    return [
        before[found[head + start].start() : found[head + stop - 1].end()]
        for kind, start, stop, _, _ in matcher.get_opcodes()
        if kind in ("delete", "replace")
    ]
