"""The stored outcomes of `make model-types` are whole, are those in the docs, and still hold for a sample."""

from pathlib import Path

import pytest
import torch
import transformers
from batched_arms import PASSAGES, QUESTIONS, engine_for, read_on, reading_at, stock_cache
from model_table import PASSED, Record, with_tables
from model_types import CAUSAL_TYPES, outcome_of
from shrinking import tiny_config
from tiny import remembering

from vestige.core.function import UserFunction

RECORD = Record.read()
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
same_version = pytest.mark.skipif(
    transformers.__version__ != RECORD.transformers, reason="the outcomes are those of another transformers"
)


def test_the_docs_show_the_stored_outcomes():
    page = PAGE.read_text(encoding="utf-8")
    assert page == with_tables(page, RECORD)
    assert all(f"`{name}`" in page for name in RECORD.outcomes)


@same_version
def test_every_type_has_an_outcome():
    assert sorted(RECORD.outcomes) == CAUSAL_TYPES


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("minimax", "cache"),
        ("xlstm", "cache"),
        ("bart", "encoder-decoder"),
        ("bloom", "position_ids"),
        ("roberta", "positions from 0"),
    ],
)
def test_a_refusal_names_its_cause(model_type, cause, tmp_path):
    outcome = outcome_of(model_type, tmp_path)
    assert not outcome.startswith(PASSED) and cause in outcome


@same_version
def test_dropping_entries_under_a_bias_by_distance_is_as_in_a_stock_cache():
    config = tiny_config("inkling_text", 128)
    config.layer_types = ["hybrid"] * len(config.layer_types)
    model, passage = remembering(config), PASSAGES[1]
    engine, seen = engine_for(model), passage.prefix + passage.span + passage.filler
    held, kept = stock_cache(model, seen), [at for at in range(len(seen)) if at not in passage.place]
    for layer in held.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    dropped = reading_at(engine, 8).redacted(UserFunction("own", lambda request: request.drop_rows(request.span)))
    found = engine.prefill_with_logits(dropped, QUESTIONS)[1][1]
    torch.testing.assert_close(found, read_on(model, held, QUESTIONS[1], len(seen))[-1], atol=1e-3, rtol=0)


# One for each way of attending that the families in `families.json` leave out.
SAMPLE, MORE = ("gpt_oss", "opt"), ("gemma3n_text", "inkling2_text", "qwen4_exp_text")


@pytest.mark.slow
@same_version
@pytest.mark.parametrize("model_type", [*SAMPLE, *(pytest.param(one, marks=pytest.mark.exhaustive) for one in MORE)])
def test_a_type_that_passed_still_does(model_type, tmp_path):
    assert outcome_of(model_type, tmp_path) == RECORD.outcomes[model_type]
    assert RECORD.outcomes[model_type].startswith(PASSED)
