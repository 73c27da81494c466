"""The `vestige` command. Each command imports what it needs, so that `--help` is quick."""

import io
import sys
from typing import Annotated

import typer

from vestige import __version__
from vestige.cli import fuzz, measuring, preparing, relays, runs
from vestige.cli.listing import AuditHelp
from vestige.cli.output import without_folders
from vestige.errors import VestigeError
from vestige.report.text import visible

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(cls=AuditHelp)(measuring.audit)
for command in (
    fuzz.fuzz,
    relays.relays,
    preparing.items,
    measuring.check,
    preparing.init,
    preparing.register,
    preparing.plan,
    runs.report,
    runs.compare,
    runs.bundle,
    runs.verify,
    preparing.export_gguf,
):
    app.command()(command)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"vestige {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Is text that was deleted from a language model's cache gone?

    Exit status: 0 finished, 2 bad input, 3 a requirement or check not met,
    4 a self-check failed or nothing was decided.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="vestige")
    except (VestigeError, OSError) as error:
        print(f"error: {visible(without_folders(str(error)))}", file=sys.stderr)
        sys.exit(2)
