"""The command that shows what an items file would be audited as."""

from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import option
from vestige.errors import VestigeError


def items(
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    find: shared.Find = None,
    plant: shared.Plant = None,
    field: shared.Field = None,
    out: Annotated[Path | None, option("FILE", "Also write them as JSON Lines, with no real value.")] = None,
) -> None:
    """Show what would be audited in a file of chats or items. Loads no model."""
    from rich.console import Console

    from vestige.files import write_atomically
    from vestige.importers.load import as_json_lines, load
    from vestige.report.items import show_items
    from vestige.study.study import make_study

    study = make_study(None, {"items": file, "find": find, "plant": plant, "field": field})
    loaded = load(file, study.find, study.plant, study.field)
    if out and out.exists() and out.samefile(file):
        raise VestigeError(f"{out} is the file that is read: choose another name")
    if out:
        write_atomically(out, as_json_lines(loaded.drafts))
    show_items(Console(), loaded)
