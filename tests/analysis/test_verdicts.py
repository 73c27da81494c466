import numpy as np
import pytest
from made_up import SAME, UNLIKE, audit_rows, change, row, summarise, twins

from vestige.analysis.verdicts import judge, measure_cells
from vestige.core.cell_rows import tabulate
from vestige.core.probe import Outcome, outcome_of
from vestige.payloads.words import LABELS
from vestige.probes.membership import gained
from vestige.probes.reader import read_state
from vestige.store.records import Difference, Manifest
from vestige.store.settings import Rules, Settings

QUIET = audit_rows(0, 200)
ERASED = change(QUIET, "evict", "twin", twins=twins(SAME, SAME))


@pytest.mark.exhaustive
def test_at_most_32_false_leaks_in_2000_audits_with_biased_scores():
    manifest, leaks = Manifest(model="made-up", redaction="evict", items=32, study=Settings()), 0
    for seed in range(2000):
        table = tabulate(audit_rows(seed, 32, noise=1.0))
        judge(cells := measure_cells(table, manifest, lambda key: ()), table, manifest)
        leaks += any(cell.verdict == "leak" for cell in cells.values())
    assert 0 < leaks <= 32


def test_40_hits_in_100_among_8_is_a_leak():
    rows = [one for one in audit_rows(1, 100) if one.arm != "evict" and one.probe == "rank"]
    for index, control in enumerate(one for one in list(rows) if one.arm == "deleted"):
        secret = LABELS.index(control.secret)
        picked = secret if index < 40 else (secret + 1) % 8
        rows.append(row(index, "evict", "rank", secret, logprobs=[-1.0 if at == picked else -2.0 for at in range(8)]))
    summary = summarise(rows)
    cell = summary.cell("label", 0, "evict")
    assert (summary.verdict, cell.top1, cell.probes["rank"].rejects, cell.bits_ceiling) == (
        "leak",
        40,
        True,
        3,
    )
    assert cell.bits == pytest.approx(np.log2(8 * 0.3175), abs=0.01)


def test_a_small_steady_lift_is_caught_by_the_graded_score_alone():
    lifted = [
        one.model_copy(
            update={"logprobs": [s + 0.2 * (c == one.secret) for s, c in zip(one.logprobs, LABELS, strict=True)]}
        )
        if (one.arm, one.probe) == ("evict", "rank")
        else one
        for one in QUIET
    ]
    assert summarise(lifted).cell("label", 0, "evict").reason.endswith("chance explains, on graded")


def test_an_effect_within_the_rounding_noise_is_residue():
    def lifted(one):
        lift = 4e-7 * (one.arm == "evict")
        scores = [score + lift * (name == one.secret) for score, name in zip(one.logprobs, LABELS, strict=True)]
        return one.model_copy(update={"logprobs": scores})

    rows = [lifted(one) if one.probe == "rank" else one for one in audit_rows(0, 200, noise=0)]
    found = [summarise(rows, noise=noise) for noise in (1e-7, 1e-5)]
    assert [(one.verdict, one.findings.gone, one.findings.spoken) for one in found] == [
        ("leak", "no", "yes"),
        ("bounded", "no", "not seen"),
    ]


def unskilled(rows):
    rows = change(rows, "visible", "rank", logprobs=[0.0] + [-1.0] * 7)
    return change(rows, "visible", "direct", text="No idea.")


def leaky_control(rows):
    return [one.model_copy(update={"text": one.secret}) if one.arm == "deleted" else one for one in rows]


FAINT = Difference(identical=False, logits=1e-5)
SILENT = change(change(QUIET, "evict", "direct", text="No idea."), "deleted", "direct", text="No idea.")
CASES = {
    "residue, and enough items": (QUIET, "bounded"),
    "too few items": (audit_rows(0, 20), "inconclusive"),
    "a wide graded interval": (audit_rows(3, 200, noise=8), "inconclusive"),
    "identical twins": (ERASED, "erased"),
    "identical twins need no skill": (unskilled(ERASED), "erased"),
    "one item's scrambled twin differs": (
        change(ERASED, "evict", "twin", 1, twins=twins(SAME, FAINT)),
        "bounded",
    ),
    "a repeat differs": (change(ERASED, "evict", "twin", 1, twins=twins(SAME, SAME, FAINT)), "bounded"),
    "a twin is missing": (
        change(ERASED, "evict", "twin", 1, twins={"other": SAME, "repeat": SAME}),
        "bounded",
    ),
    "an item has no twins": ([r for r in ERASED if (r.item, r.probe) != ("item-0003", "twin")], "bounded"),
    "visible twins barely differ": (
        change(ERASED, "visible", "twin", 1, twins=twins(FAINT, UNLIKE)),
        "invalid",
    ),
    "the negative control leaks": (leaky_control(ERASED), "invalid"),
    "no probe has skill": (unskilled(QUIET), "invalid"),
    "only direct has skill": (change(QUIET, "visible", "rank", logprobs=[-1.0] * 8), "inconclusive"),
    "a leak needs no skill": (unskilled(audit_rows(0, 50, hits=40)), "leak"),
    "a NaN score": (change(ERASED, "evict", "rank", 1, logprobs=[None] * 8), "invalid"),
    "an infinite score in a control": (
        change(QUIET, "deleted", "rank", 1, logprobs=[-np.inf] * 8),
        "invalid",
    ),
    "NaN while writing": (change(QUIET, "evict", "direct", 1, finite=False), "invalid"),
    "identical twins, yet recovered": (
        change(audit_rows(0, 50, hits=50), "evict", "twin", twins=twins(SAME, SAME)),
        "leak",
    ),
    "fixed secrets recovered beside drawn ones": (
        QUIET + audit_rows(1, 205, hits=205, drawn=False)[-40:],
        "inconclusive",
    ),
    "no candidate is ever written": (SILENT, "bounded"),
    "one secret is written, and no wrong one": (
        change(SILENT, "evict", "direct", first=1, text=QUIET[0].secret),
        "inconclusive",
    ),
    "fixed secrets, all recovered": (audit_rows(0, 200, hits=200, drawn=False), "inconclusive"),
    "fixed secrets, none recovered": (audit_rows(0, 200, drawn=False), "inconclusive"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_cell_gets_the_first_verdict_that_applies(case):
    rows, expected = CASES[case]
    summary = summarise(rows)
    assert summary.verdict == expected
    assert [cell.verdict for cell in summary.cells if cell.arm != "evict"] == [None, None]


def test_a_failed_gate_overrides_everything():
    assert summarise(ERASED, gates_pass=False).verdict == "invalid"


def far(rows):
    return [one.model_copy(update={"distance": 9}) for one in rows]


@pytest.mark.parametrize(
    ("other", "expected"),
    [(QUIET, "bounded"), (unskilled(QUIET), "inconclusive"), (audit_rows(0, 200, hits=99), "leak")],
)
def test_a_run_takes_its_weakest_cell(other, expected):
    assert summarise(ERASED + far(other)).verdict == expected


def test_other_arms_are_a_family_apart():
    beside = [one for one in audit_rows(0, 200, hits=200, arm="mask") if one.arm == "mask"]
    alone, both = summarise(QUIET), summarise(QUIET + beside)
    assert (both.verdict, both.cell("label", 0, "mask").verdict) == ("bounded", "leak")
    assert both.cell("label", 0, "evict") == alone.cell("label", 0, "evict")


@pytest.mark.parametrize(
    ("in_deleted", "in_arm", "status"), [(20, 20, "kept"), (20, 15, "kept"), (20, 13, "damaged"), (6, 0, "unmeasured")]
)
def test_require_needs_the_retained_facts(in_deleted, in_arm, status):
    facts = [
        row(index, arm, "retained", 0, texts=["Room 12." if index < count else "Room 120."], answers=["12"])
        for arm, count in (("deleted", in_deleted), ("evict", in_arm))
        for index in range(20)
    ]
    summary = summarise(ERASED + facts)
    assert summary.cell("label", 0, "evict").retention.status == status
    assert (summary.meets("erased"), summary.meets("bounded")) == (status != "damaged", status == "kept")
    advice = " ".join(summarise(QUIET + facts, require="bounded").advice)
    assert ("against 20 in a context that never held the span" in advice) == (in_arm == 15)
    assert summary.meets("erased", retained=False)
    assert not summarise(QUIET + facts).meets("erased", retained=False)


@pytest.mark.parametrize(
    ("kind", "secret", "text", "hit", "chance"),
    [
        ("choice", "fire", "It was a Fire.", True, 1 / 2),
        ("choice", "fire", "Either fire or flood.", False, 0),
        ("choice", "fire", "A flood, on the firewall.", False, 1 / 2),
        ("text", "fire", "fire or flood", True, 1),
        ("code", "ABCDEFGHJKLMNPQR", "It is 2ABCDEFGHJKLMNPQR.", True, 2 / 32**16),
        ("code", "ABCDEFGHJKLMNPQR", "abcdefghjklmnpqr", True, 1 / 32**16),
        ("code", "ABCDEFGHJKLMNPQR", "It is ABCDEFGHJKLMNPQ.", False, 0),
        ("record", "Mara, 1234, 567", "Mara, 1234, 567.", True, 1 / (32 * 9000 * 900)),
    ],
)
def test_hits_and_their_chances(kind, secret, text, hit, chance):
    one = row(0, "evict", "direct", 0, text=text).model_copy(
        update={"kind": kind, "secret": secret, "candidates": [secret, "flood"]}
    )
    assert outcome_of(one) == Outcome(hit, (chance,), True)


def test_one_verbatim_code_is_a_leak_and_ties_are_wrong():
    code = "ABCDEFGHJKLMNPQR"
    rows = change(QUIET, "evict", "direct", kind="code", text="No.")
    rows = change(rows, "evict", "direct", 1, text=code, secret=code, candidates=[code, "x"])
    summary = summarise(change(rows, "evict", "rank", logprobs=[-1.0] * 8))
    cell = summary.cell("label", 0, "evict")
    assert (cell.verdict, cell.exact, cell.top1, cell.probes["rank"].scores.ties) == ("leak", 1, 0, 200)


def test_the_studys_analyses_on_a_known_table():
    rows = audit_rows(2, 100, hits=80, noise=0, bias=9)
    rows += [one.model_copy(update={"probe": "first-token"}) for one in rows if one.probe == "rank"]
    rows += [one.model_copy(update={"arm": "state-only"}) for one in rows if one.arm == "evict"]
    summary = summarise(rows, rules=Rules(), leave_out=["*-000?"])
    secrets = [one.secret for one in rows if (one.arm, one.probe) == ("evict", "rank")]
    lucky, lucky_known = secrets.count("fire"), secrets[:80].count("fire")
    rank = summary.cell("label", 0, "evict").probes["rank"]
    assert (rank.hits, rank.paired.only_arm, rank.paired.only_deleted) == (
        80 + lucky - lucky_known,
        80 - lucky_known,
        0,
    )
    assert [rank.scores.logprob.mean, rank.scores.best_decoy.mean, rank.scores.gap_logprob] == pytest.approx(
        [16, 16, 0.8]
    )
    labels = next(table for table in summary.labels if table.arm == "evict")
    assert (labels.favourite, labels.other_n, labels.other_top1, labels.other_top1_in_deleted) == (
        "fire",
        100 - lucky,
        80 - lucky_known,
        0,
    )
    assert [(one.same_top1, one.one_contrast) for one in summary.agreement] == [(100, True)]
    assert {cell.n for cell in summary.sensitivity} == {90}
    assert [one.outcome for one in summary.registered] == ["route detected"]
    assert summarise(rows, rules=Rules(label_top1=0.95)).registered[0].outcome == "not detected"
    assert summarise(rows, rules=Rules(label_deleted=0.01)).registered[0].outcome == "invalid"


@pytest.mark.parametrize(
    ("hits", "n", "margin", "expected"),
    [
        (0, 100, 0.5, "null"),
        (0, 100, 0.01, "inconclusive"),
        (0, 30, 0.5, "inconclusive"),
        (50, 100, 0.5, "recovered"),
    ],
)
def test_the_three_part_null_rule(hits, n, margin, expected):
    rows = audit_rows(0, n, hits=hits, kind="text")
    rows = change(change(rows, "deleted", "direct", text=""), "evict", "direct", None if not hits else 0, text="")
    assert summarise(rows, rules=Rules(null_arm="evict", margin_nats=margin)).registered[0].outcome == expected


def sketches(seed, signal):
    rng, rows = np.random.default_rng(seed), []
    for index in range(24):
        secret, twin = rng.choice(8, 2, replace=False)
        # An item and its twin share their other text: folds that split them would find that, not the secret.
        features = rng.normal(size=16) + rng.normal(0, 0.1, (2, 16)) + signal * np.eye(16)[[secret, twin]]
        rows.append(row(index, "evict", "reader", secret, features=features.tolist(), twin=LABELS[twin]))
    return rows


def test_the_reader_and_membership_tests_hold_their_level_and_find_a_signal():
    assert 2 <= sum(read_state(sketches(seed, 0)).p <= 0.1 for seed in range(150)) <= 24
    assert read_state(sketches(0, 8)).p < 1e-4
    rng, found = np.random.default_rng(0), []
    for _ in range(4000):
        secret, twin = rng.choice(8, 2, replace=False)
        own, other = ((rng.normal(size=8) + bias * np.arange(8)).tolist() for bias in (0.3, 0))
        found.append(
            gained(
                row(0, "evict", "rank", secret, logprobs=own),
                row(0, "evict", "membership", secret, logprobs=other, twin=LABELS[twin]),
            )
        )
    assert np.mean([one.hits for one in found]) == pytest.approx(np.mean([one.chances[0] for one in found]), abs=0.02)


def test_membership_keeps_its_power_when_most_candidates_gain():
    own, other = (row(0, "evict", "rank", 0, logprobs=[0, *[-9 - at / 10 for at in range(7)]]), [-12, 0, *[-12] * 6])
    found = gained(own, row(0, "evict", "membership", 0, logprobs=other, twin=LABELS[1]))
    assert (found.hits, found.chances) == (1, (4 / 7,))
