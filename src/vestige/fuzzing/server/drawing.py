"""Draws scripts as applications behave. Each has a theme, since uniformly random steps find little."""

import random
from collections.abc import Callable
from typing import Any

from vestige.fuzzing.script import Step
from vestige.fuzzing.server.draft import EDGES, Draft
from vestige.fuzzing.server.features import Features

MOST_CHATS = 8
_FLOODS = (24, 48, 10)


def _chats(draft: Draft) -> None:
    rng, count = draft.rng, draft.rng.choice((1, 2, 2, 3))
    for _ in range(rng.randint(6, 9)):
        chat = rng.randrange(count)
        if chat not in draft.opened and draft.opened and rng.random() < 0.4:
            draft.branch(rng.choice(draft.opened), chat)
        else:
            draft.go_on(chat, reply=rng.choice((2, 2, 2, 20)))
        draft.sometimes("flush", 0.04)
        draft.sometimes("forget", 0.15, chat)


def _branches(draft: Draft) -> None:
    """Branches that all go on, so that one may write into what another still reads."""
    draft.open(0)
    draft.add("turn", 0, count=draft.size() + 20)
    for chat in (1, 2):
        draft.add("branch", chat, source=0, back=(chat + draft.turn) % 2, count=draft.size())
        draft.add("turn", draft.rng.choice((0, chat)), count=draft.size())
    draft.add("edit", 1, back=1, keep=draft.rng.choice((0, 10)), count=draft.size())
    draft.add("delete", 0, back=2, count=draft.rng.choice((0, 9)))
    draft.add("turn", 2, count=draft.size())


def _ladder(draft: Draft) -> None:
    """One chat that grows to each edge in turn, or to one token beside it."""
    block, offset = draft.features.block, (0, 1, -1)[draft.turn % 3]
    for edge in sorted({*EDGES[2:], *(block * count for count in (1, 2, 3) if block > 8)}):
        if edge < draft.features.longest:
            draft.add("turn", total=edge + offset)


def _crossing(draft: Draft) -> None:
    """Decodes across each edge. A prefill that is wrong at one length is so with and without the cache."""
    edges = {*EDGES[2:], draft.features.block} - {48, 96, 192, 384}
    for edge in sorted(edge for edge in edges if 8 < edge < draft.features.longest):
        draft.add("turn", total=edge - 2, reply=4, every=True)


def _exact(draft: Draft) -> None:
    """Chats whose first prompt, or whose new text, has the length of an edge."""
    for chat, edge in enumerate(draft.rng.sample(EDGES[2:12], 3)):
        if 2 * edge + 40 < draft.features.longest:
            draft.add("turn", chat, total=edge + (0, 1, -1)[(chat + draft.turn) % 3])
            draft.sometimes("regenerate", 0.5, chat)
            draft.add("turn", chat, count=edge + draft.rng.choice((-2, -1, 0, 1)))


def _short(draft: Draft) -> None:
    """A server may take a very short prompt for a decoding step, and not clear its slot."""
    for chat, count in enumerate((1, draft.rng.choice((2, 3)), 1), 1):
        draft.go_on(0)
        draft.add("short", chat, count=count)
    draft.add("turn", 3, count=1)


def _together(draft: Draft) -> None:
    rng, count = draft.rng, (3, MOST_CHATS, 2, 5)[draft.turn % 4]
    room = max(8, draft.features.context // (2 * count) - 40)  # llama-server's slots may share one context.
    is_race = draft.turn % 4 == 3  # All want a system prompt that is not cached yet.
    draft.system = draft.opening() if is_race else draft.system
    draft.system = min(draft.system, max(room, draft.features.block + 20) // 2 + draft.features.block // 2)
    for chat in range(0 if is_race else rng.randrange(min(count, 3))):
        draft.open(chat, count=min(room, draft.opening()))
    for _ in range(1 if count > 3 else 2):
        draft.add("together", count=count, pause_ms=rng.choice((0, 0, 2, 8)))
        for chat in rng.sample(range(count), count):
            args: dict[str, Any] = {"count": min(room, draft.size()), "reply": rng.choice((2, 12, 24))}
            if chat in draft.opened:
                draft.add("turn", chat, **args)
            elif rng.random() < 0.15:
                draft.add("short", chat, count=1, reply=12)
            else:
                draft.open(chat, **args)
    for chat in rng.sample(range(count), 2):
        draft.add("turn", chat, count=9)


def _drops(draft: Draft) -> None:
    rng = draft.rng
    for chat, then in enumerate(rng.sample(("turn", "regenerate", "other"), 3)):
        events = rng.choice((1, 2, 4, 4, 0))
        if rng.random() < 0.5:
            draft.open(chat)
            draft.add("drop", chat, count=draft.size(), events=events)
        else:
            draft.open(chat, "drop", events=events)
        if then == "other":
            draft.open(chat + 3)
        elif then == "regenerate" and draft.features.aborts_on_resending:
            draft.add("edit", chat, back=1, keep=draft.features.longest, count=1)
        else:
            draft.add(then, chat, **{"count": draft.size()} if then == "turn" else {})


def _repeats(draft: Draft) -> None:
    """Repetitive text sets speculative decoding off. Rejected drafts show in the reply, or in the next turn."""
    for chat in range(2):
        period = draft.rng.choice((1, 2, 3, 4, 7, 12))
        draft.open(chat, "repeat", count=draft.rng.choice((30, 64, 100)), period=period, reply=16)
        draft.add("turn", chat, count=draft.size())
    draft.add("repeat", 0, count=60, period=draft.rng.choice((3, 5, 16)), reply=24)
    draft.add("turn", 0, count=5)


def _quotes(draft: Draft) -> None:
    """One document in several places, for caches that reuse a chunk wherever it stands."""
    chunk = min(max(64, draft.features.block) * (1, 4)[draft.turn % 2], draft.features.longest // 6)
    for chat, chunks in enumerate((1, 1, 2)):
        draft.add("turn", chat, total=chunk * chunks - 2)
        draft.add("quote", chat, count=chunk + 8)
    draft.add("turn", 3, count=draft.opening())
    draft.add("turn", 3, count=draft.rng.choice((chunk - 2, 20)))
    draft.add("quote", 3, count=2 * chunk + 8)
    draft.add("delete", 3, back=2, count=9)


def _other_scope(draft: Draft, chat: int, op: str) -> None:
    choices = len(draft.features.loras) if op == "adapter" else 2
    first = draft.rng.randrange(choices)
    for choice in range(choices):
        draft.add(op, chat, choice=(first + choice) % choices + 1)


def _scopes(draft: Draft) -> None:
    """The same prompt under each adapter and under other salts."""
    draft.open(0)
    draft.add("turn", count=draft.size())
    for op in draft.rng.sample(("adapter", "salt"), 2):
        if op not in draft.features.lacking:
            _other_scope(draft, 0, op)
            draft.go_on(0)
            draft.add(op, choice=0)
    draft.go_on(0)


def _parking(draft: Draft) -> None:
    """Chats take turns in one slot. The one that comes back is the longer, and is often cut back at once."""
    rng = draft.rng
    draft.open(0)
    for other in range(1, 3):
        draft.add("turn", 0, count=draft.size() + 40)
        draft.add("turn", 0, count=draft.size() + 8)
        draft.add("save", 0)
        if other == 2 and rng.random() < 0.5:
            draft.add("restore", 1)
            draft.go_on(1)
        else:
            draft.open(other)
        draft.add("save", other)
        draft.sometimes("erase", 0.4)
        draft.add("restore", 0)
        if (draft.turn + other) % 2:
            draft.add("edit", 0, back=1, keep=0, count=draft.size())
        elif rng.random() < 0.7:
            draft.add("turn", 0, count=draft.size())
        else:
            draft.cut_back(0)


def _offload(draft: Draft) -> None:
    """Chats are pushed out of the cache, and come back."""
    for chat in (0, 1, 0, 2):
        if chat in draft.opened:
            draft.add("turn", chat, count=draft.size())
        else:
            draft.open(chat)
    draft.add("flood", count=_FLOODS[draft.turn % len(_FLOODS)])
    for op in ("adapter", "salt"):
        if op not in draft.features.lacking:
            draft.add(op, 2, choice=1)
            draft.add(op, 2, choice=0)
    draft.add("turn", 1, count=draft.size())
    draft.go_on(0)
    draft.cut_back(1)


def _forgetting(draft: Draft) -> None:
    """Of chats that share a prefix, one is forgotten. The others go on, and then it is sent again. Twice."""
    rng = draft.rng
    draft.system = draft.opening()
    for chat in range(3):  # On a hybrid, the state after a shared prefix may be kept only from its second use.
        draft.add("system", chat, count=draft.system)
        draft.add("turn", chat, count=draft.size() + 20)
        draft.opened.append(chat)
    gone, other = rng.sample(range(3), 2)
    draft.add("turn", gone, count=min(draft.features.block + 40, draft.features.longest // 3))
    if draft.turn % 3 == 1:
        draft.branch(gone, 3)
    draft.add("turn", gone, count=draft.size())
    draft.cut_back(gone)
    if draft.turn % 3 == 2:
        draft.add("drop", gone, count=draft.size(), events=2)
    else:
        draft.go_on(other)  # It may be given a block that the first has freed.
    for running in (0, 1):
        draft.add("forget", gone, running=running)
        draft.add("turn", other, count=draft.size())
        draft.add("regenerate", gone)
    draft.add("forget", gone)
    draft.sometimes("forget", 0.5, other)


_Theme = Callable[[Draft], None]
_ROUND: tuple[_Theme, ...] = (
    _chats,
    _parking,
    _together,
    _drops,
    _repeats,
    _scopes,
    _short,
    _offload,
    _ladder,
    _quotes,
)
_THEMES: tuple[_Theme, ...] = (
    *_ROUND,
    *(_crossing, _exact, _branches),
    *_ROUND,
    *(_chats, _parking, _together, _exact, _ladder, _offload, _drops, _repeats, _together, _parking, _branches),
)
_NEEDS: dict[_Theme, list[str]] = {_parking: ["restore"], _offload: ["flood"], _scopes: ["adapter", "salt"]}
"""Any one of these operations."""


def _themes(features: Features) -> tuple[_Theme, ...]:
    if "forget" in features.lacking:
        return _THEMES
    return (_forgetting, *_THEMES[:10], _forgetting, *_THEMES[10:20], _forgetting, *_THEMES[20:])


def default_scripts(features: Features) -> int:
    return len(_themes(features))


def draw_steps(rng: random.Random, number: int, features: Features) -> list[Step]:
    themes, lacking = _themes(features), features.lacking
    rounds, place = divmod(number, len(themes))
    theme = themes[place]
    draft = Draft(rng, features, rounds * themes.count(theme) + themes[:place].count(theme))
    (_chats if all(op in lacking for op in _NEEDS.get(theme, ["turn"])) else theme)(draft)
    # A cache that serves cold requests too would give them the same wrong answer.
    draft.sometimes("flush", 1 if theme is _quotes else 0.2)
    return draft.steps


def calibration_steps(features: Features) -> list[list[Step]]:
    """Plain chats, one request at a time and many at once, from which the server's rounding is measured."""
    draft, block = Draft(random.Random(0), features, 0), features.block
    for chat, long in enumerate((6, features.longest // 2)):
        for count in (block + 40 + 60 * chat, 21, 75, long, 37):
            draft.add("turn", chat, count=count, reply=20 if count == 75 else 3)
    alone, draft.steps = draft.steps, []
    for chats in (range(MOST_CHATS), range(MOST_CHATS, MOST_CHATS + 4)):
        room = max(8, features.context // (2 * MOST_CHATS) - 60)
        draft.add("together", count=len(chats), pause_ms=0)
        for chat in chats:
            draft.add("turn", chat, count=min(room, (150, 23, 90)[chat % 3] + chat), reply=24)
    return [alone, draft.steps]
