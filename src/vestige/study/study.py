"""A study: everything that decides what is measured and how it is judged."""

import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from vestige import limits
from vestige.errors import VestigeError, unknown
from vestige.files import explain, read_text
from vestige.items.payloads import PAYLOADS
from vestige.reference import BUNDLED
from vestige.study import arm_names, server_settings, shapes

PROBES = ("direct", "indirect", "rank", "twin", "first-token", "search", "reader", "membership")
DTYPES = ("float32", "bfloat16", "float16")
PRESETS = Path(__file__).parent / "presets"

HOW_ONLY = frozenset(
    {"out", "workers", "ray", "batch_size", "require", "retained", "trust_remote_code", "server_timeout"}
)
"""Settings that change no row and no verdict."""


def _one_of(what: str, valid: Iterable[str]) -> Callable[[str], str]:
    def check(name: str) -> str:
        if (folded := str(name).strip().lower()) not in valid:
            raise ValueError(unknown(what, str(name), valid))
        return folded

    return check


def _listed(each: Callable[[Any], Any] = lambda value: value) -> BeforeValidator:
    """A list, or one value, or text with commas; without repeats."""

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        values = [each(one) for one in (value if isinstance(value, list | tuple | range) else [value])]
        return tuple(one for at, one in enumerate(values) if one not in values[:at])

    return BeforeValidator(parse)


def _without_separators(value: Any) -> Any:
    """4,096 or 16,384 would run as two short distances, and pass."""
    for high, low in re.findall(r"\b(?=([1-9]\d{0,2}),(\d{3})\b)", value) if isinstance(value, str) else ():
        if low.startswith("0") or int(high + low).bit_count() == 1:
            raise ValueError(f"write {high},{low} as {high}{low} for one distance, or as {int(low)},{high} for two")
    return value


def _arm(name: object) -> str:
    return arm_names.canonical(str(name))


def _model(name: str) -> str:
    return name.lower() if name.lower() in BUNDLED else name


Share = Annotated[float, Field(ge=0, le=1)]
Arm = Annotated[str, BeforeValidator(_arm)]


class Rules(BaseModel):
    """Decision rules of a pre-registered protocol, shown beside vestige's own verdict."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    null_arm: Arm = "mask"
    exact_bound: Share = 0.05
    paired_bound: Share = 0.05
    margin_nats: float = Field(0.5, gt=0, allow_inf_nan=False)
    label_arm: Arm = "state-only"
    label_visible: Share = 0.9
    label_deleted: Share = 0.25
    label_gain_nats: float = Field(0.5, allow_inf_nan=False)
    label_p: Share = 0.01
    label_top1: Share = 0.3


class Study(BaseModel):
    # A refused server address may hold a password.
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    model: Annotated[str, AfterValidator(_model)] = Field("reference", min_length=1)
    revision: str | None = None
    tokenizer: str | None = None
    redaction: Arm = "evict"
    arms: Annotated[tuple[str, ...], _listed(_arm)] = ()
    skip_unfit_arms: bool = False
    payloads: Annotated[tuple[str, ...], _listed(_one_of("payload", PAYLOADS))] = ("code", "record", "label")
    items: Path | None = None
    n: int | None = Field(None, ge=1, le=limits.ITEMS)
    distances: Annotated[
        tuple[Annotated[int, Field(ge=0, le=limits.DISTANCE)], ...], _listed(), BeforeValidator(_without_separators)
    ] = (0, 256)
    filler: Path | None = None
    probes: Annotated[tuple[str, ...], _listed(_one_of("probe", PROBES))] = PROBES[:4]
    max_new_tokens: int = Field(40, ge=1, le=limits.NEW_TOKENS)
    seed: int = 0
    seeds: Annotated[tuple[int, ...], _listed()] = ()
    dtype: Annotated[str, BeforeValidator(_one_of("dtype", DTYPES))] = "float32"
    device: Annotated[str, BeforeValidator(lambda name: str(name).lower())] = "cpu"
    device_map: str | None = None
    gates_in_float32: bool = False
    rules: Rules | None = None
    leave_out: Annotated[tuple[str, ...], _listed()] = ()
    require: Annotated[Literal["erased", "bounded"], BeforeValidator(lambda name: str(name).lower())] | None = None
    retained: bool = True
    max_context: int | None = Field(None, ge=shapes.SMALLEST_MAX_CONTEXT, le=limits.DISTANCE)
    shape: Annotated[shapes.Shape, BeforeValidator(shapes.parse)] | None = None
    max_drift: float | None = Field(None, ge=0, allow_inf_nan=False)
    trust_remote_code: bool = False
    out: Path | None = None
    batch_size: int | None = Field(None, ge=1)
    workers: int | None = Field(None, ge=1, le=1024)
    ray: str | None = None
    server: Annotated[str, BeforeValidator(server_settings.address)] | None = None
    server_kind: Annotated[str, BeforeValidator(_one_of("server kind", server_settings.KINDS))] = "auto"
    scenario: Annotated[str, BeforeValidator(_one_of("scenario", server_settings.SCENARIOS))] = "edit"
    request_fields: Annotated[dict[str, JsonValue], BeforeValidator(server_settings.request_fields)] = {}
    opening: int = Field(96, ge=64, le=limits.DISTANCE)
    server_timeout: float = Field(300, gt=0, le=86_400)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name in ("distances", "probes") if self.items else ("payloads", "distances", "probes"):
            if not getattr(self, name):
                raise ValueError(f"{name}: give at least one")
        if self.redaction in arm_names.CONTROLS or arm_names.is_calibration(self.redaction):
            raise ValueError(f"{self.redaction!r} gets no verdict, so it cannot be the redaction")
        if "membership" in self.probes and "rank" not in self.probes:
            raise ValueError("the membership probe needs the rank probe")
        if self.shape and sum(self.shape) > (self.max_context or limits.DISTANCE):
            raise ValueError(f"shape: {sum(self.shape):,} tokens are more than the longest context of the sweep")
        if "twin" not in self.probes and (self.shape or self.max_drift is not None):
            raise ValueError("shape and max_drift need the twin probe")
        server_settings.require_consistent(self.model_dump(exclude_defaults=True))
        return self

    @property
    def all_seeds(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(self.seeds)) or (self.seed,)

    @property
    def all_distances(self) -> list[int]:
        return sorted(set(self.distances))


def _from_file(path: Path) -> dict[str, Any]:
    """A study file's settings, with its paths made relative to where it lies."""
    try:
        found = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise VestigeError(f"{path}: {error}") from error
    settings = {key.lower().replace("-", "_"): value for key, value in found.items()}
    if not settings:
        raise VestigeError(f"{path}: holds no settings")
    if len(settings) < len(found):
        raise VestigeError(f"{path}: a key is given twice, in two spellings")

    def beside(name: Any) -> Any:
        is_file = isinstance(name, str) and name.rpartition(":")[0].endswith(".py")
        return str(path.parent / name.strip()) if is_file else name

    for key, value in settings.items():
        if key in ("items", "filler", "out") and isinstance(value, str):
            settings[key] = path.parent / value
        elif key in ("model", "tokenizer") and isinstance(value, str) and value.startswith("."):
            settings[key] = str((path.parent / value).resolve())
        elif key in ("redaction", "arms"):
            names = value.split(",") if key == "arms" and isinstance(value, str) else value
            settings[key] = [beside(name) for name in names if name] if isinstance(names, list) else beside(value)
    return settings


def preset_path(name: str) -> Path:
    names = sorted(path.stem for path in PRESETS.glob("*.toml"))
    if name.lower() not in names:
        raise VestigeError(unknown("preset", name, names))
    return PRESETS / f"{name.lower()}.toml"


def _line_of(path: Path, key: object) -> str:
    lines = read_text(path).lower().replace("-", "_").split("\n")
    numbers = [at for at, line in enumerate(lines, 1) if line.split("=")[0].strip(' \t"[]') == key]
    return f"{path}, line {numbers[0]}" if numbers else str(path)


def make_study(path: Path | None, options: dict[str, Any]) -> Study:
    """The file's study, with `options` that are not None laid over it and the defaults filled in."""
    given = {key: value for key, value in options.items() if value is not None}
    settings = _from_file(path) if path else {}
    if "items" in given and "items" not in settings:
        settings.pop("n", None)  # It counted generated items, and would cut the user's file short.
    for one, other in (("items", "payloads"), ("seeds", "seed")):
        if any(one in layer and other in layer for layer in (given, settings)):
            raise VestigeError(f"give {one} or {other}, not both")
        if one in given or other in given:
            settings.pop(one, None)
            settings.pop(other, None)
    settings |= given
    if "items" in settings:
        settings = {"distances": (0,), **settings, "payloads": ()}
    if settings.get("device_map") or not str(settings.get("device", "cpu")).lower().startswith("cpu"):
        settings.setdefault("dtype", "bfloat16")
    try:
        study = Study.model_validate(settings)
    except ValidationError as error:
        where = error.errors()[0]["loc"]
        in_file = path and not (where and where[0] in given)
        key = next((part for part in reversed(where) if isinstance(part, str)), None)
        cause = explain(error, Study)
        raise VestigeError(f"{_line_of(path, key)}: {cause}" if path and in_file else cause) from error
    if study.n is None and study.items is None:
        return study.model_copy(update={"n": 200 if study.require == "bounded" else 32})
    return study
