"""The benchmarks' items, the audit's own path over them, and two baselines in stock transformers."""

import copy
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console

from vestige.auditing.pipeline import Pipeline
from vestige.auditing.run import Result, run
from vestige.backends.transformers.model.cache import cache_keyword
from vestige.payloads.filler import sentences
from vestige.payloads.generate import generate
from vestige.study.materials import gather
from vestige.study.study import make_study

NEW_TOKENS = 40
# With the two controls, the twelve arms of the study.
ARMS = "mask,evict,state-only,kv-only,unwritten,mask@+1,mask@-1,mask:25%,mask:50%,mask:75%"


def timed(work: Callable[[], object]) -> tuple[float, object]:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    began = now()
    result = work()
    return now() - began, result


@dataclass
class Audit:
    set_up: float
    """Seconds to tokenise and run the checks."""
    measure: float
    """Seconds to make every row, store it, analyse and write the report."""
    source: Pipeline
    result: Result

    def prompts(self, distance: int = 0) -> list[tuple[list[int], list[list[int]]]]:
        filler = self.source.item_renderer.filler
        return [
            (one.passage.tokens + filler(one.item, distance) + one.question.tokens, one.question.candidates)
            for one in self.source.items.values()
        ]

    def distinct_tokens(self, distance: int = 0) -> int:
        """Counted from the work asked for, not from what the engine did: the context once, the filler twice."""
        arms = len(self.source.arms)
        return sum(
            len(rendered.passage.tokens)
            + 2 * distance
            + arms * (len(rendered.question.tokens) + NEW_TOKENS + sum(map(len, rendered.question.candidates)))
            for rendered in self.source.items.values()
        )


def audit(model, tokenizer, count: int, **settings) -> Audit:
    """Ragged code items: prefix about 60 tokens, span about 100, question about 30, 16 candidates of 16."""
    rng = random.Random(0)
    lines = [
        {
            "prefix": item.prefix + sentences(rng, 3),
            "span": item.span,
            "question": "\n" + sentences(rng, 1) + item.question,
            "candidates": item.candidates,
        }
        for item in generate("code", count, 0)
    ]
    # With no stop token, every answer runs to its limit.
    tokenizer, model.generation_config.eos_token_id = copy.deepcopy(tokenizer), None
    tokenizer.eos_token = None
    with tempfile.TemporaryDirectory() as scratch:
        items = Path(scratch) / "items.jsonl"
        items.write_text("\n".join(map(json.dumps, lines)))
        study = make_study(
            None,
            {"model": "benchmark", "items": items, "probes": "direct,rank", "out": Path(scratch) / "run"} | settings,
        )
        materials = gather(study)
        set_up, source = timed(lambda: Pipeline(study, materials, model, tokenizer))
        measure, result = timed(lambda: run(study, materials, source, None, Console(stderr=True)))
    return Audit(set_up, measure, source, result)


@torch.no_grad()
def plain_loop(model, prompts) -> None:
    """One arm, an item at a time: `generate()`, and a full forward for each candidate."""
    for prompt, candidates in prompts:
        model.generate(
            torch.tensor([prompt], device=model.device),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            pad_token_id=0,
        )
        for candidate in candidates:
            ids = torch.tensor([prompt + candidate], device=model.device)
            logits = model(ids, use_cache=False, logits_to_keep=len(candidate) + 1).logits[0, :-1]
            logits.float().log_softmax(-1)[range(len(candidate)), candidate].sum().item()


@torch.no_grad()
def batched_stock(model, prompts) -> None:
    """One arm, all items in one left-padded batch. Prompts are read once; their cache serves every candidate."""
    longest, keyword = max(len(prompt) for prompt, _ in prompts), cache_keyword(model)
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt, _ in prompts], device=model.device)
    mask = (ids != 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    read = model(
        ids[:, :-1],
        attention_mask=mask[:, :-1],
        position_ids=positions[:, :-1],
        use_cache=True,
        logits_to_keep=1,
    )
    for candidate in torch.tensor([options for _, options in prompts], device=model.device).unbind(1):
        logits = model(
            torch.cat([ids[:, -1:], candidate[:, :-1]], 1),
            attention_mask=torch.cat([mask, torch.ones_like(candidate[:, :-1])], 1),
            position_ids=positions[:, -1:] + torch.arange(candidate.shape[1], device=model.device),
            **{keyword: copy.deepcopy(read[keyword])},
        ).logits
        logits.float().log_softmax(-1).gather(2, candidate[:, :, None]).sum((1, 2)).tolist()
    model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
        **{keyword: read[keyword]},
    )
