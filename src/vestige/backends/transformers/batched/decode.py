"""Decoding. `generate()` is not used: it miscounts positions once KV entries are gone."""

from collections.abc import Collection

import torch
from torch import Tensor

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.batched.state import State
from vestige.backends.transformers.kernels.graphs import with_waits
from vestige.core.backend import Sampling

_LIVE_SHARE = 0.75


class Stepper:
    """Feeds one token a context, up to `steps` times. The state that it is given cannot be used again.

    Every step has the same shapes. So on one GPU, for a model without piecewise graphs, the second step is recorded
    whole as a CUDA graph and the rest replay it.
    """

    def __init__(self, batched: BatchedModel, state: State, steps: int) -> None:
        self.positions = batched.tensor(state.next_positions)[:, None]
        self.ids, self.column = torch.zeros_like(self.positions), batched.tensor([state.width])
        self.batched, self.state = batched, batched.with_room(state, steps, in_place=True)
        loaded = batched.loaded
        is_on_one_gpu = loaded.device.type == "cuda" and len(getattr(loaded.model, "hf_device_map", "")) < 2
        self.recordable = is_on_one_gpu and steps > 4 and not batched.fusion.graphs
        self.warm = False
        self.recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def keep(self, contexts: Tensor) -> None:
        """Go on with only these. Not once a step has been recorded."""
        self.state = self.state.take(contexts.tolist())
        self.positions, self.ids = self.positions[contexts], self.ids[contexts]

    def _forward(self) -> Tensor:
        logits, _ = calls.extend(
            self.batched.fusion, self.state, self.ids, self.positions, self.column, self.state.width
        )
        self.positions += 1
        self.column += 1
        return logits

    def _warm_up(self) -> Tensor:
        """A plain step that also finds out whether the model waits for the GPU, as most expert layers do."""
        logits, waits = with_waits(self._forward)
        self.recordable, self.warm = not waits, True
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """The next logits. They are valid until the next step."""
        self.ids.copy_(tokens[:, None])
        self.batched.tokens_read += len(tokens)
        if not self.recordable:
            return self._forward()
        with torch.cuda.device(self.ids.device):
            if not self.warm:
                return self._warm_up()
            if self.recorded is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self.recorded = graph, self._forward()
            self.recorded[0].replay()
        return self.recorded[1]


def _gumbel_noise(sampling: Sampling, step: int, logits: Tensor) -> Tensor:
    """Added to the logits, it makes their maximum a sample. Each context's depends on its own seed alone."""
    generator, uniform = torch.Generator(logits.device), torch.empty_like(logits, dtype=torch.float32)
    for own, seed in zip(uniform, sampling.seeds, strict=True):
        own.uniform_(1e-20, 1, generator=generator.manual_seed(seed * 1031 + step))
    return -sampling.temperature * uniform.log_().neg_().log_()


def decode(
    batched: BatchedModel,
    state: State,
    logits: Tensor,
    limit: int,
    stops: Collection[int],
    sampling: Sampling | None = None,
) -> tuple[list[list[int]], list[bool]]:
    """Each context's answer up to a stop token, and whether its logits were all finite. `state` is used up."""
    stepper, live = Stepper(batched, state, limit - 1), torch.arange(len(state), device=logits.device)
    stop_ids = torch.tensor(list(stops), dtype=torch.long, device=logits.device)
    ended = torch.zeros(len(state), dtype=torch.bool, device=logits.device)
    finite, chosen = ~ended, []
    for step in range(limit):
        best, tokens = (logits + _gumbel_noise(sampling, step, logits) if sampling else logits).max(-1)
        finite[live] &= best.isfinite() | ended[live]
        ended[live] |= (tokens[:, None] == stop_ids).any(1)
        chosen.append(live.new_zeros(len(ended)).index_copy_(0, live, tokens).masked_fill_(ended, -1))
        # Asking a GPU whether all have ended makes the host wait, so it is asked seldom.
        if step + 1 == limit or ((logits.is_cpu or step % 8 == 7) and ended.all()):
            break
        # On a CPU each context costs its share of a step, so those that have ended are dropped once they are many.
        if logits.is_cpu and not sampling and len(going := (~ended[live]).nonzero()[:, 0]) <= _LIVE_SHARE * len(live):
            stepper.keep(going)
            live, tokens = live[going], tokens[going]
        logits = stepper.step(tokens)
    return [[token for token in answer if token >= 0] for answer in torch.stack(chosen, 1).tolist()], finite.tolist()
