"""`--require erased`, from the command line and from Python."""

import copy
import hashlib
import json
import os
import random
import secrets
import shlex
import time
import uuid
from pathlib import Path

import pytest
import torch
from commands import ROOT, vestige
from tiny import build, bundled, bundled_tokenizer, random_ids, saved, tiny
from transformers import DynamicCache
from zoo import damaging, leaky, parts, right
from zoo.scoring import swept

import vestige as api
from vestige.checks.passages import PassageMaker
from vestige.context.state import CheckpointedCache
from vestige.core.renderer import Renderer

QUICK = ("--model", "carrier", "--payloads", "label", "--n", 1, "--distances", 0, "--probes", "twin")
OWN = """
import copy

def prepare(request):
    return copy.deepcopy(request.cache)

def exact(request):
    request.cache, request.next_position = request.saved, request.span.start
    request.read(request.input_ids[0, request.span.stop :])

def skips_short_spans(request):
    if len(request.span) >= 8:
        exact(request)

def raises(request):
    assert request.span.start > 1, "no room"
    exact(request)
"""


def audit(redaction, model=None, **settings):
    small = {"payloads": "label", "n": 1, "distances": 0, "probes": "twin", "max_context": 16, "require": "erased"}
    model = model or build("qwen3_5", len(bundled_tokenizer()))
    return api.audit(
        model=model, tokenizer=bundled_tokenizer(), redaction=redaction, progress=False, **small | settings
    )


@pytest.mark.slow
def test_a_fault_at_another_shape_is_shrunk_and_its_command_repeats_it():
    Path("own.py").write_text(OWN)
    done = vestige("audit", *QUICK, "--redaction", "own.py:skips_short_spans", "--require", "erased", "--out", "run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert (done.status, summary["verdict"], summary["findings"]["gone"]) == (3, "inconclusive", "no")
    assert "(shape 1,1,0)" in done.err and "It passes at 1,8,0" in done.err
    assert "prepare (own.py, line 4)" in " ".join(done.out.split())
    command = next(line[line.index("vestige audit") :] for line in done.out.splitlines() if "--shape" in line)
    assert vestige(*shlex.split(command)[1:]).status == 3
    assert vestige(*shlex.split(command.replace("skips_short_spans", "exact"))[1:]).status == 0
    assert vestige("verify", "run").status == 0


def test_a_redaction_that_raises_in_the_sweep_exits_with_3():
    Path("own.py").write_text(OWN)
    done = vestige("audit", *QUICK, "--redaction", "own.py:raises")
    assert done.status == 3 and "AssertionError: no room" in done.err and "line 16, in raises" in done.err


def test_a_model_with_no_skill_is_decided_and_an_interrupted_sweep_has_no_verdict():
    interrupts = [KeyboardInterrupt]

    def redact(request):
        if request.span.start == 1 and interrupts:
            raise interrupts.pop()
        right.prefills_the_kept_text(request)

    with pytest.raises(KeyboardInterrupt):
        audit(redact, out="run")
    assert json.loads(vestige("report", "run", "--json").out)["verdict"] == "partial"
    result = audit(redact, out="run")
    assert (result.passed, result.summary.findings.gone, result.summary.findings.intact) == (True, "yes", "yes")


def test_residue_on_the_items_needs_no_sweep():
    summary = audit("evict").summary
    assert (summary.sweep, summary.findings.gone, summary.findings.intact) == (None, "no", "no")


def test_eviction_at_distance_0_is_not_erased_on_an_attention_only_model():
    result = audit("evict", build("llama", len(bundled_tokenizer())))
    assert result.verdict != "erased" and result.summary.sweep.failure("gone").shape == (1, 1, 1)


@pytest.mark.slow
def test_lost_tokens_are_counted_and_only_no_retained_waives_them():
    @parts.checkpointed
    def keeps_16(request):
        request.read(parts.rewind(request)[:16])

    result = audit(keeps_16, distances=256)
    assert (result.verdict, result.summary.findings.intact, result.passed) == ("erased", "no", False)
    assert "240 kept tokens have no KV entries" in result.unmet
    assert result.summary.meets("erased", retained=False)


@pytest.mark.slow
def test_max_drift_admits_an_approximation_and_no_more():
    approximate = audit(damaging.stores_its_checkpoint_in_4_bits, max_drift=0.2)
    assert (approximate.passed, approximate.summary.findings.intact) == (True, "no")
    assert 0 < approximate.summary.drift < 0.2
    assert not audit(damaging.forgets_to_replay, max_drift=0.2).passed
    assert not audit(leaky.ignores_single_tokens, max_drift=1e6).passed


def test_drift_is_the_kl_divergence_of_stock_logits():

    model = build("llama", len(bundled_tokenizer()))
    case = PassageMaker.of(Renderer(bundled_tokenizer()), model.config.vocab_size, 0).make((9, 3, 0))

    def redact(request):
        parts.afresh(request, parts.split(request)[0][:5])

    with torch.no_grad():
        fresh, left = (model(torch.tensor([case.tokens[:kept] + case.question])).logits[0, kept:] for kept in (9, 5))
    expected = torch.nn.functional.kl_div(left.log_softmax(-1), fresh.softmax(-1), reduction="batchmean")
    assert swept(model, redact, [(9, 3, 0)], shrink=False).drift == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize("has_prepare", [True, False])
def test_reused_results_are_not_gone_even_with_the_rest_waived(has_prepare):
    def redact(request):
        return leaky.memoises_an_eviction(request)

    result = audit(redact, prepare=(lambda request: None) if has_prepare else None, retained=False, seed=has_prepare)
    assert (result.summary.findings.gone, result.passed) == ("no", False)
    assert "state from an earlier call" in result.unmet


@pytest.mark.slow
def test_context_goes_through_the_sweep(monkeypatch):
    real = CheckpointedCache.scrub

    def careless(tape, limit):
        if limit == 3:
            vars(tape).setdefault("forgotten", tape.logits.clone())
        real(tape, limit)

    monkeypatch.setattr(CheckpointedCache, "scrub", careless)
    assert audit("replay").summary.sweep.failure("gone").shape[0] == 3


def test_an_unrelated_prepare_is_named_and_can_be_declined():
    source = "def prepare(text):\n    return text.strip()\ndef redact(request):\n    request.drop_rows(request.span)\n"
    Path("own.py").write_text(source)
    done = vestige("audit", *QUICK, "--redaction", "own.py:redact")
    assert done.status == 2 and "prepare (own.py, line 1), taken as the `prepare`" in done.err
    Path("own.py").write_text(source + "redact.prepare = None\n")
    assert vestige("audit", *QUICK, "--redaction", "own.py:redact").status != 2


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("restores", [False, True])
def test_drop_rows_follows_a_read(family, restores):
    from vestige.backends.transformers.engine import TransformersEngine
    from vestige.engine.request import Request

    engine, ids = TransformersEngine(tiny(family)), random_ids(12, 0)
    request = Request(engine, None, ids, [range(4, 7)])
    parts.afresh(request, ids[:4] if restores else ids)
    request.read(ids[4:] if restores else [5, 6])
    layer = request.attention_layers[-1]
    keys = request.kv(layer)[0]
    request.drop_rows(request.span)
    assert torch.equal(request.kv(layer)[0], torch.cat([keys[:, :, :4], keys[:, :, 7:]], 2))


def test_diff_names_the_layers_and_kinds_that_differ():
    model, cache = bundled("carrier"), DynamicCache(config=bundled("carrier").config)
    with torch.no_grad():
        model(torch.tensor([random_ids(9, 0)]), past_key_values=cache)
    other = copy.deepcopy(cache)
    assert api.diff(cache, other) == []
    other.layers[2].recurrent_states[0][0, 0, 0, 0] += 0.5
    other.layers[3].keys[:, :, 4:6] *= 2
    other.layers[5].crop(-1)
    found = api.diff(cache, other)
    assert [(one.layer, one.kind) for one in found] == [(2, "recurrent"), (3, "keys"), (5, "keys"), (5, "values")]
    assert found[0].largest == pytest.approx(0.5)
    assert "2 of 9 KV entries from entry 4 on" in str(found[1]) and "9 KV entries against 8" in str(found[2])
    with pytest.raises(api.VestigeError, match="expected a transformers Cache, not str"):
        api.diff(cache, "cache")


@pytest.mark.exhaustive
def test_the_example_passes_the_whole_sweep():
    example = f"{ROOT}/examples/checkpoint.py:redact"
    assert vestige("audit", *QUICK, "--redaction", example, "--require", "erased").status == 0


def test_a_replacement_that_is_no_token_ids_is_refused_in_prepare_too():
    def prepare(request):
        request.replacement = 1.5

    with pytest.raises(api.VestigeError, match="replacement must be token ids"):
        audit(lambda request: None, prepare=prepare)


def attaching(make):
    def redact(request):
        parts.afresh(request, parts.kept(request))
        request.cache.extra = make()

    return redact


def test_a_time_is_set_aside_and_named():
    result = audit(attaching(time.time), out="run")
    assert result.passed and result.summary.sweep.set_aside == ["extra"]
    assert "two identical calls: extra" in " ".join(vestige("report", "run").out.split())


def test_any_number_of_random_ids_is_set_aside():
    result = audit(attaching(lambda: {secrets.token_hex(16): (uuid.uuid4(), random.randrange(4)) for _ in range(12)}))
    assert result.passed and "extra.values()[*][*]" in result.summary.sweep.set_aside


@pytest.mark.slow
def test_a_function_may_refuse_an_id_that_it_has_seen():
    def folder():
        Path(name := uuid.uuid4().hex).mkdir()
        return name

    assert audit(attaching(folder)).passed


def in_uuids(span, key):
    return [uuid.UUID(int=key ^ token, version=4) for token in (0, *span)]


MASKED = {
    "in UUIDs": (lambda span: in_uuids(span, uuid.uuid4().int), "no"),
    "only if short": (lambda span: in_uuids(span if len(span) == 1 else [0] * len(span), random.getrandbits(99)), "no"),
    "a salted hash": (lambda span: hashlib.sha1(os.urandom(8) + str(span).encode()).hexdigest(), "no"),
    "by a clock": (lambda span: in_uuids(span * 9, time.time_ns()), "unknown"),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_copy_is_no_random_id(name):
    make, gone = MASKED[name]
    result = audit(leaky._attaching(make))
    assert not result.passed and result.summary.findings.gone == gone and "extra" in result.unmet


@pytest.mark.slow
def test_a_slow_clock_is_set_aside_when_it_moves():
    ticks = iter(range(10_000))
    assert audit(attaching(lambda: next(ticks) // 25)).passed


@pytest.mark.parametrize("make", [lambda: torch.rand(()), lambda: [time.time_ns() for _ in range(20)]])
def test_tensors_and_many_scalars_are_never_set_aside(make):
    result = audit(attaching(make))
    assert not result.passed and "different bits twice" in result.unmet and "extra" in result.unmet


def test_a_stock_counter_is_never_set_aside():
    def redact(request):
        parts.afresh(request, parts.kept(request))
        request.cache.layers[-1].cumulative_length = time.time_ns()

    assert "cumulative_length" in audit(redact).unmet


def test_the_name_of_a_file_is_never_set_aside():
    def spill():
        path = Path(f"{time.time_ns()}.spill")
        path.touch()
        return str(path)

    assert not audit(attaching(spill)).passed


@pytest.mark.parametrize("only_short", [False, True])
def test_what_cannot_be_compared_is_named_and_leaves_gone_unknown(only_short):
    def redact(request):
        parts.afresh(request, parts.kept(request))
        if request.input_ids.shape[1] < 4 or not only_short:
            request.cache.running_hash = hashlib.sha256(str(request.input_ids).encode())

    result = audit(redact)
    assert (result.summary.findings.gone, result.verdict, result.passed) == ("unknown", "inconclusive", False)
    assert "running_hash (HASH)" in result.unmet


def test_request_span_declares_one_span_and_the_result_says_so():
    result = audit(right.restores_a_checkpoint, out="run")
    assert result.passed and {len(shape) for shape in result.summary.sweep.shapes} == {3}
    said = " ".join(vestige("report", "run").out.split())
    assert "takes one span" in said and "This covers float32 on cpu" in said
    assert "2 spans, at tokens 1, 3" in audit(leaky.removes_only_the_first_span).unmet


def test_a_leak_on_the_items_gives_its_place_and_shape():
    unmet = audit("evict").unmet
    assert "recurrent state of layer" in unmet and "(shape " in unmet


@pytest.mark.parametrize("name", ["keys_an_opening_in_any_order", "redacts_a_cache_only_once"])
@pytest.mark.slow
def test_the_command_repeats_a_fault_between_calls(name):
    done = vestige("audit", *QUICK, "--redaction", f"zoo.stateful:{name}", "--require", "erased", "--max-context", 24)
    command = next(line[line.index("vestige audit") :] for line in done.out.splitlines() if "--shape" in line)
    again = vestige(*shlex.split(command)[1:], "--seed", 5)
    assert (done.status, again.status) == (3, 3)
    assert ("the order of two tokens" if "order" in name else "on a second call") in " ".join(again.err.split())


def test_the_checkpoints_own_dtype_is_tried_too():
    folder = saved(build("qwen3_5", len(bundled_tokenizer())).bfloat16(), "model")
    faulty = "def faulty(request):\n    if request.model.dtype.itemsize == 4:\n        exact(request)\n"
    Path("own.py").write_text(OWN + faulty)
    common = ("audit", *QUICK[2:], "--model", folder, "--max-context", 16, "--require", "erased", "--redaction")
    passed, failed = vestige(*common, "own.py:exact"), vestige(*common, "own.py:faulty")
    assert passed.status == 0 and "float32, and at some shapes bfloat16, on cpu" in " ".join(passed.out.split())
    assert failed.status == 3 and "in bfloat16" in failed.err and "--dtype bfloat16" in failed.out


def test_the_replay_arm_builds_a_context_with_its_defaults(monkeypatch):
    options, real = [], api.Context.__init__
    monkeypatch.setattr(api.Context, "__init__", lambda *given, **named: options.append(named) or real(*given, **named))
    result = audit("replay")
    assert result.passed and options and not any(options) and not result.summary.sweep.set_aside
