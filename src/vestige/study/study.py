"""Checks the settings that a user typed or wrote in a study file, and fills in today's defaults."""

import re
import tomllib
from collections.abc import Callable, Iterable
from itertools import combinations
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, ValidationInfo, field_validator, model_validator

from vestige import limits
from vestige.core import arm, shapes
from vestige.core.backend import BACKENDS, Need
from vestige.core.payload import PAYLOADS
from vestige.core.probe import PROBES
from vestige.errors import VestigeError, unknown
from vestige.files import explain, read_text
from vestige.importers.columns import KEYS
from vestige.probes.twin import TWIN
from vestige.reference import BUNDLED
from vestige.relays import shipped
from vestige.store.settings import ALL_SCENARIOS, AUTO, Rules, Settings
from vestige.study import server_settings
from vestige.study.materials import DEFAULT_N, MOST_N, default_n

DTYPES = ("float32", "bfloat16", "float16", AUTO)
PRESETS = Path(__file__).parent / "presets"


def _one_of(what: str, name: object, valid: Iterable[str]) -> str:
    if (folded := str(name).strip().lower()) not in valid:
        raise ValueError(unknown(what, str(name), valid))
    return folded


def _listed(value: Any, each: Callable[[Any], Any] = lambda one: one) -> tuple[Any, ...]:
    """From a list, one value, or text with commas; without repeats."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    values = [each(one) for one in (value if isinstance(value, list | tuple | range) else [value])]
    return tuple(one for at, one in enumerate(values) if one not in values[:at])


def _require_no_separators(text: str) -> None:
    """4,096 or 16,384 would run as two short distances, and pass."""
    for high, low in re.findall(r"\b(?=([1-9]\d{0,2}),(\d{3})\b)", text):
        if low.startswith("0") or int(high + low).bit_count() == 1 or ", " in text:
            raise ValueError(f"write {high},{low} as {high}{low} for one distance, or as {int(low)},{high} for two")


def _distances(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        _require_no_separators(value)
    return _listed(value)


def _probe(name: object) -> str:
    named = [probe.name for probe in PROBES.values() if probe.runs != "always" and not probe.comes_with]
    return PROBES.spelling(name) if str(name).strip() in named else _one_of("probe", name, named)


def _rules(rules: Any) -> Any:
    given = rules.model_dump() if isinstance(rules, Rules) else rules
    if not isinstance(given, dict):
        return rules
    return {key: arm.canonical(value) if key in ("null_arm", "label_arm") else value for key, value in given.items()}


def _pattern(text: object) -> str:
    try:
        re.compile(str(text))
    except re.error as error:
        raise ValueError(f"not a regular expression: {error.msg}") from None
    return str(text)


def _patterns(given: Any) -> tuple[str, ...] | None:
    """From one or a list. A comma is part of a pattern."""
    return tuple(dict.fromkeys(map(_pattern, given if isinstance(given, list | tuple) else [given]))) or None


def _columns(given: Any) -> dict[str, str]:
    """From a table, or from KEY=COLUMN texts."""
    listed = [given] if isinstance(given, str) else given
    pairs = given.items() if isinstance(given, dict) else [str(text).partition("=")[::2] for text in listed]
    if not all(str(column).strip() for _, column in pairs):
        raise ValueError("write KEY=COLUMN, such as span=needle")
    return {_one_of("key", key, KEYS): column for key, column in pairs}


def _function(name: object) -> str:
    if not arm.is_function(str(name).strip()):
        raise ValueError("write FILE.py:FUNC or MODULE:FUNC")
    return str(name).strip()


def scenarios() -> list[str]:
    return [name for name, found in arm.ARMS.items() if found.is_scenario]


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "model": lambda name: name.lower() if str(name).lower() in BUNDLED else name,
    "backend": BACKENDS.spelling,
    "redaction": arm.canonical,
    "arms": lambda names: _listed(names, arm.canonical),
    "payloads": lambda names: _listed(names, PAYLOADS.spelling),
    "probes": lambda names: _listed(names, _probe),
    "scrubber": _function,
    "relay": shipped.canonical,
    "receiver": lambda name: name.lower() if str(name).lower() in BUNDLED else name,
    "find": _patterns,
    "plant": PAYLOADS.spelling,
    "field": _columns,
    "distances": _distances,
    "seeds": _listed,
    "leave_out": _listed,
    "dtype": lambda name: _one_of("dtype", name, DTYPES),
    "device": lambda name: str(name).lower(),
    "rules": _rules,
    "require": lambda name: str(name).lower(),
    "shape": shapes.parse,
    "server": server_settings.address,
    "server_kind": lambda name: _one_of("server kind", name, server_settings.KINDS),
    "scenario": lambda name: _one_of("scenario", name, [*scenarios(), ALL_SCENARIOS]),
    "request_fields": server_settings.request_fields,
}


class _Typed(Settings):
    """Settings in any spelling that users may give them."""

    @field_validator(*_PARSERS, mode="before")
    @classmethod
    def _parse(cls, value: Any, info: ValidationInfo) -> Any:
        return value if value is None else _PARSERS[info.field_name or ""](value)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        for name in ("distances", "probes") if self.items else ("payloads", "distances", "probes"):
            if not getattr(self, name):
                raise ValueError(f"{name}: give at least one")
        if (option := next(filter(self.model_dump().get, ("find", "plant", "field")), None)) and not self.items:
            raise ValueError(f"{option} needs items")
        if self.scrubber and (self.shape or self.max_context or self.max_drift is not None):
            raise ValueError("shape, max_context and max_drift are for a redaction of the cache, not for a scrubber")
        if self.max_kv_size and self.backend != "mlx":
            raise ValueError("max_kv_size is for the mlx backend")
        if self.kv_bits and self.backend == "transformers":
            raise ValueError("kv_bits is for the llama.cpp or the mlx backend")
        if self.receiver and not self.relay:
            raise ValueError("receiver needs relay")
        if (self.receiver or self.relay == "latent") and self.backend != "transformers":
            raise ValueError("a receiver of its own, and the relay latent, need the transformers backend")
        if self.relay in self.arms:
            raise ValueError("the relay cannot be among the arms too")
        if not arm.gets_verdict(self.redaction):
            raise ValueError(f"{self.redaction!r} is a control, so it cannot be the redaction")
        for probe in map(PROBES.__getitem__, self.probes):
            if probe.requires and probe.requires.name not in self.probes:
                raise ValueError(f"the {probe.name} probe needs the {probe.requires.name} probe")
        if self.shape and sum(self.shape) > (self.max_context or limits.DISTANCE):
            raise ValueError(f"shape: {sum(self.shape):,} tokens are more than the longest context of the sweep")
        if TWIN.name not in self.probes and (self.shape or self.max_drift is not None):
            raise ValueError(f"shape and max_drift need the {TWIN.name} probe")
        server_settings.require_consistent(self.model_dump(exclude_defaults=True))
        return self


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

    for numbers in re.findall(r"^\s*distances\s*=\s*\[([^\]]*)\]", re.sub("#.*", "", read_text(path)), re.I | re.M):
        try:
            _require_no_separators(numbers)
        except ValueError as error:
            raise VestigeError(f"{_line_of(path, 'distances')}: {error}") from None

    def beside(name: Any) -> Any:
        is_file = isinstance(name, str) and name.rpartition(":")[0].endswith(".py")
        return str(path.parent / name.strip()) if is_file else name

    for key, value in settings.items():
        if key in ("items", "filler", "out", "slot_dir") and isinstance(value, str):
            settings[key] = path.parent / value
        elif key in ("model", "tokenizer", "receiver") and isinstance(value, str) and value.startswith("."):
            settings[key] = str((path.parent / value).resolve())
        elif key in ("redaction", "scrubber", "relay", "arms"):
            names = value.split(",") if key == "arms" and isinstance(value, str) else value
            settings[key] = [beside(name) for name in names if name] if isinstance(names, list) else beside(value)
    return settings


def model_name(source: str | Path) -> str:
    """A `Path` is always a folder: it drops the ./ that tells one from a bundled model or a hub name."""
    return f"./{source}" if isinstance(source, Path) and not source.anchor else str(source)


def require_no_loading_options(settings: dict[str, Any]) -> None:
    if given := [name for name in ("dtype", "device", "device_map", "revision") if settings.get(name)]:
        raise VestigeError(f"{given[0]} cannot be set for a model that is already loaded")


def preset_path(name: str) -> Path:
    names = sorted(path.stem for path in PRESETS.glob("*.toml"))
    if name.lower() not in names:
        raise VestigeError(unknown("preset", name, names))
    return PRESETS / f"{name.lower()}.toml"


def study_path(study_file: str | Path | None, preset: str | None) -> Path | None:
    if study_file and preset:
        raise VestigeError("give a study file or a preset, not both")
    return preset_path(preset) if preset else Path(study_file) if study_file else None


def _line_of(path: Path, key: object) -> str:
    lines = read_text(path).lower().replace("-", "_").split("\n")
    numbers = [at for at, line in enumerate(lines, 1) if line.split("=")[0].strip(' \t"[]') == key]
    return f"{path}, line {numbers[0]}" if numbers else str(path)


def _with_defaults(settings: dict[str, Any], earlier: dict[str, Any] | None) -> dict[str, Any]:
    """`earlier` is the protocol of a registration or a stored run, whose defaults hold in the place of today's."""
    payloads = [payload for payload in PAYLOADS.values() if payload.is_default]
    if str(settings.get("model")).lower() == "agent":
        payloads = [payload for payload in PAYLOADS.values() if payload.tool][: len(payloads)]
    defaults: dict[str, Any] = {"payloads": [payload.name for payload in payloads]}

    if "probes" not in settings:
        usable = (probe for probe in PROBES.values() if "server" not in settings or Need.STATE not in probe.needs)
        defaults["probes"] = [probe.name for probe in usable if probe.runs == "by default"]
        defaults["few_state_items"] = "server" not in settings
        if earlier and not earlier.get("few_state_items"):
            defaults |= {"probes": earlier["probes"], "few_state_items": False}

    require, is_auto = str(settings.get("require", "")).lower(), str(settings.get("n")).strip().lower() == "auto"
    if is_auto or ("n" not in settings and require and (not earlier or earlier.get("sequential"))):
        most = None if require == "erased" and "items" in settings else DEFAULT_N if require == "erased" else MOST_N
        settings = settings | {"n": most, "sequential": True}
    if "items" in settings:
        defaults |= {"distances": (0,), "payloads": ()}
    else:
        defaults["n"] = default_n(require)
    if settings.get("device_map") or not str(settings.get("device", "cpu")).lower().startswith("cpu"):
        defaults["dtype"] = "bfloat16"
    is_bundled = str(settings.get("model", Settings().model)).lower() in BUNDLED
    if not is_bundled and "server" not in settings:
        if str(settings["model"]).lower().endswith(".gguf"):
            defaults["backend"] = "llama.cpp"
        if str((defaults | settings).get("backend", "transformers")).lower() in ("transformers", "llama.cpp"):
            defaults |= {name: AUTO for name in ("device", "dtype") if not earlier or earlier.get(name) == AUTO}
    return defaults | settings


def make_study(path: Path | None, options: dict[str, Any], earlier: dict[str, Any] | None = None) -> Settings:
    """The file's study, with `options` that are not None laid over it and the defaults filled in."""
    given = {key: value for key, value in options.items() if value is not None}
    settings = _from_file(path) if path else {}
    if "items" in given and "items" not in settings:
        settings.pop("n", None)  # It counted generated items, and would cut the user's file short.
    for one, other in (("items", "payloads"), ("seeds", "seed"), *combinations(("scrubber", "relay", "redaction"), 2)):
        if any(one in layer and other in layer for layer in (given, settings)):
            raise VestigeError(f"give {one} or {other}, not both")
        if one in given or other in given:
            settings.pop(one, None)
            settings.pop(other, None)
    try:
        checked = _Typed.model_validate(_with_defaults(settings | given, earlier))
    except ValidationError as error:
        where = error.errors()[0]["loc"]
        in_file = path and not (where and where[0] in given)
        key = next((part for part in reversed(where) if isinstance(part, str)), None)
        cause = explain(error, Settings)
        raise VestigeError(f"{_line_of(path, key)}: {cause}" if path and in_file else cause) from error
    return Settings(**{name: getattr(checked, name) for name in checked.model_fields_set})
