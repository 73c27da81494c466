"""Whole commands on a CPU, start-up included: `python benchmarks/cpu.py`."""

import subprocess
import sys
import tempfile

import workload
from transformers import AutoModelForCausalLM

from vestige.auditing.rendering import ItemRenderer
from vestige.core.renderer import Renderer
from vestige.core.tokenizer import load_tokenizer
from vestige.reference import locate
from vestige.study.materials import gather
from vestige.study.study import make_study

STUDY = {
    "payloads": "code",
    "n": 40,
    "distances": 512,
    "arms": "mask,state-only,kv-only,unwritten,replay",
    "probes": "direct,indirect,rank,twin",
}
ARMS, LOOPED_ITEMS = 8, 4


def command_seconds(options: dict[str, object]) -> float:
    flags = [f"--{name}={value}" for name, value in options.items()]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "vestige", "audit", *flags, "--out", f"{scratch}/run"]
        return workload.timed(lambda: subprocess.run(command, check=True, capture_output=True))[0]


def plain_loop_seconds() -> float:
    """Generating and ranking alone, for a few items of one arm, scaled. Answers end at the model's stop token."""
    study = make_study(None, STUDY)
    renderer = ItemRenderer(Renderer(load_tokenizer(study)))
    model = AutoModelForCausalLM.from_pretrained(locate("reference"))
    direct, indirect = [], []
    for item in gather(study).items[:LOOPED_ITEMS]:
        one = renderer.render(item)
        context = one.passage.tokens + renderer.filler(item, STUDY["distances"])
        direct.append((context + one.question.tokens, [one.question.lead + ids for ids in one.question.candidates]))
        indirect.append((context + one.tokens_for(item.indirect), []))
    workload.plain_loop(model, indirect[:1])
    return workload.timed(lambda: workload.plain_loop(model, direct + indirect))[0] / LOOPED_ITEMS * STUDY["n"] * ARMS


def main() -> None:
    audit, plain = command_seconds(STUDY), plain_loop_seconds()
    print(f"{STUDY['n']} items, {ARMS} arms: {audit:.1f} s. Plain loop: {plain:.0f} s, {plain / audit:.1f} times that")
    print(f"bare audit: {command_seconds({}):.1f} s")


if __name__ == "__main__":
    main()
