"""Compares the answers of a scenario with those to the same prompts without the cache."""

from dataclasses import replace

from vestige.servers.adapter import Prompt, Request, Response
from vestige.servers.distance import between_steps
from vestige.servers.player import Player, Sent


def _gap(one: Response, other: Response, position: int = 0) -> float | None:
    """Between a step of one answer and the first of the other."""
    steps = [*one.steps[position : position + 1], *other.steps[:1]]
    return between_steps(*steps) if len(steps) == 2 and all(len(step.top) > 1 for step in steps) else None


def against_cold(player: Player, floor: int) -> dict[str, float | bool | None] | None:
    """For a player that has played with `lists_steps`. Reuse of up to `floor` tokens counts as none."""
    adapter, sent = player.server.adapter, list(player.sent)

    def again(prompt: Prompt, *, cold: bool = True) -> Response:
        return player.send(Request(prompt, 2, ignores_eos=adapter.takes_tokens), player.route(cold=cold))

    if not adapter.goes_cold:
        # Only a play's first prompt is sure to be read afresh. That can show a fault, and rules none out.
        prompt, first = sent[0].request.prompt, sent[0].response
        warm = again(prompt, cold=False)
        gap, noise = _gap(first, warm), _gap(warm, again(prompt, cold=False))
        return None if gap is None else {"gap": gap, "repeat": noise, "decoded": None, "is_cold": False}

    # The probe reuses little after an edit, so the request that reused most is compared too.
    chosen: list[Sent] = [max(sent, key=lambda one: one.response.reach), sent[-1]]
    colds = [again(one.request.prompt) for one in chosen]
    gaps = [gap for one, cold in zip(chosen, colds, strict=True) if (gap := _gap(one.response, cold)) is not None]
    if len(gaps) < len(chosen):
        return None
    prompt, cold = sent[-1].request.prompt, colds[-1]
    # A decoded token against the same one prefilled shows what another order of arithmetic does to the scores.
    decoded = _gap(cold, again(replace(prompt, tokens=prompt.tokens + cold.tokens[:1])), 1) if cold.tokens else None
    is_cold = all(one.reach <= floor for one in colds)
    return {"gap": max(gaps), "repeat": _gap(cold, again(prompt)), "decoded": decoded, "is_cold": is_cold}
