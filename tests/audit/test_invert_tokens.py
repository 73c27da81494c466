"""`invert` under a vocabulary that merges a code's characters."""

import json
from itertools import product

import pytest
from tiny import build, bundled_tokenizer
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from vestige import audit
from vestige.probes.secret_tokens import SecretTokens
from vestige.report.finding_texts import texts
from vestige.store.folder import read_manifest

pytestmark = pytest.mark.slow


def merging_tokenizer():
    own = bundled_tokenizer()
    described = json.loads(own.backend_tokenizer.to_str())
    vocabulary, merges = described["model"]["vocab"], described["model"]["merges"]
    for pair in product("ABCDEFGHJKLM", "NPQRSTUVWXYZ"):
        if "".join(pair) not in vocabulary:
            vocabulary["".join(pair)] = len(vocabulary)
            merges.append(list(pair))
    backend = Tokenizer.from_str(json.dumps(described))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=own.eos_token, chat_template=own.chat_template)


def inverted(forgets):
    tokenizer = merging_tokenizer()
    heads = {f"linear_{kind}_head_dim": 64 for kind in ("key", "value")}
    model = build("qwen3_5", len(tokenizer), **heads)
    for name, weight in model.named_parameters():
        if "A_log" in name:
            weight.data.fill_(4 if forgets else -5)
    settings = {"payloads": "code", "n": 1, "distances": 8, "max_new_tokens": 1, "invert_calls": 2 if forgets else 60}
    result = audit(model=model, tokenizer=tokenizer, probes="invert", progress=False, **settings)
    return result.summary, texts(result.summary, read_manifest(result.folder))["readable"]


def test_a_code_is_read_token_by_token(monkeypatch):
    monkeypatch.delattr("vestige.checks.inversion.Inverter.search")
    summary, text = inverted(forgets=False)
    found, never = (summary.cell("code", 8, arm).probes["invert"] for arm in ("evict", "deleted"))
    assert (found.hits, never.hits) == (1, 0) and never.characters.right < 6
    assert summary.findings.readable == "yes" and "16 of 16 characters right" in text


@pytest.mark.parametrize("fixed_end", ["", "-7"])
def test_a_short_guess_is_spelt_without_the_text_after_the_secret(fixed_end):
    tokenizer, alphabets = merging_tokenizer(), ["ABNP"] * 8 + list(fixed_end)
    example = "ANBPAABB" + fixed_end
    secret = SecretTokens.of(tokenizer, f"The code is {example} today, says Ada.", example, alphabets, 0)
    for guess in ("NNANBPPA", "AN", ""):
        tokens = tokenizer.encode(guess, add_special_tokens=False)
        assert secret.spelt(tokenizer, tuple(tokens), len(example)) == guess + fixed_end


def test_a_right_guess_is_spelt_whole_where_the_next_character_can_merge_with_it():
    tokenizer, example = merging_tokenizer(), "ANBPAABB"
    secret = SecretTokens.of(tokenizer, f"The code is {example}N today.", example, ["ABNP"] * 8, 0)
    for guess in ("NNANBPPAN", "NNANBPPA"):
        tokens = tokenizer.encode(guess, add_special_tokens=False)
        assert secret.spelt(tokenizer, tuple(tokens), len(example)) == "NNANBPPA"


def test_where_it_has_no_power_the_finding_is_unknown():
    summary, text = inverted(forgets=True)
    assert summary.findings.readable == "unknown" and "its misses mean nothing" in text
