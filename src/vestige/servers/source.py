"""Measures a study on a live server."""

import platform
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import PurePath
from typing import Any

from vestige import __version__
from vestige.engine.loading import load_tokenizer
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.items.item import Item
from vestige.items.prompts import Prompter
from vestige.items.trials import TrialMaker
from vestige.reference import BUNDLED
from vestige.runs.records import Row, Setup, Sweep
from vestige.servers import scenarios
from vestige.servers.client import Client, retried
from vestige.servers.detect import connect
from vestige.servers.probes import Prober, canary
from vestige.study.materials import Materials
from vestige.study.study import Study


class ServerSource:
    def __init__(self, study: Study, materials: Materials, client: Client, prompter: Prompter) -> None:
        self.study, self.maker = study, TrialMaker(prompter, max(study.distances), materials.filler)
        self.trials = {item.id: self.maker.make(item) for item in materials.items}
        item = materials.items[0]
        message = item.prefix + item.span_with(item.candidates[0]) + item.distractor + item.question
        self.head = sum(stop <= 0 for _, stop in prompter.prompts(["Notes"], [""])[0][0].offsets)
        # With the template, so that the control tokens are compared too.
        turn = [{"role": "user", "content": message}]
        sample = prompter.render(turn, reply=True) if prompter.templated else message
        self.adapter = adapter = retried(lambda: connect(client, study, prompter, sample))
        scenarios.require_possible(study.scenario, adapter)
        self._require_fit()
        self._require_reach()
        name = PurePath(adapter.model).name if adapter.model.endswith(".gguf") else adapter.model
        scores = adapter.takes_tokens and {"rank", "twin"} & {*study.probes}
        self.setup = Setup(
            model=name,
            fingerprint=digest([adapter.model, adapter.context, prompter.tokenizer.get_vocab(), sample]),
            kernels={"server": adapter.kind},
            versions={"vestige": __version__, "python": platform.python_version(), **adapter.versions},
            redaction=study.scenario,
            arms={arm: arm for arm in ("visible", "deleted", study.scenario)},
            canary=retried(lambda: canary(adapter)) if scores else [],
            notes=list(self._notes()),
        )

    def _require_fit(self) -> None:
        study, most = self.study, self.adapter.context
        length = max(trial.length(max(study.distances), study.max_new_tokens) for trial in self.trials.values())
        length += study.opening + scenarios.extra_tokens(study.scenario)
        if most and length >= most:
            raise VestigeError(f"an item needs {length:,} tokens, and the server's context holds {most:,}")

    @property
    def _tail(self) -> int:
        """How many tokens follow the span in every item, at the longest distance."""
        return min(len(trial.distractor) for trial in self.trials.values()) + max(self.study.distances)

    def _require_reach(self) -> None:
        """Refuse settings under which the scenario's fault could not show."""
        study, adapter = self.study, self.adapter
        if not {"direct", "indirect", *["rank"] * adapter.takes_tokens} & {*study.probes}:
            raise VestigeError(f"none of these probes can recover a secret from a {adapter.kind} server")
        chunk = study.request_fields.get("n_cache_reuse")
        if study.scenario == "edit" and isinstance(chunk, int | float) and chunk > self._tail:
            raise VestigeError(
                f"n_cache_reuse acts only where {chunk} tokens follow the span, and here {self._tail} do. "
                f"Add a distance of {chunk} or more"
            )
        written = "direct" in study.probes and any(trial.item.kind != "choice" for trial in self.trials.values())
        if study.scenario == "next-request" and adapter.takes_tokens and not written:
            raise VestigeError(
                "next-request needs the direct probe and items other than labels, to try its one-token prompt"
            )

    def _notes(self) -> Iterator[str]:
        if not self.adapter.takes_tokens:
            yield (
                "A chat endpoint gives no scores and takes no one-token prompt, and its tokenizer is not "
                "checked. The audit can show a leak there, but cannot bound one."
            )
        if not self.adapter.keeps_twins_apart:
            yield "Twins cannot be kept apart in this server's cache, so the verdict rests on the leak test."
        if (
            self.adapter.kind == "llama"
            and self.study.scenario == "edit"
            and "n_cache_reuse" not in self.adapter.fields
        ):
            yield (
                f"{self._tail} tokens follow the span. A server with a larger --cache-reuse reuses nothing past "
                "the span here, and needs a longer distance."
            )
        if self.study.tokenizer in BUNDLED:
            yield "The bundled models are small instruments: this says nothing about production models."

    def rows(self, items: list[Item]) -> Iterator[list[Row]]:
        for item in items:
            trial = self.maker.fill(self.trials[item.id])
            try:
                # `deleted` comes first, before the server has seen the secret at all.
                rows = [
                    row
                    for arm in ("deleted", self.study.scenario, "visible")
                    for distance in self.study.all_distances
                    for row in Prober(self.study, self.adapter, self.head, trial, distance, arm).rows()
                ]
            except VestigeError as error:
                raise VestigeError(f"{error}. The same command resumes the run") from error
            yield rows

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        raise VestigeError("a server's state cannot be swept from outside")


@contextmanager
def server_source(study: Study, materials: Materials, tokenizer: Any = None) -> Generator[ServerSource]:
    if tokenizer is None and not study.tokenizer:
        raise VestigeError("a server audit needs --tokenizer: the name or folder of the served model's")
    prompter = Prompter(load_tokenizer(study) if tokenizer is None else tokenizer)
    with closing(Client(study.server or "", study.server_timeout)) as client:
        yield ServerSource(study, materials, client, prompter)
