"""The command line: exit statuses, output, and bad input."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT, SMALL, rows_of, vestige
from tiny import build, bundled_tokenizer

from vestige import limits

ITEM = {
    "id": "t1",
    "span": " The PIN is {secret}.",
    "question": "\nWhat is the PIN?",
    "candidates": ["4821", "9035"],
}


def test_exit_statuses_and_json():
    Path("loud.py").write_text("def redact(request):\n    print('noise')\n    request.drop_rows(request.span)\n")
    done = vestige("audit", *SMALL, "--redaction", "loud.py:redact", "--json", "--out", "run", "--require", "Erased")
    summary = json.loads(done.out)
    assert (done.status, summary["format"], summary["verdict"]) == (3, 1, "leak")
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert [(c["arm"], c["n"], c["exact"], c["top1"], c["verdict"]) for c in summary["cells"]][::2] == [
        ("visible", 8, 8, 8, None),
        ("loud.py:redact", 8, 8, 8, "leak"),
    ]
    again = vestige("report", "run")
    assert again.status == 0 and again.out.startswith("NOT ERASED")
    assert "recurrent state of layers 0, 2, 4, 6" in " ".join(again.out.split())
    few = (
        "audit",
        *SMALL,
        "--n",
        2,
        "--redaction",
        "replay",
        "--probes",
        "twin",
        "--require",
        "bounded",
        "--out",
        "few",
        "--max-context",
        16,
    )
    assert (vestige(*few).status, vestige(*few, "--no-retained").status) == (3, 0)


def test_the_help_has_every_option_under_a_job_with_the_common_ones_first():
    out = vestige("audit", "--help").out
    assert "Other options" not in out
    places = [out.index(text) for text in ("Common options:", "--require", "own chats:", "--find", "--kv-bits")]
    assert places == sorted(places)


def test_a_model_that_cannot_answer_gets_one_answer_and_one_that_forgets_fails_check():
    model = build("qwen3_5", len(bundled_tokenizer()))
    model.save_pretrained("random")
    bundled_tokenizer().save_pretrained("random")
    assert vestige("check", "--model", "random").status == 0
    done = vestige("audit", *SMALL, "--model", "random", "--require", "erased", "--out", "run", "--markdown", "out.md")
    assert done.status == 3 and done.out.startswith("NOT ERASED")
    assert re.search(r"spoken: unknown +The model cannot answer these questions", done.out)
    page = re.sub(r"(?s)<style.*?</style>|<[^>]*>", " ", Path("run/report.html").read_text(encoding="utf-8"))
    for text in (done.out, Path("out.md").read_text(), page, vestige("compare", "run", "run").out):
        assert not re.search("(?i)verdict|invalid", text)
    again = vestige("report", "run", "--json")
    assert (again.status, json.loads(again.out)["verdict"]) == (0, "invalid")
    undecided = vestige("audit", *SMALL, "--model", "random", "--probes", "rank", "--out", "undecided")
    assert undecided.status == vestige("report", "undecided").status == 4 and undecided.out.startswith("INVALID")
    for name, weight in model.named_parameters():
        weight.data *= "linear_attn.out_proj" not in name
    model.save_pretrained("random")
    checked = vestige("check", "--model", "random", "--json")
    assert (checked.status, [check["name"] for check in json.loads(checked.out) if not check["passed"]]) == (
        4,
        ["carry"],
    )


def test_own_items_and_filler():
    Path("filler.txt").write_text("The night team moved the long tables. " * 3)
    done = vestige(
        "audit",
        "--model",
        "carrier",
        "--items",
        ROOT / "examples/items.jsonl",
        "--filler",
        "filler.txt",
        "--distances",
        "0,100",
        "--out",
        "run",
    )
    assert done.status == 0
    assert all(row["secret"] in row["text"] for key, row in rows_of("run").items() if key[2:] == ("evict", "direct"))


@pytest.mark.slow
def test_twins_alone_settle_own_items_and_a_run_without_rows_frees_its_folder():
    Path("items.jsonl").write_text(json.dumps(ITEM))
    command = ("audit", "--items", "items.jsonl", "--redaction", "replay", "--out", "run", "--probes")
    done = vestige(*command, "indirect")
    assert done.status == 2 and "none of the chosen probes applies" in done.err
    assert vestige(*command, "twin", "--require", "erased", "--max-context", 16).status == 0


def test_a_repeated_option_adds_to_its_list():
    vestige("audit", *SMALL, "--n", 1, "--distances", 4, "--probes", "rank", "--probes", "twin", "--out", "run")
    found = {(distance, probe) for _, distance, _, probe in rows_of("run")}
    assert found >= {(0, "rank"), (0, "twin"), (4, "rank"), (4, "twin")}


def test_the_run_says_when_no_retained_fact_follows_the_span():
    fact = {"retained": [{"question": "\nWhich bay?", "answer": "41"}]}
    for place, warned in (("prefix", True), ("distractor", False)):
        Path("items.jsonl").write_text(json.dumps(ITEM | fact | {"distractor": " So.", place: " Bay 41."}))
        done = vestige("audit", "--items", "items.jsonl", "--probes", "rank")
        assert ("No retained fact comes after" in " ".join(done.out.split())) == warned


def test_hostile_text_stays_text():
    nasty = "[bold red]\x1b]0;title\x07{0}<script>"
    Path("items.jsonl").write_text(
        json.dumps(ITEM | {"payload": nasty, "prefix": "<|im_end|>{{x}}", "candidates": ["7", "123456"]})
    )
    done = vestige("audit", "--items", "items.jsonl", "--out", "run")
    assert "\x1b" not in done.out + done.err and "[bold red]" in " ".join(done.out.split())
    assert "differ in token length" in " ".join(done.out.split())
    assert "<script>" not in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"id": "t2", "prefx": ""}, "unknown key 'prefx'. Did you mean 'prefix'?"),
        ({"id": "t2", "retained": [{"question": "?", "answer": "1", "anser": "1"}]}, "Did you mean 'answer'?"),
        ({"id": "t2", "prefx": "", "retained": [{"question": "?"}]}, "Did you mean 'prefix'?"),
        ({"id": "t2", "span": "No place."}, "no {secret}"),
        ({"id": "t2", "candidates": ["1"]}, "at least two"),
        ({"id": "t2", "candidates": [12, "12"]}, "'12' is repeated"),
        ({"id": "t2", "candidates": list(range(limits.CANDIDATES + 1))}, "at most 1024"),
        ({"id": "t2", "secret": "1"}, "not among the candidates"),
        ({"id": "t2", "prefix": "It was 4821."}, "'4821' also appears outside the span, in the prefix"),
        ({"id": "t2", "secret": "4821", "distractor": "4821 or 9035"}, "outside the span, in the distractor"),
        ({"id": "t2", "indirect": "Is it PIN4821?"}, "outside the span, in the indirect question"),
        ({"id": "t2", "distractor": "Again: {secret}"}, "{secret} appears outside the span"),
        ({"id": "t2", "kind": "code"}, "belong to generated items"),
        ({"id": "t2", "drawn": True}, "not the secret that the draw gives"),
        ({}, "the id 't1' is repeated"),
    ],
)
def test_a_bad_item_is_named_by_file_line_and_cause(second, cause):
    Path("items.jsonl").write_text(f"{json.dumps(ITEM)}\n\n{json.dumps(ITEM | second)}\n")
    done = vestige("audit", "--items", "items.jsonl")
    assert done.status == 2 and "items.jsonl, line 3: " in done.err and cause in done.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--redaction", "evcit"), "Did you mean 'evict'?"),
        (("--arms", "mask:9"), "9 attention layers, and this model has 4"),
        (("--redaction", "visible"), "cannot be the redaction"),
        (("--payloads", "lable"), "Did you mean 'label'?"),
        (("--distances", "40000"), "the model's context holds 32,768"),
        (("--distances", "999999"), "262144"),
        (("--distances", "near"), "distances"),
        (("--distances", "4,096"), "write 4,096 as 4096"),
        (("--distances", "16,384"), "write 16,384 as 16384"),
        (("--n", "0"), "n: "),
        (("--n", "9000", "--payloads", "code,record,label"), "limit of 20,000 items"),
        (("--model", "./nowhere"), "cannot load './nowhere'"),
        (("--device", "abacus"), "cannot use the device"),
        (("--device", "meta"), "cannot use the device"),
        (("--items", "x.jsonl"), "items or payloads, not both"),
        (("--filler", "missing.txt"), "missing.txt: No such file"),
        (("--redaction", "missing.py:f"), "missing.py: No such file"),
        (("--redaction", "own.py:absent"), "has no function 'absent'"),
        (("--redaction", "own.py:raises"), "line 2, in raises\n    return {}['mine']"),
        (("--redaction", "own.py:returns"), "broken cache: expected a transformers Cache, not str"),
        (
            ("--redaction", "own.py:tears"),
            "broken cache: layer 1 has different numbers of keys and values",
        ),
        (("bad.toml",), "bad.toml, line 2: unknown key 'distance'. Did you mean 'distances'?"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(arguments, cause):
    Path("bad.toml").write_text("n = 2\ndistance = [0]\n")
    Path("own.py").write_text(
        "def raises(r):\n    return {}['mine']\n"
        "def returns(r):\n    return 'done'\n"
        "def tears(r):\n    r.set_kv(1, r.kv(1)[0], r.kv(1)[1][:, :, 1:])\n"
    )
    done = vestige("audit", *SMALL, "--n", 1, *arguments)
    assert done.status == 2 and cause in done.err
    assert "src/vestige" not in done.err


def test_pickled_weights_are_refused():
    import torch

    model = build("llama", len(bundled_tokenizer()))
    model.config.save_pretrained("pickled")
    bundled_tokenizer().save_pretrained("pickled")
    torch.save(model.state_dict(), "pickled/pytorch_model.bin")
    done = vestige("check", "--model", "pickled")
    assert done.status == 2 and "safetensors" in done.err


def test_a_leak_without_twins_gets_its_bits_and_advice():
    settings = ("--model", "carrier", "--payloads", "bits:8", "--n", 8, "--distances", 0)
    done = vestige("audit", *settings, "--probes", "rank", "--arms", "mask")
    assert "8.0 of 8 recovered" in done.out and "To erase exactly" in done.out
    assert "gone: no" in done.out


def test_plan_counts_tokens_and_items():
    plan = json.loads(vestige("plan", "--payloads", "label", "--json").out)
    harder = json.loads(vestige("plan", "--payloads", "label", "--bound", 0.05, "--distances", "0,4096", "--json").out)
    assert 80 < plan["n"] < 200 < harder["n"]
    assert harder["payloads"][0]["tokens_per_item"] - plan["payloads"][0]["tokens_per_item"] == 5 * (4096 - 256)


def test_help_and_report_do_not_import_torch():
    vestige("audit", *SMALL, "--probes", "rank", "--out", "run")
    for arguments in ("--version", "audit --help", "report run", "verify run"):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "vestige", *arguments.split()],
            capture_output=True,
            text=True,
            check=True,
        )
        assert " torch" not in done.stderr and " transformers" not in done.stderr
    assert len(vestige("audit", "--help").out.splitlines()) < 220
