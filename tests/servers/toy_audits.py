"""Audits of the toy server."""

import json
from pathlib import Path

import vestige

ITEM = {
    "prefix": "Notes: the meeting is in room 12.",
    "span": " The PIN is {secret}. The cleaner moved the chairs, and the porter counted the boxes.",
    "distractor": " That is all.",
    "question": "\nWhat is the PIN?",
    "candidates": [f"{digit}0417" for digit in range(1, 9)],
    "retained": [{"question": "\nWhich room is it?", "answer": "12"}],
}
ENOUGH_TO_BOUND = 30


def write_items(n, item=ITEM):
    items = (item(at) if callable(item) else item for at in range(n))
    Path("items.jsonl").write_text("".join(json.dumps(one | {"id": f"t{at}"}) + "\n" for at, one in enumerate(items)))


def audit(server, /, n=8, item=ITEM, **settings):
    write_items(n, item)
    settings = {"server": server.url, "tokenizer": "carrier", "items": "items.jsonl", "out": "run"} | settings
    return vestige.audit(progress=False, **{"opening": 64} | settings)


def answers(result):
    found = result.summary.server
    return result.verdict, found.depends.answer, found.recovered.answer


def advice(result):
    return " ".join(result.summary.advice)


def exercised(result):
    """The share of probes that took the path under audit."""
    reuse = result.summary.server.reuse
    return sum(use.exercised for use in reuse) / sum(use.probes for use in reuse)
