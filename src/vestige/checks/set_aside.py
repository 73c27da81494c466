"""Sets aside small scalars, such as a time, that differ between twins only because they differ in a plain repeat."""

import re
from collections.abc import Callable
from contextlib import suppress

from vestige.checks.same_draws import SameDraws, ids_in
from vestige.core.state import Remainder
from vestige.errors import RedactionError
from vestige.store.records import Difference

_MOST_SET_ASIDE = 8
"""More could be a masked copy of the span. One attribute of every layer counts once, and random ids do not count."""
_MOST_NAMED = 4
_MOST_REPEATS = 8
"""A random choice among a few values may come out the same several times."""

Run = Callable[[bool], Remainder]
"""Makes the first of the twins again or, given True, the second."""


def in_any_layer(name: str) -> str:
    return re.sub(r"^(layers|cache)\[\d+\]", r"\1[*]", name)


def _has_part_that_follows_the_span(own: str | None, twin: str | None, again: str | None) -> bool:
    """Text such as "TIME:CHECKSUM" differs in a repeat, and still tells the span."""
    if not (own and twin and again and own.endswith(("'", '"'))):
        return False
    parts = (re.findall(r"[^\W_]+", text) for text in (own, twin, again))
    return any(first == last != between for first, between, last in zip(*parts, strict=False))


def _form(value: str | None) -> str:
    """Text without its words. Where that changes, a name that held a time may have begun to hold more."""
    return re.sub(r"[^\W_]+", "x", value) if value and value.endswith(("'", '"')) else ""


def _with_same_draws(run: Run, draws: SameDraws) -> Run:
    def replayed(is_twin: bool) -> Remainder:
        # A function may refuse an id that it has seen before.
        with suppress(RedactionError), draws.replayed():
            return run(is_twin)
        return run(is_twin)

    return replayed


def _equal_in_twins(names: list[str], run: Run, draws: SameDraws) -> tuple[set[str], dict[str, str]]:
    """Those that are equal given the same random numbers, and the first twin's scalars.

    Ids may be shifted, since one twin may draw more of them, such as for turns that it then erases.
    """
    twins = [_with_same_draws(run, draws)(is_twin).scalars for is_twin in (False, True)]
    equal = {name for name in names if twins[0].get(name) == twins[1].get(name)}
    own, twin = (draws.numbered(scalars, by_draw=False) for scalars in twins)
    shifted = {name for name in names if own.get(name) == twin.get(name)} - equal
    if not shifted or ids_in(own) != ids_in(twin):
        return equal, twins[0]
    # Ids could spell the span if they were chosen for their values, or if another scalar, even a time, depends on them.
    # Either shows with other random numbers, but a choice may fall on the same draw by luck.
    as_drawn = [draws.numbered(scalars, by_draw=True) for scalars in twins]
    for is_twin in (False, True) * _MOST_REPEATS:
        others = SameDraws()
        if others.numbered(_with_same_draws(run, others)(is_twin).scalars, by_draw=True) != as_drawn[is_twin]:
            return equal, twins[0]
    return equal | shifted, twins[0]


class SetAside:
    """Remembers the names that it has found to differ in a repeat, and the forms that their values had."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()
        self._random: set[str] = set()

    def _random_ids(self, names: list[str], of_twin: Remainder, run: Run) -> set[str]:
        """Those that differ in a repeat, and are equal in twins that draw the same random numbers. It learns the rest.

        Such ids hold nothing of the span, so there may be any number. Each pair of twins is judged anew.
        """
        draws = SameDraws()
        equal, own = _equal_in_twins(names, run, draws)
        # Before the repeats below, since a slow clock must not move on unseen.
        if unexplained := [name for name in names if name not in equal & self._random]:
            equal -= self._learn(unexplained, of_twin, _with_same_draws(run, draws))
        for _ in range(_MOST_REPEATS):
            if equal <= self._random:
                break
            again = run(False).scalars
            self._random |= {name for name in equal if again.get(name) != own.get(name)}
        return equal & self._random

    def _learn(self, names: list[str], of_twin: Remainder, run: Run) -> set[str]:
        """Those that are set aside from now on: they differ in a repeat even with the same random numbers."""

        def settled(is_twin: bool) -> dict[str, str]:
            run(is_twin)  # A value may tell of the call before.
            return run(is_twin).scalars

        # The twin runs in between, so that a slow clock which has moved for it has moved for the repeat too.
        own, twins, again = map(settled, (False, True, False))
        once_more, found = run(False).scalars, set()  # A counter that wraps round may be back at `own`.
        for name in names:
            values = own.get(name), twins.get(name), again.get(name)
            differs_in_a_repeat = len({values[0], values[2], once_more.get(name)}) > 1
            differs_in_a_repeat &= not _has_part_that_follows_the_span(*values)
            only_the_first_call_differed = len({*values, of_twin.scalars.get(name)}) == 1
            if differs_in_a_repeat or only_the_first_call_differed:
                found.add((name, _form(of_twin.scalars.get(name))))
        if len({in_any_layer(name) for name, _ in self._known | found}) <= _MOST_SET_ASIDE:
            self._known |= found
        return {name for name, _ in found & self._known}

    def applied(self, difference: Difference, own: Remainder, twin: Remainder, run: Run) -> Difference:
        """The difference between twins, without what is set aside."""
        scalars = [name for name in own.differences(twin) if own.digests.get(name) == twin.digests.get(name)]
        is_all = bool(scalars) and difference.attributes == scalars and not (difference.state or difference.logits)
        forms = {name: (name, _form(twin.scalars.get(name))) for name in scalars}
        new = [name for name in scalars if is_all and forms[name] not in self._known]
        ids = sorted(self._random_ids(new, twin, run)) if new else []
        aside = {name: in_any_layer(name) for name in scalars if forms[name] in self._known}
        aside |= {name: re.sub(r"\[\d+\]", "[*]", name) for name in ids}
        left = [name for name in difference.attributes if name not in aside]
        return difference.model_copy(
            update={
                "identical": difference.identical or (is_all and not left),
                "storage": bool(left),
                "attributes": list(dict.fromkeys(re.sub(r"(\[\d+\])+$", "", name) for name in left))[:_MOST_NAMED],
                "set_aside": list(dict.fromkeys(aside.values())),
                "uncompared": list(dict.fromkeys(map(in_any_layer, own.uncompared + twin.uncompared)))[:_MOST_NAMED],
            }
        )
