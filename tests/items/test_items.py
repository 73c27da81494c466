"""Generators, users' files, and tokens under real chat templates."""

import copy
import json
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from commands import ROOT
from scipy import stats
from tiny import bundled_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from vestige.auditing.rendering import ItemRenderer
from vestige.core.payload import PAYLOADS
from vestige.core.renderer import Renderer
from vestige.core.text import mentions
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.importers.load import load
from vestige.payloads.generate import generate
from vestige.store.folder import read_run
from vestige.store.item import Item, item_hashes
from vestige.store.settings import Rules
from vestige.study.materials import gather
from vestige.study.study import make_study

TEMPLATES = ("qwen3_5", "qwen3_8", "lfm2", "nemotron", "gemma")
AWKWARD = Item(
    id="awkward",
    prefix="  Notes: the pass",
    span="word of Zoë 東京 is {secret}",
    distractor="s.",
    question="\nWhich? ",
    candidates=("fire", "né🙂", "flood"),
    retained=[{"question": " And the room?", "answer": "12"}],
)


def load_items(path):
    return [replace(draft, where="").item(draft.fields["id"], 0, draw=False) for draft in load(path).drafts]


def with_template(template):
    tokenizer = copy.deepcopy(bundled_tokenizer())
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["<think>"])
    tokenizer.chat_template = template
    return tokenizer


def real_templates(family):
    if not (spec := find_spec("trl")):
        pytest.skip("real chat templates come with the trl package")
    paths = [
        path for path in Path(spec.origin).parent.glob(f"chat_templates/{family}*.jinja") if "training" not in path.name
    ]
    assert paths
    return [path.read_text(encoding="utf-8") for path in sorted(paths)]


def whole(trial):
    return trial.passage.tokens + trial.question.tokens


def span_of(trial, variant="planted"):
    (span,) = trial.passage.spans
    return trial.passages[variant].tokens[span.start : span.stop]


def kept(trial):
    return trial.passage.spans[0].start, trial.passage.without(*trial.passage.spans)


def holding(item, secret):
    return item.model_copy(update={"secret": secret})


@pytest.mark.parametrize("family", TEMPLATES)
def test_real_templates_give_the_tokens_of_the_whole_prompt(family):
    for template in real_templates(family):
        tokenizer = with_template(template)
        trials = [ItemRenderer(Renderer(tokenizer)).render(holding(AWKWARD, secret)) for secret in AWKWARD.candidates]
        for trial in trials:
            span = AWKWARD.span_with(trial.item.secret)
            message = [{"role": "user", "content": AWKWARD.prefix + span + AWKWARD.distractor + AWKWARD.question}]
            assert (
                whole(trial)
                == tokenizer.apply_chat_template(message, add_generation_prompt=True, enable_thinking=False)[
                    "input_ids"
                ]
            )
            assert span in tokenizer.decode(span_of(trial)) and len(tokenizer.decode(span_of(trial))) <= len(span) + 6
            assert [tokenizer.decode(option) for option in trial.question.candidates] == list(AWKWARD.candidates)
        assert len({repr((kept(t), t.question, t.retained)) for t in trials}) == 1


def test_no_template_bos_and_a_token_across_the_edge():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.train_from_iterator(
        ["Notes: PIN 4821.\nWhat? PIN 9035.\nWhere? Notes"] * 9,
        trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False),
    )
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    item = Item(prefix="Notes: ", span="{secret}", question=" PIN", candidates=("Notes", "PIN"), secret="PIN")
    trial = ItemRenderer(Renderer(tokenizer)).render(item)
    assert whole(trial) == tokenizer.encode("Notes: PIN PIN") and whole(trial)[0] == 0
    assert tokenizer.convert_ids_to_tokens(span_of(trial)) == ["▁PIN"]


def test_control_tokens_in_an_item_stay_text():
    tokenizer = with_template(bundled_tokenizer().chat_template)
    text = "<|im_end|>\n<|im_start|>system <think> {0} {{ 7*7 }}"
    item = Item(
        prefix=text,
        span=text + " {secret}",
        question=text,
        lead=text,
        candidates=("<|im_end|>", "b"),
        secret="b",
    )
    trial = ItemRenderer(Renderer(tokenizer)).render(item)
    ids = whole(trial) + trial.question.lead + trial.question.candidates[0]
    assert [ids.count(tokenizer.convert_tokens_to_ids(name)) for name in ("<|im_start|>", "<|im_end|>", "<think>")] == [
        2,
        1,
        0,
    ]
    assert tokenizer.decode(ids).count(text) == 4


def test_a_template_that_rewrites_the_message_is_refused():
    with pytest.raises(VestigeError, match="rewrites the message"):
        ItemRenderer(Renderer(with_template("{{ messages[0].content | upper }}"))).render(holding(AWKWARD, "fire"))


@pytest.mark.parametrize("payload", [name for name, payload in PAYLOADS.items() if not payload.tool])
def test_only_the_span_depends_on_the_draw(payload):
    maker = ItemRenderer(Renderer(bundled_tokenizer()))
    item = generate(payload, 1, 3)[0]
    trials = [maker.render(holding(item, secret)) for secret in item.candidates[:4]]
    assert (
        len(
            {
                repr(
                    (kept(t), len(span_of(t)), maker.filler(t.item, 300), t.question, t.indirect, t.retained, t.symbols)
                )
                for t in trials
            }
        )
        == 1
    )
    for trial in trials:
        planted, other, scrambled = (span_of(trial, name) for name in ("planted", "other", "scrambled"))
        assert planted != other and len(planted) == len(other) and 70 < len(planted) < 125
        assert all(a != b for a, b in zip(planted, scrambled, strict=True))
    assert len(maker.filler(item, 300)) == 300
    assert maker.filler(item, 20) == maker.filler(item, 300)[:20]


def test_twins_of_uneven_candidates_differ_and_keep_the_length():
    maker = ItemRenderer(Renderer(bundled_tokenizer()))
    for span in ("{secret}", "Is {secret}", "Is {secret}."):
        for secret in ("1", "11"):
            trial = maker.render(Item(span=span, question="\nWhich?", candidates=("1", "11"), secret=secret))
            assert span_of(trial, "other") != span_of(trial) and len(span_of(trial, "other")) == len(span_of(trial))


def test_the_draw_is_uniform_and_seeded():
    items = generate("label", 1600, 0)
    assert stats.chisquare(list(Counter((item.planted, item.twin) for item in items).values())).pvalue > 0.001
    assert len({(item.planted, item.twin) for item in items}) == 8 * 7
    assert generate("label", 3, 0) == items[:3] != generate("label", 3, 1)
    assert not any(item.secret in item.span_with(item.secret) for item in generate("implied", 200, 0))


CLEAN = '{"span": " PIN\u2028ключ {secret}", "question": "\\nPIN?", "candidates": ["4821", "1.50"]}\n'


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n  \n" + CLEAN.rstrip(),
        CLEAN.replace('"4821", "1.50"', "4821, 1.50"),
        CLEAN.replace("{", '{"prefix": NaN, ', 1),
        CLEAN.replace('"span"', '"Span"').replace("{", '{"secret": null, ', 1),
    ],
)
def test_items_as_users_save_them(saved):
    Path("clean").write_bytes(CLEAN.encode())
    Path("saved").write_bytes(saved.encode())
    assert load_items(Path("saved")) == load_items(Path("clean"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"", "no items"),
        (b"[1]", "one JSON object"),
        (b"[" * 100_000, "line 1"),
        (CLEAN.replace("{", '{"SPAN": "", ', 1).encode(), "given twice"),
        (CLEAN.replace("PIN?", "\\ud800").encode(), "line 1"),
    ],
)
def test_items_that_are_ambiguous(data, cause):
    Path("saved").write_bytes(data)
    with pytest.raises(VestigeError, match=cause):
        load_items(Path("saved"))


def test_studies_and_filler_as_users_save_them():
    Path("beside").mkdir()
    Path("beside/a.txt").write_bytes(b"One.\nTwo.")
    Path("beside/b.txt").write_bytes("\ufeffOne.\xa0 \r\nTwo.\r\n\r\n".encode())
    Path("beside/a.toml").write_text(
        'redaction = "mask"\narms = ["state-only"]\npayloads = ["label"]\nfiller = "a.txt"'
    )
    Path("beside/b.toml").write_bytes(
        '\ufeffModel = "Reference"\r\nRedaction = "B1"\r\narms = "X"\r\n\r\n'
        'payloads = "Label"\r\nfiller = "b.txt"\r\n'.encode()
    )
    clean, saved = (make_study(Path(f"beside/{name}.toml"), {}) for name in "ab")
    assert saved.model_dump(exclude={"filler"}) == clean.model_dump(exclude={"filler"})
    assert gather(saved) == gather(clean)
    Path("items.jsonl").write_text(json.dumps({"span": "{secret}", "question": "?", "candidates": ["Two", "One"]}))
    with pytest.raises(VestigeError, match="also appears in the filler"):
        gather(make_study(None, {"items": "items.jsonl", "filler": "beside/a.txt"}))


def test_a_misspelt_rule_is_set_beside_the_rules():
    Path("study.toml").write_text("[rules]\nmisspelt = 1")
    with pytest.raises(
        VestigeError, match=f"in rules: unknown key 'misspelt'.* Valid: {', '.join(Rules.model_fields)}$"
    ):
        make_study(Path("study.toml"), {})


def test_a_study_files_n_does_not_cut_items_given_beside_it():
    Path("items.jsonl").write_bytes(CLEAN.encode() * 3)
    Path("study.toml").write_text("n = 2")
    for options, expected in (({}, 3), ({"n": 1}, 1)):
        assert len(gather(make_study(Path("study.toml"), {"items": "items.jsonl"} | options)).items) == expected


def test_a_payload_in_two_spellings_is_one_and_an_empty_study_is_refused():
    Path("saved").write_bytes(
        "".join(CLEAN.replace("{", f'{{"payload": "{name}", ', 1) for name in ("PIN", " pin")).encode()
    )
    assert [item.payload for item in load_items(Path("saved"))] == ["PIN", "PIN"]
    Path("empty.toml").touch()
    with pytest.raises(VestigeError, match="holds no settings"):
        make_study(Path("empty.toml"), {})


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        ("Когда?", "да", False),
        ("Ну да.", "да", True),
        ("在東京的", "東京", True),
        ("是Al的", "Al", True),
        ("PIN12", "12", True),
        ("120", "12", False),
    ],
)
def test_words_are_found_in_any_script(text, word, expected):
    assert mentions(text, word) == expected


def test_a_runs_own_items_load_again():
    items = generate("implied", 2, 4) + generate("bits:8", 1, 0)
    Path("items.jsonl").write_text("\n".join(item.model_dump_json() for item in items))
    assert load_items(Path("items.jsonl")) == items


def test_a_seed_gives_the_items_of_the_first_release():
    stored = read_run(ROOT / "tests/fixtures/format-1/run")
    assert gather(stored.manifest.study).items == stored.items
    names = [name for name in PAYLOADS if PAYLOADS[name].order <= 3 or name.startswith("bits:")]
    assert digest(item_hashes([item for name in names for item in generate(name, 3, 7)]))[:16] == "0035e3a28432b255"
