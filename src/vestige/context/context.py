"""`Context`: a model's context from which any span can be erased exactly."""

import time
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args
from uuid import UUID, uuid4

import torch
from torch import Tensor

from vestige.backends.transformers.cache import Cache
from vestige.backends.transformers.model import LoadedModel
from vestige.context import saved
from vestige.context.checkpoints import CheckpointedCache, wipe
from vestige.context.compose import Composer, Content
from vestige.context.edit import Replies, cut_out
from vestige.context.replay import Replayer
from vestige.context.segments import Segment, as_tokens, opened, starts
from vestige.errors import VestigeError, unknown


class Handle:
    """Names what one call appended, wherever later edits move it. It holds no text, and outlives `save`."""

    def __init__(self, key: UUID, context: "Context") -> None:
        self._key, self._context = key, context

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Handle({self._key})"

    def __deepcopy__(self, memo: object) -> "Handle":
        """Itself: `dataclasses.asdict` of a receipt must not copy the context out of an erase's reach."""
        return self

    @property
    def span(self) -> range:
        """Its token indices now."""
        return self._context._locate(self)

    @property
    def text(self) -> str:
        """Its text now. For a generated reply, without the turn's framing."""
        segments = self._context._segments_of(self)
        return self._context._composer.decode([segment for segment in segments if segment.author != "template"])


@dataclass(frozen=True)
class Receipt:
    """What an erase did. It holds nothing that is derived from the erased text but its place and length."""

    erased: tuple[range, ...]
    """Token indices, as they were before."""
    checkpoint: int
    """The position that reading began again from; 0 is the start."""
    tokens_replayed: int
    replies: Replies
    replies_touched: tuple[Handle, ...]
    seconds: float


class Context:
    """Text that a model has read. Erasing leaves the state of a context that never held the span.

    Checkpoints are taken before each `private` span and every `checkpoint_interval` tokens. They take at most
    `checkpoint_bytes`, on `checkpoint_device` if one is given. Without a tokenizer, use token ids.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        checkpoint_bytes: int = 2**30,
        checkpoint_interval: int = 1024,
        checkpoint_device: torch.device | str | None = None,
    ) -> None:
        if checkpoint_bytes < 0 or not isinstance(checkpoint_interval, int) or checkpoint_interval < 1:
            raise VestigeError("checkpoint_bytes must be at least 0, and checkpoint_interval at least 1")
        try:
            torch.empty(1, device=checkpoint_device).cpu()
        except (RuntimeError, AssertionError) as error:
            raise VestigeError(f"cannot keep checkpoints on {checkpoint_device!r}: {error}") from error
        self._loaded = LoadedModel(model)
        self._composer = Composer(self._loaded, tokenizer)
        self._state = CheckpointedCache(self._loaded, int(checkpoint_bytes), checkpoint_device)
        self._replayer = Replayer(self._state, checkpoint_interval)

    def __len__(self) -> int:
        return starts(self._segments)[-1]

    @property
    def ids(self) -> list[int]:
        return [token for segment in self._segments for token in segment.tokens.tolist()]

    @property
    def text(self) -> str:
        return self._composer.decode(self._segments)

    @property
    def handles(self) -> list[Handle]:
        """All that is held, in order."""
        return [Handle(key, self) for key in dict.fromkeys(segment.key for segment in self._segments) if key]

    @property
    def logits(self) -> Tensor:
        """A copy of the next token's logits, [vocabulary]."""
        self._replayer.catch_up()
        if not self._state.position:
            raise VestigeError("the context is empty")
        return self._state.logits.clone()

    @property
    def cache(self) -> Cache:
        """The live transformers cache. The next change overwrites its tensors, so deep-copy it to keep it."""
        self._replayer.catch_up()
        return self._state.cache

    @property
    def checkpoints(self) -> list[int]:
        """The positions from which an erase can begin reading."""
        self._replayer.catch_up()
        return [kept.position for kept in self._state.checkpoints]

    def append(self, content: Content, *, private: bool = False, role: str | None = None) -> Handle:
        """Read text or token ids; with a `role`, text as one chat turn. `private` makes erasing it quick."""
        key = uuid4()
        segment = self._composer.given(content, key, private=private, role=role)
        segments = [segment] if self._segments else opened([segment])
        self._require_room(starts(segments)[-1])
        self._replayer.extend(segments)
        return Handle(key, self)

    def generate(
        self,
        max_new_tokens: int = 128,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        private: bool = False,
    ) -> Handle:
        """Let the model go on up to a stop token; after a chat turn, as the assistant. Greedy by default."""
        sampling = self._composer.sampling(max_new_tokens, temperature, top_p, seed)
        if not len(self):
            raise VestigeError("the context is empty")
        key = uuid4()
        segments = self._composer.reply(self._segments[-1], key, sampling, private=private)
        self._require_room(starts(segments)[-1] + 1)
        self._replayer.extend(segments)
        return Handle(key, self)

    def score(self, content: Content) -> float:
        """The summed log-probability of `content` as what comes next. The context is left as it was."""
        ids, first = self._composer.encode(content), self.logits[None]
        self._require_room(len(ids))
        logits = torch.cat([first, self._state.peek(ids[:-1])]) if len(ids) > 1 else first
        return float(logits.float().log_softmax(-1)[range(len(ids)), ids].sum())

    def erase(self, *targets: Handle | range | Iterable[Handle | range], replies: Replies = "drop") -> Receipt:
        """Erase handles or ranges of token indices, with one replay.

        What the model generated later may repeat them: it is dropped, unless `replies` says to regenerate or
        keep it. If the replay fails the span is still erased, and the next use finishes the replay.
        """
        listed: list[Handle | range] = []
        for target in targets:
            listed += target if isinstance(target, Iterable) and not isinstance(target, range) else [target]
        if not listed:
            raise VestigeError("name at least one handle or range to erase")
        return self._edit(listed, replies)

    def replace(self, target: Handle | range, content: Content, *, replies: Replies = "drop") -> Receipt:
        """Erase `target` and put `content` in its place. A handle goes on to name the new content."""
        span = self._locate(target)
        if isinstance(target, Handle):
            old = self._segments_of(target)[0]
            role = old.role if isinstance(content, str) else None
            new = self._composer.given(content, target._key, private=old.private, role=role)
            new = replace(new, role=old.role)
        elif span:
            old = self._segments[bisect_right(starts(self._segments), span.start) - 1]
            tokens = as_tokens(self._composer.encode(content))
            new = Segment(tokens, old.key or uuid4(), "caller", old.opening, old.private, old.role)
        else:
            raise VestigeError(f"there is nothing to replace: {span} holds no tokens")
        self._require_room(len(new.tokens) - len(span))
        return self._edit([target], replies, new)

    def save(self, path: str | Path) -> None:
        """Write one file, atomically. It holds the context's text, and a later erase does not reach it."""
        self._replayer.catch_up()
        saved.save(self._replayer, self._composer.vocabulary_digest(), Path(path))

    @classmethod
    def load(
        cls,
        path: str | Path,
        model: Any,
        tokenizer: Any = None,
        *,
        checkpoint_device: torch.device | str | None = None,
    ) -> "Context":
        """A saved context. One that another model or tokenizer wrote is refused."""
        header, stored = saved.read(Path(path))
        try:
            limits = {"checkpoint_bytes": header.budget, "checkpoint_interval": header.interval}
            context = cls(model, tokenizer, **limits, checkpoint_device=checkpoint_device)
            if cause := saved.mismatch(header, stored, context._loaded, context._composer.vocabulary_digest()):
                raise VestigeError(f"{path}: saved with {cause}")
            saved.restore(context._replayer, header, stored)
        finally:
            wipe(stored.values())
        return context

    @property
    def _segments(self) -> list[Segment]:
        # Token indices are not final until a reply that a failed erase left pending is written.
        if any(segment.pending for segment in self._replayer.segments):
            self._replayer.catch_up()
        return self._replayer.segments

    def _segments_of(self, handle: Handle) -> list[Segment]:
        own = [segment for segment in self._segments if segment.key == handle._key]
        if not own:
            raise VestigeError("the handle is not in this context: it was erased, or is another context's")
        return own

    def _locate(self, target: object) -> range:
        if isinstance(target, Handle):
            own = self._segments_of(target)
            start = starts(self._segments)[self._segments.index(own[0])]
            return range(start, start + starts(own)[-1])
        if not isinstance(target, range):
            raise VestigeError(f"expected a handle or a range of token indices, not {type(target).__name__}")
        if target.step != 1 or not 0 <= target.start <= target.stop <= len(self):
            raise VestigeError(f"{target} is not a run of the context's {len(self)} tokens")
        return target

    def _require_room(self, tokens: int) -> None:
        limit = self._loaded.max_tokens
        if limit and len(self) + tokens > limit:
            raise VestigeError(f"{len(self) + tokens} tokens are more than the model's {limit}")

    def _edit(self, targets: list[Handle | range], replies: Replies, insert: Segment | None = None) -> Receipt:
        if replies not in get_args(Replies):
            raise VestigeError(unknown("choice for replies", str(replies), get_args(Replies)))
        began, old = time.perf_counter(), self._segments
        spans = tuple(self._locate(target) for target in targets)
        keys = {target._key for target in targets if isinstance(target, Handle)}
        edit = cut_out(old, spans, keys, replies, insert)
        try:
            if edit:
                self._replayer.rewrite(edit.segments, edit.changed_from)
            checkpoint = self._replayer.catch_up()
            if self._state.logits.is_cuda:
                torch.cuda.synchronize(self._state.logits.device)
            touched = tuple(Handle(key, self) for key in (edit.touched if edit else ()))
            seconds = time.perf_counter() - began
            return Receipt(spans, checkpoint, len(self) - checkpoint, replies, touched, seconds)
        except BaseException as error:
            # Erasing the same range again would take the text that has moved into its place.
            if self._replayer.segments is not old:
                error.add_note("The span is erased: do not erase it again. The next use finishes the replay.")
            raise
