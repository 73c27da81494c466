"""`vestige relays`: several hand-offs on the same items, side by side."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import INVALID, option
from vestige.cli.output import fewer_warnings, relative, withhold_crash_messages

_PROBES = "twin,direct,rank,match"
"""Named, so that each relay meets every probe on every item."""


def relays(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RELAY]...", help="Built-in names or FILE.py:FUNC. Default: all built-in ones.", show_default=False
        ),
    ] = None,
    model: shared.Model = None,
    receiver: shared.Receiver = None,
    payloads: shared.Payloads = None,
    items: shared.Items = None,
    find: shared.Find = None,
    plant: shared.Plant = None,
    n: Annotated[int, option("N", "Test items for each kind of secret. Default: 8.", "--n")] = 8,
    distance: Annotated[int, option("D", "Tokens of filler after the secret. Default: 32.")] = 32,
    max_context: Annotated[int, option("N", "The longest context in the sweep. Default: 256.")] = 256,
    out: Annotated[Path | None, option("DIR", "For the page and runs. Default: new, in vestige-runs/.")] = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    trust_remote_code: shared.TrustCode = False,
) -> None:
    """Compare ways to hand a cache from one agent to another.

    It audits each relay into a folder of its own, for what leaks, what arrives and the bytes handed over.
    To gate a release on one, use `vestige audit --relay`.
    """
    settings = {name: value for name, value in locals().items() if name not in ("names", "distance", "out")}
    settings |= {"payloads": shared.joined(payloads), "distances": distance, "probes": _PROBES}
    from itertools import count

    from rich.console import Console

    from vestige import api
    from vestige.auditing.run import RUNS
    from vestige.files import write_atomically
    from vestige.reference import BUNDLED
    from vestige.relays.shipped import RELAYS
    from vestige.report import relay_comparison
    from vestige.report.terminal import plain, table
    from vestige.store import folder
    from vestige.study.materials import gather
    from vestige.study.study import make_study

    studies = [make_study(None, settings | {"relay": name}) for name in names or RELAYS]
    for study in studies:  # A missing file is reported before the first long run.
        gather(study)
    out = out or next(path for number in count(1) if not (path := RUNS / f"relays-{number}").exists())
    if items:
        withhold_crash_messages()
    summaries = []
    for number, study in enumerate(studies, 1):
        Console(stderr=True).print(plain(f"Relay {number} of {len(studies)}: {relative(study.audited_arm)}"))
        with redirect_stdout(sys.stderr), fewer_warnings():
            summaries.append(api.audit(**settings, relay=study.relay, out=out / str(number)).summary)

    lines = [relay_comparison.line_of(summary) for summary in summaries]
    write_atomically(out / folder.REPORT, relay_comparison.page(lines, summaries[0], receiver))
    console = Console()
    console.print(table(relay_comparison.HEADERS, (line.columns for line in lines)))
    console.print(plain(f"\n{relay_comparison.LEGEND}\n", "dim"))
    if summaries[0].model in BUNDLED:
        console.print(plain(f"{summaries[0].model} is a tiny test model: this says nothing about production models."))
    console.print(plain(f"Report  {relative(out / folder.REPORT)}"), soft_wrap=True)
    if any(summary.is_invalid for summary in summaries):
        raise typer.Exit(INVALID)
