"""The one pipeline: items are rendered, prefilled on a backend, changed by each arm, and probed."""

import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from vestige import __version__
from vestige.auditing import choice, item_notes
from vestige.auditing.plan import seconds_for
from vestige.auditing.rendering import ItemRenderer
from vestige.auditing.state_checks import StateChecks, max_context
from vestige.auditing.targets import target_of
from vestige.checks.subject import Subject
from vestige.core.arm import Layers
from vestige.core.backend import BACKENDS, Contexts, Need, Prefill, Reply, Workload
from vestige.core.batch import Batch
from vestige.core.cell_rows import Key
from vestige.core.conversation import GENERATE, strings_in
from vestige.core.function import UserFunction, is_out_of_memory
from vestige.core.probe import AnswerProbe, Probe
from vestige.core.rendered import PLANTED, REPEAT, TWINS, Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.template import EMPTY_REASONING
from vestige.core.tokenizer import load_tokenizer
from vestige.engine.runner import Runner
from vestige.errors import VestigeError
from vestige.probes.twin import TWIN
from vestige.relays.arrival import RelaySubject
from vestige.relays.receiver import open_receiver, with_receiver
from vestige.scrubbers.arm import Scrubber
from vestige.scrubbers.checks import ScrubberChecks
from vestige.store.item import Item
from vestige.store.records import Row, Setup, Sweep
from vestige.store.settings import Settings, stored_arm_name
from vestige.study.materials import Materials


def _name_of(item: Item) -> str:
    """A log's id may be an email address."""
    return item.where or f"item {item.id!r}"


class Pipeline:
    """Checks all that it can before the weights load. `close` must follow."""

    def __init__(
        self,
        settings: Settings,
        materials: Materials,
        model: Any = None,
        tokenizer: Any = None,
        given: UserFunction | None = None,
        receiver: Any = None,
    ) -> None:
        self.settings, self.materials = settings, materials
        functions = choice.load_functions(settings, given)
        self.renderer = Renderer(load_tokenizer(settings) if tokenizer is None else tokenizer)
        self.renderer.template.skip_reasoning()
        self.item_renderer = ItemRenderer(self.renderer, materials.filler)
        target = target_of(settings, model)
        limit = target.context_limit()
        self._require_text_fits(limit)
        self._render_items()
        self._require_items_fit(limit)
        self._opened = ExitStack()
        self.backend = self._opened.enter_context(closing(target.open(self.renderer)))
        try:
            self.receiver = self._receiver_of(self.backend, receiver)
            self._is_receiver_loaded, self._functions = receiver is not None, functions
            self.setup = self._start(functions)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._opened.close()

    def _receiver_of(self, sender: Any, model: Any = None) -> Any:
        """The backend that answers the questions."""
        if not self.settings.receiver:
            return sender
        return self._opened.enter_context(closing(open_receiver(self.settings, sender, model)))

    def _render_items(self) -> None:
        """Those that a sequential run may never reach are rendered when it does."""
        self.items: dict[str, RenderedItem] = {}
        self._residue_rows: dict[Key, Row] | None = None
        for item in self.materials.first(self.materials.least):
            self._rendered(item)

    def _rendered(self, item: Item) -> RenderedItem:
        if item.id not in self.items:
            self.items[item.id] = replace(self.item_renderer.render(item), index=self.materials.indices[item.id])
        return self.items[item.id]

    def _require_text_fits(self, limit: int | None) -> None:
        """Before a text that is far too long is tokenised once for each candidate."""
        for item in self.materials.items if limit else ():
            text = " ".join(strings_in([item.prefix, item.span, item.distractor, item.messages]))
            if limit and len(text) > 2 * limit and (length := len(self.renderer.control_text(text))) > 2 * limit:
                raise VestigeError(f"{_name_of(item)} needs {length:,} tokens, and the model's context holds {limit:,}")

    def _longest(self) -> tuple[int, Item]:
        """The longest context that any probe has, and its item."""
        distance, new_tokens = max(self.settings.distances), self.settings.max_new_tokens
        return max(
            ((one.length(distance, new_tokens), one.item) for one in self.items.values()), key=lambda pair: pair[0]
        )

    def _require_items_fit(self, limit: int | None) -> None:
        length, item = self._longest()
        if limit and length > limit:
            raise VestigeError(
                f"{_name_of(item)} needs {length:,} tokens at distance {max(self.settings.distances):,}, "
                f"and the model's context holds {limit:,}"
            )
        max_context(self.settings, limit)

    def _reasons_unprompted(self) -> bool:
        """Some templates leave it to the model to open `<think>`, so only a reply can tell."""
        renderer = self.renderer
        knows_tag = (
            "</think>" in str(renderer.tokenizer.chat_template) or "<think>" in renderer.tokenizer.added_tokens_encoder
        )
        if not knows_tag or Need.STATE not in self.backend.abilities:
            return False
        prompt = renderer.prompt("What is the code that I gave you?")
        return "</think>" not in prompt.text[prompt.question :] and self.backend.write([prompt.ids])[
            0
        ].lstrip().startswith("<think>")

    def _start(self, functions: dict[str, UserFunction]) -> Setup:
        settings, backend = self.settings, self.backend
        limit = min(filter(None, (backend.context_limit, self.receiver.context_limit)), default=None)
        self._require_items_fit(limit)
        length, _ = self._longest()
        longest_in_sweep = max_context(settings, limit)

        setup = backend.start(list(self.items.values()))
        if settings.receiver:
            setup = with_receiver(setup, self.receiver.start([]))
        if self._reasons_unprompted():
            self.renderer.template.answer_start += EMPTY_REASONING
            self._render_items()
        if any(message.get(GENERATE) for item in self.materials.items for message in item.messages or ()):
            self.item_renderer.writer = backend.write
            self._render_items()
        own_arms = {name: choice.function_arm(function) for name, function in functions.items()}
        if scrubber := settings.scrubber and Scrubber(functions[settings.scrubber], self.renderer):
            own_arms[settings.audited_arm] = scrubber.arm
        relayed = None
        if settings.relay and isinstance(backend, Runner):
            relayed = RelaySubject.of(functions[settings.relay], backend, self.receiver)
            own_arms[settings.relay] = relayed.arm
        self._attention_layers = setup.attention_layers
        layers = Layers(setup.attention_layers, setup.linear_layers, lambda: self._layer_order)
        self.arms, origins, skipped = choice.choose_arms(settings, own_arms, backend.abilities, layers)
        self.probes = choice.choose_probes(settings, backend)
        audited = stored_arm_name(settings.audited_arm)
        self.audited = next((arm for arm, name in origins.items() if name == audited), audited)
        self._subjects: dict[str, Subject] = {}
        self.checks: StateChecks | ScrubberChecks | None = None
        if scrubber and TWIN in self.probes:
            self.checks = ScrubberChecks(scrubber, settings, self.materials.real, lambda: list(self.items.values()))
        elif isinstance(backend, Runner) and TWIN in self.probes:
            most_spans = max(len(rendered.passage.spans) for rendered in self.items.values())
            self._subjects = {name: Subject(backend, arm) for name, arm in self.arms.items()}
            subject = self._subjects[self.audited] = relayed or self._subjects[self.audited]
            self.checks = StateChecks(subject, longest_in_sweep, most_spans, self._in_checkpoint_dtype)
        for one in {backend, self.receiver}:
            one.plan_batches(self._workload(length))

        return setup.model_copy(
            update={
                "versions": {"vestige": __version__, "python": platform.python_version(), **setup.versions},
                "redaction": self.audited,
                "arms": origins,
                "layer_order": vars(self).get("_layer_order", []),
                "skipped": skipped,
                "noise": max((check.error or 0.0 for check in setup.gates if check.passed), default=0.0),
                "prepares": {one.name: one.locate_prepare() for one in functions.values() if one.prepare},
                "echoes": [] if scrubber else item_notes.echoes(self.items.values()),
                "today": self.renderer.template.printed_date,
                "notes": [*setup.notes, *self._notes()],
            }
        )

    def _in_checkpoint_dtype(self) -> Subject | None:
        """None if a second copy of the model does not fit, or fails its self-checks."""
        dtype, arm = self._subjects[self.audited].runner.engine.stored_dtype, self.arms[self.audited]
        settings = self.settings.model_copy(update={"dtype": dtype})
        # Loaded afresh, for buffers that the file made in the first dtype.
        name, function = settings.audited_arm, self._functions.get(settings.audited_arm)
        if name.rpartition(":")[0].endswith(".py"):
            arm = choice.function_arm(function := choice.load_functions(settings, None)[name])
        if self._is_receiver_loaded:
            return None
        try:
            runner = self._opened.enter_context(closing(BACKENDS[settings.backend].open(settings, self.renderer)))
            receiver = self._receiver_of(runner)
            is_sound = all(check.passed for one in {runner, receiver} for check in one.start([]).gates)
        except (VestigeError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, VestigeError) or is_out_of_memory(error)):
                raise
            return None
        if is_sound and settings.relay and function:
            return RelaySubject.of(function, runner, receiver)
        return Subject(runner, arm) if is_sound else None

    def _set_aside(self, arm: str, reply: Reply, passages: dict[str, Passage]) -> Reply:
        if not (subject := self._subjects.get(arm)):
            return reply
        held, twins = reply.remainders, {}
        for name, found in reply.twins.items():
            run = subject.rerun(passages[PLANTED], passages[name])
            twins[name] = subject.set_aside.applied(found, held[PLANTED], held[name], run)
        return replace(reply, twins=twins)

    @cached_property
    def _layer_order(self) -> list[int]:
        return choice.rank_layers(self.backend, self.item_renderer, self._attention_layers)

    def _notes(self) -> Iterator[str]:
        items = list(self.items.values())
        yield from self.materials.notes
        yield from item_notes.template_notes(items, self.renderer)
        if Need.STATE in self.backend.abilities and not self.settings.scrubber:
            yield from item_notes.length_notes(items)
            if not self.checks:
                yield from item_notes.retention_notes(items, max(self.settings.distances))

    def _workload(self, longest: int, *, has_twins: bool = True) -> Workload:
        items, arms = self.items.values(), self.arms.values()
        has_tail = max(self.settings.distances) > 0 or any(rendered.passage.shape[-1] for rendered in items)
        reads_twin = any(probe.reads_twins for probe in self.probes if probe is not TWIN)
        variants = 1 + (len(TWINS) if has_twins and TWIN in self.probes else reads_twin)
        return Workload(
            arms=len(arms),
            held_contexts=1 + variants * (1 + sum(has_tail or arm.has_own_state for arm in arms)),
            forked_contexts=max(len(arms), *(probe.contexts_per_item for probe in self.probes)),
            longest=longest,
            items=len(self.materials.items),
            short_contexts=1 + variants,
            filler=max(self.settings.distances),
        )

    def _measure(self, items: list[RenderedItem], probes: list[Probe]) -> Iterator[Row]:
        """Distances in turn; every arm from one shared prefill; every probe from each arm."""
        settings, residue_rows = self.settings, self._residue_rows or {}
        fillers = [self.item_renderer.filler(rendered.item, max(settings.distances)) for rendered in items]
        prefills: dict[str, Prefill] = {}

        def passages(variant: str) -> list[Passage]:
            return [
                one.passages[variant].followed_by(filler[:distance]) for one, filler in zip(items, fillers, strict=True)
            ]

        def prefill(variant: str) -> Prefill:
            # Not by recursion: that reference cycle would keep the batch's state on the GPU until a collection.
            for needed in (PLANTED, variant):
                if needed not in prefills:
                    prefills[needed] = self.backend.prefill(passages(needed), prefills.get(PLANTED))
            return prefills[variant]

        def build(arm: str, variant: str) -> Contexts:
            return self.arms[arm].apply(prefill(variant))

        def has_residue(arm: str, rendered: RenderedItem) -> bool:
            return (rendered.item.payload, distance, arm) in residue_rows

        compare = self.checks.compare if self.checks else None
        text_twins = self.checks.twins if isinstance(self.checks, ScrubberChecks) else None
        # Decoding uses up the prefilled question, so probes that only score it come first.
        probes = sorted(probes, key=lambda probe: (not probe.shares_question, isinstance(probe, AnswerProbe)))
        for distance, arms in self.backend.schedule(list(self.arms), settings.all_distances, len(items)):
            for variant, existing in prefills.items():
                existing.passages = passages(variant)
            batch = Batch(
                self.receiver, items, distance, arms, self.audited, build, passages, compare, text_twins, has_residue
            )
            batch.set_aside, batch.sender = self._set_aside, self.backend
            batch.prompts = [prompt for probe in probes for prompt in probe.greedy_prompts(batch)]
            for probe in probes:
                yield from probe.measure(batch)
        ids = {rendered.item.id for rendered in items}
        yield from (row for row in residue_rows.values() if row.item in ids)

    def _next_batch(self, waiting: list[RenderedItem], probes: list[Probe], *, mixed: bool = False) -> int:
        is_slow = not self.settings.few_state_items and any(probe.is_slow for probe in probes)
        return 1 if is_slow else self.backend.next_batch(waiting, mixed=mixed)

    def _batches(self, waiting: list[RenderedItem], probes: list[Probe], *, mixed: bool = False) -> Iterator[list[Row]]:
        while waiting:
            count = self._next_batch(waiting, probes, mixed=mixed)
            try:
                rows = list(self._measure(waiting[:count], probes))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows = None
            except VestigeError as error:
                if self.backend.errors_may_pass:
                    raise VestigeError(f"{error}. The same command resumes the run") from error
                raise
            if rows is None:  # Outside the handler, whose traceback holds the batch's tensors.
                self.forget_damage()
                for one in {self.backend, self.receiver}:
                    one.make_room(count)
                continue
            waiting = waiting[count:]
            yield rows

    def forget_damage(self) -> None:
        """The row that showed it may not be stored."""
        if self.checks:
            self.checks.is_damaged = False

    def _early_residue(self) -> dict[Key, Row]:
        """Twins on each payload's first item. Where they differ, those of the others could change no finding."""
        has_other_rows = any(probe.changes_verdict for probe in self.probes)
        if not isinstance(self.checks, StateChecks) or not has_other_rows:
            return {}
        first = list(map(self._rendered, self.materials.first(1)))
        rows = [row for some in self._batches(first, [TWIN], mixed=True) for row in some]
        self.forget_damage()
        return {
            (row.payload, row.distance, row.arm): row
            for row in rows
            if row.twins and not all(one.identical for one in row.twins.values()) and row.twins[REPEAT].identical
        }

    def rows(self, items: list[Item], today: str | None = None) -> Iterator[list[Row]]:
        """Measure items in batches, and yield each batch's rows. A resumed run keeps the date that it began with."""
        if today and today != self.renderer.template.printed_date:
            self.renderer.template.today = datetime.fromisoformat(today)
            self._render_items()
        if items and self._residue_rows is None:
            self._residue_rows = self._early_residue()
            cells = len({item.payload for item in self.materials.items}) * len(self.settings.all_distances)
            if len(self._residue_rows) == cells * (len(self.arms) - 1):  # No more twins will be needed.
                self.backend.plan_batches(self._workload(self._longest()[0], has_twins=False))
        return self._batches(self._in_order(items), self.probes)

    def _in_order(self, items: list[Item]) -> list[RenderedItem]:
        """Like lengths side by side make for fewer calls."""
        order = {payload: at for at, payload in enumerate(dict.fromkeys(item.payload for item in items))}
        return sorted(map(self._rendered, items), key=lambda one: (order[one.item.payload], len(one.question.tokens)))

    def seconds_for(self, count: int) -> float | None:
        pace = self.backend.pace()
        if pace is None:
            return None
        # Arms that only edit the shared prefill nearly always leave residue, and then twins stop at the first item.
        has_twins = self.arms[self.audited].has_own_state
        return seconds_for(self.settings, list(self.items.values()), count, pace, has_twins=has_twins)

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        if not self.checks:
            raise VestigeError("this backend gives no access to its cache, so the release gate cannot check it")
        return self.checks.sweep(advance)
