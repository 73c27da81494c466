"""What holds for every supported model: in each arm, the batched path equals stock transformers."""

import copy
from types import SimpleNamespace

import pytest
import torch
from tiny import random_ids, runner_around, self_checks_of
from transformers import DynamicCache

from vestige.backends.transformers import stock
from vestige.backends.transformers.batched.decode import decode
from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.batched.scoring import score
from vestige.backends.transformers.model.cache import cache_keyword
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.core import arm as registry
from vestige.core.backend import Need
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage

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
REMOVE_ENTRIES = ("evict", "sink-window", "trim-kv", "later-kv")
PLACEHOLDER = random_ids(3, 13)


def engine_for(model):
    return with_runner(BatchedModel(LoadedModel(model)))


def with_runner(batched):
    batched.runner = runner_around(batched)
    tokenizer = SimpleNamespace(encode=lambda text, add_special_tokens: PLACEHOLDER)
    batched.runner.renderer = SimpleNamespace(tokenizer=tokenizer)
    return batched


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


def stock_cache(model, ids, start=0):
    held = DynamicCache(config=model.config)
    read_on(model, held, ids, start)
    return held


def with_entries(base, count, entries_of):
    """A copy that has read `count` tokens, with `entries_of(index, "keys")` and so on in each attention layer."""
    held = copy.deepcopy(base)
    for index, layer in enumerate(held.layers):
        if getattr(layer, "keys", None) is not None:
            window = getattr(layer, "sliding_window", 1000)
            layer.keys, layer.values = (entries_of(index, kind)[:, :, 1 - window :] for kind in ("keys", "values"))
            layer.cumulative_length = count if layer.keys.shape[2] == window - 1 else layer.keys.shape[2]
    return held


def graft(base, donor, fields=("conv_states", "recurrent_states"), only=None, alpha=1.0):
    base = copy.deepcopy(base)
    for index, (layer, other) in enumerate(zip(base.layers, donor.layers, strict=True)):
        for name in fields if only in (None, index) else ():
            for part, tensor in getattr(layer, name, {}).items():
                if tensor is not None:
                    share = alpha if tensor.is_floating_point() else round(alpha)
                    tensor += share * (getattr(other, name)[part] - tensor)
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
    if name == "placeholder":
        return by_full_forward(model, passage.prefix + PLACEHOLDER + tail + question)
    if name == "sink-window":
        return by_full_forward(model, seen + question, range(4, place.stop), len(seen))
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
    elif name == "evict-shift":
        # Rotary positions are relative, so moving the prefix up is the same as moving the rest back.
        moved = stock_cache(model, passage.prefix, len(place))

        def joined(index, kind):
            return torch.cat(
                [getattr(moved.layers[index], kind), getattr(visible.layers[index], kind)[:, :, -len(tail) :]], 2
            )

        held, start = with_entries(visible, len(clean), joined), len(seen)
    elif name == "trim-kv" and not getattr(model.config, "attention_chunk_size", None):
        cut = len(seen) - place.start
        held = with_entries(visible, place.start, lambda index, kind: getattr(visible.layers[index], kind)[:, :, :-cut])
        read_on(model, held, tail, place.start)
    elif name == "later-kv" and not any(visible.is_sliding):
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
    return engine.runner.prefill(passages_at(distance))


def resolve(name, layout):
    kinds = {slot.kind for slot in layout.linear}
    has = {
        Need.KV: layout.attention_layers,
        Need.LINEAR: kinds,
        Need.CONV: "conv" in kinds,
        Need.RECURRENT: "recurrent" in kinds,
    }
    arm = registry.arm_named(name)
    arm.require_fit(name, {Need.STATE, Need.TENSORS, Need.SPLICING, *filter(has.get, has)})
    return arm.expand(name, registry.Layers(list(layout.attention_layers), list(layout.linear_layers), list))


def check_arms(engine):
    """Returns the arms that do not fit the model."""
    arms, unfit, reading = {}, set(), reading_at(engine, 3)
    for name in ARMS:
        try:
            own = resolve(name, engine.loaded.layout)
            for arm in own.values():  # A shorter distance first: the longer one goes on from it.
                arm.apply(reading)
            arms |= own
        except registry.UnfitArmError:
            unfit.add(name)
    reading.passages, shared = passages_at(8), {}
    for name, arm in arms.items():
        # Past its budget, an indexer picks other entries once some are gone.
        if name in REMOVE_ENTRIES and engine.loaded.indexer_budget < 64:
            continue
        # A stock cache keeps no positions, so a bias by distance counts entries once `drop_rows` has run.
        if name == "sink-window" and engine.loaded.bias_extent:
            continue
        expected = by_hand(engine.loaded.model, name, PASSAGES[1], QUESTIONS[1], shared)
        if expected is not None:
            assert scores_of(engine, arm.apply(reading))[1] == pytest.approx(expected, abs=1e-3), name
    return unfit


def failed_self_checks(engine):
    return [check for check in self_checks_of(engine, random_ids(200, 0)).run() if not check.passed]


def check_greedy_answers(engine):
    written, finite = decode(engine, *engine.prefill_with_logits(reading_at(engine, 0).visible(), QUESTIONS), 5, ())
    assert finite == [True, True]
    for passage, question, answer in zip(PASSAGES, QUESTIONS, written, strict=True):
        ids = passage.prefix + passage.span + passage.distractor + question
        assert stock.full_forward(engine.loaded.model, ids + answer)[len(ids) - 1 : -1].argmax(-1).tolist() == answer


def check_request_helpers(engine):
    reading = reading_at(engine, 3)

    def restore(request):
        request.cache, request.next_position = request.saved, request.span.start
        request.read(request.input_ids[0, request.span.stop :])

    cases = [
        (lambda request: request.drop_rows(request.span), None, reading.evicted()),
        (lambda request: request.hide_rows(request.span), None, reading.evicted()),
        (restore, lambda request: copy.deepcopy(request.cache), reading.deleted()),
    ]
    # With a bias by distance, `drop_rows` closes the gap that `evict` keeps. It has a test of its own.
    for redact, prepare, expected in cases[1:] if engine.loaded.bias_extent else cases:
        found = scores_of(engine, reading.redacted(UserFunction("own", redact, prepare)))
        torch.testing.assert_close(found, scores_of(engine, expected), atol=1e-3, rtol=0)
