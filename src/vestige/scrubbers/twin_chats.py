"""One chat of a user's file, written again with different synthetic values, for a scrubber to be tried on."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from vestige.core.conversation import Conversation, Message, strings_in
from vestige.core.payload import distinct
from vestige.core.text import bare
from vestige.importers.chats import InBlock
from vestige.importers.cues import BLANK, without_masked_values
from vestige.importers.drafts import Draft
from vestige.importers.matches import Copy, Text, rewritten, without
from vestige.importers.real_values import TEXTS, RealValues, text_slots
from vestige.importers.stream import Chat
from vestige.importers.values import Value
from vestige.scrubbers.arm import history_of, outside_spans
from vestige.store.item import Item


class PlacedCopy(NamedTuple):
    message: int
    field: str
    copy: Copy


@dataclass(frozen=True)
class TwinChats:
    messages: Callable[[int], list[Message]]
    """A new list for the twin of this index, in the OpenAI shape."""
    count: int
    kept: list[Message]
    """The same messages, with only the text that a scrubber must keep."""
    copies: Sequence[PlacedCopy] = ()
    coincidences: int = 0
    written: Callable[[Copy], str] = str
    """A copy as it stands in the first twin."""
    in_tools: Sequence[Copy] = ()
    """Copies of the chat's values in its tool definitions, which the model reads and a scrubber is not given."""


def _telling_pieces(value: Value, drawn: str) -> list[str]:
    """What a scrubber may look for elsewhere in the chat, once it has seen the value."""
    if value.is_words:
        return [word for word in drawn.casefold().split() if len(word) > 2]
    return [key[-4:]] if (key := bare(drawn))[-4:].isdecimal() else [key]


def _are_good(value: Value, copies: list[Copy], seen: str, first: str, second: str) -> bool:
    """Whether each copy differs between the twins, and no verdict can turn on a chance of the draw."""
    if any(piece in seen for drawn in (first, second) for piece in _telling_pieces(value, drawn)):
        return False
    if first[-1] == second[-1] and first[-1].isdecimal():
        return False
    if value.payload.name == "card" and first[:4] == second[:4]:  # A scrubber that keeps the issuer would pass.
        return False
    for form in {copy.form.part: copy.form for copy in copies}.values():
        own, *drawn = (form.write(text) if form.part else text for text in (value.text, first, second))
        # A number that began with 0 would not be JSON.
        if drawn[0] == drawn[1] or any(one[:1] == "0" != own[:1] for one in drawn):
            return False
    return True


def _drawn_twins(copies: Iterable[Copy], text: str, rng: random.Random) -> dict[str, tuple[str, str]]:
    """For each value of a chat with this text, by its key."""
    by_value: dict[str, list[Copy]] = defaultdict(list)
    for copy in copies:
        by_value[copy.value.key].append(copy)
    drawn, seen = {}, text.casefold()
    for key, own in by_value.items():
        value = own[0].value
        drawn[key] = value.twins(rng, partial(_are_good, value, own, seen))
        seen += "".join(f"\n{piece}" for one in drawn[key] for piece in _telling_pieces(value, one))
    return drawn


def twins_of_log(chat: Chat, real: RealValues, seed: str) -> TwinChats:
    """Every value of the chat differs between the two twins, in each of its copies. All else is as in the file."""
    plain = [{"role": "user", "content": "".join(str(chat.fields.get(key, "")) for key in TEXTS)}]
    messages = Conversation(tuple(chat.messages or plain)).openai_messages()
    for read, message in zip(chat.messages, messages, strict=False):
        if isinstance(read["content"], InBlock):
            message["content"] = [{"type": "text", "text": message["content"]}]
    slots = [(at, field, *slot) for at, one in enumerate(messages) for field in one for slot in text_slots(one, field)]
    texts = list(dict.fromkeys(slot[-1] for slot in slots))
    finder = real.finder_for(chat, texts)
    found = {text: finder.copies(text) for text in texts}
    placed = [(at, field, copy) for at, field, _, _, text in slots for copy in found[text]]
    rest = "\n".join(without(text.raw, finder.matches.within(text)) for text in texts)
    drawn = _drawn_twins((copy for *_, copy in placed), rest, random.Random(seed))

    def write(twin: int, raw: str, copy: Copy) -> str:
        if real.is_copy(copy):
            return copy.form.write(drawn[copy.value.key][twin])
        # A coincidence stays as it is. A value of another chat may be real all the same.
        is_own = copy.value.key in finder.matches.values
        return raw[copy.start : copy.stop] if is_own else copy.form.write(drawn[copy.value.key][0])

    def with_texts(change: Callable[[str, list[Copy]], str]) -> list[Message]:
        for _, _, holder, key, text in slots:
            holder[key] = change(text.raw, found[text])
        return list(json.loads(json.dumps(messages)))

    def twin(index: int) -> list[Message]:
        return with_texts(lambda raw, copies: rewritten(raw, copies, partial(write, index, raw)) if copies else raw)

    kept = with_texts(lambda raw, copies: without_masked_values(rewritten(raw, copies, lambda copy: BLANK)))
    judged = [PlacedCopy(at, field, copy) for at, field, copy in placed if real.is_copy(copy)]
    coincidences = sum(copy.standing == "doubtful" and not real.is_copy(copy) for *_, copy in placed)
    own = {placed.copy.value.key for placed in judged}
    beside = (copy for text in strings_in(chat.tools) for copy in finder.copies(Text(text))) if own else ()
    in_tools = [copy for copy in beside if copy.value.key in own and copy.standing in ("match", "copy")]
    return TwinChats(twin, 2 if judged else 1, kept, judged, coincidences, partial(write, 0, ""), in_tools)


def twins_of_item(fields: dict[str, Any], count: int, seed: str) -> TwinChats:
    """For a record with a place for a secret: with each candidate that it lists, or else with `count` values."""
    values = list(map(str, fields.get("candidates") or ()))
    if not values:
        rng, payload = random.Random(seed), Draft(fields).payload
        example, text = payload.draw(rng, str(fields.get("secret", "")).strip() or None), "\n".join(strings_in(fields))
        drawn = distinct(lambda: payload.draw(rng, example), 4 * count)
        apart = [one for one in drawn if re.sub(r"\W", "", one)[-4:] not in text] or list(drawn)
        # A mask may keep a value's length, as a position gap does.
        by_length = ([one for one in apart if len(one) == length] for length in dict.fromkeys(map(len, apart)))
        values = max(by_length, key=len)[:count]
    item = Item.model_construct(**fields)
    conversations = [Conversation.of_item(item, value, "?") for value in values]
    return TwinChats(lambda index: history_of(conversations[index]), len(values), outside_spans(conversations[0]))
