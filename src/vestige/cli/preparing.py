"""Commands that come before an audit. None of them runs a model."""

import json
from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import option
from vestige.cli.output import ShowText, relative, withhold_crash_messages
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


def items(
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    find: shared.Find = None,
    plant: shared.Plant = None,
    field: shared.Field = None,
    out: Annotated[Path | None, option("FILE", "Also write the items as JSON Lines, with synthetic secrets.")] = None,
    show_text: ShowText = False,
) -> None:
    """Preview what would be audited in a chat log. Loads no model."""
    from rich.console import Console

    from vestige import limits
    from vestige.files import write_atomically
    from vestige.importers.load import as_json_lines, load
    from vestige.report.items import MOST_ITEMS, show_items
    from vestige.study.study import make_study

    if not show_text:
        withhold_crash_messages()
    study = make_study(None, {"items": file, "find": find, "plant": plant, "field": field})
    loaded = load(file, study.find, study.plant, study.field, most=limits.ITEMS if out else MOST_ITEMS)
    if out and out.exists() and out.samefile(file):
        raise VestigeError(f"{out} is the file that is read: choose another name")
    if out:
        write_atomically(out, as_json_lines(loaded.drafts), owner_only=True)
    show_items(Console(), loaded, show_text=show_text)
    if out and loaded.left_out:
        print(f"Only the first {len(loaded.drafts):,} items were written, which is the limit for an audit.")


def export_gguf(
    model: Annotated[str, typer.Argument(metavar="NAME", help="reference, carrier or agent.")],
    out: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Default: NAME.gguf.")] = None,
) -> None:
    """Write a bundled model as GGUF, for llama.cpp."""
    try:
        from vestige.servers.export import export
    except ModuleNotFoundError as error:
        raise VestigeError(f"{error.name} is not installed: pip install 'vestige[gguf]'") from error
    path = out or Path(f"{model}.gguf")
    export(model, path)
    print(path)
