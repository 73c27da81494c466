"""Measures a study on one loaded model."""

import copy
import gc
import math
import platform
import random
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
import transformers

from vestige import __version__
from vestige.arms.builtin import Arm
from vestige.arms.resolve import UnfitArmError, resolve
from vestige.arms.user import Redaction
from vestige.checks.fresh import FreshCheck
from vestige.checks.subject import NEXT_TOKENS, Case
from vestige.checks.sweep import Sweeper
from vestige.engine import loading
from vestige.engine.host import Host
from vestige.engine.reader import Reader
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.gates.gates import Gates
from vestige.items.filler import sentences
from vestige.items.item import Item
from vestige.items.prompts import Prompter
from vestige.items.trials import Trial, TrialMaker
from vestige.measure.batch import measure_batch
from vestige.measure.importance import rank_layers
from vestige.measure.sizing import Sizes, choose_sizes, free_bytes, weight_bytes
from vestige.measure.subject import ArmSubject, case_maker
from vestige.probes.panel import Panel
from vestige.runs.records import FreshComparison, Gate, Row, Setup, Sweep
from vestige.study import arm_names, shapes
from vestige.study.materials import Materials
from vestige.study.study import Study

_FEWEST_CALL_TOKENS = 64
_SPARE_POSITIONS = 32
"""For a placeholder that is longer than its span."""
_MOST_QUESTION_TOKENS = 64


def run_gates(reader: Reader, prompter: Prompter, study: Study) -> tuple[list[Gate], float, list[str]]:
    """The gates, their tolerance in the data's dtype, and notes."""
    host, text = reader.host, prompter.plain(sentences(random.Random(0), 60))
    gates = Gates(reader, text)
    results = gates.run()
    if not study.gates_in_float32 or host.dtype == torch.float32:
        return results, gates.tolerance, []
    if study.device_map or 3.5 * weight_bytes(host) > free_bytes(host.device):
        return (
            results,
            gates.tolerance,
            ["The gates were not also run in float32: a copy of the model does not fit."],
        )
    return results + Gates(Reader(Host(copy.deepcopy(host.model).float())), text).run(), gates.tolerance, []


def _require_fit(trials: list[Trial], study: Study, config: Any) -> None:
    longest = max(trials, key=lambda trial: trial.length(0, study.max_new_tokens))
    length = longest.length(max(study.distances), study.max_new_tokens)
    if length > (most := getattr(config, "max_position_embeddings", None) or math.inf):
        raise VestigeError(
            f"item {longest.item.id!r} needs {length:,} tokens at distance {max(study.distances):,}, "
            f"and the model's context holds {most:,}"
        )


def _max_context(study: Study, config: Any) -> int:
    """The longest context in the sweep."""
    limit = getattr(config, "max_position_embeddings", None) or math.inf
    wanted = study.max_context or (sum(study.shape) if study.shape else 0)
    if wanted > limit:
        raise VestigeError(f"the sweep needs {wanted:,} tokens, and the model's context holds {limit:,}")
    return int(min(wanted or shapes.DEFAULT_MAX_CONTEXT, limit - NEXT_TOKENS - _SPARE_POSITIONS))


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


class LocalSource:
    """Checks all that it can before the weights load, then runs the gates."""

    def __init__(
        self,
        study: Study,
        materials: Materials,
        model: Any = None,
        tokenizer: Any = None,
        given: Redaction | None = None,
    ) -> None:
        self.study = study
        names = list(dict.fromkeys((*arm_names.CONTROLS, study.redaction, *study.arms)))
        functions = {
            name: given if given and name == given.name else Redaction.load(name)
            for name in filter(arm_names.is_function, names)
        }
        config = loading.load_config(study) if model is None else model.config.get_text_config()
        self.prompter = Prompter(loading.load_tokenizer(study) if tokenizer is None else tokenizer)
        self.maker = TrialMaker(self.prompter, max(study.distances), materials.filler)
        self.trials = {item.id: self.maker.make(item) for item in materials.items}
        _require_fit(list(self.trials.values()), study, config)
        self.max_context = _max_context(study, config)
        self.host = host = Host(loading.load_model(study) if model is None else model)
        if len(self.prompter.tokenizer) > host.vocabulary:
            raise VestigeError(f"the tokenizer has {len(self.prompter.tokenizer)} tokens, the model {host.vocabulary}")
        self.reader = Reader(host)
        self.arms: dict[str, Arm] = {}
        origins, skipped = self._resolve(names, functions)
        gates, tolerance, notes = run_gates(self.reader, self.prompter, study)
        self.sizes = choose_sizes(host, study, self.arms, list(self.trials.values()))
        if uneven := sum(trial.uneven for trial in self.trials.values()):
            notes.append(
                f"In {uneven} items the candidates differ in token length. Where positions keep their gap, the gap "
                "alone can give the draw away, even in a cell that is erased."
            )
        followed = [item for item in materials.items if item.distractor or max(study.distances)]
        if followed and "twin" not in study.probes and not any(item.retains_after_span for item in followed):
            notes.append("No retained fact stands after the span, so losing the text that follows it would go unseen.")
        settings = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
        tokens = [self.prompter.tokenizer.get_vocab(), self.prompter.tokenizer.chat_template]
        self.setup = Setup(
            model=study.model,
            revision=getattr(host.model.config, "_commit_hash", None) or study.revision,
            model_type=host.model.config.model_type,
            fingerprint=digest([host.fingerprint(), repr(sorted(settings.items())), tokens]),
            dtype=str(host.dtype).removeprefix("torch."),
            kernels=loading.kernels(host),
            versions={
                "vestige": __version__,
                "transformers": transformers.__version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            attention_layers=list(host.layout.attention_layers),
            linear_layers=list(host.layout.linear_layers),
            redaction=next(row for row, name in origins.items() if name == arm_names.row_name(study.redaction)),
            arms=origins,
            layer_order=self.layer_order if any(arm.startswith("mask-top:") for arm in self.arms) else [],
            skipped=skipped,
            gates=gates,
            tolerance=tolerance,
            noise=max((gate.error or 0.0 for gate in gates if gate.passed), default=0.0),
            prepares={arm_names.row_name(name): one.locate_prepare() for name, one in functions.items() if one.prepare},
            notes=notes,
        )
        self.subject = ArmSubject(self.reader, self.arms[self.setup.redaction], tolerance)
        self.is_damaged = False

    @cached_property
    def fresh_check(self) -> FreshCheck:
        return FreshCheck(self.subject, case_maker(self.prompter, self.host.vocabulary, self.study.all_seeds[0]))

    def _compare_with_fresh(self, panel: Panel, arm: str, row: int) -> FreshComparison | None:
        """One item that does not match settles `intact`, unless the largest drift is wanted."""
        if arm != self.setup.redaction or (self.is_damaged and self.study.max_drift is None):
            return None
        trial = panel.trials[row]
        tokens = trial.prefix + trial.spans["planted"] + trial.tail(panel.distance)
        case = Case(tokens, (trial.span,), trial.question.tokens[:_MOST_QUESTION_TOKENS])
        found = self.fresh_check.compare(case, self.subject.left_in(panel.arms[arm], row))
        self.is_damaged |= bool(found.causes)
        return found

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        study = self.study
        planned = [study.shape] if study.shape else shapes.plan(self.max_context, study.all_seeds[0])
        sweeper = Sweeper(self.subject, self.fresh_check.maker, self.fresh_check, self.max_context)
        try:
            for sweep in sweeper.steps(planned, shrink=not study.shape, all_drifts=study.max_drift is not None):
                advance(len(sweep.shapes), len(planned))
            return sweep
        except (RuntimeError, MemoryError) as error:
            if _is_out_of_memory(error):
                raise VestigeError("out of memory in the shape sweep. Give a smaller --max-context") from error
            raise

    def _resolve(self, names: list[str], functions: dict[str, Redaction]) -> tuple[dict[str, str], dict[str, str]]:
        """Fills `arms`. Returns the name in the study that each came from, and why any was skipped."""
        origins: dict[str, str] = {}
        skipped = {}
        for name in names:
            try:
                if name in functions:
                    found = {arm_names.row_name(name): Arm(functions[name].build, copies=True)}
                else:
                    found = resolve(name, self.host.layout, lambda: self.layer_order)
            except UnfitArmError as error:
                if name == self.study.redaction or not self.study.skip_unfit_arms:
                    raise
                skipped[name] = str(error)
                continue
            if name == self.study.redaction and len(found) > 1:
                raise VestigeError(f"{name!r} stands for several arms, so it cannot be the redaction")
            self.arms |= found
            for arm in found:
                origins.setdefault(arm, arm_names.row_name(name))
        return origins, skipped

    @cached_property
    def layer_order(self) -> list[int]:
        return rank_layers(self.study, self.reader, self.maker)

    def rows(self, items: list[Item]) -> Iterator[list[Row]]:
        """All the rows of a few items at a time."""
        # Like lengths side by side make for fewer calls.
        order = {payload: at for at, payload in enumerate(dict.fromkeys(item.payload for item in items))}
        waiting = sorted(
            (self.trials[item.id] for item in items),
            key=lambda trial: (order[trial.item.payload], len(trial.question.tokens)),
        )
        while waiting:
            same = sum(trial.item.payload == waiting[0].item.payload for trial in waiting)
            pool = len(waiting) if self.host.device.type == "cuda" else same
            count = math.ceil(pool / math.ceil(pool / self.sizes.items))
            if (rows := self._attempt([self.maker.fill(trial) for trial in waiting[:count]])) is None:
                self._shrink(count)
                continue
            waiting = waiting[count:]
            yield rows

    def _attempt(self, trials: list[Trial]) -> list[Row] | None:
        was_damaged = self.is_damaged
        try:
            settings = (self.study, self.reader, self.prompter, self.arms)
            return list(measure_batch(*settings, trials, self.sizes.rows, self._compare_with_fresh))
        except (RuntimeError, MemoryError) as error:
            if _is_out_of_memory(error):
                self.is_damaged = was_damaged  # The row that showed it is lost with the batch.
                return None
            raise

    def _shrink(self, failed: int) -> None:
        if (failed, self.sizes.rows) == (1, 1) and self.reader.call_tokens <= _FEWEST_CALL_TOKENS:
            raise VestigeError("out of memory with one item at a time. Try a shorter distance, or --device-map auto")
        self.sizes = Sizes(failed, min(self.sizes.rows, failed * len(self.arms))).halved()
        self.reader.call_tokens = max(_FEWEST_CALL_TOKENS, self.reader.call_tokens // 2)
        gc.collect()
        torch.cuda.empty_cache()
