"""Where twins differ, laid out by layer and kind of state."""

from bisect import bisect
from dataclasses import dataclass

from vestige.report.glossary import STATE_KINDS
from vestige.store.records import Manifest
from vestige.store.summary import Cell, Summary

SHADES = (1e-3, 1e-2, 1e-1, 1.0)
"""Where each darker shade begins. The scale is fixed, so that any two maps can be compared."""


@dataclass(frozen=True)
class ResidueMap:
    arm: str
    distance: int | None
    """None for the map over all distances."""
    layers: list[int]
    kinds: dict[str, set[int]]
    """The layers that hold each kind of state."""
    sizes: dict[tuple[int, str], float]
    post_data: bool

    def shade(self, layer: int, kind: str) -> int:
        return bisect(SHADES, self.sizes[layer, kind])


def _sizes(cells: list[Cell]) -> dict[tuple[int, str], float]:
    largest: dict[tuple[int, str], float] = {}
    for cell in cells:
        for name, size in cell.residue.state.items() if cell.residue else ():
            layer, kind = name.split("/")
            largest[int(layer), kind] = max(size, largest.get((int(layer), kind), 0.0))
    return largest


def maps(summary: Summary, manifest: Manifest) -> list[ResidueMap]:
    """The redaction's map over the whole run, then one for each arm and distance."""
    cells = [cell for cell in summary.cells if cell.residue]
    audited = [cell for cell in cells if cell.arm == summary.redaction]
    if not audited:
        return []
    seen = _sizes(cells)
    kinds = {kind: {layer for layer, own in seen if own == kind} for kind in STATE_KINDS}
    kinds["kv"].update(manifest.attention_layers)
    for kind in ("conv", "recurrent"):
        # The manifest does not say which of the two a model has. `visible` twins differ in those it does.
        kinds[kind].update(manifest.linear_layers if kinds[kind] else ())
    layers = sorted(set(manifest.linear_layers).union(*kinds.values()))
    held = {kind: found for kind, found in kinds.items() if found}
    groups: dict[tuple[str, int | None], list[Cell]] = {(summary.redaction, None): audited}
    for cell in cells:
        groups.setdefault((cell.arm, cell.distance), []).append(cell)
    return [
        ResidueMap(arm, distance, layers, held, _sizes(group), any(cell.post_data for cell in group))
        for (arm, distance), group in groups.items()
    ]
