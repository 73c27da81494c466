"""The audit's scenarios: the requests that a player sends before a probe, and what shows that it took their path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from vestige.core.arm import DELETED, VISIBLE
from vestige.errors import VestigeError
from vestige.servers.adapter import Prompt, Request, Response
from vestige.servers.drafts import DRAFT_TOKENS
from vestige.servers.llama import FORCE
from vestige.servers.player import NEIGHBOUR_TOKENS, Player, Server
from vestige.servers.prompts import Prompts

_SHIFT_TOKENS = 8
_CUT_TOKENS = 32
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
Scenario = Callable[[Player, Prompts, Probe], Played]


def visible(player: Player, prompts: Prompts, probe: Probe) -> Played:
    return player.send(probe.on(prompts.visible)), False


def deleted(player: Player, prompts: Prompts, probe: Probe) -> Played:
    return player.send(probe.on(prompts.never_held)), False


def edit_at_once(player: Player, prompts: Prompts, probe: Probe, *, branched: bool = False) -> Played:
    """Every request before the probe holds the span, so any entry that the probe hits was written by one that did."""
    if branched:
        # vLLM keeps a hybrid's state where it has seen two prompts part.
        player.read(prompts.branch())
    first, is_stored = player.store(prompts)
    reply = player.send(probe.on(prompts.edited))
    is_beyond_fresh = branched or reply.reused is None or reply.reused > (first.reused or 0)
    return reply, is_stored and is_beyond_fresh and reply.reach > prompts.floor


def edit_turn_by_turn(player: Player, prompts: Prompts, probe: Probe) -> Played:
    """An earlier turn leaves a checkpoint to go back to, and the history is built on that."""
    prompts = replace(prompts, role="user")
    for _ in range(1 if player.server.fit.is_erratic else player.server.fit.sendings):
        earlier = player.read(prompts.earlier_turn())
    prompts = replace(prompts, answer=earlier.text or prompts.answer)
    first, is_stored = player.store(prompts)
    reply = player.send(probe.on(prompts.edited))
    # Unless the history reused the earlier turn, that may lie on a replica that never saw the span.
    return reply, is_stored and min(first.reach, reply.reach) > prompts.floor


def edit_and_grow(player: Player, prompts: Prompts, probe: Probe) -> Played:
    """The probe goes on from where the history ended, so a server that shifts its cache need roll nothing back."""
    player.read(prompts.last_turn())
    reply = player.send(probe.on(prompts.edited_and_grown))
    return reply, reply.reused is not None and reply.reach > prompts.span.start + _PAST_THE_SPAN


EDITS: dict[str, Scenario] = {
    "as the last turn": edit_and_grow,
    "at once": edit_at_once,
    "branched": partial(edit_at_once, branched=True),
    "system turn": edit_at_once,
    "turn by turn": edit_turn_by_turn,
}
"""By `ServerFit.edit`, in the order of preference. Reuse past the span is the likeliest to leak, and a checkpoint from
before the span was sent can hide a fault."""


def next_request(player: Player, prompts: Prompts, probe: Probe) -> Played:
    fit = player.server.fit
    # Requests of a fixed pattern could miss each other for ever, on replicas or slots that take turns.
    # The pattern is drawn by the opening, so that twins share it.
    for cut in range(1, 1 + (_MOST_REPLICAS if fit.is_erratic else sum(prompts.opening) % 2)):
        player.read(replace(prompts, opening=prompts.opening[cut:] + prompts.opening[:cut]).history)
    _, is_stored = player.store(prompts)
    return player.send(probe.on(prompts.stranger)), is_stored and not fit.is_erratic


def one_token(player: Player, prompts: Prompts, probe: Probe) -> Played:
    """A server may treat a one-token prompt as a decoding step, and not clear the slot for it."""
    player.read(prompts.history)
    request = replace(probe, new_tokens=max(2, probe.new_tokens)).on(lambda _: Prompt(prompts.history.tokens[:1]))
    return player.send(request), False


def neighbour(player: Player, prompts: Prompts, probe: Probe) -> Played:
    ask = partial(player.send, probe.on(prompts.stranger))
    reply, overlapped = player.beside(prompts.visible(probe.question), ask, probe.new_tokens)
    return reply, overlapped and player.server.fit.overlaps_on_one_cache


def _restore_over_history(player: Player, prompts: Prompts, clean: Prompt) -> bool:
    """A slot that never held the span is saved, and later restored over one that does."""
    if not (slots := player.server.slots):
        raise VestigeError("restoring a slot needs --slot-dir")
    player.read(clean)
    with slots.saved() as path:
        _, is_stored = player.store(prompts)
        player.act_on_slot("restore", filename=path.name)
    return is_stored and not player.server.fit.is_erratic


def restore(player: Player, prompts: Prompts, probe: Probe) -> Played:
    clean = prompts.never_held([])
    was_stored = _restore_over_history(player, prompts, clean)
    reply = player.send(probe.on(prompts.never_held))
    return reply, was_stored and reply.reach >= len(clean.tokens)


def restore_and_cut_back(player: Player, prompts: Prompts, probe: Probe) -> Played:
    """The restored chat is cut back to just past where the history ended, so a checkpoint of that would fit it."""
    room = len(prompts.history.tokens) + _CUT_TOKENS // 2 - len(prompts.never_held([]).tokens)
    kept = (prompts.unrelated * room)[:room]
    was_stored = _restore_over_history(player, prompts, prompts.never_held(kept + prompts.opening[:_CUT_TOKENS]))
    return player.send(replace(probe, question=kept + probe.question).on(prompts.never_held)), was_stored


def cut_back(player: Player, prompts: Prompts, probe: Probe) -> Iterator[Response]:
    """Ask again on ever shorter starts of the last prompt. The server then resumes from its checkpoints, if it can."""
    tokens = player.sent[-1].request.prompt.tokens
    # Not `prompts.span`, whose edges move with the span's own tokens: twins must be cut alike.
    start = len(prompts.opening) + prompts.passage.spans[0].start
    stop = len(tokens) - len(probe.question) - _PAST_THE_SPAN
    for cut in dict.fromkeys((stop, (start + stop) // 2, start + 1)) if stop > start else ():
        prompt = Prompt(tokens[:cut] + probe.question)
        # With n_cache_reuse, llama-server could reuse the question too, and on a hybrid it then aborts.
        yield player.send(Request(prompt, probe.new_tokens, probe.scored), n_cache_reuse=0)


def filled(server: Server, prompts: Prompts) -> Prompts:
    """With filling at the start of the span, so that the history all but fills the context."""
    bare = replace(prompts, padding=[], tail=[])
    room = (server.adapter.context or 0) - len(bare.history.tokens) - _SHIFT_TOKENS // 2
    return replace(bare, padding=(prompts.unrelated * room)[:room])


def shift(player: Player, prompts: Prompts, probe: Probe) -> Played:
    """The overflow drops the filling and the span."""
    full, kept = filled(player.server, prompts).history, len(prompts.edited([]).tokens)
    stop = prompts.renderer.plain(".")[-1]
    player.send(
        Request(full, _SHIFT_TOKENS),
        n_keep=len(prompts.earlier_turn().tokens),
        n_discard=len(full.tokens) - kept,
        # Forced, since text written while the span is in sight could itself carry the secret.
        logit_bias=[[stop, FORCE]],
    )
    player.follow_up = full
    reply = player.send(replace(probe, question=[stop] * (_SHIFT_TOKENS - 1) + probe.question).on(prompts.edited))
    return reply, reply.reach > kept


def store_and_flush(player: Player, prompts: Prompts) -> bool:
    _, is_stored = player.store(prompts)
    if not player.server.is_pinned:
        # Other traffic, which is what makes llama-server copy an idle slot to RAM.
        player.read(replace(prompts, opening=prompts.unrelated).earlier_turn())
    player.flush()
    return is_stored and not player.server.fit.is_erratic


def flush(player: Player, prompts: Prompts, probe: Probe) -> Played:
    was_stored = store_and_flush(player, prompts)
    return player.send(probe.on(prompts.edited)), was_stored


_PLAYS: dict[str, Scenario] = {
    VISIBLE: visible,
    DELETED: deleted,
    "next-request": next_request,
    "neighbour": neighbour,
    "restore": restore_and_cut_back,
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
    if arm == "restore":
        return {"": restore_and_cut_back, "with the restored chat left whole": restore}
    return {"": _PLAYS[arm]}


def extra_tokens(name: str) -> int:
    """The context that a scenario needs beyond a probe's."""
    return {
        "neighbour": NEIGHBOUR_TOKENS,
        "restore": 2 * _CUT_TOKENS,
        "shift": _SHIFT_TOKENS,
        "draft": DRAFT_TOKENS,
    }.get(name, 0)
