"""The command that shows what an items file would be audited as."""

from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import option
from vestige.cli.private import ShowText, withhold_crash_messages
from vestige.errors import VestigeError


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
