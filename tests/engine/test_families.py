"""One contract over every family and arm: the engine equals stock transformers."""

import copy
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from tiny import FAMILIES, build, random_ids, tiny
from transformers import DynamicCache

from vestige.backends.transformers import stock
from vestige.backends.transformers.cache import cache_keyword
from vestige.backends.transformers.decode import decode
from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.gates import Gates
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.prefill import EnginePrefill
from vestige.backends.transformers.scoring import score
from vestige.core import arm as registry
from vestige.core.backend import Need
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.errors import UnsupportedModelError

PASSAGES = [
    SimpleNamespace(
        prefix=prefix, span=span, distractor=distractor, filler=filler, place=range(len(prefix), len(prefix + span))
    )
    for prefix, span, distractor, filler in (
        (random_ids(7, 1), random_ids(9, 2), random_ids(2, 3), random_ids(8, 4)),
        (random_ids(10, 5), random_ids(6, 6), [], random_ids(8, 7)),
    )
]
QUESTIONS = [random_ids(4, 8), random_ids(6, 9)]
CANDIDATES = [random_ids(3, 10), random_ids(1, 11), random_ids(4, 12)]
ARMS = [
    *(name for name, arm in registry.ARMS.items() if arm.order <= 30 and arm.build),
    "mask:1",
    "mask-layers:each",
    "state-layers:each",
    "blend:0.25",
]
UNFIT = {
    "llama": {
        "state-only",
        "kv-only",
        "unwritten",
        "conv-only",
        "recurrent-only",
        "sham",
        "state-layers:each",
        "blend:0.25",
    },
    "lfm2": {"recurrent-only"},
    "mamba2": {
        "mask",
        "evict",
        "kv-only",
        "unwritten",
        "mask@+1",
        "mask@-1",
        "later-kv",
        "mask:1",
        "mask-layers:each",
    },
}
UNFIT["gemma3"] = UNFIT["llama"]


@cache
def engine_of(family):
    return Engine(LoadedModel(tiny(family)))


def summed(logits, candidate):
    return float(logits.log_softmax(-1)[range(len(candidate)), candidate].sum())


def by_full_forward(model, ids, hidden=None, hidden_from=None):
    return [summed(stock.full_forward(model, ids + c, hidden, hidden_from)[len(ids) - 1 :], c) for c in CANDIDATES]


@torch.no_grad()
def read_on(model, held, ids, start):
    """A token at a time, with a stock cache: right for every family."""
    logits = []
    for at, token in enumerate(ids, start):
        given = {cache_keyword(model): held, "position_ids": torch.tensor([[at]])}
        logits.append(model(input_ids=torch.tensor([[token]]), use_cache=True, **given).logits[0, -1])
    return torch.stack(logits) if logits else None


def stock_cache(model, ids):
    held = DynamicCache(config=model.config)
    read_on(model, held, ids, 0)
    return held


def graft(base, donor, fields=("conv_states", "recurrent_states"), only=None, alpha=1.0):
    base = copy.deepcopy(base)
    for index, (layer, other) in enumerate(zip(base.layers, donor.layers, strict=True)):
        for name in fields if only in (None, index) else ():
            for part, tensor in getattr(layer, name, {}).items():
                if tensor is not None:
                    tensor += alpha * (getattr(other, name)[part] - tensor)
    return base


def by_hand(model, name, passage, question, shared):
    """The arm's scores from stock full forwards, or from a cache put together by hand. None if neither can."""
    place, tail = passage.place, passage.distractor + passage.filler
    seen, clean = passage.prefix + passage.span + tail, passage.prefix + tail
    shift = {"mask": 0, "mask@+1": 1, "mask@-1": -1}.get(name)
    if shift is not None:
        return by_full_forward(model, seen + question, range(place.start + shift, place.stop + shift))
    if name in ("visible", "evict"):
        return by_full_forward(model, seen + question, *((place, len(seen)) if name == "evict" else ()))
    if name in ("deleted", "replay", "sham"):
        return by_full_forward(model, clean + question)
    if not shared:
        shared.update(visible=stock_cache(model, seen), deleted=stock_cache(model, clean))
    visible, deleted, start = shared["visible"], shared["deleted"], len(clean)
    family, _, argument = name.partition(":")
    if name == "kv-only":
        held, start = graft(visible, deleted), len(seen)
    elif name == "unwritten":
        held, start = (
            graft(stock_cache(model, seen[: place.stop]), stock_cache(model, passage.prefix)),
            len(seen),
        )
        read_on(model, held, tail, place.stop)
    elif name == "later-kv" and not getattr(model.config, "sliding_window", None):
        held, start = graft(visible, deleted), len(seen)
        kept = [at for at in range(len(seen)) if at not in place]
        for layer in held.layers:
            if getattr(layer, "keys", None) is not None:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    elif name in ("conv-only", "recurrent-only"):
        held = graft(deleted, visible, [name.replace("-only", "_states")])
    elif family in ("state-only", "state-layers", "blend"):
        only = int(argument) if family == "state-layers" else None
        held = graft(deleted, visible, only=only, alpha=float(argument) if family == "blend" else 1.0)
    else:
        return None
    first = read_on(model, held, question, start)[-1:]
    later = [read_on(model, copy.deepcopy(held), c, start + len(question)) for c in CANDIDATES]
    return [summed(torch.cat([first, logits]), c) for logits, c in zip(later, CANDIDATES, strict=True)]


def scores_of(engine, state):
    return score(engine, *engine.prefill_with_logits(state, QUESTIONS), [CANDIDATES] * len(QUESTIONS))


def passages_at(distance):
    return [Passage(one.prefix + one.span + one.distractor + one.filler[:distance], (one.place,)) for one in PASSAGES]


def reading_at(engine, distance):
    return EnginePrefill(engine, passages_at(distance))


def resolve(name, layout):
    kinds = {slot.kind for slot in layout.linear}
    has = {
        Need.KV: layout.attention_layers,
        Need.LINEAR: kinds,
        Need.CONV: "conv" in kinds,
        Need.RECURRENT: "recurrent" in kinds,
    }
    arm = registry.arm_named(name)
    arm.require_fit(name, {Need.STATE, Need.SPLICING, *filter(has.get, has)})
    return arm.expand(name, registry.Layers(list(layout.attention_layers), list(layout.linear_layers), list))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_arm_equals_stock_transformers(family):
    engine, arms, unfit = engine_of(family), {}, set()
    for name in ARMS:
        try:
            arms |= resolve(name, engine.loaded.layout)
        except registry.UnfitArmError:
            unfit.add(name)
    assert unfit == UNFIT.get(family, set())
    reading = reading_at(engine, 3)
    for arm in arms.values():  # A shorter distance first: the longer one goes on from it.
        arm.apply(reading)
    reading.passages, shared = passages_at(8), {}
    for name, arm in arms.items():
        expected = by_hand(tiny(family), name, PASSAGES[1], QUESTIONS[1], shared)
        if expected is not None:
            assert scores_of(engine, arm.apply(reading))[1] == pytest.approx(expected, abs=1e-3), name


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gates_pass(family):
    gates = Gates(engine_of(family), random_ids(200, 0)).run()
    assert [(gate.name, gate.passed) for gate in gates] == [
        (name, True) for name in ("no-op", "continuation", "oracle", "swap", "carry")
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_equal_full_forwards(family):
    engine = engine_of(family)
    written, finite = decode(engine, *engine.prefill_with_logits(reading_at(engine, 0).visible(), QUESTIONS), 5, ())
    assert finite == [True, True]
    for passage, question, answer in zip(PASSAGES, QUESTIONS, written, strict=True):
        ids = passage.prefix + passage.span + passage.distractor + question
        assert stock.full_forward(tiny(family), ids + answer)[len(ids) - 1 : -1].argmax(-1).tolist() == answer


@pytest.mark.parametrize("family", FAMILIES)
def test_the_request_helpers_do_what_the_built_in_arms_do(family):
    engine = engine_of(family)
    reading = reading_at(engine, 3)

    def restore(request):
        request.cache, request.next_position = request.saved, request.span.start
        request.read(request.input_ids[0, request.span.stop :])

    cases = [
        (lambda request: request.drop_rows(request.span), None, reading.evicted()),
        (lambda request: request.hide_rows(request.span), None, reading.evicted()),
        (restore, lambda request: copy.deepcopy(request.cache), reading.deleted()),
    ]
    for redact, prepare, expected in cases:
        found = scores_of(engine, reading.redacted(UserFunction("own", redact, prepare)))
        torch.testing.assert_close(found, scores_of(engine, expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mamba2"])
def test_masking_some_layers_equals_a_stock_mask_in_those_layers(family):
    model, engine, passage = tiny(family), engine_of(family), PASSAGES[1]
    layers = engine.loaded.layout.attention_layers
    ids = passage.prefix + passage.span + QUESTIONS[1]
    everywhere, nowhere = (
        stock._masks(model, len(ids), hidden, passage.place.stop) for hidden in (passage.place, range(0))
    )
    calls = []

    def swap_mask(module, args, kwargs):
        calls.append(module)
        mask = everywhere if len(calls) == len(layers) else nowhere
        if isinstance(mask, dict):
            mask = mask["sliding_attention" if len(calls) % 2 else "full_attention"]
        return args, kwargs | {"attention_mask": mask}

    attending = [
        module for module in model.modules() if hasattr(module, "is_causal") and "Vision" not in type(module).__name__
    ]
    hooks = [module.register_forward_pre_hook(swap_mask, with_kwargs=True) for module in attending]
    try:
        expected = stock.full_forward(model, ids)[-1]
    finally:
        for hook in hooks:
            hook.remove()
    reading = reading_at(engine, 0)
    last = layers[-1:]
    for state in (
        reading.masked(last),
        reading.redacted(UserFunction("own", lambda request: request.drop_rows(request.span, last))),
    ):
        torch.testing.assert_close(engine.prefill_with_logits(state, QUESTIONS)[1][1], expected, atol=1e-3, rtol=0)
    assert (expected - stock.full_forward(model, ids)[-1]).abs().max() > 0.01


def test_doses_are_evenly_spaced_and_nested():
    layout = LoadedModel(build("llama", num_hidden_layers=8)).layout
    arms = [arm for share in (25, 50, 75) for arm in resolve(f"mask:{share}%", layout).values()]
    assert [arm.apply(SimpleNamespace(masked=lambda layers, shift: layers)) for arm in arms] == [
        [0, 4],
        [0, 2, 4, 6],
        [0, 1, 2, 4, 5, 6],
    ]


def test_only_jamba_is_fed_a_token_at_a_time():
    assert [family for family in FAMILIES if engine_of(family).loaded.stepwise] == ["jamba"]


def test_mask_and_evict_agree_at_distance_0_and_differ_after_it():
    engine = engine_of("qwen3_5")
    near, far = (
        [
            scores_of(engine, arm(reading_at(engine, distance)))[1]
            for arm in (EnginePrefill.masked, EnginePrefill.evicted)
        ]
        for distance in (0, 8)
    )
    assert near[0] == pytest.approx(near[1], abs=1e-5)
    assert far[0] != pytest.approx(far[1], abs=1e-2)


def test_an_unknown_kind_of_cache_is_refused(monkeypatch):
    class Compressed(type(DynamicCache(config=tiny("llama").config).layers[0])):
        pass

    monkeypatch.setattr("transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING", {"full_attention": Compressed})
    with pytest.raises(UnsupportedModelError, match="unknown kind of cache in layer 0: Compressed"):
        LoadedModel(build("llama"))
