"""From an arm's name to arms that fit the loaded model."""

from collections.abc import Callable, Sequence
from functools import partial

from vestige.arms import builtin
from vestige.arms.builtin import CONV, KV, LINEAR, RECURRENT, Arm
from vestige.engine.cache import Layout
from vestige.errors import VestigeError


class UnfitArmError(VestigeError):
    """The arm makes no sense for this model."""


def _require(name: str, needs: Sequence[str], layout: Layout) -> None:
    kinds = {slot.kind for slot in layout.linear}
    has = {KV: layout.attention_layers, LINEAR: kinds, CONV: "conv" in kinds, RECURRENT: "recurrent" in kinds}
    for need in needs:
        if not has[need]:
            raise UnfitArmError(f"the arm {name!r} needs {need}, and this model has none")


def _count(name: str, argument: str, layers: Sequence[int]) -> int:
    count = int(int(argument[:-1]) * len(layers) / 100 + 0.5) if argument.endswith("%") else int(argument)
    if not 1 <= count <= len(layers):
        raise UnfitArmError(f"the arm {name!r} means {count} attention layers, and this model has {len(layers)}")
    return count


def _groups(name: str, argument: str, layers: Sequence[int]) -> dict[str, list[int]]:
    if argument == "each":
        return {str(layer): [layer] for layer in layers}
    chosen: set[int] = set()
    for part in argument.split("+"):
        first, _, last = part.partition("-")
        inside = {layer for layer in layers if int(first) <= layer <= int(last or first)}
        if not inside:
            raise UnfitArmError(f"the arm {name!r}: layer {part} has no such state. These do: {list(layers)}")
        chosen |= inside
    return {argument: sorted(chosen)}


def _state_layers(layers: list[int]) -> Arm:
    return Arm(partial(builtin.state_only, where=lambda slot: slot.layer in layers))


def resolve(name: str, layout: Layout, by_importance: Callable[[], list[int]]) -> dict[str, Arm]:
    """The arms that a canonical name stands for, by their names in rows."""
    if name in builtin.PLAIN:
        _require(name, builtin.PLAIN[name].needs, layout)
        return {name: builtin.PLAIN[name]}
    family, _, argument = name.partition(":")
    _require(name, [KV if family.startswith("mask") else LINEAR], layout)
    layers = layout.attention_layers
    if family == "blend":
        return {name: Arm(partial(builtin.blend, alpha=float(argument)), copies=True)}
    if family == "state-layers":
        groups = _groups(name, argument, layout.linear_layers)
        return {f"{family}:{label}": _state_layers(group) for label, group in groups.items()}
    if family == "mask-layers":
        groups = _groups(name, argument, layers)
    else:
        count = _count(name, argument, layers)
        # From the first layer, so that a quarter, a half and three quarters each contain the one before.
        spaced = [layers[step * len(layers) // count] for step in range(count)]
        groups = {str(count): spaced if family == "mask" else sorted(by_importance()[:count])}
    return {f"{family}:{label}": Arm(partial(builtin.mask, layers=group)) for label, group in groups.items()}
