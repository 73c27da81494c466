"""Train the bundled hybrids: `python training/train.py OUT`, and `python training/train.py OUT --agent`.

The first trains two side by side, on the same chats.
`reference` always sees the span; `carrier` has it hidden from attention in half.
"""

import argparse
import math
import random
import time
from pathlib import Path

import agent_chats
import batches
import chats
import torch
from torch.nn.functional import cross_entropy
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

LEARNING_RATE = 2e-3
# Up to which share of the time, and how often each of `SHAPES` is drawn. Without the drills, the labels' tied
# embeddings can collapse into one while the model guesses among them, and it then never learns them.
STAGES = ((0.03, (0.8, 0.2, 0, 0)), (0.4, (0.08, 0.92, 0, 0)), (1, (0.01, 0.4, 0.48, 0.11)))


def new_model(tokenizer) -> Qwen3_5ForCausalLM:
    config = Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=8,
        layer_types=["linear_attention", "full_attention"] * 4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=4,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        max_position_embeddings=32768,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = Qwen3_5ForCausalLM(config)
    model.get_input_embeddings().weight.data.normal_(0, 0.08)
    for layer in model.model.layers[::2]:
        # Stock initialisation forgets within a few tokens. These heads remember for 30 to 3,000.
        layer.linear_attn.A_log.data.zero_()
        layer.linear_attn.dt_bias.data = torch.logspace(math.log10(3e-4), math.log10(3e-2), 4).expm1().log()
        layer.linear_attn.conv1d.weight.data.normal_(0, 0.3)
    return model


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz iteration, on a stack of matrices of one shape."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.mT if tall else x


class Trainer:
    """One model, with Muon on its matrices and AdamW on the rest, on a CUDA stream of its own."""

    def __init__(self, model: Qwen3_5ForCausalLM, model_inputs) -> None:
        self.model, self.model_inputs, self.cuda = model, model_inputs, model.device.type == "cuda"
        self.rate = torch.zeros((), device=model.device)
        self.matrices: dict[torch.Size, list[torch.Tensor]] = {}
        rest = []
        for name, weight in model.named_parameters():
            is_matrix = weight.ndim == 2 and min(weight.shape) >= 32 and "embed" not in name
            (self.matrices.setdefault(weight.shape, []) if is_matrix else rest).append(weight)
        self.momenta = {shape: torch.zeros_like(torch.stack(group)) for shape, group in self.matrices.items()}
        self.adam = torch.optim.AdamW(rest, self.rate, (0.9, 0.98), weight_decay=0, capturable=self.cuda)
        self.stream = torch.cuda.Stream() if self.cuda else None
        self.graphs: dict[torch.Size, tuple] = {}
        self.scores: dict[int, torch.Tensor] = {}

    def _step(self, *batch: torch.Tensor) -> torch.Tensor:
        """Returns the loss and the share of chats with every heavily weighted token right."""
        (ids, weights, *_), (positions, mask) = batch, self.model_inputs(batch)
        logits = self.model(
            input_ids=ids,
            position_ids=positions,
            attention_mask={"full_attention": mask, "linear_attention": None},
            use_cache=False,
        ).logits[:, :-1]
        weights = weights[:, 1:]
        losses = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        loss = (losses * weights.flatten()).sum() / weights.sum()
        self.model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.adam.step()
        with torch.no_grad():
            for shape, group in self.matrices.items():
                gradient = torch.stack([weight.grad for weight in group])
                momentum = self.momenta[shape].lerp_(gradient, 0.05)
                update = orthogonalise(gradient.lerp(momentum, 0.95)) * 0.2 * max(shape) ** 0.5
                torch._foreach_sub_(group, ((update + 0.05 * torch.stack(group)) * self.rate).unbind())
            wrong = (logits.argmax(-1) != ids[:, 1:]) & (weights > 1)
            return torch.stack([loss, 1 - wrong.any(1).float().mean()])

    def step(self, batch: list[torch.Tensor], rate: float) -> None:
        shape = batch[0].shape
        if not self.cuda:
            self.rate.fill_(rate)
            self.scores[shape[1]] = self._step(*batch)
            return
        with torch.cuda.stream(self.stream):
            self.rate.fill_(rate)
            if shape not in self.graphs:
                torch.cuda.synchronize()
                inputs, graph = [tensor.cuda() for tensor in batch], torch.cuda.CUDAGraph()
                for _ in range(2):
                    self._step(*inputs)
                with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.scores[shape[1]] = self._step(*inputs)
                self.graphs[shape] = graph, inputs
            graph, inputs = self.graphs[shape]
            for static, tensor in zip(inputs, batch, strict=True):
                static.copy_(tensor)
            graph.replay()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=220, help="the schedule runs on the clock")
    parser.add_argument("--agent", action="store_true")
    arguments = parser.parse_args()
    cuda = torch.cuda.is_available()
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(0)
    data, tokenizer = (
        (agent_chats, agent_chats.train_tokenizer()) if arguments.agent else (batches, chats.train_tokenizer())
    )
    inputs = {"agent": agent_chats.model_inputs} if arguments.agent else batches.MODEL_INPUTS
    loaders = {
        name: iter(
            torch.utils.data.DataLoader(
                data.Batches(tokenizer.backend_tokenizer, rows if cuda else 1, length),
                batch_size=None,
                num_workers=10 if cuda else 0,
            )
        )
        for name, (rows, length) in data.SHAPES.items()
    }
    trainers = {
        name: Trainer(new_model(tokenizer).to("cuda" if cuda else "cpu"), model_inputs)
        for name, model_inputs in inputs.items()
    }
    for loader in loaders.values():
        for trainer in trainers.values():
            trainer.step(next(loader), 0.0)
    rng, began, step = random.Random(0), time.monotonic(), 0
    while (progress := (time.monotonic() - began) / arguments.seconds) < 1:
        mix = next(mix for until, mix in STAGES if progress < until)
        batch = next(loaders[rng.choices(list(data.SHAPES), mix)[0]])
        for trainer in trainers.values():
            trainer.step(batch, LEARNING_RATE * min(1, (step + 1) / 100, (1.005 - progress) / 0.35))
        if step % 250 == 0:
            if cuda:
                torch.cuda.synchronize()
            for name, trainer in trainers.items():
                scores = {length: [round(x, 3) for x in pair.tolist()] for length, pair in trainer.scores.items()}
                print(f"{progress:4.0%} step {step} {name}: loss and accuracy by length {scores}", flush=True)
        step += 1
    if cuda:
        torch.cuda.synchronize()
    for name, trainer in trainers.items():
        trainer.model.save_pretrained(arguments.out / name)
        tokenizer.save_pretrained(arguments.out / name)
    print(f"trained {step} steps")


if __name__ == "__main__":
    main()
