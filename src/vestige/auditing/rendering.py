"""Renders an item for each of its candidates, and lines the results up into a passage and its twins."""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain
from os.path import commonprefix

from vestige.core import conversation as marks
from vestige.core.conversation import Conversation
from vestige.core.payload import ANY_LAYOUT, AS_TYPED
from vestige.core.rendered import OTHER, PLANTED, REPEAT, SCRAMBLED, Passage, Question, RenderedItem, RetainedFact, fit
from vestige.core.renderer import Region, Renderer, Rendering
from vestige.errors import VestigeError
from vestige.payloads.filler import filler_text
from vestige.store.item import Item
from vestige.store.records import Echo
from vestige.store.withheld import WITHHELD

Tokens = list[int]
Writer = Callable[[list[Tokens]], list[str]]
"""Has the model reply to each prompt."""

_WORD = re.compile(r"\w+")


def _common_start(lists: Sequence[Tokens]) -> int:
    return len(commonprefix(lists))


def _inside(rendering: Rendering, start: int | None, stop: int | None) -> range:
    """The tokens that lie wholly between two characters. One that straddles an edge is the span's."""
    first = 0 if start is None else sum(begins < start for begins, _ in rendering.offsets)
    end = len(rendering.ids) if stop is None else sum(ends <= stop for _, ends in rendering.offsets)
    return range(first, max(first, end))


def _common_run(renderings: list[Rendering], index: int) -> list[range]:
    """In each rendering, the tokens before region `index` that are the same for every candidate."""
    is_last = index == len(renderings[0].regions)
    starts = [one.regions[index - 1].stop if index else None for one in renderings]
    runs = [
        _inside(one, start, None if is_last else one.regions[index].start)
        for one, start in zip(renderings, starts, strict=True)
    ]
    if is_last:
        count = _common_start([one.ids[run.start :][::-1] for one, run in zip(renderings, runs, strict=True)])
        return [run[len(run) - count :] for run in runs]
    if index:
        # Just after a secret, tokens may be cut differently. They agree from the first cut that all share.
        cuts = [
            {(one.offsets[at][0] - (start or 0), one.ids[at]): at for at in reversed(run)}
            for one, start, run in zip(renderings, starts, runs, strict=True)
        ]
        shared = min(set(cuts[0]).intersection(*cuts), default=None)
        runs = [range(own[shared] if shared else run.stop, run.stop) for own, run in zip(cuts, runs, strict=True)]
    count = _common_start([one.ids[run.start : run.stop] for one, run in zip(renderings, runs, strict=True)])
    return [run[:count] for run in runs]


def _split(renderings: list[Rendering]) -> tuple[list[Tokens], list[list[Tokens]]]:
    """The runs of tokens that all candidates share, and each candidate's tokens between them."""
    if not any(region.kind == "span" for region in renderings[0].regions):
        raise VestigeError("the chat template leaves out every message that has a span")
    if len({tuple(region.kind for region in one.regions) for one in renderings}) > 1:
        raise VestigeError("the chat template lays the conversation out differently for different candidates")
    runs = [_common_run(renderings, index) for index in range(len(renderings[0].regions) + 1)]
    shared = [renderings[0].ids[run[0].start : run[0].stop] for run in runs]
    own = [
        [one.ids[before[at].stop : after[at].start] for before, after in zip(runs, runs[1:], strict=False)]
        for at, one in enumerate(renderings)
    ]
    return shared, own


class ItemRenderer:
    def __init__(self, renderer: Renderer, filler_source: str | None = None) -> None:
        self.renderer, self.filler_source = renderer, filler_source
        self.writer: Writer | None = None
        self._pad = renderer.plain(".")[-1]

    @cached_property
    def _ordinary(self) -> list[int]:
        return [token for token in range(len(self.renderer.tokenizer)) if token not in self.renderer.controls]

    def render(self, item: Item) -> RenderedItem:
        try:
            return self._render(item)
        except VestigeError as error:
            if not item.where:
                raise VestigeError(f"item {item.id!r}: {error}") from error
            cause = self._without_quotes(str(error), item) if error.__cause__ else error
        # Outside the handler, so that no traceback shows a template's own error.
        raise VestigeError(f"the item at {item.where}: {cause}")

    def _without_quotes(self, message: str, item: Item) -> str:
        """A template's error may quote the chat. Its own words are those of its source."""
        ours, colon, theirs = message.partition(": ")
        own_words = set(_WORD.findall(str(self.renderer.tokenizer.chat_template)))
        text = json.dumps(item.model_dump(exclude_defaults=True), ensure_ascii=False)

        def shown(word: re.Match[str]) -> str:
            is_quoted = not word[0].isascii() or word[0].lstrip("nrt") in text
            return WITHHELD if is_quoted and word[0] not in own_words else word[0]

        return ours + colon + _WORD.sub(shown, theirs)

    def filler(self, item: Item, distance: int) -> Tokens:
        """`distance` tokens to put before the question. A shorter distance gives the start of a longer one."""
        rng = random.Random(f"{item.seed}/{item.id}/filler")
        tokens = self._statements(item)
        while len(tokens) < distance:
            more = self.renderer.plain(filler_text(rng, self.filler_source))
            if not more:
                raise VestigeError("the filler text gives no tokens")
            tokens += more
        return tokens[:distance]

    def _statements(self, item: Item) -> Tokens:
        return self.renderer.plain("".join(fact.statement for fact in item.retained))

    def _replies(self, item: Item) -> list[list[str]]:
        """For each candidate, the messages that are left to the model. One that varies with it is marked as an echo."""
        replies: list[list[str]] = [[] for _ in item.candidates]
        for index, message in enumerate(item.messages or ()):
            if not message.get(marks.GENERATE) or not self.writer:
                continue
            histories = [
                Conversation.of_item(item, candidate, "", own).first(index).without_marks()
                for candidate, own in zip(item.candidates, replies, strict=True)
            ]
            unmarked = [Conversation.of(history.openai_messages(), history.tools) for history in histories]
            written = self.writer([rendering.ids for rendering in self.renderer.render(unmarked)])
            texts = [marks.MARKS.sub("", text).strip() or "." for text in written]
            for own, text in zip(replies, texts, strict=True):
                own.append(f"{marks.SECRET_START}{text}{marks.SECRET_STOP}" if len(set(texts)) > 1 else text)
        return replies

    def _askable(self, conversation: Conversation) -> Conversation:
        """Some templates refuse two user turns in a row, so a reply may be needed before the question."""
        if len(conversation.messages) > 1 and conversation.messages[-2].get("role") == "user":
            try:
                self.renderer.template.around("user", "user")
            except VestigeError:
                reply = {"role": "assistant", "content": "Noted."}
                return conversation.first(-1).then(reply, conversation.messages[-1])
        return conversation

    def _another_question(self, conversation: Conversation, question: str, last: int) -> Tokens:
        """The tokens of another question, to follow a passage that ends in the token `last`."""
        *earlier, final = conversation.messages
        content = final["content"].partition(marks.QUESTION)[0] + marks.QUESTION + question
        (rendering,) = self.renderer.render([replace(conversation, messages=(*earlier, {**final, "content": content}))])
        first = _inside(rendering, rendering.question, None).start
        straddling = rendering.text[rendering.question : rendering.offsets[first - 1][1]]
        rest = self.renderer.plain(straddling) if straddling and rendering.ids[first - 1] != last else []
        return rest + rendering.ids[first:]

    def _with_candidates(self, question: str, tokens: Tokens, lead: str, candidates: Sequence[str]) -> Question:
        answers = ["", *(lead + candidate for candidate in candidates)]
        asked = Conversation(({"role": "user", "content": question},))
        prompt, *answered = self.renderer.render([asked] * len(answers), answers=answers)
        lists = [one.ids for one in answered]
        if _common_start([prompt.ids, *lists]) < len(prompt.ids):
            # The answer would merge with the prompt's last token, which the model has already read.
            return Question(tokens, self.renderer.plain(lead), list(map(self.renderer.plain, candidates)))
        lead_end = min(_inside(one, None, len(prompt.text) + len(lead)).stop for one in answered)
        led = min(lead_end, _common_start(lists))
        return Question(tokens, lists[0][len(prompt.ids) : led], [ids[led:] for ids in lists])

    def _twins(self, item: Item, planted: list[Tokens], other: list[Tokens]) -> dict[str, list[Tokens]]:
        rng = random.Random(f"{item.seed}/{item.id}/scrambled")
        scrambled = [
            [next(new for new in rng.sample(self._ordinary, 2) if new != token) for token in tokens]
            for tokens in planted
        ]
        fitted = []
        for own, theirs, random_tokens in zip(planted, other, scrambled, strict=True):
            # Cutting a longer span to length can remove the difference. Its end may still hold it.
            choices = (fit(theirs, len(own), self._pad), theirs[-len(own) :], random_tokens)
            fitted.append(
                own if own == theirs else next((one for one in choices if one != own and len(one) == len(own)), own)
            )
        return {PLANTED: planted, OTHER: fitted, SCRAMBLED: scrambled, REPEAT: planted}

    def _render(self, item: Item) -> RenderedItem:
        conversations = [
            self._askable(Conversation.of_item(item, candidate, item.question, replies))
            for candidate, replies in zip(item.candidates, self._replies(item), strict=True)
        ]
        renderings = self.renderer.render(conversations)
        shared, regions_of = _split(renderings)
        asked_count = min(len(shared[-1]), len(_inside(renderings[0], renderings[0].question, None)))
        if not asked_count:
            raise VestigeError("the question has no token of its own: start it with a space or a new line")
        shared[-1], asked = shared[-1][:-asked_count], shared[-1][-asked_count:]

        question = self._with_candidates(item.question, asked, item.lead, item.candidates)
        for lists in ([list(chain(*regions)) for regions in regions_of], question.candidates):
            if len(set(map(tuple, lists))) < len(lists) or not all(lists) or not all(map(all, regions_of)):
                raise VestigeError("the tokenizer cannot tell two of the candidates apart, or the template drops them")
        region_texts = [self.renderer.tokenizer.decode(tokens) for tokens in regions_of[0]]
        if item.messages is None and item.kind not in (AS_TYPED.name, ANY_LAYOUT.name):
            longest = max(len(span) for (span,) in regions_of)
            regions_of = [[fit(span, longest, self._pad)] for (span,) in regions_of]

        regions = renderings[0].regions
        sources = {PLANTED: item.planted, REPEAT: item.planted, OTHER: item.twin, SCRAMBLED: item.twin}
        passages = {
            name: replace(
                _passage(shared, own, regions), question=asked, item=item, conversation=conversations[sources[name]]
            )
            for name, own in self._twins(item, regions_of[item.planted], regions_of[item.twin]).items()
        }

        def another(text: str) -> Tokens:
            return self._another_question(conversations[0], text, (regions_of[0][-1] + shared[-1])[-1])

        stated = len(self._statements(item))
        return RenderedItem(
            item=item,
            passages=passages,
            conversations=conversations,
            regions_of=regions_of,
            region_texts=region_texts,
            echoes=_echoes(item, regions),
            question=question,
            bare=self._with_candidates(item.question, asked, "", item.candidates).candidates
            if item.kind == "choice"
            else [],
            indirect=another(item.indirect) if item.indirect else None,
            retained=[
                RetainedFact(fact, another(fact.question), stated if fact.statement else 0) for fact in item.retained
            ],
            symbols=[
                self._with_candidates(fact.question, another(fact.question), fact.lead, item.candidates)
                for fact in item.symbols
            ],
            tokens_for=another,
        )


def _passage(shared: list[Tokens], own: list[Tokens], regions: list[Region]) -> Passage:
    runs = [*chain.from_iterable(zip(shared, own, strict=False)), shared[-1]]
    edges = list(accumulate(map(len, runs)))
    places = [(region.kind, range(*edges[2 * at : 2 * at + 2])) for at, region in enumerate(regions)]
    spans, echoes = (tuple(place for own_kind, place in places if own_kind == kind) for kind in ("span", "echo"))
    return Passage(list(chain(*runs)), spans, echoes=echoes)


def _echoes(item: Item, regions: list[Region]) -> list[Echo]:
    messages = item.messages or ()
    return [
        Echo(item=item.id, message=at + 1, role=messages[at]["role"], generated=bool(messages[at].get(marks.GENERATE)))
        for at in dict.fromkeys(region.message for region in regions if region.kind == "echo")
    ]
