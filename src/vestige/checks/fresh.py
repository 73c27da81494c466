"""Is the rest intact? Compares what a redaction left with a fresh prefill of the kept text by the engine itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from vestige.checks import errors
from vestige.checks.errors import Measure
from vestige.checks.forms import Form, PlaceholderFinder, forms
from vestige.checks.passages import PassageMaker
from vestige.checks.subject import Subject
from vestige.core.rendered import Passage
from vestige.core.state import Redacted, Slot, Snapshot
from vestige.engine.self_checks import amplifies_rounding
from vestige.errors import RedactionError
from vestige.store.records import Cause, FreshComparison

_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-3, 0.5
"""On a relative error of the state. Another token's KV entry differs by about 1."""
_NOISE_MARGIN = 4
_REDRAWS = 4
_CALIBRATION_CALLS = [21, 30, 17, 9, 1, 1, 1]
_COULD_BE_NOISE = ("linear-state", "kv-entries", "key-positions", "logits")

Tensors = dict[Slot, Tensor]
Again = Callable[[int], tuple[Passage, Redacted]]
Place = tuple[object, ...]
"""Where a comparison failed: its form, and a tensor, one KV entry of it, or the logits."""


class _Compared(NamedTuple):
    result: FreshComparison
    places: set[Place]


class FreshCheck:
    """Counts of KV entries and positions must be exact. Values must agree up to the rounding that was measured."""

    def __init__(self, subject: Subject, maker: PassageMaker) -> None:
        self.subject, self.maker = subject, maker
        self.placeholders = PlaceholderFinder(subject, maker)
        self._least_tolerance = max(_LEAST_TOLERANCE, _NOISE_MARGIN * subject.runner.info.epsilon)
        self._is_noisy = (
            amplifies_rounding(subject.runner, subject.runner.tolerance)
            or subject.runner.info.epsilon > _LEAST_TOLERANCE / 10
        )

    def compare(self, passage: Passage, left: Redacted, again: Again | None = None) -> FreshComparison:
        """`again` makes the same calls with other text. By default that is one call, at the passage's shape."""
        each = self._against_each_form(passage, left)
        results = [one.result for one in each]
        drift = min((one.drift for one in results if one.drift is not None), default=None)
        if not results[-1].causes:
            return results[-1]
        unlucky = [one for one in each if self._may_be_chance(one.result, left)]
        places = {place for one in unlucky for place in one.places}
        if unlucky and not self._recurs(again or partial(self._redrawn, passage), places):
            return FreshComparison(form=unlucky[0].result.form, drift=drift)
        # Right values at a wrong position are nearer to the truth than wrong values.
        nearest = min(results, key=lambda one: sum(cause.code != "positions" for cause in one.causes))
        return nearest.model_copy(update={"drift": drift})

    def _forms(self, passage: Passage, left: Redacted) -> list[Form]:
        found = forms(passage, self.placeholders.find(passage, left))
        return [form for form in found if self.subject.runner.info.skips_positions or not form.has_gap]

    def form_held(self, passage: Passage, left: Redacted) -> Form | None:
        """The form with the cache's number of KV entries and its next position, whatever the values are."""
        snapshot, candidates = left.snapshot, self._forms(passage, left)
        placed = (form for form in candidates if form.next_position == snapshot.next_position)
        return next((form for form in placed if not self._count_causes(form, snapshot)), None)

    @cached_property
    def _tolerances(self) -> dict[Measure, float]:
        """From what splitting a prefill into other calls does to each of this model's state tensors."""
        count = sum(_CALIBRATION_CALLS)
        tokens, positions = self.maker.make((count - 1, 1, 0)).tokens, list(range(count))
        whole, split = (
            self.subject.runner.fresh_prefill(tokens, positions, sizes) for sizes in ([count], _CALIBRATION_CALLS)
        )
        noise = errors.relative_errors(split, whole)
        return {measure: max(self._least_tolerance, _NOISE_MARGIN * error) for measure, error in noise.items()}

    def _least_tolerances(self, snapshot: Snapshot) -> dict[Measure, float]:
        return {Measure(slot, of): self._least_tolerance for slot in snapshot.tensors for of in ("worst", "median")}

    def _may_be_chance(self, found: FreshComparison, left: Redacted) -> bool:
        """Rounding has long tails in 16 bits, and can send a token to another expert. Neither reaches layer 0."""
        first_layer = min(slot.layer for slot in left.snapshot.tensors)
        return self._is_noisy and all(
            cause.code in _COULD_BE_NOISE and first_layer not in cause.layers for cause in found.causes
        )

    def _redrawn(self, passage: Passage, draw: int) -> tuple[Passage, Redacted]:
        other = self.maker.make(passage.shape, draw)
        return other, self.subject.redact(other)

    def _recurs(self, again: Again, places: set[Place]) -> bool:
        """A fault comes back at the same place with other text of the same shape. Bad luck in rounding does not."""
        for draw in range(1, _REDRAWS + 1):
            try:
                other, left = again(draw)
            except RedactionError:
                return True
            each = self._against_each_form(other, left)
            if not any(self._may_be_chance(one.result, left) for one in each):
                return True
            places = places & {place for one in each for place in one.places}
            if not each[-1].result.causes or not places:
                return False
        return True

    def _against_each_form(self, passage: Passage, left: Redacted) -> list[_Compared]:
        """The forms with the right number of KV entries, up to the first that matches; or else the nearest."""
        candidates = self._forms(passage, left)
        snapshot = left.snapshot
        fitting = [form for form in candidates if not self._count_causes(form, snapshot)]
        found = []
        for form in sorted(fitting or candidates, key=lambda form: abs(form.next_position - snapshot.next_position)):
            found.append(self._against(form, passage, left))
            if not found[-1].result.causes or not fitting:
                break
        return found

    def _allowed_counts(self, form: Form, layer: int) -> tuple[int, int]:
        """A sliding window is counted in entries by a stock cache, and in positions by `drop_rows`."""
        window = self.subject.runner.info.windows[layer]
        if not window:
            return len(form.tokens), len(form.tokens)
        by_position = sum(position > form.next_position - window for position in form.positions)
        return min(len(form.tokens), window - 1), by_position

    def _count_causes(self, form: Form, snapshot: Snapshot) -> list[Cause]:
        layers_by_excess = defaultdict(list)
        for layer in self.subject.runner.info.windows:
            count, allowed = snapshot.tensors[Slot(layer, "keys")].shape[2], self._allowed_counts(form, layer)
            if count not in allowed:
                layers_by_excess[count - allowed[0]].append(layer)
        return [
            Cause(
                code="extra-entries" if excess > 0 else "missing-entries",
                count=abs(excess),
                layers=[] if len(layers) == len(self.subject.runner.info.windows) else layers,
            )
            for excess, layers in layers_by_excess.items()
        ]

    def _prefill(self, form: Form, call_sizes: list[int]) -> Tensors:
        return self.subject.runner.fresh_prefill(form.tokens, form.positions, call_sizes)

    def _logits_after(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        return self.subject.runner.logits_after(snapshots, tokens)

    def _reference(self, form: Form, call_sizes: list[int], like: Snapshot) -> Snapshot:
        tensors = self._prefill(form, call_sizes)
        for slot, tensor in tensors.items():
            if slot.is_kv and (count := like.tensors[slot].shape[2]) in self._allowed_counts(form, slot.layer):
                tensors[slot] = tensor[:, :, tensor.shape[2] - count :]
        return Snapshot(tensors, form.next_position)

    def _against(self, form: Form, passage: Passage, left: Redacted) -> _Compared:
        snapshot, runner = left.snapshot, self.subject.runner
        reference = self._reference(form, [len(form.tokens)], snapshot)
        own_logits, logits = self._logits_after([snapshot, reference], passage.question)
        result = FreshComparison(form=form.name, drift=errors.drift(own_logits, logits))
        if causes := self._count_causes(form, snapshot):
            return _Compared(result.model_copy(update={"causes": causes}), set())

        # No rounding explains so large an error there, so the calls that would measure rounding are spared.
        is_plainly_wrong = _first_linear_error(snapshot.tensors, reference.tensors) > _MOST_TOLERANCE
        tolerances = self._least_tolerances(reference) if is_plainly_wrong else self._tolerances
        logit_tolerance = runner.tolerance
        offset, gap = snapshot.next_position - form.next_position, errors.largest_gap(own_logits, logits)
        expected, call_sizes = reference.tensors, _call_sizes(len(form.tokens), left.trace.calls)
        wrong = _past_tolerance(snapshot.tensors, expected, tolerances)
        # The redaction's calls, or the kernels that made its cache, may only have rounded differently.
        for rounding in (nullcontext, runner.rounding_otherwise)[: 1 + self._is_noisy]:
            if is_plainly_wrong or (not wrong and (gap <= logit_tolerance or offset)):
                break
            with rounding():
                again = self._reference(form, call_sizes, snapshot)
            (logits_again,) = self._logits_after([again], passage.question)
            noise = errors.relative_errors(again.tensors, reference.tensors)
            tolerances = {measure: max(tolerances[measure], _NOISE_MARGIN * noise[measure]) for measure in noise}
            logit_tolerance = max(logit_tolerance, _NOISE_MARGIN * errors.largest_gap(logits_again, logits))
            expected = again.tensors if rounding is nullcontext else expected
            wrong = _past_tolerance(snapshot.tensors, expected, tolerances)
            gap = min(gap, errors.largest_gap(own_logits, logits_again))

        causes = list(_value_causes(snapshot.tensors, expected, wrong, tolerances))
        places: set[Place] = {(form.name, *place) for place in _places(snapshot.tensors, expected, wrong, tolerances)}
        if offset:
            causes.append(Cause(code="positions", count=offset))
        if gap > logit_tolerance:
            places.add((form.name, "logits"))
            causes = causes or [Cause(code="logits", size=gap)]
        return _Compared(result.model_copy(update={"causes": causes}), places)


def _call_sizes(total: int, calls: list[list[int]]) -> list[int]:
    """Calls that read `total` tokens and end as the redaction's own did."""
    sizes: list[int] = []
    for call in filter(None, reversed(calls)):
        if len(call) > total:
            break
        sizes.insert(0, len(call))
        total -= len(call)
    if not sizes:
        return list(filter(None, (total - total // 2, total // 2)))
    return list(filter(None, (total, *sizes)))


def _first_linear_error(found: Tensors, expected: Tensors) -> float:
    """Of the linear state in the first layer, which has read only the embeddings. 0 if it has none."""
    first = min(slot.layer for slot in expected)
    linear = {slot: tensor for slot, tensor in expected.items() if slot.layer == first and slot.is_linear}
    return max(errors.relative_errors(found, linear).values(), default=0.0)


def _past_tolerance(found: Tensors, expected: Tensors, tolerances: dict[Measure, float]) -> dict[Measure, float]:
    return {
        measure: error
        for measure, error in errors.relative_errors(found, expected).items()
        if error > min(tolerances.get(measure, math.inf), _MOST_TOLERANCE)
    }


def _wrong_entries(found: Tensor, expected: Tensor, tolerance: float) -> list[int]:
    return (errors.entry_errors(found, expected) > min(tolerance, _MOST_TOLERANCE)).nonzero()[:, 0].tolist()


def _places(
    found: Tensors, expected: Tensors, wrong: dict[Measure, float], tolerances: dict[Measure, float]
) -> Iterator[Place]:
    for measure in wrong:
        slot = measure.slot
        if slot.is_linear or measure.of == "median":
            yield (measure,)
        else:
            yield from ((slot, entry) for entry in _wrong_entries(found[slot], expected[slot], tolerances[measure]))


def _value_causes(
    found: Tensors, expected: Tensors, wrong: dict[Measure, float], tolerances: dict[Measure, float]
) -> Iterator[Cause]:
    """Only the kind of state that goes wrong first: every later layer has read it."""
    if not wrong:
        return
    slots = sorted({measure.slot for measure in wrong})
    first_layer = [slot for slot in slots if slot.layer == slots[0].layer]
    is_linear = any(slot.is_linear for slot in first_layer)
    alike = [slot for slot in slots if slot.is_linear == is_linear]
    layers = list(dict.fromkeys(slot.layer for slot in alike))
    size = max(error for measure, error in wrong.items() if measure.slot in alike)
    if is_linear:
        is_blank = not any(torch.any(found[slot]) for slot in alike)
        kinds = " and ".join(dict.fromkeys(slot.kind for slot in alike))
        yield Cause(code="linear-blank" if is_blank else "linear-state", layers=layers, size=size, text=kinds)
        return
    slot = first_layer[0]
    limit = min(tolerances[measure] for measure in wrong if measure.slot == slot)
    entries = _wrong_entries(found[slot], expected[slot], limit)
    only_keys = [one.kind for one in first_layer] == ["keys"]
    code = "key-positions" if only_keys else "kv-entries"
    yield Cause(code=code, layers=layers, size=size, count=len(entries), first=entries[0])
