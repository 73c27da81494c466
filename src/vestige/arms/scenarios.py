"""What can happen on a server between a history and a probe. `servers/scenarios.py` sends the requests."""

from functools import partial

from vestige.core.arm import Arm
from vestige.core.backend import Need
from vestige.core.server import after_scenario
from vestige.store.settings import ALL_SCENARIOS


def _scenario(name: str, description: str, *needs: Need) -> Arm:
    return Arm(name, description, partial(after_scenario, name), (Need.SERVER, *needs), order=90)


ARMS = [
    _scenario("edit", "the history is sent with the span, and then again without it"),
    _scenario("next-request", "an unrelated request follows one that held the span"),
    _scenario("neighbour", "an unrelated request runs beside one that holds the span", Need.SLOTS),
    _scenario(
        "restore",
        "a saved slot is restored over one that held the span, and cut back",
        Need.SAVED_SLOTS,
        Need.DEDICATED,
    ),
    _scenario("draft", "an unrelated request has tokens drafted after one held the span", Need.DRAFTS),
    _scenario("shift", "the context overflows, and the server drops the span", Need.NAMING, Need.SHIFT),
    _scenario("flush", "the server's whole cache is flushed after it read the span", Need.NAMING, Need.FLUSH),
]


def wanted_scenarios(scenario: str) -> list[str]:
    """What the setting stands for, before those that a server cannot run are skipped."""
    if scenario != ALL_SCENARIOS:
        return [scenario]
    return [arm.name for arm in ARMS if Need.NAMING not in arm.needs]
