"""Single steps and greedy decoding. `generate()` is not used: it miscounts positions once rows are gone."""

import warnings
from collections.abc import Collection

import torch
from torch import Tensor

from vestige.engine import calls
from vestige.engine.reader import Reader
from vestige.engine.state import State


class Stepper:
    """Feeds one token a context, up to `steps` times. Spoils the state that it is given.

    Every step has the same shapes, so on one GPU the second is recorded as a CUDA graph and the rest replay it.
    """

    def __init__(self, reader: Reader, state: State, steps: int) -> None:
        self.reader, self.state = reader, reader.with_room(state, steps)
        self.positions = reader.tensor(state.next_positions)[:, None]
        self.ids, self.column = torch.zeros_like(self.positions), reader.tensor([state.width])
        host = reader.host
        self.recordable = host.device.type == "cuda" and steps > 4 and len(getattr(host.model, "hf_device_map", "")) < 2
        self.warm = False
        self.recorded: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def _forward(self) -> Tensor:
        logits, _ = calls.extend(self.reader.host, self.state, self.ids, self.positions, self.column, self.state.width)
        self.positions += 1
        self.column += 1
        return logits

    def _warm_up(self) -> Tensor:
        """A plain step that also finds out whether the model waits for the GPU, as most expert layers do."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                logits = self._forward()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.recordable = not any("called a synchronizing" in str(warning.message) for warning in caught)
        self.warm = True
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """The next logits. They are valid until the next step."""
        self.ids.copy_(tokens[:, None])
        self.reader.tokens_read += len(tokens)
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


def greedy(
    reader: Reader, state: State, logits: Tensor, limit: int, stops: Collection[int]
) -> tuple[list[list[int]], list[bool]]:
    """Each context's answer up to a stop token, and whether its logits were all finite. Spoils `state`."""
    stepper = Stepper(reader, state, limit - 1)
    stop_ids = torch.tensor(list(stops), dtype=torch.long, device=logits.device)
    ended = torch.zeros(len(state), dtype=torch.bool, device=logits.device)
    finite, chosen = ~ended, []
    for step in range(limit):
        best, tokens = logits.max(-1)
        finite &= best.isfinite() | ended
        ended |= (tokens[:, None] == stop_ids).any(1)
        chosen.append(tokens.masked_fill(ended, -1))
        # Asking a GPU whether all have ended makes the host wait, so it is asked seldom.
        if step + 1 == limit or ((logits.is_cpu or step % 8 == 7) and ended.all()):
            break
        logits = stepper.step(tokens)
    return [[token for token in row if token >= 0] for row in torch.stack(chosen, 1).tolist()], finite.tolist()
