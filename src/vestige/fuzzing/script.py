"""A script: a short list of steps, as plain data that can be saved, played again and shrunk."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from vestige import limits
from vestige.files import parse, read_text
from vestige.store.base import Stored


class Step(Stored):
    model_config = ConfigDict(extra="forbid")

    op: str
    seq: int = Field(0, ge=0)
    """The sequence, or chat, that it acts on."""
    args: dict[str, Any] = {}
    """JSON values, which the target gives their meaning."""

    def with_args(self, **changes: Any) -> Self:
        return self.model_copy(update={"args": self.args | changes})


class Script(Stored):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    dialect: str
    """Whose steps these are, such as `manager` or `server`."""
    seed: int = 0
    """Of the token ids. The steps say only which tokens are the same ones."""
    steps: tuple[Step, ...] = Field(max_length=limits.SCRIPT_STEPS)
    refused: tuple[int, ...] = ()
    """The indices of the steps that the target refused when the script was last played."""

    def with_steps(self, steps: Iterable[Step]) -> Self:
        return self.model_copy(update={"steps": tuple(steps), "refused": ()})

    def with_step(self, index: int, step: Step) -> Self:
        return self.with_steps((*self.steps[:index], step, *self.steps[index + 1 :]))

    def as_json(self) -> str:
        """One step to a line."""
        steps = ",\n".join(f"  {step.model_dump_json()}" for step in self.steps)
        return f'{self.model_dump_json(exclude={"steps"})[:-1]},"steps":[\n{steps}\n]}}\n'


def read_script(path: Path) -> Script:
    return parse(Script, read_text(path), path)
