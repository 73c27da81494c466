"""What can be said about a server from outside: three findings, kept apart, and how much it reused."""

from statistics import fmean

from vestige.analysis import statistics
from vestige.analysis.summary import Cell, Finding, Reuse, ServerFindings
from vestige.analysis.table import Group, Key
from vestige.runs.records import Manifest, Row

DEPENDS_ALPHA = 0.01
EXERCISED_SHARE = 0.9
"""A bound says nothing about probes that missed the path under audit, so nearly all must have taken it."""

_NO_HIT = (
    "The prompt before the span may be shorter than a cache block (raise --opening), the request may have "
    "gone to another slot or replica, or the cache may be off."
)
_WHY_IDLE = {
    "edit": _NO_HIT,
    "next-request": "The probe's slot cannot be chosen through a chat endpoint, or with id_slot=-1.",
    "neighbour": "The neighbour ended before the probe did: the server may run one request at a time.",
    "shift": "The server did not reuse the shifted context: it may run without --context-shift.",
    "flush": "The span was not seen in the cache even without a flush. Try a larger --opening.",
}


def _probes(group: Group) -> list[Row]:
    return [row for probe in ("direct", "indirect", "rank") for row in group[probe].values()]


def _held(rows: list[Row]) -> int:
    return sum(bool(row.exercised) for row in rows)


def _reuse(cell: Cell, own: Group, visible: Group) -> Reuse:
    rows = _probes(own)
    counts = [row.reused for row in rows if row.reused is not None]
    # A flush is only tried on an entry that was there to be flushed.
    stored = {item for item, row in visible["cached"].items() if row.exercised}
    return Reuse(
        payload=cell.payload,
        distance=cell.distance,
        arm=cell.arm,
        probes=len(rows),
        exercised=_held([row for row in rows if cell.arm != "flush" or row.item in stored]),
        prompt_tokens=fmean([row.prompt_tokens or 0 for row in rows] or [0]),
        reused_tokens=fmean(counts) if counts else None,
    )


def _is_idle(use: Reuse) -> bool:
    return use.exercised < EXERCISED_SHARE * use.probes


def temper(cell: Cell, own: Group, visible: Group) -> None:
    """No bound holds if the path was not taken, or the flush left the entry. Mutates `cell`."""
    if cell.verdict not in ("bounded", "inconclusive"):
        return
    use = _reuse(cell, own, visible)
    if cell.arm == "flush" and _held(list(own["cached"].values())):
        cell.verdict, cell.reason = "inconclusive", "the entry is still cached after the flush"
    elif _is_idle(use):
        cell.verdict = "inconclusive"
        cell.reason = f"the path under audit was exercised in only {use.exercised} of {use.probes} probes"


def _twin_gaps(groups: list[Group]) -> list[tuple[float, float]]:
    """How far the scores move with another span, and with the same span again."""
    found = [row.twins for group in groups for row in group["twin"].values() if row.twins]
    return [(twins["scrambled"].logits, twins["repeat"].logits) for twins in found]


def _beyond_noise(gaps: list[tuple[float, float]]) -> bool:
    """A sign test. Twin and repeat are sent in random order, so under noise alone either may be larger."""
    more, fewer = sum(twin > again for twin, again in gaps), sum(twin < again for twin, again in gaps)
    return statistics.mcnemar(more, fewer) <= DEPENDS_ALPHA


def _depends(own: list[Group], visible: list[Group], idle: bool) -> Finding:
    gaps = _twin_gaps(own)
    if not gaps:
        return Finding(answer="unknown", detail="no twins were compared, so the verdict rests on the leak test")
    largest, noise = map(max, zip(*gaps, strict=True))
    sizes = f"twins differ by up to {largest:.2g} nats and repeats by {noise:.2g}, in {len(gaps)} trials"
    # Each cell is also tested alone, so that noise elsewhere cannot drown it.
    if _beyond_noise(gaps) or any(_is_clear(_twin_gaps([group])) for group in own):
        return Finding(answer="yes", detail=sizes)
    if not _beyond_noise(_twin_gaps(visible)):
        return Finding(answer="unknown", detail=f"{sizes}: too few or too noisy to show even a visible span")
    if largest > 2 * noise:
        return Finding(answer="unknown", detail=f"{sizes}: too rarely to tell from noise")
    if idle or len(gaps) < EXERCISED_SHARE * len(_twin_gaps(visible)):
        return Finding(answer="unknown", detail=f"{sizes}, but too few took the path under audit")
    return Finding(answer="not seen", detail=sizes)


def _is_clear(gaps: list[tuple[float, float]]) -> bool:
    return all(twin > again for twin, again in gaps) and _beyond_noise(gaps)


def _recovered(audited: list[Cell], idle: bool) -> Finding:
    if leaking := [cell for cell in audited if cell.verdict == "leak"]:
        return Finding(answer="yes", detail=f"the leak test rejects in {len(leaking)} of {len(audited)} cells")
    if invalid := next((cell for cell in audited if cell.verdict == "invalid"), None):
        return Finding(answer="unknown", detail=invalid.reason)
    if idle:
        return Finding(answer="unknown", detail="the leak test does not reject, but the path was not exercised")
    return Finding(answer="not seen", detail="the leak test does not reject")


def _cached(own: list[Group], visible: list[Group]) -> Finding:
    rows, control = ([row for group in groups for row in group["cached"].values()] for groups in (own, visible))
    counted = f"sent again, the span was reused in {_held(rows)} of {len(rows)} trials"
    if _held(rows):
        return Finding(answer="yes", detail=counted)
    if not rows or any(row.reused is None for row in rows):
        return Finding(answer="unknown", detail="the server does not say how many tokens it reuses")
    if _held(control) < EXERCISED_SHARE * len(control):
        return Finding(answer="unknown", detail=f"{counted}, and in only {_held(control)} with nothing deleted")
    return Finding(answer="not seen", detail=counted)


def findings(audited: list[Cell], table: dict[Key, Group], manifest: Manifest) -> ServerFindings:
    own, visible = (
        [table.get((cell.payload, cell.distance, arm), Group()) for cell in audited]
        for arm in (manifest.redaction, "visible")
    )
    reuse = list(map(_reuse, audited, own, visible))
    idle = any(map(_is_idle, reuse))
    return ServerFindings(
        kind=manifest.kernels.get("server", ""),
        scenario=manifest.redaction,
        depends=_depends(own, visible, idle),
        recovered=_recovered(audited, idle),
        cached=_cached(own, visible),
        reuse=reuse,
    )


def advice(found: ServerFindings, manifest: Manifest) -> list[str]:
    lines = []
    affected = "yes" in (found.depends.answer, found.recovered.answer)
    if affected and found.kind == "llama" and found.scenario in ("edit", "shift"):
        switch = "--context-shift" if found.scenario == "shift" else "--cache-reuse and n_cache_reuse"
        lines.append(f"Run llama-server without {switch}, so that it reads the rest again; then audit again.")
    elif affected:
        lines.append("Turn off the server's cache features one at a time, and audit again to find the cause.")
    if found.scenario == "flush" and found.cached.answer == "yes" and found.kind == "llama":
        lines.append("Erasing slots leaves llama-server's prompt cache in RAM. --cache-ram 0 turns that off.")
    if idle := [use for use in found.reuse if _is_idle(use)]:
        silent = found.scenario in ("edit", "flush") and all(use.reused_tokens is None for use in idle)
        why = (
            "The server does not report cached tokens; vLLM needs --enable-prompt-tokens-details."
            if silent
            else _WHY_IDLE[found.scenario]
        )
        lines.append(f"The path under audit was not exercised in {len(idle)} of {len(found.reuse)} cells. {why}")
    if found.scenario in ("next-request", "neighbour") and not affected and found.cached.answer == "unknown":
        lines.append("No cache hit shows that the requests met on one replica. Audit one replica, by its own address.")
    if manifest.study.require == "erased":
        lines.append("State cannot be seen from outside, so a server's best verdict is bounded.")
    return lines
