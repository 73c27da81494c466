"""`Context`: a model's context from which any span can be erased exactly."""

import math
import operator
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args
from uuid import UUID, uuid4

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vestige.engine.cache import Cache
from vestige.engine.host import Host
from vestige.erase import saved
from vestige.erase.log import Piece, Replies, Sampling, cut_out, starts
from vestige.erase.replay import Replayer
from vestige.erase.tape import Tape
from vestige.erase.turns import Turns
from vestige.errors import VestigeError, unknown
from vestige.files import digest
from vestige.items.prompts import Prompter

Content = str | Sequence[int] | Tensor


@dataclass(frozen=True)
class Handle:
    """Names what one call appended, wherever later edits move it. It holds no text, and outlives `save`."""

    _key: UUID
    _context: "Context" = field(compare=False, repr=False)

    @property
    def span(self) -> range:
        """Its token indices now."""
        return self._context._locate(self)

    @property
    def text(self) -> str:
        """Its text now. For a reply, only what the model wrote."""
        return self._context._text_of(self)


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
        if checkpoint_bytes < 0 or checkpoint_interval < 1:
            raise VestigeError("checkpoint_bytes must be at least 0, and checkpoint_interval at least 1")
        self._tokenizer = tokenizer
        with torch.inference_mode(False):
            self._host = Host(model)
            self._tape = Tape(self._host, checkpoint_bytes, checkpoint_device)
        self._replayer = Replayer(self._tape, checkpoint_interval, self._host.stop_tokens(tokenizer))

    def __len__(self) -> int:
        return starts(self._pieces)[-1]

    @property
    def ids(self) -> list[int]:
        return [token for piece in self._pieces for token in piece.tokens.tolist()]

    @property
    def text(self) -> str:
        return str(self._prompter.tokenizer.decode(self.ids))

    @property
    def handles(self) -> list[Handle]:
        """All that is held, in order."""
        return [Handle(key, self) for key in dict.fromkeys(piece.key for piece in self._pieces) if key]

    @property
    def logits(self) -> Tensor:
        """A copy of the next token's logits, [vocabulary]."""
        self._replayer.catch_up()
        if not self._tape.position:
            raise VestigeError("the context is empty")
        return self._tape.logits.clone()

    @property
    def cache(self) -> Cache:
        """The live transformers cache. The next change overwrites its tensors: `copy.deepcopy` it to keep it."""
        self._replayer.catch_up()
        return self._tape.cache

    @property
    def checkpoints(self) -> list[int]:
        """The positions from which an erase can begin reading."""
        self._replayer.catch_up()
        return [kept.position for kept in self._tape.checkpoints]

    def append(self, content: Content, *, private: bool = False, role: str | None = None) -> Handle:
        """Read text or token ids; with a `role`, text as one chat turn. `private` makes erasing it quick."""
        tokens, key = self._encode(content, role), uuid4()
        opening = []
        if not self._pieces and isinstance(content, str):
            opening = self._turns.opening(role) if role else self._prompter.start
        self._extend([Piece(self._encode(opening), None), Piece(tokens, key, private, role)])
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
        """Let the model go on, up to a stop token; after a chat turn, as the assistant. Greedy at temperature 0."""
        if max_new_tokens < 1 or not 0 <= temperature < math.inf or not 0 < top_p <= 1:
            raise VestigeError(
                "max_new_tokens must be at least 1, temperature at least 0, and top_p in (0, 1]"
            )
        if not len(self):
            raise VestigeError("the context is empty")
        seed = secrets.randbits(63) if seed is None and temperature else seed or 0
        key, role = uuid4(), "assistant" if self._pieces[-1].role else None
        sampling = Sampling(max_new_tokens, temperature, top_p, seed)
        pieces = [Piece(self._encode([]), key, private and not role, role, sampling, pending=True)]
        if role:
            start, end = map(self._turns.framing, (self._turns.reply_start, self._turns.frames[role][1]))
            pieces = [
                Piece(self._encode(start), key, private, role),
                *pieces,
                Piece(self._encode(end), key, role=role),
            ]
        self._extend(pieces)
        return Handle(key, self)

    def score(self, content: Content) -> float:
        """The summed log-probability of `content` as what comes next. The context is left as it was."""
        tokens, first = self._encode(content).tolist(), self.logits[None]
        self._require_room(len(tokens))
        with torch.inference_mode(False):
            logits = torch.cat([first, self._tape.peek(tokens[:-1])]) if len(tokens) > 1 else first
        return float(logits.float().log_softmax(-1)[range(len(tokens)), tokens].sum())

    def erase(
        self, *targets: Handle | range | Iterable[Handle | range], replies: Replies = "drop"
    ) -> Receipt:
        """Erase handles or ranges of token indices, with one replay.

        What the model generated later may repeat them: it is dropped, unless `replies` says to regenerate or
        keep it. If this fails part-way the span is still erased, and the next use finishes the replay.
        """
        listed = [
            one
            for target in targets
            for one in (target if isinstance(target, list | tuple | set) else [target])
        ]
        return self._edit([self._locate(target) for target in listed], replies, None)

    def replace(self, target: Handle | range, content: Content, *, replies: Replies = "drop") -> Receipt:
        """Erase `target` and put `content` in its place. A handle goes on to name the new content."""
        span = self._locate(target)
        if not span:
            raise VestigeError("there is nothing to replace: the target holds no tokens")
        owner = self._pieces[int(np.searchsorted(starts(self._pieces), span.start, "right")) - 1]
        tokens = self._encode(
            content, owner.role if isinstance(target, Handle) and isinstance(content, str) else None
        )
        self._require_room(len(tokens) - len(span))
        return self._edit([span], replies, Piece(tokens, owner.key, owner.private, owner.role))

    def save(self, path: str | Path) -> None:
        """Write the context to one file, atomically. The file holds its text: a later erase does not reach it."""
        self._replayer.catch_up()
        with torch.inference_mode(False):
            saved.save(self._replayer, self._vocabulary(), Path(path))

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
        with torch.inference_mode(False):
            header, stored = saved.read(Path(path))
            limits = {"checkpoint_bytes": header.budget, "checkpoint_interval": header.interval}
            context = cls(model, tokenizer, **limits, checkpoint_device=checkpoint_device)
            try:
                saved.restore(context._replayer, context._vocabulary(), header, stored)
            except (VestigeError, KeyError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise VestigeError(f"{path}: {cause}") from error
        return context

    @cached_property
    def _prompter(self) -> Prompter:
        if self._tokenizer is None:
            raise VestigeError("this context has no tokenizer: give one, or use token ids")
        return Prompter(self._tokenizer)

    @cached_property
    def _turns(self) -> Turns:
        return Turns(self._prompter)

    @property
    def _pieces(self) -> list[Piece]:
        if any(piece.pending for piece in self._replayer.pieces):
            self._replayer.catch_up()
        return self._replayer.pieces

    def _vocabulary(self) -> str | None:
        return None if self._tokenizer is None else digest(self._tokenizer.get_vocab())

    def _encode(self, content: Content, role: str | None = None) -> NDArray[np.int64]:
        if isinstance(content, str):
            content = self._turns.turn(role, content) if role else self._prompter.plain(content)
        elif role:
            raise VestigeError("a chat turn takes text, not token ids")
        elif isinstance(content, Tensor):
            content = (content[0] if content.ndim == 2 and len(content) == 1 else content).tolist()
        try:
            tokens = [operator.index(token) for token in content]
        except TypeError as error:
            raise VestigeError("expected text, or one row of token ids") from error
        if not all(0 <= token < self._host.vocabulary for token in tokens):
            raise VestigeError(f"a token id is outside the model's vocabulary of {self._host.vocabulary}")
        return np.array(tokens, np.int64)

    def _require_room(self, tokens: int) -> None:
        if len(self) + tokens > (self._host.max_tokens or math.inf):
            raise VestigeError(
                f"{len(self) + tokens} tokens are more than the model's {self._host.max_tokens}"
            )

    def _extend(self, pieces: list[Piece]) -> None:
        self._require_room(sum(len(piece.tokens) for piece in pieces))
        self._replayer.extend([piece for piece in pieces if piece.key or len(piece.tokens)])

    def _locate(self, target: object) -> range:
        if isinstance(target, Handle):
            edges = starts(self._pieces)
            own = [index for index, piece in enumerate(self._pieces) if piece.key == target._key]
            if not own:
                raise VestigeError(
                    "the handle is not in this context: it was erased, or is another context's"
                )
            return range(edges[own[0]], edges[own[-1] + 1])
        if not isinstance(target, range):
            raise VestigeError(f"expected a handle or a range of token indices, not {type(target).__name__}")
        if target.step != 1 or not 0 <= target.start <= target.stop <= len(self):
            raise VestigeError(f"{target} is not a run of the context's {len(self)} tokens")
        return target

    def _text_of(self, handle: Handle) -> str:
        self._locate(handle)
        own = [piece for piece in self._pieces if piece.key == handle._key]
        shown = [piece for piece in own if piece.sampling] or own
        return str(
            self._prompter.tokenizer.decode([token for piece in shown for token in piece.tokens.tolist()])
        )

    def _edit(self, spans: list[range], replies: Replies, insert: Piece | None) -> Receipt:
        if replies not in get_args(Replies):
            raise VestigeError(unknown("choice for replies", replies, get_args(Replies)))
        if not spans:
            raise VestigeError("name at least one handle or range to erase")
        began, erased = time.perf_counter(), np.zeros(len(self), bool)
        for span in spans:
            erased[span.start : span.stop] = True
        touched: list[UUID] = []
        if erased.any():
            pieces, touched = cut_out(self._pieces, erased, replies, insert)
            self._replayer.rewrite(pieces, int(erased.argmax()))
        checkpoint = self._replayer.catch_up()
        if self._tape.logits.is_cuda:
            torch.cuda.synchronize(self._tape.logits.device)
        handles = tuple(Handle(key, self) for key in touched)
        return Receipt(
            tuple(spans), checkpoint, len(self) - checkpoint, replies, handles, time.perf_counter() - began
        )
