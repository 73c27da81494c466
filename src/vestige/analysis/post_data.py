"""Labels whatever was changed or added after a study was registered."""

from vestige.core.arm import DELETED, VISIBLE
from vestige.core.probe import PROBES
from vestige.probes.direct import DIRECT
from vestige.probes.rank import FIRST_TOKEN, RANK
from vestige.store.records import Manifest
from vestige.store.settings import Registration
from vestige.store.summary import Cell, RegistrationStatus, Summary

_LISTS = ("arms", "payloads", "distances", "probes")


def label(summary: Summary, manifest: Manifest, registration: Registration) -> None:
    """Mutates `summary`."""
    before, now = registration.protocol | registration.hashes, manifest.study.protocol() | manifest.hashes
    now.pop("study", None)  # The hash of the settings, which are compared one by one.
    changed = [name for name in sorted(before.keys() | now.keys()) if before.get(name) != now.get(name)]
    local = (*_LISTS, "rules", "leave_out")
    everything = any(name not in local and not name.startswith(("items/", "source/")) for name in changed)
    registered_arms = {VISIBLE, DELETED, before["redaction"], *before["arms"]}

    def is_new(cell: Cell) -> bool:
        return (
            everything
            or cell.distance not in before["distances"]
            or manifest.arms.get(cell.arm, cell.arm) not in registered_arms
            or bool({f"items/{cell.payload}", f"source/{cell.arm}"} & {*changed})
        )

    for cell in (*summary.cells, *summary.sensitivity):
        cell.post_data = is_new(cell)
        for name, result in cell.probes.items():
            result.post_data = cell.post_data or (PROBES[name].comes_with or PROBES[name]).name not in before["probes"]
    for cell in summary.sensitivity:
        cell.post_data |= "leave_out" in changed
    for outcome in summary.registered:
        found = summary.cell(outcome.payload, outcome.distance, outcome.arm)
        used = (FIRST_TOKEN.name,) if outcome.rule == "label" else (DIRECT.name, RANK.name)
        outcome.post_data = "rules" in changed or not {*used} <= {*before["probes"]} or bool(found and found.post_data)
    # Taking a payload or a probe away can change the verdict as much as adding one.
    own = f"source/{manifest.redaction}"
    reached = {
        "verdict": any(
            name == own or not name.startswith(("arms", "rules", "leave_out", "source/")) for name in changed
        ),
        "rules": "rules" in changed,
        "sensitivity": "leave_out" in changed,
    }
    summary.registration = RegistrationStatus(
        time=registration.time,
        sha256=registration.sha256,
        matches=not changed,
        changed={name: (before.get(name), now.get(name)) for name in changed},
        post_data=[part for part, is_reached in reached.items() if is_reached],
    )
