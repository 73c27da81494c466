"""`Context`: a model's context from which any span can be erased exactly."""

import re
import time
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, get_args
from uuid import UUID, uuid4

import torch
from torch import Tensor

from vestige.context import saved
from vestige.context.calls import CallSizes
from vestige.context.changes import Change, TokenEditor
from vestige.context.chat_changes import ChatEditor
from vestige.context.checkpoints import Budget, Device, wipe
from vestige.context.compose import Composer, Content, require_unicode
from vestige.context.edit import Replies
from vestige.context.gaps import Gaps, RefillCheck, gaps_after
from vestige.context.handle import Handle, Leftover, Receipt
from vestige.context.history import History, Turn, came_from_messages, follows_template, is_chat, tools_of
from vestige.context.leftover_places import text_leftovers, token_leftovers
from vestige.context.messages import Tools, checked_messages, checked_tools, tools_message
from vestige.context.occurrences import TextToErase
from vestige.context.replay import Replayer, stream_reply
from vestige.context.replies import MoreSettings, Opened, ReplyOpener
from vestige.context.sampling import configured
from vestige.context.segments import Log, Segment, as_tokens, ids_of, opened, starts
from vestige.context.state import CheckpointedCache, engine_for
from vestige.core.conversation import Message
from vestige.engine.protocol import Cache
from vestige.errors import LeftoverWarning, VestigeError, unknown


class Context:
    """A chat or text with its model cache. After an erase, the cache is as if the erased text had never been there.

    `model` is a loaded transformers or mlx-lm model, a `llama_cpp.Llama`, or an `Engine`.
    Checkpoints are taken where a turn or an append begins, and every `checkpoint_interval` tokens. They take at most
    `checkpoint_bytes`, on `checkpoint_device` if one is given; older ones spill into `host_checkpoint_bytes` of host
    memory. Chat turns share a forward call, and so a checkpoint, until it has `checkpoint_spacing` tokens.
    `thinking` is the chat template's `enable_thinking`. `fast_kernels`, the default on CUDA, runs vestige's fused
    kernels and flash attention in place of stock transformers'. Without a tokenizer, use token ids.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        thinking: bool = False,
        fast_kernels: bool | None = None,
        checkpoint_bytes: int = 2**30,
        checkpoint_interval: int = 1024,
        checkpoint_device: Device = None,
        checkpoint_spacing: int | None = None,
        host_checkpoint_bytes: int | None = None,
    ) -> None:
        self._engine = engine = engine_for(model)
        info, is_on_gpu = engine.info, engine.info.device.type == "cuda"
        budget = Budget.of(info.device, checkpoint_bytes, host_checkpoint_bytes, checkpoint_device)
        is_fast = is_on_gpu if fast_kernels is None else bool(fast_kernels)
        state = CheckpointedCache(engine, budget, is_fast=is_fast)
        has_room = max(budget.device_bytes, budget.host_bytes) > state.linear_bytes
        calls_are_costly = is_on_gpu and not info.is_stepwise
        sizes = CallSizes.of(checkpoint_interval, checkpoint_spacing, share=calls_are_costly and has_room)
        self._composer = Composer(engine, engine.tokenizer_of(tokenizer), thinking=bool(thinking))
        self._history = History(self._composer)
        self._replayer = Replayer(state, sizes, self._composer)
        self._gaps: tuple[Gaps, ...] = ()

    @classmethod
    def from_messages(
        cls,
        model: Any,
        tokenizer: Any,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Any] | None = None,
        **options: Any,
    ) -> "Context":
        """A context whose tokens are those of `apply_chat_template`. `options` are those of `Context`."""
        context = cls(model, tokenizer, **options)
        context.sync(messages, tools=tools)
        return context

    def __len__(self) -> int:
        return self._segments.length

    @property
    def ids(self) -> list[int]:
        return ids_of(self._segments)

    @property
    def text(self) -> str:
        return self._composer.decode(self.ids)

    @property
    def messages(self) -> list[Message]:
        """A copy of the history as it stands now, in the order of `handles`."""
        return [turn.message for turn in self._turns()]

    @property
    def tools(self) -> Tools:
        return tools_of(self._segments)

    @property
    def handles(self) -> list[Handle]:
        """A handle for each message or append, in order."""
        return list(map(self._handle, self._segments.places))

    @property
    def logits(self) -> Tensor:
        """A copy of the next token's logits, [vocabulary]."""
        self._replayer.catch_up()
        if not self._state.position:
            raise VestigeError("the context is empty")
        return self._state.logits.clone()

    @property
    def cache(self) -> Cache:
        """The engine's own cache. On transformers the next change overwrites its tensors, so copy it to keep it."""
        self._replayer.catch_up()
        return self._state.lent()

    @property
    def checkpoints(self) -> list[int]:
        """The token positions from which an erase can replay."""
        self._replayer.catch_up()
        return [kept.position for kept in self._state.checkpoints]

    def append(self, content: Content, *, private: bool = False, role: str | None = None) -> Handle:
        """Prefill text or token ids; with a `role`, as one chat turn. `private` makes a later erase of it fast."""
        key, log = uuid4(), self._segments
        if role and isinstance(content, str) and (follows_template(log) or role == "tool"):
            (message,) = checked_messages([{"role": role, "content": content}])
            segments = self._history.render([*self._turns(), Turn(message, key, private=private)], tools_of(log))
        else:
            segment = self._composer.given(content, key, private=private, role=role)
            segments = [*log, segment] if log.length or log.places else opened([segment])
        self._require_room(starts(segments)[-1])
        self._replayer.attempt(segments, self._replayer.catch_up)
        return self._handle(key)

    def generate(
        self,
        max_new_tokens: int = 128,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        generation_config: Any = False,
        continue_reply: bool | None = None,
        private: bool = False,
        **more: Unpack[MoreSettings],
    ) -> Handle:
        """Generate until a stop token or string; after a chat turn, as the assistant. Greedy by default.

        `generation_config=True` takes the settings that are not given from the model's own; a `GenerationConfig`
        does too. A reply that was cut off is continued, unless `continue_reply` is False. True continues any
        assistant's turn.
        """
        settings = {"temperature": temperature, "top_p": top_p, "seed": seed, "stop": stop, **more}
        log, index = self._open_reply(max_new_tokens, settings, generation_config, continue_reply, private)

        def write() -> None:
            writer = self._replayer.writer(index)
            while not writer.is_done:
                self._replayer.write_token(writer, index)

        self._replayer.attempt(log, write)
        return self._handle(next(reversed(log.places)))

    def stream(
        self,
        max_new_tokens: int = 128,
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        generation_config: Any = False,
        continue_reply: bool | None = None,
        private: bool = False,
        **more: Unpack[MoreSettings],
    ) -> Iterator[str]:
        """As `generate`, but yields the text as it is written. What was written stays if the stream is abandoned."""
        self._composer.decode([])  # Refuses if there is no tokenizer.
        settings = {"temperature": temperature, "top_p": top_p, "seed": seed, "stop": stop, **more}
        reply = self._open_reply(max_new_tokens, settings, generation_config, continue_reply, private)
        return stream_reply(self._replayer, self._segments, reply)

    def score(self, content: Content) -> float:
        """The summed log-probability of `content` as what comes next. The context is left as it was."""
        ids, first = self._composer.encode(content), self.logits[None]
        self._require_room(len(self) + len(ids))
        logits = torch.cat([first, self._state.peek(ids[:-1])]) if len(ids) > 1 else first
        return float(logits.float().log_softmax(-1)[range(len(ids)), ids].sum())

    def sync(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        restore_erased: bool = False,
    ) -> Receipt:
        """Make it equal `from_messages(messages)`, prefilling from the checkpoint before the first change.

        The tools stay as they are unless `tools` is given. Replies in `messages` are kept like any other message.
        A history that has text where `erase_text` took some out is refused, unless `restore_erased` is True.
        """
        editor, checked = ChatEditor(self._composer, self._history), checked_messages(messages)
        schemas = self.tools if tools is None else checked_tools(tools)
        if schemas:
            self._require_tools_shown(checked, schemas, are_given=tools is not None)
        gaps = self._unfilled_gaps([tools_message(schemas), *checked], restore_erased=restore_erased)
        return self._apply(lambda log: editor.sync(log, checked, schemas), "keep", gaps=gaps)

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
        spans, keys = tuple(map(self._locate, listed)), [one._key for one in listed if isinstance(one, Handle)]
        if len(keys) == len(listed) and follows_template(self._segments):
            return self._apply(lambda log: ChatEditor(self._composer, self._history).erase(log, keys, replies), replies)
        editor = TokenEditor(self._composer, self._history)
        return self._apply(lambda log: editor.cut(log, spans, set(keys), replies, None), replies)

    def erase_text(self, target: str | re.Pattern[str], *, replacement: str = "", replies: Replies = "drop") -> Receipt:
        """Erase every occurrence of a string or of a compiled pattern, in text, tool calls and tool results.

        Text is matched as it reads with its escapes undone, and in any Unicode form.
        A generated reply that holds an occurrence, or comes after one, is treated as `replies` says.
        """
        sought, kind = (
            TextToErase(target, replacement),
            ChatEditor if came_from_messages(self._segments) else TokenEditor,
        )
        self._composer.decode([])  # Refuses if there is no tokenizer.
        editor = kind(self._composer, self._history)
        return self._apply(lambda log: editor.erase_text(log, sought, replies), replies, pattern=sought.pattern)

    def replace(self, target: Handle | range, content: Content, *, replies: Replies = "drop") -> Receipt:
        """Erase `target` and put `content` in its place. A handle then refers to the new content."""
        span, log = self._locate(target), self._segments
        keys = [target._key] if isinstance(target, Handle) else []
        if keys and isinstance(content, str) and follows_template(log):
            require_unicode(text := content)
            chat = ChatEditor(self._composer, self._history)
            return self._apply(lambda log: chat.replace(log, keys[0], text, replies), replies)
        if keys:
            old = log[log.places[keys[0]].start]
            role = old.role if isinstance(content, str) else None
            new = replace(self._composer.given(content, keys[0], private=old.private, role=role), role=old.role)
        elif span:
            old = log[bisect_right(log.starts, span.start) - 1]
            tokens = as_tokens(self._composer.encode(content))
            new = Segment(tokens, old.key or uuid4(), "caller", old.opening, old.private, old.role)
        else:
            raise VestigeError(f"there is nothing to replace: {span} holds no tokens")
        editor = TokenEditor(self._composer, self._history)
        return self._apply(lambda log: editor.cut(log, (span,), keys, replies, new), replies)

    def fork(self) -> "Context":
        """A branch with its own copy of the state and the checkpoints. Only the model and tokenizer are shared."""
        branch = object.__new__(type(self))
        vars(branch).update(vars(self), _replayer=self._replayer.copy())
        return branch

    def __copy__(self) -> "Context":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Context":
        return self.fork()

    def save(self, path: str | Path) -> None:
        """Write one file, atomically. It holds the context's text, and a later erase does not reach it."""
        self._replayer.catch_up()
        saved.save(self._replayer, self._composer, self._gaps, Path(path))

    @classmethod
    def load(
        cls, path: str | Path, model: Any, tokenizer: Any = None, *, checkpoint_device: Device = None
    ) -> "Context":
        """Load a saved context. One that was saved with another model or tokenizer is refused."""
        header, stored = saved.read(Path(path))
        try:
            context = cls(model, tokenizer, **header.options(), checkpoint_device=checkpoint_device)
            if cause := saved.mismatch(header, stored, context._engine, context._composer.vocabulary_digest()):
                raise VestigeError(f"{path}: saved with {cause}")
            if tokenizer is None and header.needs_tokenizer:
                raise VestigeError(f"{path}: holds messages or stop strings, so it needs its tokenizer")
            saved.restore(context._replayer, header, stored)
            context._gaps = header.gaps
        finally:
            wipe(stored.values())
        return context

    @property
    def _state(self) -> CheckpointedCache:
        return self._replayer.state

    @property
    def _segments(self) -> Log:
        # Token indices are not final until a reply that a failed erase left pending is written.
        if self._replayer.log.first_pending is not None:
            self._replayer.catch_up()
        return self._replayer.log

    def _handle(self, key: UUID) -> Handle:
        return Handle(key, self)

    def _turns(self) -> list[Turn]:
        if not is_chat(self._segments):
            raise VestigeError(
                "the context holds text that was appended without a role, so it cannot be given as messages"
            )
        return self._history.turns(self._segments)

    def _locate(self, target: object) -> range:
        if isinstance(target, Handle):
            if target._key not in self._segments.places:
                raise VestigeError("the handle is not in this context: it was erased, or is another context's")
            return self._segments.span(target._key)
        if not isinstance(target, range):
            raise VestigeError(f"expected a handle or a range of token indices, not {type(target).__name__}")
        if target.step != 1 or not 0 <= target.start <= target.stop <= len(self):
            raise VestigeError(f"{target} is not a consecutive range within the context's {len(self)} tokens")
        return target

    def _require_room(self, tokens: int) -> None:
        limit = self._engine.info.context_limit
        if limit and tokens > limit:
            raise VestigeError(f"{tokens} tokens are more than the model's {limit}")

    def _open_reply(
        self, max_new_tokens: int, settings: dict[str, Any], config: Any, continue_reply: bool | None, private: bool
    ) -> Opened:
        config = getattr(self._engine.model, "generation_config", None) if config is True else config
        chosen = {} if config is None or config is False else configured(config)
        chosen |= {name: value for name, value in settings.items() if value is not None}
        opener = ReplyOpener(self._composer, self._history)
        reply = opener.open(
            self._segments, chosen | {"max_new_tokens": max_new_tokens}, private=private, continue_reply=continue_reply
        )
        self._require_room(reply.log.length + 1)
        return reply

    def _require_tools_shown(self, messages: list[Message], tools: Tools, *, are_given: bool) -> None:
        history = self._history
        dropped = history.dropped_tools(messages, tools)
        if not dropped:
            return
        # A saved context can hold tools that its template has never shown, and goes on as it is.
        if are_given or not history.dropped_tools((turn.message for turn in history.turns(self._segments)), tools):
            raise VestigeError(
                f"the chat template leaves {dropped} out of this chat's prompt: pass tools=[] and describe the tools "
                "in a message, or use a template that renders them"
            )

    def _unfilled_gaps(self, given: list[Message], *, restore_erased: bool) -> tuple[Gaps, ...]:
        if not self._gaps:
            return ()
        filled = set()
        for gaps, index in RefillCheck(self._gaps, self._history.held(self._segments), given).refills():
            if not restore_erased:
                where = f"messages[{index - 1}][{gaps.field!r}]" if index else "`tools`"
                raise VestigeError(
                    f"{where} has text where `erase_text` took some out, so this sync would put erased text back. "
                    "Nothing was changed. Go on from `context.messages` and `context.tools`, or pass "
                    "restore_erased=True if that text is meant"
                )
            filled.add(gaps)
        return tuple(one for one in self._gaps if one not in filled)

    def _leftovers(
        self, change: Change, erased_ids: list[list[int]], pattern: re.Pattern[str] | None
    ) -> tuple[Leftover, ...]:
        if erased_ids:
            return tuple(token_leftovers(self._segments, erased_ids, self._handle))
        if not change.erased_text and not pattern:
            return ()
        log, erased = self._segments, change.erased_text
        return tuple(text_leftovers(log, erased, pattern, self._composer, self._history, self._handle))

    def _apply(
        self,
        plan: Callable[[Log], Change],
        replies: Replies,
        *,
        gaps: tuple[Gaps, ...] | None = None,
        pattern: re.Pattern[str] | None = None,
    ) -> Receipt:
        """`gaps` takes the place of the context's own. `pattern` is that of `erase_text`."""
        if replies not in get_args(Replies):
            raise VestigeError(unknown("choice for replies", str(replies), get_args(Replies)))
        began, old = time.perf_counter(), self._segments
        change = plan(old)
        self._require_room(starts(change.segments or ())[-1])
        ids = [] if self._composer.has_tokenizer else ids_of(old)
        erased_ids = [ids[span.start : span.stop] for span in change.spans if ids]
        old_gaps, gaps = self._gaps, self._gaps if gaps is None else gaps
        if change.segments is not None and (gaps or change.edited):
            gaps = gaps_after(gaps, self._history.held(old), self._history.held(Log(change.segments)), change.edited)
        try:
            self._gaps = gaps
            if change.segments is not None:
                self._replayer.rewrite(change.segments, change.changed_from)
            checkpoint = self._replayer.catch_up()
            leftovers = self._leftovers(change, erased_ids, pattern)
            if self._state.logits.is_cuda:
                torch.cuda.synchronize(self._state.logits.device)
            touched, seconds = tuple(map(self._handle, change.touched)), time.perf_counter() - began
            if leftovers:
                warnings.warn(_warning(leftovers), stacklevel=3)
            return Receipt(change.spans, checkpoint, len(self) - checkpoint, replies, touched, seconds, leftovers)
        except BaseException as error:
            # Erasing the same range again would take the text that has moved into its place.
            if self._replayer.log is not old:
                error.add_note("The span is erased: do not erase it again. The next use finishes the replay.")
            else:
                self._gaps = old_gaps
            raise


def _warning(leftovers: Sequence[Leftover]) -> LeftoverWarning:
    places = list(dict.fromkeys(map(str, leftovers)))
    listed = ", ".join(places[:5]) + (f" and {len(places) - 5} more places" if len(places) > 5 else "")
    return LeftoverWarning(
        f"erased text, or a distinctive part of it, remains in {listed}. "
        "The model can still read it there: see `receipt.leftovers`, and remove it with `erase_text`"
    )
