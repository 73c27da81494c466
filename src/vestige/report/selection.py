"""Which cells each section of the report shows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from vestige.core.arm import CONTROLS, is_calibration
from vestige.core.probe import PROBES, AnswerProbe, ChoiceProbe
from vestige.probes.rank import RANK, SYMBOLS
from vestige.report.glossary import LABEL_PAYLOADS
from vestige.store.summary import Agreement, Calibration, Cell, Place, Summary

Placed = TypeVar("Placed", bound=Cell | Place | Calibration)

_PARTS = ("conv-only", "recurrent-only", "later-kv", "state-layers:", "mask-layers:")
_WHOLES = ("state-only", "kv-only")


def by_place(results: Iterable[Placed]) -> list[tuple[str, int, list[Placed]]]:
    """Grouped by payload and distance, in the summary's order."""
    groups: dict[tuple[str, int], list[Placed]] = {}
    for result in results:
        groups.setdefault((result.payload, result.distance), []).append(result)
    return [(*place, group) for place, group in groups.items()]


def leading_probe(cells: Iterable[Cell]) -> str | None:
    """The probe to draw where there is room for only one."""
    measured = {name for cell in cells for name in cell.probes}
    return next((name for name in (RANK.name, SYMBOLS.name, *PROBES) if name in measured), None)


def alike(pairs: list[Agreement]) -> list[list[str]]:
    """Arms gathered so that every two in a group are one of `pairs`. Likeness is not transitive."""
    links = {frozenset((pair.arm, pair.other)) for pair in pairs}
    groups: list[list[str]] = []
    for pair in pairs:
        for group in groups:
            if pair.arm in group and all({arm, pair.other} in links for arm in group if arm != pair.other):
                group += [] if pair.other in group else [pair.other]
                break
        else:
            groups.append([pair.arm, pair.other])
    return groups


@dataclass(frozen=True)
class Selection:
    summary: Summary

    def _beside(self, arms: Iterable[str]) -> list[Cell]:
        """These arms with the redaction and the controls, or nothing if there are no such arms."""
        wanted = {*arms}
        shown = wanted and {*wanted, *CONTROLS, self.summary.redaction}
        return [cell for cell in self.summary.cells if cell.arm in shown]

    @property
    def audited(self) -> list[Cell]:
        return [cell for cell in self.summary.cells if cell.arm == self.summary.redaction]

    @property
    def other_arms(self) -> list[str]:
        """Without calibration, which has a section of its own."""
        arms = dict.fromkeys(cell.arm for cell in self.summary.cells if not is_calibration(cell.arm))
        return [arm for arm in arms if arm not in (*CONTROLS, self.summary.redaction)]

    @property
    def others(self) -> list[Cell]:
        return self._beside(arm for arm in self.other_arms if not arm.startswith(_PARTS))

    @property
    def parts(self) -> list[Cell]:
        arms = [arm for arm in (self.summary.redaction, *self.other_arms) if arm.startswith(_PARTS)]
        return self._beside([*arms, *_WHOLES] if arms else [])

    @property
    def meaning(self) -> list[Cell]:
        cells = [cell for cell in self.audited if cell.payload in LABEL_PAYLOADS]
        return cells if any(cell.payload != "label" for cell in cells) else []

    @property
    def scored(self) -> bool:
        return any(result.scores for cell in self.audited for result in cell.probes.values())

    def blends(self, payload: str, distance: int) -> dict[float, Cell]:
        """The calibration's cells, by alpha."""
        cells = [cell for cell in self.summary.cells if (cell.payload, cell.distance) == (payload, distance)]
        return {float(cell.arm.partition(":")[2]): cell for cell in cells if is_calibration(cell.arm)}

    def is_post_data(self, place: Place | Cell, probe: str) -> bool:
        """For results that are derived from a cell's probe and carry no label of their own."""
        cell = self.summary.cell(place.payload, place.distance, place.arm)
        result = cell and cell.probes.get(RANK.name if probe == "graded" else probe)
        return bool(cell and cell.post_data or result and result.post_data)

    @property
    def stronger_probes(self) -> dict[str, str]:
        """With their descriptions: those that do not wait for the model to answer or to choose."""
        plain = AnswerProbe | ChoiceProbe
        return {
            name: probe.description
            for name, probe in PROBES.items()
            if not (isinstance(probe, plain) or probe.comes_with)
        }

    @property
    def stronger(self) -> list[Cell]:
        cells = self._beside([self.summary.redaction, *self.other_arms])
        return [cell for cell in cells if cell.probes.keys() & self.stronger_probes.keys()]
