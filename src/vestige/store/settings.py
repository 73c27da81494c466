"""An audit's settings, as a manifest and a registration store them. `study/` checks what a user typed."""

from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, JsonValue

from vestige import limits
from vestige.files import digest
from vestige.store.base import Stored

Share = Annotated[float, Field(ge=0, le=1)]

AUTO = "auto"
"""As a device or a dtype: chosen when the model is loaded."""

ALL_SCENARIOS = "all"
"""As a scenario: each one that the server can run without being disturbed."""

_CHANGE_NO_RESULT = {
    "out",
    "workers",
    "ray",
    "batch_size",
    "require",
    "retained",
    "trust_remote_code",
    "server_timeout",
}
_READ_FILES = {"items", "find", "plant", "field", "filler"}


class Rules(Stored):
    """Decision rules of a pre-registered protocol, shown beside vestige's own verdict."""

    model_config = ConfigDict(extra="forbid")

    null_arm: str = "mask"
    exact_bound: Share = 0.05
    paired_bound: Share = 0.05
    margin_nats: float = Field(0.5, gt=0, allow_inf_nan=False)
    label_arm: str = "state-only"
    label_visible: Share = 0.9
    label_deleted: Share = 0.25
    label_gain_nats: float = Field(0.5, allow_inf_nan=False)
    label_p: Share = 0.01
    label_top1: Share = 0.3


class Settings(Stored):
    """Hashes leave out what is at its default here, so a new default for users belongs in `make_study`."""

    # A refused server address may hold a password.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str = Field("reference", min_length=1)
    revision: str | None = None
    tokenizer: str | None = None
    backend: str = "transformers"
    redaction: str = "evict"
    scrubber: str | None = None
    """A function from messages to messages, audited in the place of `redaction`."""
    relay: str | None = None
    """A hand-off of the cache to another agent, audited in the place of `redaction`."""
    receiver: str | None = None
    """The model that a relay hands the cache to, if it is not `model`."""
    arms: tuple[str, ...] = ()
    skip_unfit_arms: bool = False
    payloads: tuple[str, ...] = ()
    items: Path | None = None
    find: tuple[str, ...] | None = None
    """Not stored: a pattern may spell out a real value. The items' hashes cover what they did."""
    plant: str | None = None
    field: dict[str, str] = {}
    n: int | None = Field(None, ge=1, le=limits.ITEMS)
    sequential: bool = False
    """Whether the run stops as soon as its answer is decided. `n` is then the most that it takes."""
    distances: tuple[Annotated[int, Field(ge=0, le=limits.DISTANCE)], ...] = (0, 256)
    filler: Path | None = None
    probes: tuple[str, ...] = ()
    few_state_items: bool = False
    """Whether probes of the state run on just enough items to decide, as they do when no probe was named."""
    invert_calls: int = Field(400, ge=1, le=100_000)
    tries: int = Field(8, ge=1, le=1024)
    temperature: float = Field(1.0, gt=0, le=100)
    max_new_tokens: int = Field(40, ge=1, le=limits.NEW_TOKENS)
    seed: int = 0
    seeds: tuple[int, ...] = ()
    dtype: str = "float32"
    device: str = "cpu"
    device_map: str | None = None
    kv_bits: Literal[2, 4, 8] | None = None
    max_kv_size: int | None = Field(None, ge=8)
    """This and `kv_bits` choose mlx-lm's rotating and quantised caches."""
    gates_in_float32: bool = False
    rules: Rules | None = None
    leave_out: tuple[str, ...] = ()
    require: Literal["erased", "bounded"] | None = None
    retained: bool = True
    max_context: int | None = Field(None, ge=16, le=limits.DISTANCE)
    shape: tuple[int, ...] | None = None
    max_drift: float | None = Field(None, ge=0, allow_inf_nan=False)
    trust_remote_code: bool = False
    out: Path | None = None
    batch_size: int | None = Field(None, ge=1)
    workers: int | None = Field(None, ge=1, le=1024)
    ray: str | None = None
    server: str | None = None
    server_kind: str = "auto"
    scenario: str = "edit"
    request_fields: dict[str, JsonValue] = {}
    opening: int = Field(96, ge=64, le=limits.DISTANCE)
    slot_dir: Path | None = None
    dedicated: bool = False
    """Whether the server is ours to disturb."""
    server_timeout: float = Field(300, gt=0, le=86_400)

    @property
    def all_seeds(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.seeds)) or (self.seed,)

    @property
    def all_distances(self) -> list[int]:
        return sorted(set(self.distances))

    @property
    def audited_arm(self) -> str:
        """The arm that the verdict is about."""
        return self.scenario if self.server else self.scrubber or self.relay or self.redaction

    def leaves_out(self, item_id: str) -> bool:
        return any(item_id == pattern or fnmatchcase(item_id, pattern) for pattern in self.leave_out)

    def protocol(self) -> dict[str, Any]:
        """The settings that can change a result. Files count by their hashes, not by their paths."""
        chosen = self.model_dump(mode="json", exclude={*_CHANGE_NO_RESULT, *_READ_FILES}, exclude_defaults=True)
        return chosen | {
            **{name: True for name in ("scrubber", "relay", "slot_dir") if getattr(self, name)},
            "redaction": stored_arm_name(self.scrubber or self.relay or self.redaction),
            "arms": sorted(map(stored_arm_name, self.arms)),
            "payloads": sorted(self.payloads),
            "distances": self.all_distances,
            "probes": sorted(self.probes),
            "rules": self.rules and self.rules.model_dump(),
        }


def stored_arm_name(name: str) -> str:
    """Without the folder of a user's file: it says nothing about the redaction, and runs are shared."""
    return PurePath(name).name


class Registration(Stored):
    format: Literal[1] = 1
    time: str
    protocol: dict[str, Any]
    hashes: dict[str, str]
    sha256: str = ""

    def expected_sha256(self) -> str:
        return digest(self.model_dump(exclude={"sha256"}))
