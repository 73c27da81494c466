"""`vestige plan`: the items that a study needs, and the tokens that they cost. Loads a tokenizer, no weights."""

import math

from pydantic import BaseModel

from vestige.analysis.verdicts import EXCESS_BOUND, LEAK_ALPHA
from vestige.auditing.choice import named_probes
from vestige.auditing.rendering import ItemRenderer
from vestige.core.arm import CONTROLS
from vestige.core.backend import Pace
from vestige.core.probe import AnswerProbe
from vestige.core.rendered import TWINS, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.tokenizer import load_tokenizer
from vestige.errors import VestigeError
from vestige.probes.rank import RANK
from vestige.probes.twin import TWIN
from vestige.stats import planning
from vestige.store.settings import Settings
from vestige.study.materials import gather

_SAMPLE = 8


class PayloadPlan(BaseModel):
    payload: str
    chance: float
    n: int
    tokens_per_item: int


class Plan(BaseModel):
    goal: str
    payloads: list[PayloadPlan]
    n: int
    tokens: int


def tokens_of(study: Settings, rendered: RenderedItem, *, has_twins: bool = True) -> int:
    """For one item, counting each name in `arms` as one arm."""
    arms, probes = {*CONTROLS, study.redaction, *study.arms}, named_probes(study)
    passage, distances = rendered.passage, study.all_distances
    before, tail = passage.spans[0].start, passage.shape[-1] + max(distances)
    spans = passage.spans[-1].stop - before

    reads_twin = any(probe.reads_twins for probe in probes if probe is not TWIN)
    variants = 1 + (len(TWINS) if has_twins and TWIN in probes else reads_twin)
    tail_reads = 1 + sum(arm.startswith("mask") or arm == "unwritten" for arm in arms)
    replayed = (
        sum(len(passage.tokens) + passage.shape[-1] + 2 * distance for distance in distances) if "replay" in arms else 0
    )
    prefilled = before + tail + variants * (spans + tail_reads * tail + replayed)
    probed = len(rendered.question.tokens) + sum(probe.tokens(rendered, study.max_new_tokens) for probe in probes)
    return prefilled + len(arms) * len(distances) * probed


def seconds_for(study: Settings, sample: list[RenderedItem], count: int, pace: Pace, *, has_twins: bool) -> float:
    """A rough time for `count` items like those in `sample`: their tokens, and a call for each decoded token."""
    tokens = count * sum(tokens_of(study, rendered, has_twins=has_twins) for rendered in sample) / len(sample)
    answers = sum(isinstance(probe, AnswerProbe) for probe in named_probes(study))
    calls = math.ceil(count / pace.batch) * len(study.all_distances) * (1 + answers) * study.max_new_tokens
    return tokens * pace.token_seconds + calls * pace.call_seconds


def make_plan(study: Settings, bound: float | None, excess: float | None, power: float) -> Plan:
    if bound is not None and excess is not None:
        raise VestigeError("give --bound or --excess, not both")
    if not all(0 < share < 1 for share in (bound, excess, power) if share is not None):
        raise VestigeError("--bound, --excess and --power are shares between 0 and 1")
    bound = bound or EXCESS_BOUND
    items = gather(study.model_copy(update={"n": _SAMPLE, "leave_out": ()})).items
    maker = ItemRenderer(Renderer(load_tokenizer(study)))
    payloads = list(dict.fromkeys(item.payload for item in items))
    # Ranking is two tests: its hits and the graded score.
    tests = sum(probe.changes_verdict and not probe.comes_with for probe in named_probes(study)) + (
        RANK.name in study.probes
    )
    alpha = LEAK_ALPHA / max(1, len(payloads) * len(study.all_distances) * tests)
    plans = []
    for payload in payloads:
        own = [maker.render(item) for item in items if item.payload == payload]
        chance = sum(1 / len(rendered.item.candidates) for rendered in own) / len(own)
        n = planning.n_for_power(chance, excess, power, alpha) if excess else planning.n_for_bound(chance, bound, power)
        tokens = sum(tokens_of(study, rendered) for rendered in own) // len(own)
        plans.append(PayloadPlan(payload=payload, chance=chance, n=n, tokens_per_item=tokens))
    goal = (
        f"detect top-1 at {100 * excess:g} points over chance"
        if excess
        else f"bound top-1 within {100 * bound:g} points of chance"
    )
    most = max(plan.n for plan in plans)
    total = most * sum(plan.tokens_per_item for plan in plans)
    return Plan(goal=f"{goal}, {power:.0%} of the time for each payload", payloads=plans, n=most, tokens=total)
