"""Chooses the arms and probes of an audit. One that the backend cannot run is refused or skipped by its needs."""

from collections.abc import Collection
from dataclasses import replace

from vestige.arms.scenarios import wanted_scenarios
from vestige.auditing.rendering import ItemRenderer
from vestige.core.arm import CONTROLS, Arm, Layers, UnfitArmError, arm_named, is_function
from vestige.core.backend import Backend, Need, Tokens
from vestige.core.function import UserFunction
from vestige.core.probe import PROBES, Probe
from vestige.errors import VestigeError
from vestige.payloads.generate import generate
from vestige.relays.shipped import built_in
from vestige.store.settings import ALL_SCENARIOS, Settings, stored_arm_name

_RANKING_ITEMS = 8


def _arm_names(settings: Settings) -> list[str]:
    return list(dict.fromkeys((*CONTROLS, *wanted_scenarios(settings.audited_arm), *settings.arms)))


def load_functions(settings: Settings, given: UserFunction | None) -> dict[str, UserFunction]:
    """The user's own functions, by their names in the settings."""
    found = {
        name: given if given and name == given.name else UserFunction.load(name)
        for name in filter(is_function, _arm_names(settings))
    }
    if settings.relay and settings.relay not in found:
        found[settings.relay] = built_in(settings.relay)
    return {
        name: replace(
            function, name=stored_arm_name(name), prepare=None if name == settings.scrubber else function.prepare
        )
        for name, function in found.items()
    }


def function_arm(function: UserFunction) -> Arm:
    return Arm(function.name, "your own function", lambda prefill: prefill.redacted(function), has_own_state=True)


def choose_arms(
    settings: Settings, own_arms: dict[str, Arm], abilities: Collection[Need], layers: Layers
) -> tuple[dict[str, Arm], dict[str, str], dict[str, str]]:
    """The arms by their names in rows, the name in the settings that each came from, and why any was skipped."""
    arms: dict[str, Arm] = {}
    origins: dict[str, str] = {}
    skipped = {}
    for name in _arm_names(settings):
        arm = arm_named(name) or own_arms[name]
        try:
            arm.require_fit(name, abilities)
            found = arm.expand(stored_arm_name(name), layers)
        except UnfitArmError as error:
            if name == settings.audited_arm or not (settings.skip_unfit_arms or settings.scenario == ALL_SCENARIOS):
                raise
            skipped[name] = str(error)
            continue
        if name == settings.audited_arm and len(found) > 1:
            raise VestigeError(f"{name!r} stands for several arms, so it cannot be the redaction")
        arms |= found
        for own in found:
            origins.setdefault(own, stored_arm_name(name))
    return arms, origins, skipped


def named_probes(settings: Settings) -> list[Probe]:
    """Those in the settings, and those that come with them or always run."""
    return [
        probe
        for probe in PROBES.values()
        if probe.runs == "always" or (probe.comes_with or probe).name in settings.probes
    ]


def choose_probes(settings: Settings, backend: Backend) -> list[Probe]:
    """One that had to be asked for is refused if it cannot run. The others are skipped, and the report says so."""
    chosen = []
    for probe in named_probes(settings):
        missing = [need for need in probe.needs if need not in backend.abilities]
        if missing and probe.runs == "if named" and not probe.comes_with:
            raise VestigeError(f"the {probe.name} probe does not apply to {backend.noun}: it needs {missing[0]}")
        if not missing:
            chosen.append(probe)
    return chosen


def rank_layers(backend: Backend, renderer: ItemRenderer, layers: list[int]) -> list[int]:
    """For `mask-top`: by how well the secret is read through each layer alone, on items that no audit uses."""
    seed = max(backend.settings.all_seeds) + 1_000_003
    margins = dict.fromkeys(layers, 0.0)
    for payload in backend.settings.payloads or ("code", "label"):
        items = [renderer.render(item) for item in generate(payload, _RANKING_ITEMS, seed)]
        prefill = backend.prefill([rendered.passage for rendered in items])
        prompts: list[Tokens] = [rendered.question.tokens for rendered in items]
        leads: list[Tokens] = [rendered.question.lead for rendered in items]
        for layer in layers:
            forked = backend.fork([prefill.masked({*layers} - {layer})], list(range(len(items))), prompts)
            replies = backend.score(forked, leads, [rendered.question.candidates for rendered in items])
            for rendered, reply in zip(items, replies, strict=True):
                margins[layer] += reply.scores[rendered.item.planted] - sum(reply.scores) / len(reply.scores)
    return sorted(layers, key=lambda layer: -margins[layer])
