"""Did the rest arrive? The comparison with a fresh prefill, allowing for what a relay may add to the kept text."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, pairwise, product

from torch import Tensor

from vestige.checks.forms import Form, Placeholders, forms
from vestige.checks.fresh import Again, FreshCheck, Tensors
from vestige.checks.passages import PassageMaker
from vestige.checks.subject import Subject
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.core.state import Redacted, Snapshot, Trace
from vestige.engine.protocol import Engine
from vestige.engine.runner import Runner
from vestige.errors import RedactionError
from vestige.relays.calls import LATENT, Call, read_embedding
from vestige.relays.first_call import first_calls
from vestige.relays.hand_off import Relay, RelayTrace
from vestige.store.records import FreshComparison

_TRIAL_SHAPES = ((7, 3, 6), (7, 3, 6), (9, 5, 11))
_TRIAL_DRAW = -200
_LAST_CALLS = 3
"""The last call into the cache that is handed over is among this many last calls, or is known by its cache."""


@dataclass(frozen=True)
class Additions:
    """What the relay puts around the kept text, whatever that is: tokens, and `LATENT` for each latent step."""

    before: list[int]
    in_span: list[int]
    after: list[int]
    opener: Engine
    """The model that reads `before`."""
    lead: int = 0
    """1 if the text's first token, such as BOS, stays in front of `before`."""
    rows: list[Tensor | None] = field(default_factory=list, compare=False)
    """The embeddings that were fed up to the end of `before`, for a relay that feeds them only once."""


@dataclass(frozen=True)
class RelayedForm(Form):
    readers: list[Engine] = field(default_factory=list, compare=False)
    """The model that read each token."""
    latents: dict[int, Tensor] = field(default_factory=dict, compare=False)


def _histories(trace: Trace) -> Iterator[list[Call]]:
    """Each run of calls that may have ended in the cache that was handed over. A relay may work on copies too."""
    assert isinstance(trace, RelayTrace)
    for cache in dict.fromkeys([trace.cache, *(call.cache for call in reversed(trace.fed))]):
        yield [call for call in trace.fed if call.cache == cache]
    yield from (trace.fed[: len(trace.fed) - last] for last in range(min(_LAST_CALLS, len(trace.fed))))


def _index_of(part: list[int], tokens: list[int], start: int = 0) -> int | None:
    return next((at for at in range(start, len(tokens) - len(part) + 1) if tokens[at : at + len(part)] == part), None)


def _without_first_token(passage: Passage) -> Passage:
    spans = tuple(range(span.start - 1, span.stop - 1) for span in passage.spans)
    return Passage(passage.tokens[1:], spans, passage.question)


def _additions_in(tokens: list[int], held: int, passage: Passage, opener: Engine) -> Iterator[Additions]:
    """If `tokens` hold the kept text of a passage with one span. Their first `held` were not fed, so add nothing."""
    opening, tail = (passage.tokens[kept.start : kept.stop] for kept in passage.kept)
    if (start := _index_of(opening, tokens)) is None or (start and held):
        return
    if (resume := _index_of(tail, tokens, start + len(opening))) is None:
        return
    in_span = tokens[start + len(opening) : resume]
    is_whole = opening + in_span + tail == passage.tokens
    if is_whole or not in_span or held <= len(opening):
        yield Additions(tokens[:start], [] if is_whole else in_span, tokens[resume + len(tail) :], opener)


@dataclass(frozen=True, kw_only=True)
class RelaySubject(Subject):
    relay: Relay

    @staticmethod
    def of(function: UserFunction, sender: Runner, receiver: Runner) -> "RelaySubject":
        relay = Relay(function, sender, receiver)
        return RelaySubject(sender, relay.arm, other_engines=tuple(relay.engines[1:]), relay=relay)


class ArrivalCheck(FreshCheck):
    """Learns the additions once, from a made-up passage. Every later hand-off must then have the same ones.

    A wrong guess can only fail a relay: each reference holds all of the kept text.
    """

    def __init__(self, subject: RelaySubject, maker: PassageMaker) -> None:
        super().__init__(subject, maker)
        self.relay, self.sender = subject.relay, subject.runner.engine
        # At once: a relay that keeps its prompt's cache feeds the prompt on its first call only.
        self.additions: Additions | None = None
        with suppress(RedactionError):  # The items and the sweep report that.
            self.additions = self._learn()

    def _lengths(self, passage: Passage, snapshot: Snapshot) -> list[int]:
        """How many tokens and latent steps the state may hold."""
        windows = self.sender.info.windows
        whole = [one for slot, one in snapshot.tensors.items() if slot.kind == "keys" and not windows[slot.layer]]
        if whole:
            return [max(keys.shape[2] for keys in whole)]
        return [snapshot.next_position, snapshot.next_position - sum(map(len, passage.spans))]

    def _guesses(self, passage: Passage, left: Redacted) -> Iterator[Additions]:
        """The state is taken to be a start of the sender's text, and then the relay's last calls."""
        endings = (history[first:] for history in _histories(left.trace) for first in range(len(history)))
        texts = passage.without(*passage.spans), passage.tokens
        for length, calls, text in product(self._lengths(passage, left.snapshot), endings, texts):
            fed = [token for call in calls for token in call.tokens]
            if 0 <= (held := length - len(fed)) <= len(text):
                tokens, opener = text[:held] + fed, calls[0].reader
                rows = [None] * held + [row for call in calls for row in call.rows]
                found = list(_additions_in(tokens, held, passage, opener))
                if not found and tokens[:1] == text[:1]:
                    rest = _additions_in(tokens[1:], max(0, held - 1), _without_first_token(passage), opener)
                    found = [replace(added, lead=1) for added in rest]
                yield from (replace(added, rows=rows[: added.lead + len(added.before)]) for added in found)

    def _learn(self) -> Additions | None:
        """Text that is read twice would look like a prompt, but not one of the same length at another shape."""
        first, later, second = (self.maker.make(shape, _TRIAL_DRAW - at) for at, shape in enumerate(_TRIAL_SHAPES))
        trials, other = first_calls(self.subject, first, later), self.subject.redact(second)
        fitting, lengths = list[Additions](), self._lengths(second, other.snapshot)
        for guess in (guess for trial in trials for guess in self._guesses(*trial)):
            held = (len(form.tokens) for form in self._with_additions(second, other, guess, []))
            if guess not in fitting and any(length in lengths for length in held):
                fitting.append(guess)
        # Calls into copies of a cache can be put together in several ways.
        for guess in fitting if len(fitting) > 1 else ():
            self.additions = guess
            if not self._against_each_form(second, other)[-1].result.causes:
                return guess
        return next(iter(fitting), None)

    def _with_additions(self, passage: Passage, left: Redacted, added: Additions, plain: list[Form]) -> list[Form]:
        """Around the `plain` forms, those with the placeholder, and the sender's whole text."""
        fillings: list[Placeholders | None] = [left.trace.replacement or [added.in_span] * len(passage.spans)]
        if len(set(added.in_span)) == 1:
            fillings.append([added.in_span[:1] * len(span) for span in passage.spans])
        end = len(passage.tokens)
        bare = [*plain, *(form for filling in fillings for form in forms(passage, filling))]
        found: list[Form] = []
        # A span may hold the first token. The relay then puts its own there, or the first that is kept.
        openings = [(0, added.before)]
        if added.lead:
            openings = [(1, added.before), *[(0, [self.maker.first, *added.before])] * (passage.spans[0].start == 0)]
        for form, (lead, before) in product((*bare, Form("whole", passage.tokens, list(range(end)), end)), openings):
            shift, tokens = len(before), form.tokens[:lead] + before + form.tokens[lead:] + added.after
            stop = shift + form.next_position + len(added.after)
            positions = [*range(shift), *(shift + one for one in form.positions), *range(stop - len(added.after), stop)]
            new = Form(form.name, tokens, positions, stop)
            if new not in found and (self.sender.info.skips_positions or not new.has_gap):
                found.append(new)
        return found

    def _as_read(self, form: Form, left: Redacted, added: Additions) -> RelayedForm:
        """With the models and the latent steps of the calls that its end consists of."""

        def matching(history: list[Call]) -> tuple[int, list[Call]]:
            start, calls = len(form.tokens), list[Call]()
            for call in reversed(history):
                if not call.reads(form.tokens[max(0, start - len(call.tokens)) : start]):
                    break
                start, calls = start - len(call.tokens), [call, *calls]
            return start, calls

        start, calls = min(map(matching, _histories(left.trace)), key=lambda found: found[0])
        readers = [added.opener if index < added.lead + len(added.before) else self.sender for index in range(start)]
        readers += [call.reader for call in calls for _ in call.tokens]
        rows = [*(added.rows + [None] * start)[:start], *(row for call in calls for row in call.rows)]
        latents = {at: row for at, row in enumerate(rows) if form.tokens[at] == LATENT and row is not None}
        return RelayedForm(form.name, form.tokens, form.positions, form.next_position, readers, latents)

    def _forms(self, passage: Passage, left: Redacted) -> list[Form]:
        nothing = Additions([], [], [], self.sender)
        plain = super()._forms(passage, left)
        found = [
            self._as_read(form, left, added)
            for added in filter(None, (self.additions, nothing))
            for form in self._with_additions(passage, left, added, plain if added is nothing else [])
        ]
        whole = [form for form in found if form.tokens.count(LATENT) == len(form.latents)]
        return [form for at, form in enumerate(whole) if form not in whole[:at]]

    def _prefill(self, form: Form, call_sizes: list[int]) -> Tensors:
        """The latent steps are fed as the relay fed them. Whether they depend on a span is for twins to tell."""
        assert isinstance(form, RelayedForm)
        runs = groupby(range(len(form.tokens)), lambda at: (form.readers[at], form.positions[at] - at))
        ends = {0, *accumulate(len(list(run)) for _, run in runs), *accumulate(call_sizes)}
        cache = self.sender.empty()
        for start, stop in pairwise(sorted(ends | {at + side for at in form.latents for side in (0, 1)})):
            if start in form.latents:
                read_embedding(form.readers[start], cache, form.latents[start], form.positions[start])
            else:
                form.readers[start].extend(cache, form.tokens[start:stop], form.positions[start])
        return dict(sorted(self.sender.tensors(cache).items()))

    def _logits_after(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        return self.relay.receiver.logits_after(snapshots, tokens)

    def form_held(self, passage: Passage, left: Redacted) -> Form | None:
        """None, so that no second call is made: the cache is the receiver's now."""
        return None

    def compare(self, passage: Passage, left: Redacted, again: Again | None = None) -> FreshComparison:
        assert isinstance(left.trace, RelayTrace)
        return super().compare(passage, left, again).model_copy(update={"handed_bytes": left.trace.handed_bytes})
