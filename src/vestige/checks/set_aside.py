"""Sets aside small scalars, such as a time, that differ between twins only because they differ in a plain repeat."""

import re
from collections.abc import Callable

from vestige.core.state import Remainder
from vestige.store.records import Difference

_MOST_SET_ASIDE = 8
"""More could be a masked copy of the span. One attribute of every layer counts once, as does a list of UUIDs."""
_MOST_NAMED = 4
_UUID = "UUID("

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
    if value and value.startswith(_UUID):
        return _UUID
    return re.sub(r"[^\W_]+", "x", value) if value and value.endswith(("'", '"')) else ""


def _family(name: str, form: str) -> str:
    """A chat may have an id for each of its turns."""
    return re.sub(r"\[\d+\]", "[*]", name) if form == _UUID else in_any_layer(name)


class SetAside:
    """Remembers the names that it has found to differ in a repeat, and the forms that their values had."""

    def __init__(self) -> None:
        self._known: set[tuple[str, str]] = set()

    def _learn(self, names: list[str], of_twin: Remainder, run: Run) -> None:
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
        if len({_family(*known) for known in self._known | found}) <= _MOST_SET_ASIDE:
            self._known |= found

    def applied(self, difference: Difference, own: Remainder, twin: Remainder, run: Run) -> Difference:
        """The difference between twins, without what is set aside."""
        scalars = [name for name in own.differences(twin) if own.digests.get(name) == twin.digests.get(name)]
        is_all = bool(scalars) and difference.attributes == scalars and not (difference.state or difference.logits)
        forms = {name: (name, _form(twin.scalars.get(name))) for name in scalars}
        if is_all and (new := [name for name in scalars if forms[name] not in self._known]):
            self._learn(new, twin, run)
        aside = [name for name in scalars if forms[name] in self._known]
        left = [name for name in difference.attributes if name not in aside]
        return difference.model_copy(
            update={
                "identical": difference.identical or (is_all and not left),
                "storage": bool(left),
                "attributes": list(dict.fromkeys(re.sub(r"(\[\d+\])+$", "", name) for name in left))[:_MOST_NAMED],
                "set_aside": list(dict.fromkeys(_family(*forms[name]) for name in aside)),
                "uncompared": list(dict.fromkeys(map(in_any_layer, own.uncompared + twin.uncompared)))[:_MOST_NAMED],
            }
        )
