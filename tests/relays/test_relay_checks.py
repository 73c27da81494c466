"""The sweep on relays, between two tiny hybrids with different weights."""

import hand_offs
import pytest
from tiny import build, runner_of, started_backend, tiny

from vestige.checks.passages import PassageMaker
from vestige.checks.sweep import Sweeper
from vestige.core.function import UserFunction
from vestige.errors import VestigeError
from vestige.relays.arrival import ArrivalCheck, RelaySubject
from vestige.relays.receiver import open_receiver
from vestige.relays.shipped import built_in
from vestige.store.settings import Settings

FAMILY, VOCABULARY = "qwen3_5", 1127
SHAPES = [(0, 2, 0), (5, 1, 0), (6, 3, 9), (2, 3, 1, 2, 3)]


def failures(function, receiver=None, shapes=SHAPES, repeated=(), family=FAMILY):
    function = function if isinstance(function, UserFunction) else UserFunction.of("relay", function)
    sender = started_backend(tiny(family, VOCABULARY))
    subject = RelaySubject.of(function, sender, runner_of(receiver or tiny(family, VOCABULARY, seed=1)))
    maker = PassageMaker.of(sender.renderer, sender.info.vocabulary, 0)
    *_, sweep = Sweeper(subject, maker, ArrivalCheck(subject, maker), 64).steps(shapes, repeated, shrink=False)
    assert not sweep.uncompared
    return [(failure.finding, failure.shape, failure.causes) for failure in sweep.failures]


@pytest.mark.parametrize("relay", [*hand_offs.RIGHT, *(make() for make in hand_offs.REMEMBERING), built_in("clean")])
def test_a_right_relay_passes(relay):
    assert failures(relay) == []


@pytest.mark.slow
@pytest.mark.parametrize("family", [FAMILY, "falcon_h1", "llama"])
def test_latent_steps_pass_when_called_for_one_chat_after_another(family):
    assert failures(hand_offs.clean_latent_steps, shapes=[(6, 3, 9)], repeated=[(6, 1, 2)], family=family) == []


@pytest.mark.parametrize("relay", [*hand_offs.LEAKY, *map(built_in, ("whole", "layers", "filtered", "latent"))])
def test_a_leak_is_found_wherever_it_rides(relay):
    ((finding, _, causes),) = failures(relay, build(FAMILY, VOCABULARY, seed=1), [(6, 3, 9)])
    assert finding == "gone" and causes[0].code.startswith("twins-")


@pytest.mark.parametrize(
    "make", [hand_offs.latent_step_remembered_by_length, hand_offs.prompt_that_quotes_the_first_span]
)
def test_a_relay_that_keeps_an_earlier_span_is_refused(make):
    with pytest.raises(VestigeError, match="from an earlier chat's private span"):
        failures(make())


@pytest.mark.parametrize("relay", hand_offs.LOSSY)
def test_a_loss_is_found_whatever_is_added(relay):
    assert [finding for finding, *_ in failures(relay, shapes=[(6, 3, 9)])] == ["intact"]


def test_a_receiver_that_the_cache_does_not_fit_is_refused():
    sender = started_backend(tiny(FAMILY, VOCABULARY))
    with pytest.raises(VestigeError, match=r"does not fit the receiver other: in layer 0, the sender has conv state"):
        open_receiver(Settings(relay="whole", receiver="other"), sender, tiny("llama"))
