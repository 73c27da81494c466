"""Running `vestige` in this process, and reading what it wrote."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from vestige.cli import main

ROOT = Path(__file__).parents[1]
SMALL = ("--model", "carrier", "--payloads", "label", "--n", "8", "--distances", "0")


def vestige(*arguments):
    out, err = io.StringIO(), io.StringIO()
    argv = ["vestige", *map(str, arguments)]
    with (
        patch.object(sys, "argv", argv),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return SimpleNamespace(status=ended.value.code or 0, out=out.getvalue(), err=err.getvalue())


def rows_of(folder):
    rows = [json.loads(line) for line in (Path(folder) / "rows.jsonl").read_bytes().splitlines()]
    keyed = {(row["item"], row["distance"], row["arm"], row["probe"]): row for row in rows}
    assert len(keyed) == len(rows)
    return keyed


def assert_same_rows(first, second):
    first, second = rows_of(first), rows_of(second)
    assert first.keys() == second.keys()
    for key, row in first.items():
        assert [row.get(name) for name in ("text", "texts", "secret")] == [
            second[key].get(name) for name in ("text", "texts", "secret")
        ]
        assert row.get("logprobs", []) == pytest.approx(second[key].get("logprobs", []), abs=1e-3)
