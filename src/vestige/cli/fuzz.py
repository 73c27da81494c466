"""`vestige fuzz`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import INVALID, NOT_MET, option
from vestige.cli.output import fewer_warnings, relative
from vestige.cli.runs import require_markdown_target, write_markdown

_TARGET_HELP = "Your cache manager, as FILE.py:CLASS or MODULE:CLASS; context, for vestige.Context; or llama.cpp."


def fuzz(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help=_TARGET_HELP, show_default=False)] = None,
    model: shared.Model = None,
    scripts: Annotated[int | None, option("N", "How many scripts to play. Default: 200; on a server, 34.")] = None,
    seed: Annotated[int | None, option("S", "The same seed gives the same scripts. Default: 0.")] = None,
    max_context: Annotated[
        int | None, option("N", "The most tokens that a sequence holds. Default: 1100; on a server, 2100.")
    ] = None,
    replay: Annotated[Path | None, option("FILE", "Play only this script, from an earlier run's folder.")] = None,
    out: Annotated[Path | None, option("DIR", "Default: a folder in vestige-runs/.")] = None,
    markdown: shared.Markdown = None,
    as_json: shared.Json = False,
    server: Annotated[str | None, option("URL", "Fuzz a live server. Needs --tokenizer.")] = None,
    tokenizer: Annotated[str | None, option("NAME|DIR", "The served model's.")] = None,
    dedicated: shared.Dedicated = False,
    slot_dir: Annotated[Path | None, option("DIR", "llama-server's slot folder, to delete our files.")] = None,
    server_kind: shared.ServerKind = None,
    request_fields: shared.RequestFields = None,
    backend: shared.Backend = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = None,
    revision: shared.Revision = None,
    trust_remote_code: shared.TrustCode = False,
    workers: Annotated[int | None, option("N", "Spread the scripts over N Ray workers.")] = None,
    ray: Annotated[str | None, option("ADDRESS", "Use this Ray cluster.")] = None,
) -> None:
    """Find cache faults with generated sequences of operations.

    Each failing sequence is shrunk to a few lines that repeat it.
    """
    settings = {name: value for name, value in locals().items() if name not in ("as_json", "markdown")}
    from rich.console import Console

    from vestige.fuzzing import api, report

    require_markdown_target(markdown)
    # What a user's manager prints must not reach the JSON.
    with redirect_stdout(sys.stderr), fewer_warnings():
        result = api.fuzz(**{name: value for name, value in settings.items() if value is not False})
    if as_json:
        print(json.dumps(result.summary.model_dump(mode="json"), indent=1))
    else:
        report.show(Console(), result.summary, Path(relative(result.folder)))
    if markdown:
        write_markdown(markdown, report.as_markdown(result.summary))
    if not result.passed:
        raise typer.Exit(NOT_MET if result.summary.faults else INVALID)
