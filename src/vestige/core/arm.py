"""`Arm`: what is done to the cache before the question, and what that needs from a backend."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from vestige.core.backend import KINDS_OF_STATE, Contexts, Need, Prefill
from vestige.core.registry import Registry
from vestige.errors import VestigeError, unknown

VISIBLE, DELETED = "visible", "deleted"
CONTROLS = (VISIBLE, DELETED)


class UnfitArmError(VestigeError):
    """The arm makes no sense for this model or backend."""


@dataclass(frozen=True)
class Layers:
    """What an arm with an argument needs to know of the model."""

    attention: list[int]
    linear: list[int]
    by_importance: Callable[[], list[int]]
    """The attention layers, the most important first. It runs the model."""


Build = Callable[[Prefill], Contexts]


@dataclass(frozen=True)
class Argument:
    """For a family of arms, such as `mask:K`."""

    pattern: str
    expand: Callable[[str, Layers], dict[str, Build]]
    """From the argument as typed, to the arms that it stands for, by their own arguments."""
    normalise: Callable[[str], str] = str


@dataclass(frozen=True)
class Arm:
    name: str
    description: str
    build: Build | None = None
    needs: Collection[Need] = (Need.STATE,)
    argument: Argument | None = None
    """In place of `build`. The name then ends in a colon and a word in capitals."""
    aliases: tuple[str, ...] = ()
    has_own_state: bool = False
    """Whether it holds a copy of the linear state even when nothing follows the span. Batches are sized by that."""
    gets_verdict: bool = True
    order: int = 100

    @property
    def is_scenario(self) -> bool:
        return Need.SERVER in self.needs

    def require_fit(self, name: str, abilities: Collection[Need]) -> None:
        if missing := [need for need in self.needs if need not in abilities]:
            lacking = "and this model has none" if missing[0] in KINDS_OF_STATE else "so it cannot run on this backend"
            raise UnfitArmError(f"the arm {name!r} needs {missing[0]}, {lacking}")

    def expand(self, name: str, layers: Layers) -> dict[str, "Arm"]:
        """The arms that `name` stands for on one model, by their names in rows."""
        if self.argument is None:
            return {name: self}
        family, _, argument = name.partition(":")
        try:
            builds = self.argument.expand(argument, layers)
        except UnfitArmError as error:
            raise UnfitArmError(f"the arm {name!r} {error}") from error
        return {
            f"{family}:{label}": Arm(f"{family}:{label}", self.description, build, has_own_state=self.has_own_state)
            for label, build in builds.items()
        }

    def apply(self, prefill: Prefill) -> Contexts:
        if self.build is None:
            raise VestigeError(f"the arm {self.name!r} needs an argument")
        return self.build(prefill)


ARMS = Registry("arm", Arm)


def _family(name: str) -> Arm | None:
    start = name.rpartition(":")[0].lower() + ":"
    return next((arm for arm in ARMS.values() if arm.argument and arm.name.startswith(start)), None)


def arm_named(name: str) -> Arm | None:
    """The registered arm or family behind a name. None for a user's function."""
    return ARMS.get(name) or _family(name)


def gets_verdict(name: str) -> bool:
    arm = arm_named(name)
    return arm is None or arm.gets_verdict


def is_calibration(name: str) -> bool:
    return name not in CONTROLS and not gets_verdict(name)


def is_function(name: str) -> bool:
    """Whether `name` is FILE.py:FUNC or MODULE:FUNC."""
    source, _, function = name.rpartition(":")
    return bool(source) and function.isidentifier() and _family(name) is None


def canonical(typed: object) -> str:
    """The spelling under which an arm is stored. Raises ValueError, for a settings validator."""
    name = str(typed).strip()
    if is_function(name):
        return name
    folded = re.sub(r"^b1_k", "mask:", name.lower().replace("\u2212", "-")).replace("_", "-")
    family, _, argument = folded.partition(":")
    if (arm := _family(folded)) and arm.argument and re.fullmatch(arm.argument.pattern, argument):
        return f"{family}:{arm.argument.normalise(argument)}"
    local = [arm for arm in ARMS.values() if not arm.is_scenario]
    for arm in local:
        if not arm.argument and folded in (arm.name.lower(), *arm.aliases):
            return arm.name
    raise ValueError(unknown("arm", name, [*(arm.name for arm in local), "FILE.py:FUNC", "MODULE:FUNC"]))
