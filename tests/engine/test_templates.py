"""Probes reach the answer under real chat templates."""

import copy
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny import build, bundled_tokenizer

from vestige.auditing.pipeline import Pipeline
from vestige.backends.transformers.batched.runner import BatchedRunner
from vestige.core.renderer import Renderer
from vestige.study.materials import gather
from vestige.study.study import make_study


def with_template(name):
    if not (spec := find_spec("trl")):
        pytest.skip("real chat templates come with the trl package")
    tokenizer = copy.deepcopy(bundled_tokenizer())
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    return tokenizer


def questions_of(tokenizer):
    study = make_study(None, {"payloads": "label", "n": 1})
    pipeline = Pipeline(study, gather(study), build("llama", len(tokenizer)), tokenizer)
    (rendered,) = pipeline.items.values()
    return [tokenizer.decode(tokens) for tokens in (rendered.question.tokens, rendered.retained[0].tokens)]


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("deepseek_r1_distill", "<think>\n\n</think>\n\n"),
        ("olmo3_think", "assistant\n<think></think>"),
        ("glm5_3", "<|assistant|><think></think>"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("qwen3_8", "assistant\n<think>\n\n</think>\n\n"),
        ("lfm2_2_5", "<|im_start|>assistant\n"),
        ("llama3_2", "assistant<|end_header_id|>\n\n"),
    ],
)
def test_each_question_ends_where_the_answer_begins(name, ending):
    assert all(question.endswith(ending) for question in questions_of(with_template(name)))


def test_a_model_that_opens_its_reasoning_itself_has_it_closed(monkeypatch):
    monkeypatch.setattr(BatchedRunner, "write", lambda self, prompts: ["<think>\nOkay, so"])
    assert all(one.endswith("<think>\n\n</think>\n\n") for one in questions_of(with_template("deepseek_r1_distill_v2")))


@pytest.mark.parametrize(("name", "date"), [("gptoss", "2001-02-03"), ("llama3_2", "03 Feb 2001")])
def test_a_template_prints_the_runs_date(name, date):
    renderer = Renderer(with_template(name))
    renderer.template.today = datetime(2001, 2, 3)
    assert date in renderer.prompt("Hello").text
