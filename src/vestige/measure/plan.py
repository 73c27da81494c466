"""`vestige plan`: the items that a study needs, and the tokens that they cost. Loads a tokenizer, no weights."""

from pydantic import BaseModel

from vestige.analysis import planning
from vestige.analysis.verdicts import EXCESS_BOUND, LEAK_ALPHA
from vestige.engine.loading import load_tokenizer
from vestige.errors import VestigeError
from vestige.items.prompts import Prompter
from vestige.items.trials import Trial, TrialMaker
from vestige.items.words import CODE_LENGTH
from vestige.probes.search import BEAMS
from vestige.study.arm_names import CONTROLS
from vestige.study.materials import gather
from vestige.study.study import Study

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


def _tokens(study: Study, trial: Trial) -> int:
    """For one item, counting each name in `arms` as one arm."""
    arms, probes, written = {*CONTROLS, study.redaction, *study.arms}, study.probes, study.max_new_tokens
    question, tail = len(trial.question.tokens), len(trial.distractor) + max(study.distances)
    readings = 4 if "twin" in probes else 1 + bool({"reader", "membership"} & {*probes})
    ranked = len(trial.question.lead) + sum(len(option) - 1 for option in trial.question.options)
    costs = {
        "direct": written,
        "indirect": len(trial.indirect) + written if trial.indirect else 0,
        "rank": ranked + sum(len(symbol.tokens) + len(symbol.lead) for symbol in trial.symbols),
        "twin": 4 * question,
        "membership": question + ranked,
        "search": 2 * (question + BEAMS * CODE_LENGTH) * (trial.item.kind == "code"),
    }
    each_arm = question + sum(costs.get(probe, 0) for probe in probes)
    facts = sum(
        len(fact.tokens) + written for fact in trial.retained for d in study.all_distances if fact.from_distance <= d
    )
    streams = 1 + sum(arm.startswith("mask") or arm == "unwritten" for arm in arms)
    replayed = sum(trial.span.stop + 2 * len(trial.distractor) + 2 * d for d in study.all_distances) * (
        "replay" in arms
    )
    context = len(trial.prefix) + tail + readings * (len(trial.span) + streams * tail + replayed)
    return context + len(arms) * (len(study.all_distances) * each_arm + facts)


def make_plan(study: Study, bound: float | None, excess: float | None, power: float) -> Plan:
    if bound is not None and excess is not None:
        raise VestigeError("give --bound or --excess, not both")
    if not all(0 < share < 1 for share in (bound, excess, power) if share is not None):
        raise VestigeError("--bound, --excess and --power are shares between 0 and 1")
    bound = bound or EXCESS_BOUND
    items = gather(study.model_copy(update={"n": _SAMPLE, "leave_out": ()})).items
    maker = TrialMaker(Prompter(load_tokenizer(study)), 0)
    payloads = list(dict.fromkeys(item.payload for item in items))
    # `twin` is no test, and `rank` is two: its hits and the graded score.
    tests = len({*study.probes} - {"twin"}) + ("rank" in study.probes)
    alpha = LEAK_ALPHA / max(1, len(payloads) * len(study.all_distances) * tests)
    plans = []
    for payload in payloads:
        trials = [maker.make(item) for item in items if item.payload == payload]
        chance = sum(1 / len(trial.item.candidates) for trial in trials) / len(trials)
        n = planning.n_for_power(chance, excess, power, alpha) if excess else planning.n_for_bound(chance, bound, power)
        tokens = sum(_tokens(study, trial) for trial in trials) // len(trials)
        plans.append(PayloadPlan(payload=payload, chance=chance, n=n, tokens_per_item=tokens))
    goal = (
        f"detect top-1 at {100 * excess:g} points over chance"
        if excess
        else f"bound top-1 within {100 * bound:g} points of chance"
    )
    most = max(plan.n for plan in plans)
    total = most * sum(plan.tokens_per_item for plan in plans)
    return Plan(goal=f"{goal}, {power:.0%} of the time for each payload", payloads=plans, n=most, tokens=total)
