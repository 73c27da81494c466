"""Arms that let the span reach the question by one route, to find out where it is kept."""

from collections.abc import Callable

from vestige.arms.layer_choice import GROUPS, groups_of
from vestige.core.arm import Argument, Arm, Build, Layers
from vestige.core.backend import Need
from vestige.core.state import Slot


def _state_only(where: Callable[[Slot], bool] = lambda slot: True, share: float = 1.0) -> Build:
    return lambda prefill: prefill.spliced(prefill.deleted(), prefill.visible(), where, share)


def _in_layers(layers: list[int]) -> Build:
    return _state_only(lambda slot: slot.layer in layers)


def _by_layer(argument: str, layers: Layers) -> dict[str, Build]:
    return {label: _in_layers(group) for label, group in groups_of(argument, layers.linear).items()}


def _arm(name: str, description: str, build: Build, *needs: Need, aliases: tuple[str, ...] = ()) -> Arm:
    return Arm(name, description, build, (Need.SPLICING, *needs), aliases=aliases, order=30)


_SHARE = Argument(
    r"0(\.\d+)?|1(\.0+)?",
    lambda argument, layers: {argument: _state_only(share=float(argument))},
    lambda argument: f"{float(argument):.10f}".rstrip("0").rstrip("."),
)

ARMS = [
    _arm("state-only", "only the linear state has read the span", _state_only(), Need.LINEAR, aliases=("x",)),
    _arm(
        "conv-only", "only the conv state has read the span", _state_only(lambda slot: slot.kind == "conv"), Need.CONV
    ),
    _arm(
        "recurrent-only",
        "only the recurrent state has read the span",
        _state_only(lambda slot: slot.kind == "recurrent"),
        Need.RECURRENT,
    ),
    _arm(
        "kv-only",
        "only the KV entries have read the span",
        lambda prefill: prefill.spliced(prefill.visible(), prefill.deleted()),
        Need.KV,
        Need.LINEAR,
        aliases=("y",),
    ),
    _arm(
        "later-kv",
        "only later tokens' KV entries have read the span",
        lambda prefill: prefill.spliced(prefill.evicted(), prefill.deleted()),
        Need.KV,
    ),
    _arm(
        "unwritten",
        "linear state put back after the span; attention still sees it",
        lambda prefill: prefill.unwritten(),
        Need.KV,
        Need.LINEAR,
        aliases=("d",),
    ),
    _arm(
        "sham",
        "a control for state-only: the same splice, with no state that read the span",
        lambda prefill: prefill.spliced(prefill.deleted(), prefill.deleted()),
        Need.LINEAR,
    ),
    Arm(
        "state-layers:LAYERS",
        "state-only in those layers, such as 0-3+8 or each",
        needs=(Need.SPLICING, Need.LINEAR),
        argument=Argument(GROUPS, _by_layer),
        order=30,
    ),
    Arm(
        "blend:ALPHA",
        "state-only scaled by ALPHA, to calibrate the probes",
        needs=(Need.SPLICING, Need.LINEAR),
        argument=_SHARE,
        has_own_state=True,
        gets_verdict=False,
        order=30,
    ),
]
