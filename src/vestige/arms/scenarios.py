"""What can happen on a server between a history and a probe. `backends/http/scenarios.py` sends the requests."""

from vestige.core.arm import Arm
from vestige.core.backend import Need


def _scenario(name: str, description: str, *needs: Need) -> Arm:
    return Arm(name, description, lambda prefill: prefill.played(name), (Need.SERVER, *needs), order=90)


ARMS = [
    _scenario("edit", "the history is sent with the span, and then again without it"),
    _scenario("next-request", "an unrelated request follows one that held the span"),
    _scenario("neighbour", "an unrelated request runs beside one that holds the span", Need.SLOTS),
    _scenario("shift", "the context overflows, and the server drops the span", Need.SHIFT),
    _scenario("flush", "the server's whole cache is flushed after it read the span", Need.FLUSH),
]
