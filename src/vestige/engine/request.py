"""What a user's redaction is given."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress, count
from typing import Any

import torch

from vestige.engine.protocol import Cache, Engine
from vestige.errors import OneSpanError, VestigeError

_NOT_IN_INPUT = -1


def token_list(ids: Any) -> list[int]:
    """From a list, or from an array of any library, with or without a batch dimension."""
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(listed, int):
        return [listed]
    if isinstance(listed, str | bytes):
        raise TypeError("expected token ids, not text")
    return [token for one in listed for token in token_list(one)]


class Request:
    """One context to redact. `model`, `cache` and `input_ids` are the engine's own. The helpers act on `cache`."""

    def __init__(
        self,
        engine: Engine,
        cache: Cache,
        input_ids: list[int],
        spans: Sequence[range],
        saved: Any = None,
        tokenizer: Any = None,
        *,
        can_hide: bool = False,
    ) -> None:
        self.model, self.tokenizer, self.input_ids = engine.model, tokenizer, engine.editor.token_array(input_ids)
        self.receiver = engine.model
        """For a relay, the model that the cache is handed to."""
        self.spans = list(spans)
        """The ranges of `input_ids` to remove, in order."""
        self.saved = saved
        """What `prepare` returned."""
        self.replacement: Any = None
        """Set this to the token ids that were prefilled in a span's place, or to a list of those for each span."""
        self.attention_layers = tuple(engine.info.windows)
        self.linear_layers = tuple(dict.fromkeys(slot.layer for slot in engine.blank if slot.is_linear))
        self._engine, self._editor, self._cache, self._can_hide = engine, engine.editor, cache, can_hide
        self._tokens, self._span_count = input_ids, len(self.spans)
        self._position, self._is_pinned = len(input_ids), False
        self._indices: dict[int, list[int]] = {}
        """For each layer that a helper has touched, the index into `input_ids` of each KV entry."""
        self._hidden: dict[int, list[bool]] = {}

    @property
    def span(self) -> range:
        """The one range of `input_ids` to remove. Using it declares that the redaction takes one span."""
        if len(self.spans) > 1:
            raise OneSpanError(f"this item has {len(self.spans)} spans: use request.spans, not request.span")
        return self.spans[0]

    @span.setter
    def span(self, span: range) -> None:
        self.spans = [span]

    @property
    def next_position(self) -> int:
        """The position of the next token. Under mlx-lm it is the cache's own `offset` until it is set."""
        counted = None if self._is_pinned else self._engine.position_of(self.cache)
        return self._position if counted is None else counted

    @next_position.setter
    def next_position(self, position: int) -> None:
        self._position, self._is_pinned = position, True

    @property
    def cache(self) -> Cache:
        """This context's own cache, of batch 1. `prepare` sees it before it reads the span."""
        return self._cache

    @cache.setter
    def cache(self, cache: Cache) -> None:
        if cache is not self._cache:
            # A copy of a cache with hidden entries must keep them hidden.
            held = {}
            with suppress(Exception):  # What is no cache is refused once the redaction returns.
                held = {layer: self._editor.entry_count(cache, layer) for layer in self._indices}
            self._hidden = {layer: mask for layer, mask in self._hidden.items() if len(mask) == held.get(layer)}
            self._indices = {layer: known for layer, known in self._indices.items() if len(known) == held.get(layer)}
        self._cache = cache

    def make_cache(self) -> Cache:
        """An empty cache, with the audit's options."""
        return self._engine.empty()

    def kv(self, layer: int) -> tuple[Any, Any]:
        """The layer's keys and values, each [1, heads, entries, size], oldest first."""
        if layer not in self.attention_layers:
            raise VestigeError(
                f"layer {layer} holds no KV entries. The attention layers: {list(self.attention_layers)}"
            )
        return self._editor.kv(self.cache, layer)

    def set_kv(self, layer: int, keys: Any, values: Any) -> None:
        """Replace the layer's KV entries. `next_position` stays."""
        self.kv(layer)
        self.next_position = self.next_position
        self._cache = self._editor.set_kv(self.cache, layer, keys, values, self.next_position)

    def linear_state(self, layer: int) -> dict[str, Any]:
        """The layer's live `conv` and `recurrent` state (and `conv1`, ... if it has more), to change in place."""
        if layer not in self.linear_layers:
            raise VestigeError(f"layer {layer} holds no linear state. These do: {list(self.linear_layers)}")
        own = self._editor.linear_state(self.cache, layer)
        return {f"{slot.kind}{slot.part or ''}": state for slot, state in own.items()}

    def hide_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Keep the question from attending to these tokens. Their KV entries stay in the cache."""
        if not self._can_hide:
            raise VestigeError("this backend cannot hide KV entries: use `drop_rows`, or a cache with its own mask")
        wanted = set(token_list(tokens))
        for layer in self.attention_layers if layers is None else layers:
            chosen = self._entries_of(layer, wanted)
            self._hidden[layer] = list(map(operator.or_, chosen, self._hidden.get(layer, chosen)))

    def drop_rows(self, tokens: Iterable[int], layers: Iterable[int] | None = None) -> None:
        """Remove the KV entries of these indices or ranges, into fresh storage. Positions keep their gap."""
        unwanted = set(token_list(tokens))
        if self._engine.info.has_unsplit_kv:
            if layers is not None:
                raise VestigeError("this engine's state cannot be split by layer, so `drop_rows` takes no `layers`")
            for start in sorted((index for index in unwanted if index - 1 not in unwanted), reverse=True):
                stop = next(index for index in count(start) if index not in unwanted)
                self._editor.drop_positions(self.cache, range(start, stop))
            return
        self.next_position = self.next_position
        for layer in self.attention_layers if layers is None else layers:
            gone = self._entries_of(layer, unwanted)
            if self._engine.info.windows[layer] and self._can_hide:
                # Closing the gap would pull older entries back into the window, so they are blanked and hidden.
                mask = torch.tensor(gone, dtype=torch.bool)[:, None]
                self.set_kv(layer, *(tensor.masked_fill(mask.to(tensor.device), 0) for tensor in self.kv(layer)))
                self.hide_rows(unwanted, [layer])
                continue
            kept = [not is_gone for is_gone in gone]
            self._cache = self._editor.keep_entries(self.cache, layer, kept, self.next_position)
            self._indices[layer] = list(compress(self._indices[layer], kept))
            if layer in self._hidden:
                self._hidden[layer] = list(compress(self._hidden[layer], kept))

    def read(self, ids: Any) -> None:
        """Prefill more tokens from `next_position`, and move that on. For a redaction that replays."""
        if self._has_hidden_entries:
            raise VestigeError(
                "read() would attend to the entries that hide_rows masked: call read() first, or use drop_rows"
            )
        if not (tokens := token_list(ids)):
            return
        followed, position = {}, self._checked_position()
        for layer in self.attention_layers:
            with suppress(VestigeError):  # Only a later `drop_rows` needs to know.
                held = self._known_indices(layer)
                followed[layer] = self._editor.in_window(self.cache, layer, held + self._align(tokens, held))
        self._engine.extend(self.cache, tokens, position if self._gives_position else None)
        self._indices, self._hidden, self._position = followed, {}, position + len(tokens)

    @property
    def _gives_position(self) -> bool:
        return self._is_pinned or self._engine.position_of(self.cache) is None

    @property
    def _has_hidden_entries(self) -> bool:
        return any(map(any, self._hidden.values()))

    def _known_indices(self, layer: int) -> list[int]:
        """Raises if the layer's entries were changed in a way that cannot be followed."""
        count = self._editor.entry_count(self.cache, layer)
        known = self._indices.get(layer, self._editor.in_window(self.cache, layer, range(len(self._tokens))))
        # A checkpoint, or a cache that was cut back, ends at `next_position`.
        restored = self._editor.in_window(self.cache, layer, range(self.next_position))
        rewound = self.next_position < len(self._tokens) and layer not in self._indices
        for indices in (restored, known) if rewound else (known, restored):
            if len(indices) == count:
                return indices
        raise VestigeError(
            f"layer {layer} has {count} KV entries, expected {len(known)}: "
            "call `drop_rows` and `hide_rows` before you edit the cache directly"
        )

    def _entries_of(self, layer: int, tokens: set[int]) -> list[bool]:
        """Which of the layer's KV entries stand for these indices of `input_ids`."""
        self.kv(layer)
        self._indices[layer] = self._known_indices(layer)
        return [index in tokens for index in self._indices[layer]]

    def _align(self, tokens: list[int], held: list[int]) -> list[int]:
        """The indices into `input_ids` that `tokens` stand for, when they are read after the entries `held`."""
        start = max(held, default=-1) + 1
        onward = range(start, len(self._tokens))
        kept = [index for index in onward if not any(index in span for span in self.spans)]
        for indices in (kept[: len(tokens)], list(onward[: len(tokens)])):
            if [self._tokens[index] for index in indices] == tokens:
                return indices
        # Otherwise kept text stands at the two ends, and a placeholder between them.
        span = self.spans[0]
        before = [index for index in kept if index < span.start]
        after = kept[len(before) :]
        if [self._tokens[index] for index in before] != tokens[: len(before)] or start >= span.stop:
            return [_NOT_IN_INPUT] * len(tokens)
        if [self._tokens[index] for index in after] != tokens[max(len(before), len(tokens) - len(after)) :]:
            after = []
        return [*before, *[span.start] * (len(tokens) - len(before) - len(after)), *after]

    def _declared(self) -> list[list[int]] | None:
        given = self.replacement
        if given is None:
            return None
        try:
            is_nested = isinstance(given, list | tuple) and len(given) == self._span_count
            if is_nested and all(hasattr(one, "__len__") and getattr(one, "ndim", 1) for one in given):
                return list(map(token_list, given))
            return [token_list(given)] * self._span_count
        except TypeError as error:
            raise VestigeError(f"replacement must be token ids, not {given!r:.60}") from error

    def _checked_position(self) -> int:
        try:
            position = operator.index(self.next_position)
        except TypeError:
            position = -1
        if not 0 <= position < 2**39:
            raise VestigeError(f"next_position is {self.next_position!r}, not a whole number from 0 up")
        return position
