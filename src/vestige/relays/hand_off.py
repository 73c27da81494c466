"""Calls a relay as a redaction is called, and takes in all that reaches the receiver beside the cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from vestige.core.arm import Arm
from vestige.core.backend import Contexts, Prefill
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.core.state import Trace
from vestige.engine.prefill import EnginePrefill
from vestige.engine.reachable import Walk, is_scalar
from vestige.engine.redaction import LiveCache
from vestige.engine.request import Request
from vestige.engine.runner import Runner
from vestige.engine.storage import has_memory, remainder, whole_storage
from vestige.relays.calls import Call, Recorder

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_REPLACEABLE = ("receiver", "saved")
"""What a relay puts in place of these is attached to `request` as much as a new attribute is."""


@dataclass(frozen=True)
class RelayTrace(Trace):
    fed: list[Call] = field(default_factory=list)
    cache: int = 0
    """The `id` of the cache that was handed over."""
    handed_bytes: int = 0


def _modules(model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    return model.named_modules(prefix="receiver") if isinstance(model, torch.nn.Module) else iter(())


def _attachments(model: Any) -> dict[str, object]:
    """What can be hung on a model: attributes, buffers, parameters, modules and hooks."""
    found: dict[str, object] = {}
    for path, module in _modules(model):
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        own |= {**module._buffers, **module._parameters, **module._modules}
        own |= {f"hooks[{index}]": hook for index, hook in enumerate(hooks)}
        found |= {f"{path}.{name}": value for name, value in own.items()}
    return found


def _version(value: object) -> object:
    """Changes with a tensor's edits in place, but for those through `.data`."""
    return (value.data_ptr(), value.is_inference() or value._version) if has_memory(value) else None


def _contents(attachments: dict[str, object], skip: list[object]) -> dict[str, object]:
    """Changes with an edit at any depth, such as in the model's config. No tensor's memory is read."""
    walk = Walk(skip)
    return {
        name: _version(value) or [(found.content, _version(found.value)) for found in walk.of(name, value)]
        for name, value in attachments.items()
        if not is_scalar(value)
    }


def _is_other_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not isinstance(value, torch.Tensor)


def _bytes_in(root: object, skip: list[object]) -> int:
    """An array of zeros stands for state that is not sent."""
    sizes = {}
    for found in Walk(skip, _is_other_array).of("", root):
        value: Any = found.value
        if has_memory(value):
            storage = whole_storage(value)
            sizes[storage.data_ptr()] = len(storage) * bool(storage.any())
        elif _is_other_array(value):
            sizes[id(value)] = value.nbytes * bool(value.any())
        elif isinstance(value, bytes | bytearray):
            sizes[id(value)] = len(value)
    return sum(sizes.values())


class Relay:
    """A hand-off from `sender` to `receiver`, which may be the same."""

    def __init__(self, function: UserFunction, sender: Runner, receiver: Runner) -> None:
        self.function, self.sender, self.receiver = replace(function, role="relay"), sender, receiver
        self.engines = list(dict.fromkeys([sender.engine, receiver.engine]))
        self.attached: set[str] = set()
        """What the relay has ever put or changed on the receiving model."""
        self.tokens_by_checksum: dict[int, int] = {}
        """The embeddings that were met so far. A relay may embed its prompt only once."""
        self.arm = Arm(function.name, "a relay", self._handed_over, has_own_state=True)

    def _handed_over(self, prefill: Prefill) -> Contexts:
        assert isinstance(prefill, EnginePrefill)
        return prefill.redacted(self.function, partial(_HandOff, relay=self))


@dataclass(kw_only=True)
class _HandOff(LiveCache):
    relay: Relay

    @property
    def _not_state(self) -> list[object]:
        receiver = self.relay.receiver.engine
        return [*super()._not_state, receiver, receiver.model]

    def _request(self, tokens: list[int], passage: Passage, saved: Any = None) -> Request:
        self._last_request = request = super()._request(tokens, passage, saved)
        request.receiver = self.relay.receiver.engine.model
        self._given = dict(vars(request))
        return request

    def _on_the_request(self) -> dict[str, object]:
        return {
            f"request.{name}": value
            for name, value in vars(self._last_request).items()
            if name not in self._given or (name in _REPLACEABLE and value is not self._given[name])
        }

    def _call(self, function: Any, request: Request) -> Any:
        with self._recorder.recording():
            return super()._call(function, request)

    @torch.no_grad()
    def redact(self, passage: Passage, held: int) -> Contexts:
        relay, model = self.relay, self.relay.receiver.engine.model
        self._recorder = Recorder(relay.engines, relay.tokens_by_checksum)
        skip, before = self._not_state + [module for _, module in _modules(model)], _attachments(model)
        held_before = _contents(before, skip)
        left = super().redact(passage, held)

        after = _attachments(model)
        held_after = _contents(after, skip)
        relay.attached.update(
            name
            for name, value in after.items()
            if name not in before or before[name] is not value or held_before.get(name) != held_after.get(name)
        )
        beside = self._on_the_request() | {name: after.get(name) for name in sorted(relay.attached)}
        trace, fed = self.runner.trace_of(left, 0), self._recorder.calls(passage.tokens)
        trace = replace(
            trace,
            remainder=trace.remainder.beside(remainder(SimpleNamespace(**beside), (), skip), "handed"),
            calls=[call.tokens for call in fed],
        )
        size = _bytes_in([self.cache, beside], skip)
        return self.runner.with_trace(left, RelayTrace(**vars(trace), fed=fed, cache=id(self.cache), handed_bytes=size))
