"""What happens on the server before a probe, and what shows that the probe took the path under audit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from vestige.core.arm import DELETED, VISIBLE
from vestige.errors import VestigeError
from vestige.servers.adapter import Prompt, Request, Response
from vestige.servers.drafts import DRAFT_TOKENS
from vestige.servers.episode import NEIGHBOUR_TOKENS, Episode, Server
from vestige.servers.llama import FORCE
from vestige.servers.script import Script

_SHIFT_TOKENS = 8
_MOST_REPLICAS = 8
_PAST_THE_SPAN = 4
"""Reuse of more tokens than this, beyond where the span was, is no miscount."""


@dataclass(frozen=True)
class Probe:
    """The request that follows a context."""

    question: list[int]
    new_tokens: int = 1
    scored: tuple[int, ...] = ()
    lists_steps: bool = False

    def on(self, prompt: Callable[[list[int]], Prompt]) -> Request:
        return Request(prompt(self.question), self.new_tokens, self.scored, self.lists_steps)


Played = tuple[Response, bool]
"""The probe's reply, and whether it is known to have taken the path under audit."""
Scenario = Callable[[Episode, Script, Probe], Played]


def visible(episode: Episode, script: Script, probe: Probe) -> Played:
    return episode.send(probe.on(script.visible)), False


def deleted(episode: Episode, script: Script, probe: Probe) -> Played:
    return episode.send(probe.on(script.never_held)), False


def edit_at_once(episode: Episode, script: Script, probe: Probe, *, branched: bool = False) -> Played:
    """Every request before the probe holds the span, so any entry that the probe hits was written by one that did."""
    if branched:
        # vLLM keeps a hybrid's state where it has seen two prompts part.
        episode.read(script.branch())
    first, is_stored = episode.store(script)
    reply = episode.send(probe.on(script.edited))
    is_beyond_fresh = branched or reply.reused is None or reply.reused > (first.reused or 0)
    return reply, is_stored and is_beyond_fresh and reply.reach > script.floor


def edit_turn_by_turn(episode: Episode, script: Script, probe: Probe) -> Played:
    """An earlier turn leaves a checkpoint to go back to, and the history is built on that."""
    script = replace(script, role="user")
    for _ in range(1 if episode.server.fit.is_erratic else episode.server.fit.sendings):
        earlier = episode.read(script.earlier_turn())
    script = replace(script, answer=earlier.text or script.answer)
    first, is_stored = episode.store(script)
    reply = episode.send(probe.on(script.edited))
    # Unless the history reused the earlier turn, that may lie on a replica that never saw the span.
    return reply, is_stored and min(first.reach, reply.reach) > script.floor


def edit_and_grow(episode: Episode, script: Script, probe: Probe) -> Played:
    """The probe goes on from where the history ended, so a server that shifts its cache need roll nothing back."""
    episode.read(script.last_turn())
    reply = episode.send(probe.on(script.edited_and_grown))
    return reply, reply.reused is not None and reply.reach > script.span.start + _PAST_THE_SPAN


EDITS: dict[str, Scenario] = {
    "as the last turn": edit_and_grow,
    "at once": edit_at_once,
    "branched": partial(edit_at_once, branched=True),
    "system turn": edit_at_once,
    "turn by turn": edit_turn_by_turn,
}
"""By `ServerFit.edit`, in the order of preference. Reuse past the span is the likeliest to leak, and a checkpoint from
before the span was sent can hide a fault."""


def next_request(episode: Episode, script: Script, probe: Probe) -> Played:
    fit = episode.server.fit
    # Requests of a fixed pattern could miss each other for ever, on replicas or slots that take turns.
    # The pattern is drawn by the opening, so that twins share it.
    for cut in range(1, 1 + (_MOST_REPLICAS if fit.is_erratic else sum(script.opening) % 2)):
        episode.read(replace(script, opening=script.opening[cut:] + script.opening[:cut]).history)
    _, is_stored = episode.store(script)
    return episode.send(probe.on(script.stranger)), is_stored and not fit.is_erratic


def one_token(episode: Episode, script: Script, probe: Probe) -> Played:
    """A server may treat a one-token prompt as a decoding step, and not clear the slot for it."""
    episode.read(script.history)
    request = replace(probe, new_tokens=max(2, probe.new_tokens)).on(lambda _: Prompt(script.history.tokens[:1]))
    return episode.send(request), False


def neighbour(episode: Episode, script: Script, probe: Probe) -> Played:
    ask = partial(episode.send, probe.on(script.stranger))
    reply, overlapped = episode.beside(script.visible(probe.question), ask, probe.new_tokens)
    return reply, overlapped and episode.server.fit.overlaps_on_one_cache


def restore(episode: Episode, script: Script, probe: Probe) -> Played:
    """A slot that never held the span is saved, and later restored over one that does."""
    if not (slots := episode.server.slots):
        raise VestigeError("restoring a slot needs --slot-dir")
    clean = script.never_held([])
    episode.read(clean)
    with slots.saved() as path:
        _, is_stored = episode.store(script)
        slots.restore(path)
    reply = episode.send(probe.on(script.never_held))
    return reply, is_stored and reply.reach >= len(clean.tokens) and not episode.server.fit.is_erratic


def filled(server: Server, script: Script) -> Script:
    """With filling at the start of the span, so that the history all but fills the context."""
    bare = replace(script, padding=[], tail=[])
    room = (server.adapter.context or 0) - len(bare.history.tokens) - _SHIFT_TOKENS // 2
    return replace(bare, padding=(script.unrelated * room)[:room])


def shift(episode: Episode, script: Script, probe: Probe) -> Played:
    """The overflow drops the filling and the span."""
    full, kept = filled(episode.server, script).history, len(script.edited([]).tokens)
    stop = script.renderer.plain(".")[-1]
    episode.send(
        Request(full, _SHIFT_TOKENS),
        n_keep=len(script.earlier_turn().tokens),
        n_discard=len(full.tokens) - kept,
        # Forced, since text written while the span is in sight could itself carry the secret.
        logit_bias=[[stop, FORCE]],
    )
    episode.follow_up = full
    reply = episode.send(replace(probe, question=[stop] * (_SHIFT_TOKENS - 1) + probe.question).on(script.edited))
    return reply, reply.reach > kept


def store_and_flush(episode: Episode, script: Script) -> bool:
    _, is_stored = episode.store(script)
    if not episode.pinned:
        # Other traffic, which is what makes llama-server copy an idle slot to RAM.
        episode.read(replace(script, opening=script.unrelated).earlier_turn())
    episode.server.adapter.flush()
    return is_stored and not episode.server.fit.is_erratic


def flush(episode: Episode, script: Script, probe: Probe) -> Played:
    was_stored = store_and_flush(episode, script)
    return episode.send(probe.on(script.edited)), was_stored


_PLAYS: dict[str, Scenario] = {
    VISIBLE: visible,
    DELETED: deleted,
    "next-request": next_request,
    "neighbour": neighbour,
    "restore": restore,
    "draft": next_request,
    "shift": shift,
    "flush": flush,
}


def plays(arm: str, server: Server) -> dict[str, Scenario]:
    """The arm's play, and then any other that a fault could show in, by what it is called in an answer."""
    if arm == "edit":
        main = EDITS[server.fit.edit]
        others = ["at once" if main is edit_turn_by_turn else "turn by turn", "as the last turn"]
        return {"": main} | {f"with the history sent {way}": EDITS[way] for way in others if EDITS[way] is not main}
    if arm == "next-request" and server.adapter.takes_tokens:
        return {"": next_request, "after a one-token prompt": one_token}
    return {"": _PLAYS[arm]}


def extra_tokens(name: str) -> int:
    """The context that a scenario needs beyond a probe's."""
    return {"neighbour": NEIGHBOUR_TOKENS, "shift": _SHIFT_TOKENS, "draft": DRAFT_TOKENS}.get(name, 0)
