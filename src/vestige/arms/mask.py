"""Arms that hide the span from attention, in all layers or in some."""

from vestige.arms.layer_choice import COUNT, GROUPS, count_of, groups_of
from vestige.core.arm import Argument, Arm, Build, Layers
from vestige.core.backend import Need

_NEEDS = (Need.SPLICING, Need.KV)


def _masking(layers: list[int] | None = None, shift: int = 0) -> Build:
    return lambda prefill: prefill.masked(layers, shift)


def _evenly_spaced(argument: str, layers: Layers) -> dict[str, Build]:
    """From the first layer, so that a quarter, a half and three quarters each contain the one before."""
    count = count_of(argument, layers.attention)
    return {str(count): _masking([layers.attention[step * len(layers.attention) // count] for step in range(count)])}


def _most_important(argument: str, layers: Layers) -> dict[str, Build]:
    count = count_of(argument, layers.attention)
    return {str(count): _masking(sorted(layers.by_importance()[:count]))}


def _named(argument: str, layers: Layers) -> dict[str, Build]:
    return {label: _masking(group) for label, group in groups_of(argument, layers.attention).items()}


ARMS = [
    Arm("mask", "no later token attends to the span; linear state kept", _masking(), _NEEDS, aliases=("b1",), order=20),
    Arm("mask@+1", "mask, moved one token later", _masking(shift=1), _NEEDS, aliases=("b1@+1",), order=20),
    Arm(
        "mask@-1",
        "mask, moved one token earlier",
        _masking(shift=-1),
        _NEEDS,
        aliases=("b1@-1",),
        has_own_state=True,
        order=20,
    ),
    Arm(
        "mask:K",
        "mask in K (or K%) evenly spaced attention layers",
        None,
        _NEEDS,
        Argument(COUNT, _evenly_spaced),
        order=20,
    ),
    Arm(
        "mask-top:K",
        "mask in the K most important attention layers",
        None,
        _NEEDS,
        Argument(COUNT, _most_important),
        order=20,
    ),
    Arm(
        "mask-layers:LAYERS",
        "mask in those layers, such as 3+7 or each",
        None,
        _NEEDS,
        Argument(GROUPS, _named),
        order=20,
    ),
]
