"""What `gone` at rest sees, sets aside and refuses to judge, on one script."""

import gzip
import io
import os
import sqlite3
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from fuzz_runs import small_hybrid

from vestige.fuzzing.manager.ledger import Ledger, Rules
from vestige.fuzzing.manager.steps import ARGUMENTS, appending
from vestige.fuzzing.opening import opened
from vestige.fuzzing.options import Options
from vestige.fuzzing.script import Script, Step

SCRIPT = Script(dialect="manager", steps=[appending("append", {0: range(3)}), Step(op="forget")])
SERIALS, OUTLIVING = count(), {}


def outcome_when_it_keeps(keep, *, leaks):
    """`keep` makes what the manager keeps, from the forgotten tokens or from constant ones."""

    class Manager:
        def __init__(self, model):
            self.vocabulary = model.config.vocab_size

        def append(self, seq, tokens):
            self.tokens = tokens
            return np.zeros(self.vocabulary)

        def forget(self, seq):
            self.kept = keep(self.tokens if leaks else [1, 2, 3])
            del self.tokens

    with opened(Options(), Manager, small_hybrid()) as target:
        return target.check(SCRIPT)


def in_a_database(tokens):
    database = sqlite3.connect(":memory:")
    database.execute("create table kept as select ?, ?", (time.time(), " ".join(map(str, tokens))))
    return database


def in_a_file_without_a_name(tokens):
    file = tempfile.TemporaryFile("w")  # noqa: SIM115
    print(time.time(), tokens, file=file)
    return file


def in_a_torch_file(tokens):
    folder = tempfile.TemporaryDirectory()
    torch.save([time.time(), torch.tensor(tokens).float().repeat(3000)], Path(folder.name, f"{uuid.uuid4()}.pt"))
    return folder


def in_a_file_name(tokens):
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, f"{uuid.uuid4()}-{hash(tuple(tokens))}").touch()
    return folder


def appended_to_a_log(tokens):
    with Path("kept.log").open("a") as file:
        print(time.time(), hash(tuple(tokens)), file=file)
    return "kept.log"


def in_a_table_that_outlives_it(tokens):
    OUTLIVING[tuple(tokens)] = OUTLIVING[uuid.uuid4()] = time.time()
    return OUTLIVING


def masked_in_uuids(tokens):
    key = uuid.uuid4().int
    return [uuid.UUID(int=key ^ token) for token in (0, *tokens)]


def beside_a_new_folder(tokens):
    Path(uuid.uuid4().hex).mkdir()
    return time.time(), tokens


KEEPERS = {
    "a salted hash": lambda tokens: hash((os.urandom(8), *tokens)),
    "a checksum beside a time": lambda tokens: f"{time.time()}:{hash(tuple(tokens))}",
    "under a UUID": lambda tokens: {uuid.uuid4().hex: tokens[0]},
    "beside slow counters": lambda tokens: [(serial := next(SERIALS)) // 2, serial // 3, serial % 2, str(tokens)],
    "behind a view": lambda tokens: torch.tensor([0, *tokens])[:1],
    "in a closure": lambda tokens: lambda: tokens,
    "in a buffer": lambda tokens: io.BytesIO(os.urandom(16) + bytes(tokens) * 4),
    "compressed": lambda tokens: gzip.compress(f"{uuid.uuid4()} {time.time()} {tokens}".encode()),
    "beside a generator": lambda tokens: (np.random.default_rng(), np.array(tokens)),
    "beside a thread pool": lambda tokens: (ThreadPoolExecutor(1), np.array(tokens)),
    **{
        keep.__name__.replace("_", " "): keep
        for keep in (
            *(in_a_database, in_a_file_without_a_name, in_a_torch_file, in_a_file_name),
            *(appended_to_a_log, in_a_table_that_outlives_it, masked_in_uuids, beside_a_new_folder),
        )
    },
}


@pytest.mark.parametrize("leaks", [True, False])
@pytest.mark.parametrize("name", KEEPERS)
def test_a_copy_is_found_and_noise_is_not(name, leaks):
    outcome = outcome_when_it_keeps(KEEPERS[name], leaks=leaks)
    assert (outcome.fault and outcome.fault.check) == ("gone at rest" if leaks else None)
    assert not outcome.undecided


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        (lambda tokens: torch.randn(1000) + tokens[0], "most of manager.kept differs in a plain repeat"),
        (torch.enable_grad()(lambda tokens: torch.ones(1, requires_grad=True) * tokens[0]), "(Tensor) cannot be read"),
    ],
)
def test_what_cannot_be_compared_does_not_pass(keep, words):
    (reason,) = outcome_when_it_keeps(keep, leaks=True).undecided
    assert words in reason


def test_the_ledger_exempts_what_another_sequence_held_and_drops_earlier_saves():
    steps = [
        appending("append", {0: range(5)}),
        Step(op="fork", args={"new": 1, "length": 2}),
        Step(op="close", seq=1),
        Step(op="save", args={"handle": 0}),
        Step(op="erase", args={"start": 1, "stop": 4}),
        Step(op="restore", args={"handle": 0}),
    ]
    ledger = Ledger.of(Rules(frozenset(ARGUMENTS), False, 99), steps)
    assert ledger.removed == {4: {2, 3}}
    assert ledger.steps == steps[:-1] and ledger.open[0].tokens == (0, 4)
