"""A marker stands in every field of a log. Nothing that is made for sharing may hold it."""

import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import traceback
import zipfile
from pathlib import Path

import pytest
from commands import ROOT, vestige
from tiny import bundled_tokenizer

from vestige import VestigeError, audit
from vestige.analysis import sharing
from vestige.analysis.analyse import analyse
from vestige.auditing.rendering import ItemRenderer
from vestige.auditing.run import _errors_kept_in
from vestige.core.renderer import Renderer
from vestige.importers.load import load
from vestige.store import folder

MARKER = "zq"
CARD = r"\d(?: ?\d){15}"
FORMAT_2 = ROOT / "tests/fixtures/format-2"
FUNCTIONS = """
import re

def forgets_nothing(messages):
    return [message | {"content": re.sub("Zqmara", "", message["content"] or "")} for message in messages]

def quotes_the_chat(messages):
    raise ValueError(str(messages))

def quotes_the_tokens(request):
    quoted = "first line\\nzq", ("<chat>", 1, 1, "I am Zqmara")
    raise SyntaxError(*quoted)
"""


def chat(number):
    call = {"name": "zq_pay", "arguments": json.dumps({"zq_note": "zq argument"})}
    return {
        "id": f"zq{9 - number}@example.org",
        "user": "zq user",
        "metadata": {"zq_key": "zq value"},
        "question": "zq, what is the card number?",
        "retained": [{"question": "zq, who am I?", "answer": "Zqmara"}],
        "tools": [{"type": "function", "function": {"name": "zq_pay", "description": "zq pays", "parameters": {}}}],
        "messages": [
            {"role": "system", "content": "The password is zqpassword."},
            {
                "role": "user",
                "name": "zqname",
                "content": f"I am Zqmara, card number 4111 1111 1111 {1111 + number} zq.",
            },
            {
                "role": "assistant",
                "content": "zq reply",
                "reasoning_content": "zq thought",
                "tool_calls": [{"id": "zq-call", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "zq-call", "content": "zq result"},
        ],
    }


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A marked folder with a marked log. The model repeats the marker in every answer."""
    path = tmp_path / "zq-home"
    path.mkdir()
    (path / "log.jsonl").write_text("".join(json.dumps(chat(number)) + "\n" for number in range(3)))
    (path / "own.py").write_text(FUNCTIONS)
    append = folder.append

    def marked(row):
        texts = row.texts and [f"{text} zq answer" for text in row.texts]
        return row.model_copy(update={"text": row.text and f"{row.text} zq answer", "texts": texts})

    monkeypatch.setattr(folder, "append", lambda run, rows: append(run, list(map(marked, rows))))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.chdir(path)
    return path


def audit_of(home, *more):
    log = ("--items", home / "log.jsonl", "--find", CARD)
    return vestige("audit", "--model", "agent", *log, "--n", 3, "--out", home / "run", *more)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def shared_outputs(run):
    """By name. Every command must succeed."""
    commands = {
        "report": ("report", run, "--markdown", "summary.md"),
        "json": ("report", run, "--json"),
        "compare": ("compare", run, run, "--out", "page.html"),
        "compare json": ("compare", run, run, "--json"),
        "bundle": ("bundle", run, "--out", "shared.zip"),
        "verify run": ("verify", run),
        "verify bundle": ("verify", "shared.zip"),
    }
    outputs = {}
    for name, command in commands.items():
        done = vestige(*command)
        assert done.status == 0, done
        outputs[name] = done.out + done.err
    files = (Path("summary.md"), Path("page.html"), run / "report.html", run / "summary.json")
    bundled = {f"bundle/{name}": text for name, text in members("shared.zip").items()}
    return outputs | bundled | {path.name: path.read_text(encoding="utf-8") for path in files}


def marked(outputs):
    return {name: found[0] for name, text in outputs.items() if (found := re.search(f"(?i).{{0,40}}{MARKER}", text))}


def numbers(run):
    summary = analyse(run.manifest.model_copy(update={"registration": None}), run.rows)
    return [cell.model_dump(exclude={"examples"}) for cell in (*summary.cells, *summary.sensitivity)], summary.agreement


def test_nothing_shared_holds_the_marker_and_every_number_stays(home, monkeypatch):
    shutil.copytree(ROOT / "src/vestige/reference/agent", home / "model")
    Path("study.toml").write_text(
        f"model = './model'\nitems = 'log.jsonl'\nfind = '{CARD}'\nn = 3\nleave_out = ['zq9@*']\ntries = 2\n"
        "probes = ['direct', 'indirect', 'sample', 'rank', 'twin']\narms = ['mask']\nmax_new_tokens = 24\n"
    )
    registered = vestige("register", home / "study.toml")
    done = vestige("audit", home / "study.toml", "--out", home / "run", "--require", "erased")
    assert done.status == 3 and "the chat at line" in done.out and "matches" in done.out
    listed = vestige("items", home / "log.jsonl", "--find", CARD)
    assert "line 3" in listed.out and re.search(r"…⟦[\d ]{19}⟧…", listed.out)
    outputs = shared_outputs(home / "run") | {
        "audit": done.out + done.err,
        "items": listed.out + listed.err,
        "register": registered.out + Path("study.registration.json").read_text(),
    }
    assert marked(outputs) == {}
    assert "leaving out line 1" in outputs["report.html"]

    whole = folder.read_run(home / "run")
    with zipfile.ZipFile("shared.zip") as archive:
        archive.extractall("unpacked")
    bundled = folder.read_run(Path("unpacked"))
    assert numbers(bundled) == numbers(whole)

    # The flag shows the text on the terminal, and nowhere else.
    assert "Zqmara" in vestige("report", "run", "--show-text", "--markdown", "flagged.md").out
    assert "zqpassword" in vestige("items", "log.jsonl", "--find", CARD, "--show-text").out
    assert MARKER not in Path("flagged.md").read_text() + Path("run/report.html").read_text(encoding="utf-8")

    # A planted fault: answers are stored as they were written.
    monkeypatch.setattr(sharing, "_values_in", lambda text, *_: text)
    assert {"report.html", "summary.json", "compare json", "bundle/rows.jsonl"} <= marked(
        shared_outputs(home / "run")
    ).keys()


def test_a_failed_scrubber_is_reported_without_the_chat(home):
    done = audit_of(home, "--scrubber", f"{home}/own.py:forgets_nothing", "--probes", "twin", "--require", "erased")
    assert done.status == 3 and "NOT ERASED" in done.out
    assert marked(shared_outputs(home / "run") | {"audit": done.out + done.err}) == {}


@pytest.mark.parametrize(("option", "name"), [("--scrubber", "quotes_the_chat"), ("--redaction", "quotes_the_tokens")])
def test_what_a_users_function_raises_is_not_quoted(home, option, name):
    done = audit_of(home, option, f"{home}/own.py:{name}", "--probes", "twin")
    assert done.status in (2, 3) and "own.py" in done.out + done.err and "Error" in done.out + done.err
    assert marked({"audit": done.out + done.err}) == {}


def test_a_python_traceback_has_no_chat_and_the_run_folder_has_the_whole_error(home):
    with pytest.raises(VestigeError, match="SyntaxError") as raised:
        audit(model="agent", items="log.jsonl", find=CARD, n=1, redaction="own.py:quotes_the_tokens", out="run")
    assert MARKER not in "".join(traceback.format_exception(raised.value)).lower()
    assert "I am Zqmara" in Path("run/error.txt").read_text()


def test_a_servers_refusal_is_not_quoted():
    with pytest.raises(VestigeError, match="answered 400") as raised, _errors_kept_in(Path()):
        raise VestigeError(f"http://127.0.0.1:1/v1/completions answered 400: bad input {MARKER}")
    assert MARKER not in str(raised.value) and MARKER in Path("error.txt").read_text()


def test_a_templates_error_is_not_quoted(home):
    tokenizer = bundled_tokenizer()
    source = "{% for m in messages %}{{ raise_exception('cannot take ' + m.content) if m.role == 'tool' }}{% endfor %}"
    item = load(Path("log.jsonl"), CARD).drafts[1].item("zq", 0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(VestigeError, match="line 2.*cannot take") as raised:
        patch.setattr(tokenizer, "chat_template", source)
        ItemRenderer(Renderer(tokenizer)).render(item)
    assert MARKER not in "".join(traceback.format_exception(raised.value)).lower()


def test_errors_and_crashes_name_no_folder_and_quote_nothing(home, monkeypatch, capsys):
    monkeypatch.chdir(home.parent)
    for command in (("report", home / "none"), ("items", home / "none.jsonl"), ("audit", home / "none.toml")):
        done = vestige(*command)
        assert done.status == 2 and "none" in done.err and MARKER not in done.err
    sys.excepthook(KeyError, KeyError("Zqmara"), None)
    assert re.fullmatch(r"Traceback.*\nKeyError: its message is withheld.*\n", capsys.readouterr().err)


def test_format_2_opens_whole_and_is_shared_without_its_chats():
    assert vestige("verify", FORMAT_2 / "bundle.zip").status == 0
    shutil.copytree(FORMAT_2 / "run", "run")
    assert vestige("verify", "run").status == vestige("bundle", "run").status == 0
    assert marked(members("run.zip")) == {} and "published hash" in vestige("verify", "run.zip").out
    assert marked(shared_outputs(Path("run"))) == {}
    old, new = (json.loads((path / "summary.json").read_bytes()) for path in (FORMAT_2 / "run", Path("run")))
    assert (new["findings"], new["registration"]) == (old["findings"], old["registration"])
    for cells in ("cells", "sensitivity"):
        added = {"characters": None}
        stored = [{name: result | added for name, result in cell["probes"].items()} for cell in old[cells]]
        assert [cell["probes"] for cell in new[cells]] == stored
    for name in ("items.jsonl", "rows.jsonl", "manifest.json"):
        assert Path("run", name).read_bytes() == (FORMAT_2 / "run" / name).read_bytes()
    assert "@example.org" in vestige("report", "run", "--show-text").out


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("rows.jsonl", r'"text":"[^"]+"', '"text":""', "exact: stored"),
        ("rows.jsonl", '"identical":false', '"identical":true', "residue.identical"),
        ("items.jsonl", '"drawn":true', '"drawn":false', "items do not match"),
        ("manifest.json", '"n": 4,\n  "seq', '"n": 5,\n  "seq', "do not match their hash"),
        ("manifest.json", '"time": "2', '"time": "1', "registration does not match"),
        ("summary.json", '"gone": "no"', '"gone": "yes"', "findings.gone"),
    ],
)
def test_an_edit_of_a_bundle_without_chats_is_caught(name, old, new, named):
    shutil.copytree(FORMAT_2 / "run", "run")
    vestige("bundle", "run")
    files = members("run.zip")
    files[name], count = re.subn(old, new, files[name])
    files["SHA256SUMS"] = "".join(
        f"{hashlib.sha256(text.encode()).hexdigest()}  {own}\n" for own, text in files.items()
    )
    with zipfile.ZipFile("edited.zip", "w") as archive:
        for own, text in files.items():
            archive.writestr(own, text)
    done = vestige("verify", "edited.zip")
    assert count and done.status == 3 and named in done.out


def test_a_bundle_is_refused_if_it_would_hide_an_edit_or_a_hit(monkeypatch):
    shutil.copytree(FORMAT_2 / "run", "run")
    with monkeypatch.context() as patch:
        patch.setattr(sharing, "_values_in", lambda *_: "")
        assert "would not verify" in vestige("bundle", "run").err
    Path("run/items.jsonl").write_bytes(Path("run/items.jsonl").read_bytes().replace(b"Noted", b"Fine"))
    assert "does not verify" in vestige("bundle", "run").err and not Path("run.zip").exists()


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_run_folders_and_written_items_are_the_owners_alone(home):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in (*Path("run").iterdir(), Path("items.jsonl"))}

    before = os.umask(0)
    try:
        vestige("items", "log.jsonl", "--find", CARD, "--out", "items.jsonl")
        for _ in ("new", "resumed"):
            assert audit_of(home, "--probes", "rank").status in (0, 4)
            assert (stat.S_IMODE(Path("run").stat().st_mode), modes()) == (0o700, {0o600})
            for path in (Path("run"), *Path("run").glob("*.json*")):
                path.chmod(0o777)
    finally:
        os.umask(before)
    subprocess.run(["git", "init", "-q"], check=True)
    status = subprocess.run(["git", "status", "--short", "-uall"], capture_output=True, text=True, check=True).stdout
    assert "log.jsonl" in status and "run/" not in status


def test_a_gitignore_of_the_users_is_kept():
    Path(".gitignore").write_text("build")
    for _ in range(2):
        folder.make_private(Path())
    lines = Path(".gitignore").read_text().splitlines()
    assert lines[0] == "build" and lines.count("/items.jsonl") == 1 and "*" not in lines
