"""Arguments of arms that choose layers."""

from collections.abc import Sequence

from vestige.core.arm import UnfitArmError

COUNT = r"[1-9]\d*%?"
GROUPS = r"each|\d+(-\d+)?(\+\d+(-\d+)?)*"


def count_of(argument: str, layers: Sequence[int]) -> int:
    """From `3` or `25%`."""
    count = int(int(argument[:-1]) * len(layers) / 100 + 0.5) if argument.endswith("%") else int(argument)
    if not 1 <= count <= len(layers):
        raise UnfitArmError(f"means {count} attention layers, and this model has {len(layers)}")
    return count


def groups_of(argument: str, layers: Sequence[int]) -> dict[str, list[int]]:
    """From `0-3+8`, one group; from `each`, one for each layer."""
    if argument == "each":
        return {str(layer): [layer] for layer in layers}
    chosen: set[int] = set()
    for part in argument.split("+"):
        first, _, last = part.partition("-")
        inside = {layer for layer in layers if int(first) <= layer <= int(last or first)}
        if not inside:
            raise UnfitArmError(f"names layer {part}, which has no such state. These do: {list(layers)}")
        chosen |= inside
    return {argument: sorted(chosen)}
