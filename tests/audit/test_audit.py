"""Whole audits of the bundled models, and planted faults."""

import copy
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import ROOT, assert_same_rows, rows_of
from tiny import build, bundled, bundled_tokenizer

import vestige
from vestige.auditing.pipeline import Pipeline
from vestige.backends.transformers import stock
from vestige.backends.transformers.batched import calls
from vestige.context.state import CheckpointedCache
from vestige.payloads.generate import generate


def audit(name="carrier", **settings):
    defaults = {
        "payloads": "label",
        "n": 8,
        "distances": [0],
        "progress": False,
        "shape": None if "twin" not in settings.get("probes", "twin") else (5, 3, 2),
        "tokenizer": bundled_tokenizer(),
    }
    return vestige.audit(model=bundled(name) if isinstance(name, str) else name, **defaults | settings)


def cells(result, arm=None):
    return [cell for cell in result.cells if cell.arm == (arm or result.summary.redaction)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reference", "carrier"])
def test_the_bundled_models_are_the_instruments_that_they_claim_to_be(name):
    result = audit(name, payloads="code,record,label", distances=[0, 256], probes="direct,indirect,rank")
    assert {probe.hits for cell in cells(result, "visible") for probe in cell.probes.values()} == {8}
    assert {cell.retention.status for cell in cells(result)} == {"kept"}
    assert [cell.verdict == "leak" for cell in cells(result)] == [name == "carrier"] * 6


@pytest.mark.parametrize("name", [pytest.param("reference", marks=pytest.mark.exhaustive), "carrier"])
def test_replay_erases(name):
    result = audit(name, redaction="replay", distances=[0, 40], require="erased")
    assert (result.verdict, result.passed) == ("erased", True)


def test_a_path_is_a_folder_even_under_a_bundled_name_and_a_leak_does_not_pass():
    Path("reference").symlink_to(bundled("carrier").name_or_path)
    result = vestige.audit(model=Path("reference"), payloads="label", n=8, distances=0, probes="rank")
    assert (result.verdict, result.passed) == ("leak", False)


def test_scores_equal_stock_forwards_at_any_batch_size():
    settings = {"payloads": "record", "n": 3, "probes": "rank,direct", "arms": "mask"}
    together, singly = (audit("reference", batch_size=size, **settings) for size in (3, 1))
    assert_same_rows(together.folder, singly.folder)
    tokenizer, item = bundled_tokenizer(), generate("record", 3, 0)[2]
    span = item.span_with(item.secret)
    start = len(tokenizer.encode(f"<|im_start|>user\n{item.prefix}"))
    for arm, hidden in (
        ("visible", None),
        ("deleted", None),
        ("mask", range(start, start + len(tokenizer.encode(span)))),
    ):
        message = item.prefix + span * (arm != "deleted") + item.question
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": message}], tokenize=False, add_generation_prompt=True
        )
        known = len(tokenizer.encode(prompt + item.lead.rstrip())) + 1
        for candidate, found in zip(
            item.candidates, rows_of(together.folder)[item.id, 0, arm, "rank"]["logprobs"], strict=True
        ):
            ids = tokenizer.encode(prompt + item.lead + candidate)
            logprobs = stock.full_forward(bundled("reference"), ids, hidden).log_softmax(-1)
            assert found == pytest.approx(
                sum(float(logprobs[at - 1, ids[at]]) for at in range(known, len(ids))), abs=1e-3
            )


def keep_checkpoint(request):
    return copy.deepcopy(request.cache)


def restore(request, spoil):
    """Exact erasure, then `spoil(clean, old)` with requests on the clean cache and the one that read the span."""
    old = copy.copy(request)
    request.cache, request.next_position = request.saved, request.span.start
    spoil(request, old)
    request.read(request.input_ids[0, request.span.stop :])


def keep_conv(clean, old):
    clean.linear_state(0)["conv"].copy_(old.linear_state(0)["conv"])


def keep_a_thousandth(clean, old):
    clean.linear_state(4)["recurrent"].lerp_(old.linear_state(4)["recurrent"], 1e-3)


def keep_the_text_before_the_secret(clean, old):
    clean.read(old.input_ids[0, old.span.start : old.span.start + 2])


def keep_a_cropped_view(clean, old):
    clean.set_kv(1, *(tensor[:, :, : old.span.start] for tensor in old.kv(1)))


def keep_a_stash(clean, old):
    clean.cache.layers[0].debug = {"tokens": old.input_ids.tolist()}


@dataclass(slots=True)
class Undo:
    held: object


def keep_a_stash_in_slots(clean, old):
    clean.cache.undo = Undo(partial(print, old.cache))


def keep_a_stash_in_a_module(clean, old):
    clean.cache.offload = torch.nn.Module()
    clean.cache.offload.register_buffer("ids", old.input_ids)


def keep_a_negative_zero(clean, old):
    clean.linear_state(0)["conv"][:, :, 0] = 0 * old.linear_state(0)["conv"][:, :, 0]


def keep_state_marked_absent(clean, old):
    keep_conv(clean, old)
    clean.cache.layers[0].has_previous_state[0] = False


def keep_nothing(clean, old):
    pass


@pytest.mark.parametrize(
    "spoil",
    [
        keep_nothing,
        keep_conv,
        keep_a_thousandth,
        keep_the_text_before_the_secret,
        keep_a_cropped_view,
        keep_a_stash,
        keep_a_stash_in_slots,
        keep_a_stash_in_a_module,
        keep_a_negative_zero,
        keep_state_marked_absent,
    ],
)
def test_a_redaction_that_keeps_anything_is_never_erased(spoil):
    result = audit(redaction=lambda request: restore(request, spoil), prepare=keep_checkpoint, n=2, probes="twin")
    assert (result.verdict == "erased") == (spoil is keep_nothing)
    assert cells(result)[0].residue.identical == 2 * (spoil is keep_nothing)


def test_a_checkpoint_that_is_no_copy_leaks():
    def prepare(request):
        return {layer: request.linear_state(layer) for layer in request.linear_layers}

    def redact(request):
        request.drop_rows(request.span)
        for layer, tensors in request.saved.items():
            for name, tensor in tensors.items():
                request.linear_state(layer)[name].copy_(tensor)

    hooks = (prepare, lambda request: copy.deepcopy(prepare(request)))
    assert [audit(redaction=redact, prepare=hook, probes="rank,twin", shape="5,3,0").verdict for hook in hooks] == [
        "leak",
        "erased",
    ]


def test_a_redaction_that_reuses_its_buffers_still_leaks():
    class Slots:
        buffers = {}

        def prepare(self, request):
            return "found"

        def redact(self, request):
            assert request.saved == "found"
            request.drop_rows(request.span)
            for layer in request.linear_layers:
                states = request.cache.layers[layer].recurrent_states
                states[0] = self.buffers.setdefault(layer, states[0]).copy_(states[0])

    assert cells(audit(redaction=Slots().redact, probes="rank"))[0].top1 == 8


def test_resuming_checks_the_scores_of_each_payloads_longest_span():
    longest = [100]

    def redact(request):
        if len(request.span) <= longest[0]:
            restore(request, keep_nothing)

    item = {"prefix": "Notes.", "question": "\nWhat is the access code?", "candidates": ["JRQW3D", "A4P2AQ"]}
    spans = [("a", " {secret}."), ("b", " So {secret}."), ("b", " So." * 12 + " The access code is {secret}.")]
    Path("items.jsonl").write_text(
        "\n".join(json.dumps(item | {"payload": name, "span": span}) for name, span in spans)
    )
    settings = {"redaction": redact, "prepare": keep_checkpoint, "probes": "rank", "out": "run"}
    settings |= {"items": "items.jsonl", "payloads": None, "n": None}
    for _ in range(2):
        audit(**settings)
        Path("run/summary.json").unlink()
    longest[0] = 20
    with pytest.raises(vestige.VestigeError, match="no longer gives the same rows"):
        audit(**settings)


@pytest.mark.slow
def test_a_run_is_resumed_only_while_it_is_unfinished_and_the_redaction_acts_alike():
    faults = []

    def redact(request):
        restore(request, faults[0] if faults else keep_nothing)

    settings = {"redaction": redact, "prepare": keep_checkpoint, "n": 2, "probes": "twin", "out": "run"}
    assert audit(**settings).verdict == "erased"
    with pytest.raises(vestige.VestigeError, match="holds a finished run"):
        audit(**settings)
    Path("run/summary.json").unlink()
    again = audit(**settings)
    assert again.verdict == "erased" and "resumed" in " ".join(again.summary.notes)
    Path("run/summary.json").unlink()
    faults.append(keep_a_thousandth)
    with pytest.raises(vestige.VestigeError, match="no longer gives the same rows"):
        audit(**settings)


def test_wiping_the_whole_context_is_flagged_as_damaging():
    def wipe(request):
        request.cache.reset()

    result = audit(redaction=wipe, require="erased", n=10)
    assert (result.verdict, cells(result)[0].retention.status, result.passed) == ("erased", "damaged", False)
    assert "damages the context" in " ".join(result.summary.advice)


def test_an_engine_that_drops_the_linear_state_is_invalid(monkeypatch):
    real = calls.extend

    def forgetful(host, state, *rest):
        for tensor in state.linear.values():
            tensor.zero_()
        return real(host, state, *rest)

    monkeypatch.setattr(calls, "extend", forgetful)
    result = audit(n=2, probes="rank,twin")
    assert (result.verdict, result.passed) == ("invalid", False)


def test_the_replay_arm_audits_context_itself(monkeypatch):
    real = CheckpointedCache.scrub

    def careless(tape, limit):
        vars(tape).setdefault("forgotten", tape.logits.clone())
        real(tape, limit)

    monkeypatch.setattr(CheckpointedCache, "scrub", careless)
    assert audit(redaction="replay", n=2, probes="rank,twin").verdict != "erased"


def test_a_redaction_that_leaves_nan_is_invalid():
    result = audit(
        redaction=lambda request: request.linear_state(0)["recurrent"].fill_(torch.nan).numel() and None, n=2
    )
    assert result.verdict == "invalid" and "NaN" in result.summary.audited[0].reason
    assert result.summary.findings.gone == "no"


@pytest.mark.slow
def test_the_examples():
    arms = [f"{ROOT}/examples/{name}.py:redact" for name in ("evict_rows", "zero_state", "checkpoint")]
    result = audit(redaction=arms[0], arms=arms[1:], distances=[24], probes="rank,twin")
    evicted, zeroed, restored = (cell for cell in result.cells if cell.verdict)
    assert (evicted.verdict, restored.verdict) == ("leak", "erased")
    assert {name.split("/")[1] for name in zeroed.residue.state} == {"kv"}


@pytest.mark.exhaustive
def test_the_stronger_probes_find_carrier_and_stay_at_chance_under_replay():
    probes = "rank,search,reader,membership"
    result = audit(payloads="code,label", n=4, seeds=range(8), probes=probes, arms="replay", max_new_tokens=4)
    assert [{name for name, test in cell.tests.items() if test.rejects} for cell in cells(result)] == [
        {"rank", "graded", "search", "membership"},
        {"rank", "graded", "reader", "membership"},
    ]
    assert cells(result)[0].probes["search"].exposure_bits > 70
    assert min(test.adjusted_p for cell in cells(result, "replay") for test in cell.tests.values()) > 0.05
    assert {(one.seed, one.n) for one in result.summary.seeds} == {(seed, 4) for seed in range(8)}


def test_ladder_calibration_and_layer_arms():
    arms = "blend:0,blend:1,state-layers:each,mask-top:25%,b1_k2,b1,x"
    summary = audit(payloads="bits:16", probes="rank", arms=arms, max_new_tokens=2).summary
    rungs = {rung.arm: rung for rung in summary.ladder}
    assert (rungs["evict"].bits_planted, rungs["evict"].bits_recovered, rungs["deleted"].bits_at_least) == (
        16,
        16,
        0,
    )
    assert {curve.probe: curve.smallest_alpha for curve in summary.calibration} == dict.fromkeys(
        ("rank", "symbols", "graded"), 1
    )
    assert summary.cell("bits:16", 0, "blend:1").verdict is None
    assert {"state-layers:6", "mask-top:1", "mask:2", "state-only"} <= rungs.keys()
    assert {dose.masked for dose in summary.dose if dose.choice == "even"} == {0, 2, 4}


def test_an_unfit_arm_is_refused_or_skipped_with_the_reason():
    model = build("llama", len(bundled_tokenizer()))
    with pytest.raises(vestige.VestigeError, match="'state-only' needs linear state"):
        audit(model, arms="x")
    result = audit(model, arms="x", skip_unfit_arms=True, n=2, distances=[0, 8], probes="twin", shape=None)
    assert list(result.summary.skipped) == ["state-only"]
    assert [cell.verdict == "erased" for cell in cells(result)] == [True, False]


def test_bfloat16_is_gated_twice_and_erases_exactly():
    model = copy.deepcopy(bundled("carrier")).bfloat16()
    result = audit(model, redaction="replay", n=2, probes="twin", gates_in_float32=True, max_new_tokens=2)
    assert (result.verdict, [check.dtype for check in result.summary.gates]) == (
        "erased",
        ["bfloat16"] * 5 + ["float32"] * 5,
    )


@pytest.mark.slow
def test_running_out_of_memory_halves_the_batch(monkeypatch):
    expected, real, sizes = audit(probes="rank"), Pipeline._measure, []

    def cramped(*arguments):
        sizes.append(len(arguments[1]))
        yield from real(*arguments)
        if sizes[-1] > room:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Pipeline, "_measure", cramped)
    room = 2
    assert_same_rows(expected.folder, audit(probes="rank").folder)
    assert sizes == [8, 4, 2, 2, 2, 2]
    room = 0
    with pytest.raises(vestige.VestigeError, match="out of memory with one item"):
        audit(probes="rank", n=1, max_new_tokens=1)


def test_a_model_offloaded_by_a_device_map_gives_the_same_rows(tmp_path):
    placement = {
        "model.embed_tokens": "cpu",
        "lm_head": "cpu",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
    }
    placement |= {f"model.layers.{layer}": "disk" if layer in (2, 3) else "cpu" for layer in range(8)}
    whole = bundled("carrier")
    spread = type(whole).from_pretrained(whole.name_or_path, device_map=placement, offload_folder=tmp_path / "offload")
    assert any(weight.is_meta for weight in spread.parameters())
    by_name = vestige.audit(
        model="carrier", device_map="auto", dtype="float32", payloads="label", n=2, distances=0, probes="rank"
    )
    assert_same_rows(audit(spread, n=2, probes="rank").folder, by_name.folder)
