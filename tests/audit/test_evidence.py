"""Registration, bundles, verification and comparison."""

import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from commands import ROOT, SMALL, vestige

from vestige import limits
from vestige.study.study import PRESETS, make_study

STUDY = """
model = "carrier"
payloads = ["label"]
n = 8
distances = [0]
probes = ["rank", "first-token"]
[rules]
label_arm = "evict"
"""
FIXTURES = ROOT / "tests/fixtures/format-1"


@pytest.mark.parametrize("preset", [path.stem for path in PRESETS.glob("*.toml")])
def test_init_writes_a_study_that_loads_and_never_overwrites(preset):
    assert [vestige("init", "--preset", preset).status for _ in range(2)] == [0, 2]
    assert make_study(Path("study.toml"), {}).n >= 16


def audited(*arguments):
    return json.loads(vestige("audit", "study.toml", "--json", *arguments).out)


@pytest.mark.slow
def test_what_changes_after_registration_is_post_data():
    Path("study.toml").write_text(STUDY)
    assert vestige("register", "study.toml").status == 0
    same = audited()
    assert same["registration"]["matches"] and not any(one["post_data"] for one in same["cells"] + same["registered"])
    added = audited("--arms", "mask")
    assert [cell["arm"] for cell in added["cells"] if cell["post_data"]] == ["mask"]
    assert added["registration"]["post_data"] == []
    reseeded = audited("--seed", 5)
    assert all(cell["post_data"] for cell in reseeded["cells"]) and "post-data" in reseeded["sentence"]
    Path("study.toml").write_text(STUDY + "label_p = 0.5\n")
    assert vestige("register", "study.toml").status == 2
    ruled = audited()
    assert (ruled["registered"][0]["post_data"], ruled["cells"][2]["post_data"]) == (True, False)
    frozen = Path("study.registration.json")
    frozen.write_text(frozen.read_text().replace('"label_p": 0.01', '"label_p": 0.5'))
    assert "edited after" in vestige("audit", "study.toml").err


def rewritten(edits, *, checksums=True):
    with zipfile.ZipFile(FIXTURES / "bundle.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    for name, edit in edits.items():
        before, files[name] = files.get(name), edit(files.get(name, b""))
        assert files[name] != before
    if checksums:
        files["SHA256SUMS"] = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items())
    with zipfile.ZipFile("edited.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return vestige("verify", "edited.zip")


def test_format_1_opens_whole():
    assert vestige("verify", FIXTURES / "bundle.zip").status == 0
    shutil.copytree(FIXTURES / "run", "run")
    assert vestige("verify", "run").status == 0
    assert json.loads(vestige("report", "run", "--json").out)["verdict"] == "leak"
    assert (vestige("bundle", "run").status, vestige("verify", "run.zip").status) == (0, 0)
    for name in ("report.html", "summary.json"):
        text = Path("run", name).read_text(encoding="utf-8")
        Path("run", name).write_text(
            text.replace("is still recovered", "is never").replace("NOT ERASED", "ERASED"), encoding="utf-8"
        )
    done = vestige("verify", "run")
    assert done.status == 3 and "summary.sentence" in done.out and "report.html: it is not the page" in done.out


@pytest.mark.parametrize(
    ("name", "edit", "named"),
    [
        (
            "rows.jsonl",
            lambda data: data.replace(b'"logprobs":[-', b'"logprobs":[-1', 1),
            "summary.rows_sha256",
        ),
        (
            "rows.jsonl",
            lambda data: data.replace(b'"text":"The access code is ', b'"text":"2').replace(
                b'"text":"2', b'"text":"", "x":"'
            ),
            "(code/0/visible).exact: stored 10, recomputed 0",
        ),
        ("rows.jsonl", lambda data: data.split(b"\n", 1)[1], "recomputed partial"),
        (
            "manifest.json",
            lambda data: data.replace(b'"margin_nats": 0.5', b'"margin_nats": 0.6', 1),
            "its rules do not match their hash",
        ),
        ("items.jsonl", lambda data: data.replace(b"access code", b"door code", 1), "items do not match"),
        (
            "summary.json",
            lambda data: data.replace(b'"verdict": "leak"', b'"verdict": "erased"', 1),
            "stored erased, recomputed leak",
        ),
    ],
)
def test_verify_names_an_edit_even_with_fresh_checksums(name, edit, named):
    done = rewritten({name: edit})
    assert done.status == 3 and named in done.out
    assert f"{name}: its checksum differs" in rewritten({name: edit}, checksums=False).out


def test_a_bundle_cannot_write_outside_or_unpack_without_bound(monkeypatch):
    assert "does not belong" in rewritten({"../escaped": lambda _: b"x"}).err
    Path("junk.zip").write_text("junk")
    assert vestige("verify", "junk.zip").status == 2
    monkeypatch.setattr(limits, "BUNDLE_BYTES", 1000)
    assert "more than the limit" in vestige("verify", FIXTURES / "bundle.zip").err


def test_compare_pairs_only_items_that_match():
    for name, change in {"a": (), "b": ("--redaction", "sham"), "c": ("--seed", 1)}.items():
        vestige("audit", *SMALL, "--probes", "rank", *change, "--out", name)
    _, sham, reseeded = json.loads(vestige("compare", "a", "b", "c", "--json", "--out", "page.html").out)["lines"]
    assert (sham["against_first"]["only_first"], sham["against_first"]["only_here"]) == (
        8 - sham["cell"]["top1"],
        0,
    )
    assert reseeded["against_first"] is None
    assert "unpaired" in vestige("compare", "a", "c").out and "sham" in Path("page.html").read_text()
    for own in ("a/report.html", "a/rows.jsonl"):
        assert vestige("compare", "a", "b", "--out", own).status == 2
    assert vestige("verify", "a").status == 0
