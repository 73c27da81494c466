"""Draws a manager's scripts. Most are short; some sit at the edge of a block, and a few are long."""

import random

from vestige.fuzzing.manager.application import LONGEST_PROBE, MOST_OPEN, SHORT_COUNTS, Application
from vestige.fuzzing.manager.ledger import Rules
from vestige.fuzzing.manager.steps import DIALECT, PROBE, appending
from vestige.fuzzing.script import Script, Step

_BLOCKS = (4, 4, 8, 8, 16, 16, 16, 32, 64)
_LONG_BLOCKS = (256, 128, 512, 256, 128, 256, 1024, 128)
_LONG_EVERY, _EDGE_EVERY, _OUTGROWN_EVERY, _CROWDED_EVERY, _LASTING_EVERY = 12, 4, 8, 24, 40
_REPEATING_EVERY = 40
_WAYS_TO_LOSE_TEXT = ("restore", "truncate", "close", "restore", "truncate", "close", "erase", "forget")
_MOVES = {
    **{op: op for op in ("erase", "fork", "batch", "close", "forget")},
    **{"regenerate": "truncate", "draft": "truncate", "park": "restore", "rewind": "restore"},
    **dict.fromkeys(("visit", "revisit"), "append"),
}
"""What an application does, and the operation that it needs."""
_WEIGHTS = {"draft": 1, "revisit": 1, **dict.fromkeys(("erase", "fork", "batch", "park", "rewind"), 3)}
"""The others have 2."""
_MOVES_WHEN_LONG = (("rewind", "erase", "visit"), ("batch", "fork", "regenerate"))
_MOVES_AT_AN_EDGE = ("fork", "erase", "regenerate", "rewind", "fork", "erase", "regenerate", "visit")


def _long_script(rng: random.Random, serial: int, rules: Rules) -> Application:
    """Long scripts are costly and few, so they take the moves in turn, and read the logits after each."""
    block = _LONG_BLOCKS[serial // 2 % len(_LONG_BLOCKS)]
    application = Application(rng, rules, min(block, 2 ** (rules.max_context.bit_length() - 1)), 3)
    application.new_chat()
    for move in (move for move in _MOVES_WHEN_LONG[serial % 2] if _MOVES[move] in rules.operations):
        application.current = 0
        application.move(move)()
        if application.ledger.steps[-1].op in ("erase", "truncate", "restore"):
            application.turn(application.current, 1)
    return application


def _edge_script(rng: random.Random, serial: int, rules: Rules) -> Application:
    """One move, at a length of 64 or next to it. That is an edge of every smaller block too."""
    block = min(rng.choice((64, 64, 64, 32, 16)), rules.max_context // 4)
    application = Application(rng, rules, block, 2)
    edge = application.edge = block + (0, 0, 1, 0, -1, 0)[serial // len(_MOVES_AT_AN_EDGE) % 6]
    moves = [move for move in _MOVES_AT_AN_EDGE if _MOVES[move] in rules.operations]
    move, more = moves[serial % len(moves)], rng.choice((*SHORT_COUNTS, block, block))
    past_the_edge = rng.choice(([edge + more], [edge + more], [edge, more]))
    for count in [edge] if move in ("rewind", "visit") else past_the_edge:
        application.turn(0, count)
    application.move(move)()
    return application


def _outgrown_script(rng: random.Random, serial: int, rules: Rules) -> Application:
    """A sequence loses its text, grows longer than it was, and is cut there: a stale checkpoint would fit."""
    old = min(rng.choice((64, 65, 70, 33, rng.randint(3, 20))), rules.max_context // 3)
    application = Application(rng, rules, 16, 2)
    ways = [op for op in _WAYS_TO_LOSE_TEXT if op in rules.operations]
    way, longer = ways[serial % len(ways)], old + rng.randint(3, max(3, min(20, old)))
    if way == "restore":
        application.turn(1, longer)
        handle = application.save(1)
        application.do("close", 1)
    for count in rng.choice(([old], [old - 1, 1], [old // 2, old - old // 2])):
        application.turn(0, count)
    kept = rng.randint(1, max(1, old // 5))
    arguments = {"truncate": {"length": kept}, "erase": {"start": kept, "stop": old}}
    application.do(way, 0, **({"handle": handle} if way == "restore" else arguments.get(way, {})))
    if way != "restore":
        application.turn(0, longer - len(application.held(0)))
    application.edge = rng.randint(old, longer - 1)
    cuts = [move for move in ("regenerate",) * 4 + ("erase", "fork") if _MOVES[move] in rules.operations]
    application.move(rng.choice(cuts or ["turn"]))()
    return application


def _repeating_script(rng: random.Random, rules: Rules) -> Application:
    """A phrase stands twice in one sequence, as in real text, and its second copy is erased."""
    application, count = Application(rng, rules, 4, 2), rng.randint(1, 3)
    application.turn(0, count + 3)
    phrase = application.held(0)[1 : 1 + count]
    application.add(appending("append", {0: [*phrase, *application.new_tokens(2 * count + 3, 1)]}))
    application.do("erase", 0, start=count + 3, stop=2 * count + 3)
    return application


def _short_script(rng: random.Random, number: int, rules: Rules) -> Application:
    """Each uses only a few of the moves, so that those meet often. Some have many sequences, or many steps."""
    is_crowded, is_lasting = number % _CROWDED_EVERY == 6, number % _LASTING_EVERY == 16
    block = min(rng.choice(_BLOCKS), rules.max_context // 2)
    application = Application(rng, rules, block, MOST_OPEN if is_crowded else rng.choice((2, 2, 3)))
    for _ in range(MOST_OPEN - 1 if is_crowded else 1):
        application.new_chat()
    possible = [move for move, op in _MOVES.items() if op in rules.operations]
    weights = [_WEIGHTS.get(move, 2) for move in possible]
    chosen = rng.choices(possible, weights, k=rng.choice((2, 2, 3, 3)))
    length = len(application.ledger.steps) + (16 if is_lasting else rng.randint(3, 6))
    for attempt in range(3 * length):
        if attempt >= min(2, len(chosen)) and len(application.ledger.steps) >= length:
            break
        if application.chance(0.2):
            application.move(rng.choice(("new_chat", "turn", "decode")))()
        application.move(chosen[attempt % len(chosen)])()
    return application


def draw(rng: random.Random, number: int, rules: Rules) -> Script:
    if number % _LONG_EVERY == _LONG_EVERY - 1:
        application = _long_script(rng, number // _LONG_EVERY, rules)
    elif number % _EDGE_EVERY == 1:
        application = _edge_script(rng, number // _EDGE_EVERY, rules)
    elif number % _OUTGROWN_EVERY == 2 and not rules.operations.isdisjoint(_WAYS_TO_LOSE_TEXT):
        application = _outgrown_script(rng, number // _OUTGROWN_EVERY, rules)
    elif number % _REPEATING_EVERY == 20:
        application = _repeating_script(rng, rules)
    else:
        application = _short_script(rng, number, rules)
    probe = Step(op=PROBE, seq=rng.randrange(3), args={"count": rng.choice((1, 1, 1, 2, LONGEST_PROBE))})
    return Script(dialect=DIALECT, steps=(*application.ledger.steps, probe))
