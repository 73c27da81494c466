"""Makes room in a log for the model to write: a new reply, or more of the last one."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, TypedDict
from uuid import uuid4

from vestige.context.compose import Composer
from vestige.context.history import History, follows_template, tools_of
from vestige.context.sampling import Sampling
from vestige.context.segments import Log, Segment, as_tokens
from vestige.errors import VestigeError, unknown


class MoreSettings(TypedDict, total=False):
    """As in transformers' `GenerationConfig`."""

    top_k: int | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    suppress_tokens: Sequence[int] | None


def _is_whole(value: Any, least: int = 0) -> bool:
    return isinstance(value, int) and least <= value < 2**63


def _all(value: Any, test: Callable[[Any], object]) -> bool:
    return isinstance(value, list | tuple) and all(map(test, value))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_new_tokens": (lambda x: _is_whole(x, 1), "a whole number, at least 1"),
    "temperature": (lambda x: isinstance(x, Real) and 0 <= float(x) < math.inf, "a number, at least 0"),
    "top_p": (lambda x: isinstance(x, Real) and 0 < float(x) <= 1, "in (0, 1]"),
    "top_k": (_is_whole, "a whole number, at least 0"),
    "min_p": (lambda x: isinstance(x, Real) and 0 <= float(x) <= 1, "in [0, 1]"),
    "typical_p": (lambda x: isinstance(x, Real) and 0 < float(x) <= 1, "in (0, 1]"),
    "repetition_penalty": (lambda x: isinstance(x, Real) and 0 < float(x) < math.inf, "a number above 0"),
    "no_repeat_ngram_size": (_is_whole, "a whole number, at least 0"),
    "suppress_tokens": (lambda x: _all(x, _is_whole), "a list of token ids"),
    "seed": (_is_whole, "a whole number from 0 to 2**63 - 1"),
    "stop": (lambda x: _all(x, lambda one: isinstance(one, str) and one), "one or more strings that are not empty"),
}
_FRACTIONS = ("temperature", "top_p", "min_p", "typical_p", "repetition_penalty")


def _sampling(settings: Mapping[str, Any], earlier: Sampling | None) -> Sampling:
    """A reply that goes on from `earlier` keeps its seed, unless it is given one."""
    given = dict(settings)
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    for name, value in given.items():
        if name not in _RULES:
            raise VestigeError(unknown("sampling setting", name, _RULES))
        if not _RULES[name][0](value):
            raise VestigeError(f"{name} must be {_RULES[name][1]}")
    given |= {name: float(given[name]) for name in _FRACTIONS if name in given}
    if given.get("temperature") and "seed" not in given:
        given["seed"] = earlier.seed if earlier and earlier.temperature else secrets.randbits(63)
    given["stop_strings"], given["suppress_tokens"] = (tuple(given.pop(one, ())) for one in ("stop", "suppress_tokens"))
    return Sampling(**given)


class Opened(NamedTuple):
    log: Log
    at: int
    """The index of the segment that the model writes into."""


class ReplyOpener:
    def __init__(self, composer: Composer, history: History) -> None:
        self._composer, self._history = composer, history

    def open(self, log: Log, settings: Mapping[str, Any], *, private: bool, continue_reply: bool | None) -> Opened:
        if not log.length:
            raise VestigeError("the context is empty")
        last, composer = log[-1], self._composer
        unfinished = log[-2] if last.role and last.author == "template" and len(log) > 1 else None
        if unfinished and unfinished.author != "model":
            unfinished = None
        if continue_reply is None:
            continue_reply = bool(unfinished and unfinished.finish_reason == "length")

        is_turn = bool(last.role) or follows_template(log)
        sampling = _sampling(settings, unfinished.sampling if unfinished and continue_reply else None)
        ends = (composer.reply_end, composer.last_reply_end) if is_turn else ()
        sampling = replace(sampling, stops=composer.stop_tokens(*ends))
        if sampling.stop_strings:
            composer.decode([])  # Refuses if there is no tokenizer.
        new = Segment(as_tokens(), uuid4(), "model", last.opening, private, None, sampling, stepped=True)
        new = replace(new, finish_reason="length")
        if not is_turn:
            return Opened(Log((*log, new)), len(log))

        new = replace(new, role="assistant")
        if continue_reply:
            segments = self._reopened(log, unfinished, new, sampling)
        elif follows_template(log):
            segments, start = self._history.render_for_reply(self._history.turns(log), tools_of(log))
            segments += composer.framed(new, start)
        else:
            new = replace(new, opening=tuple(composer.opening("assistant")))
            segments = [*log, *composer.framed(new, composer.reply_start())]
        return Opened(Log(segments), len(segments) - 2)

    def _reopened(self, log: Log, unfinished: Segment | None, new: Segment, sampling: Sampling) -> list[Segment]:
        last, composer = log[-1], self._composer
        if unfinished and unfinished.sampling and unfinished.stepped:
            longer = replace(sampling, max_new_tokens=len(unfinished.tokens) + sampling.max_new_tokens)
            return [*log[:-2], replace(unfinished, sampling=longer), last]

        ids, ends = last.tokens.tolist(), (composer.last_reply_end, composer.reply_end)
        cut = next((len(ids) - len(end) for end in ends if ids[len(ids) - len(end) :] == end), None)
        if last.role != "assistant" or cut is None:
            raise VestigeError("there is no reply to continue: the context does not end with an assistant's turn")
        # What stands there is no longer all that one call of `generate` wrote, so it cannot be generated again.
        own = [*log[log.places[last.key].start : -1]] if last.key else []
        own += [self._history.continued(last, cut)] if cut else []
        own = [replace(segment, sampling=None) for segment in own]
        new = replace(new, key=last.key, opening=last.opening)
        return [*(segment for segment in log if segment.key != last.key), *own, *composer.framed(new, [])[1:]]
