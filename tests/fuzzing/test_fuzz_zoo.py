"""Wrong managers are found, and right ones pass."""

import pytest
import tiny
from fuzz_runs import searched, small_hybrid
from managers import right, wrong

from vestige import Context

DTYPES = ("float32", "bfloat16")


def name(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize(
    ("manager", "check", "steps", "words"),
    [
        (wrong.RejectedDraftsStay, "gone", 3, "tokens from step 1, which `truncate` took out of it in step 2"),
        pytest.param(wrong.RowsComeBackSorted, "gone", 1, "that only sequence", marks=pytest.mark.slow),
        (wrong.EraseClosesTheGapAtTheEnd, "intact", 3, "a fresh prefill of its 2 tokens"),
        (wrong.UndoLog, "gone at rest", 2, "manager.undo"),
        pytest.param(wrong.LogQuotesTheTokens, "gone at rest", 2, "files of stores()['disk']", marks=pytest.mark.slow),
    ],
    ids=name,
)
def test_a_fault_is_shrunk_and_named(manager, check, steps, words):
    (group,) = searched(manager).groups
    assert (group.fault.check, len(group.fault.script.steps)) == (check, steps)
    assert words in group.fault.cause
    if check != "gone at rest":
        with pytest.raises(AssertionError):
            exec(group.fault.code, {manager.__name__: manager, "model": small_hybrid()})
        mended = right.KeepingGaps if issubclass(manager, right.KeepingGaps) else right.Plain
        exec(group.fault.code, {manager.__name__: mended, "model": small_hybrid()})


@pytest.mark.parametrize(
    "manager", [wrong.SharedTableTakesLaterState, wrong.UndoLogOnTheClass, wrong.CountsErasedTokens], ids=name
)
def test_state_that_outlives_the_manager_hides_no_fault(manager):
    assert searched(manager, shrink=False).groups


@pytest.mark.parametrize(
    ("manager", "scripts"),
    [
        *((one, 5) for one in (right.SharedPrefixCache, right.Offloading, right.Metered, right.Batching)),
        *(pytest.param(one, 12, marks=pytest.mark.slow) for one in right.RIGHT),
    ],
    ids=name,
)
def test_a_right_manager_passes(manager, scripts):
    found = searched(manager, scripts, dtype=DTYPES[scripts > 5])
    assert not found.groups and not found.coverage.undecided
    assert found.coverage.checks["gone"] and found.coverage.checks["intact"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("manager", [*right.RIGHT, *wrong.WRONG], ids=name)
def test_the_whole_zoo(manager, dtype):
    found = searched(manager, dtype=dtype, shrink=False)
    assert bool(found.groups) == (manager in wrong.WRONG)
    assert found.groups or not found.coverage.undecided


@pytest.mark.parametrize(
    ("family", "scripts"),
    [
        ("qwen3_5", 4),
        *(pytest.param(family, 6, marks=pytest.mark.slow) for family in ("qwen3_5_moe", "gemma3", "mamba2")),
        *(pytest.param(family, 24, marks=pytest.mark.exhaustive) for family in tiny.FAMILIES),
    ],
)
def test_context_passes(family, scripts):
    found = searched("context", scripts, model=tiny.tiny(family))
    assert not found.groups and not found.coverage.undecided


def test_a_context_that_keeps_its_old_state_fails(monkeypatch):
    erase = Context.erase

    def erase_and_keep(self, span):
        self.old = len(self) and self.logits
        return erase(self, span)

    monkeypatch.setattr(Context, "erase", erase_and_keep)
    (group,) = searched("context", shrink=False).groups
    assert group.fault.check == "gone at rest" and "manager.contexts[*].old" in group.fault.cause
