"""Commands that come before any data."""

import json
from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import option
from vestige.cli.private import relative
from vestige.errors import VestigeError
from vestige.report.text import visible


def init(
    path: Annotated[Path, typer.Argument(metavar="[STUDY.toml]")] = Path("study.toml"),
    preset: shared.Preset = None,
) -> None:
    """Write a commented study file."""
    from vestige.study.study import preset_path

    text = preset_path(preset or "quick").read_text(encoding="utf-8")
    if path.exists():
        raise VestigeError(f"{path} exists already")
    path.write_text(text, encoding="utf-8")
    print(visible(f"Wrote {path}"))


def register(study: Annotated[Path, typer.Argument(metavar="STUDY.toml", show_default=False)]) -> None:
    """Preregister a study: freeze its settings and items by hash."""
    from vestige.study import registration

    frozen = registration.register(study)
    print(
        visible(f"Registered at {frozen.time} in {relative(registration.path_beside(study))}\nsha256 {frozen.sha256}")
    )
    print("Publish this hash before you run the study: only that proves which came first.")


def plan(
    study: shared.StudyFile = None,
    preset: shared.Preset = None,
    bound: Annotated[float | None, option("SHARE", "The excess over chance to rule out. Default: 0.1.")] = None,
    excess: Annotated[float | None, option("SHARE", "Instead, an excess over chance to detect.")] = None,
    power: Annotated[float, option("SHARE", "How often the run should succeed. Default: 0.8.")] = 0.8,
    model: shared.Model = None,
    payloads: shared.Payloads = None,
    items: shared.Items = None,
    find: shared.Find = None,
    plant: shared.Plant = None,
    field: shared.Field = None,
    distances: shared.Distances = None,
    as_json: shared.Json = False,
) -> None:
    """Estimate how many items and tokens an audit needs."""
    from rich.console import Console

    from vestige.auditing.plan import make_plan
    from vestige.report.terminal import table
    from vestige.study.study import make_study, study_path

    settings = {
        "model": model,
        "payloads": shared.joined(payloads),
        "items": items,
        "find": find,
        "plant": plant,
        "field": field,
        "distances": shared.joined(distances),
    }
    found = make_plan(make_study(study_path(study, preset), settings), bound, excess, power)
    if as_json:
        print(json.dumps(found.model_dump(), indent=1))
        return
    rows = ((one.payload, f"{one.chance:.3f}", one.n, f"{one.tokens_per_item:,}") for one in found.payloads)
    Console().print(f"To {found.goal}:\n", table(("payload", "chance", "N", "tokens an item"), rows), markup=False)
    print(f"\nRun with --n {found.n}: about {found.tokens:,} tokens, if every answer runs to its limit.")
