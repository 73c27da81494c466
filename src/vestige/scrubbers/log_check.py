"""Checks a scrubber on every chat of a user's file, one chat at a time and without a model."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from vestige.core.conversation import Message, strings_in
from vestige.core.function import UserFunction
from vestige.errors import RedactionError, VestigeError
from vestige.importers.load import written_item
from vestige.importers.real_values import RealValues
from vestige.importers.stream import errors_at, stream_chats
from vestige.payloads.forms import ANY_FORM
from vestige.scrubbers.arm import first_difference, first_lost, known_names, scrubbed
from vestige.scrubbers.twin_chats import PlacedCopy, TwinChats, twins_of_item, twins_of_log
from vestige.store.records import Cause, Failure, Sweep
from vestige.store.scrubbing import ChatPlace, Coverage
from vestige.store.settings import Settings

_MOST_CAUSES, _LONGEST_LAYOUT, _CHATS_A_STEP = 5, 80, 100
_FIRST_ITEMS, _VALUES_AT_FIRST = 64, 9
"""So many of a file's written items are tried with so many values. The others are tried with two."""
_ESCAPES = {"percent": "%[0-9A-Fa-fu]", "backslash": r"\\\S", "entity": r"&#?\w+;", "quoted-printable": r"=[\r\n3]"}


def _place(where: str, placed: PlacedCopy, twins: TwinChats) -> ChatPlace:
    value, form = placed.copy.value, placed.copy.form
    layout = "" if form.wrapper else "#".join(form.gaps)
    escapes = [name for name, escape in _ESCAPES.items() if re.search(escape, layout)]
    traits = [*escapes, form.escape, form.wrapper, form.case]
    traits += ["not-ascii"] * (not value.text.isascii()) + ["bad-check-digit"] * value.has_bad_check_digit
    # The punctuation in a password or a key is part of the secret.
    if len(layout) > _LONGEST_LAYOUT or (value.payload is ANY_FORM and re.search(r"[^#\s./-]", layout)):
        layout = ""
    role, field = known_names(twins.kept[placed.message], placed.field)
    return ChatPlace(
        where=where,
        message=placed.message + 1,
        role=role,
        field=field,
        noun=value.payload.noun,
        layout=layout,
        part=form.part,
        traits=list(dict.fromkeys(filter(None, traits))),
    )


def _place_of_field(where: str, index: int, field: str, messages: list[Message]) -> ChatPlace:
    role, field = known_names([*messages, {}][index], field)
    return ChatPlace(where=where, message=index + 1, role=role, field=field)


def _left_in(twins: TwinChats, first: list[Message], second: list[Message]) -> Iterator[PlacedCopy]:
    """The copies that stand in what the scrubber left, as they were written."""
    is_aligned = len(first) == len(second) == len(twins.kept)
    texts: dict[tuple[int, str] | None, list[str]] = {}
    for placed in sorted(twins.copies, key=lambda placed: -placed.copy.form.length):
        written = twins.written(placed.copy)
        place = (placed.message, placed.field) if is_aligned else None
        if place not in texts:
            texts[place] = [
                "\n".join(strings_in(one[place[0]].get(place[1]) if place else one)) for one in (first, second)
            ]
        own, other = texts[place]
        if own.count(written) > other.count(written):
            texts[place][0] = own.replace(written, "\n", 1)  # Its last digits are not a further copy.
            yield placed


def _not_gone(where: str, twins: TwinChats, first: list[Message], second: list[Message]) -> list[Cause]:
    if left := sorted(_left_in(twins, first, second), key=lambda placed: placed.message):
        return [Cause(code="copy-left", place=_place(where, placed, twins)) for placed in left]
    index, field, _ = first_difference(first, second)
    there = next((one for one in twins.copies if (one.message, one.field) == (index, field)), None)
    place = _place(where, there, twins) if there else _place_of_field(where, index, field, first)
    return [Cause(code="trace-left", place=place)]


def _faults(function: UserFunction, where: str, twins: TwinChats) -> Iterator[Cause]:
    for copy in twins.in_tools[:1]:
        yield Cause(code="copy-in-tools", place=ChatPlace(where=where, noun=copy.value.payload.noun))
    first = scrubbed(function, twins.messages(0), where)
    if lost := first_lost(twins.kept, first):
        yield Cause(code="word-lost", place=_place_of_field(where, lost[0] - 1, lost[1], twins.kept))
    for index in range(1, twins.count):
        if (second := scrubbed(function, twins.messages(index), where)) != first:
            if scrubbed(function, twins.messages(0), where) != first:
                yield Cause(code="not-repeatable", place=ChatPlace(where=where))
            else:
                yield from _not_gone(where, twins, first, second)
            return


def _on_its_line(cause: Cause, lines: list[str]) -> Cause:
    if not (cause.place and 0 < cause.place.message <= len(lines)):
        return cause
    return cause.model_copy(update={"place": cause.place.model_copy(update={"where": lines[cause.place.message - 1]})})


class _Faults:
    """The first chat with each kind of fault, and how many have it."""

    def __init__(self) -> None:
        self._first: dict[Literal["gone", "intact"], dict[object, Cause]] = {"gone": {}, "intact": {}}
        self._counts: Counter[object] = Counter()

    def add(self, causes: list[Cause]) -> None:
        """Those of one chat."""
        kinds = set()
        for cause in causes:
            place = cause.place or ChatPlace(where="")
            kind = (cause.code, place.field, place.noun, place.part, re.sub("#+", "#", place.layout), *place.traits)
            first = self._first["intact" if cause.code == "word-lost" else "gone"]
            if kind in first or len(first) < _MOST_CAUSES or cause.code == "raised":
                first.setdefault(kind, cause)
                kinds.add(kind)
        self._counts.update(kinds)

    def failures(self) -> Iterator[Failure]:
        for finding, first in self._first.items():
            if causes := [cause.model_copy(update={"count": self._counts[kind]}) for kind, cause in first.items()]:
                yield Failure(finding=finding, shape=(), found_at=(), causes=causes)


def _with_item(log: TwinChats, item: TwinChats, *, is_planted: bool) -> list[TwinChats]:
    """Each of the two knows only its own secrets, so only one can say what must be kept."""
    if not log.copies:
        return [item]
    first, second = (log, item) if is_planted else (item, log)
    return [first, replace(second, kept=[{"role": message["role"]} for message in second.kept])]


def check_log(
    function: UserFunction, real: RealValues, settings: Settings, advance: Callable[[int, int], None]
) -> Sweep:
    """`real` has learnt every chat of the file that `settings` name."""
    path, total = Path(settings.items or ""), real.chats
    faults, done, copies, items, coincidences, first_coincidence = _Faults(), 0, 0, 0, 0, ""
    for done, chat in enumerate(stream_chats(path, settings.field), 1):
        with errors_at(path, chat.where):
            seed, fields = f"{settings.all_seeds[0]}/{done}", written_item(chat, real, settings.plant)
            trials = [twins_of_log(chat, real, seed)]
            if fields:
                items += 1
                item = twins_of_item(fields, _VALUES_AT_FIRST if items <= _FIRST_ITEMS else 2, seed)
                trials = _with_item(trials[0], item, is_planted=bool(settings.plant))
        causes: list[Cause] = []
        for twins in trials:
            copies, coincidences = copies + len(twins.copies), coincidences + twins.coincidences
            first_coincidence = first_coincidence or chat.where * bool(twins.coincidences)
            try:
                causes += _faults(function, chat.where, twins)
            except RedactionError as error:
                causes.append(Cause(code="raised", text=str(error), place=ChatPlace(where=chat.where)))
        faults.add([_on_its_line(cause, chat.lines) for cause in causes])
        if done % _CHATS_A_STEP == 0 or done == total:
            advance(done, total)
    if done != total:
        raise VestigeError(f"{path.name} changed while it was read. Audit a copy of it")
    coverage = Coverage(chats=done, copies=copies, coincidences=coincidences, first_coincidence=first_coincidence)
    return Sweep(max_context=0, shapes=[], failures=list(faults.failures()), coverage=coverage)
