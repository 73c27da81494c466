"""Commands that run a model."""

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import INVALID, NOT_MET, flag, option
from vestige.cli.output import ShowText, fewer_warnings, withhold_crash_messages

_NOT_SETTINGS = ("no_retained", "as_json", "markdown", "show_text")


def audit(
    study: shared.StudyFile = None,
    preset: shared.Preset = None,
    model: shared.Model = None,
    redaction: Annotated[
        str | None,
        option(
            "ARM",
            "How the secret is removed from the cache: your FILE.py:FUNC or MODULE:FUNC, "
            "or an arm from the list below. "
            "Default: evict.",
        ),
    ] = None,
    scrubber: Annotated[
        str | None, option("FILE.py:FUNC", "Audit a function that removes secrets from the messages' text.")
    ] = None,
    relay: Annotated[
        str | None,
        option("RELAY", "Audit a hand-off of the cache to another agent: your FILE.py:FUNC, or one listed below."),
    ] = None,
    receiver: shared.Receiver = None,
    arms: Annotated[list[str] | None, option("A,B", "Further redactions to run for comparison. Listed below.")] = None,
    payloads: shared.Payloads = None,
    items: shared.Items = None,
    find: shared.Find = None,
    plant: shared.Plant = None,
    field: shared.Field = None,
    n: Annotated[
        str | None,
        option(
            "N|auto",
            "Test items for each kind of secret; auto stops once the result is decided. "
            "Default: 32, or auto with --require.",
            "--n",
        ),
    ] = None,
    distances: shared.Distances = None,
    filler: Annotated[Path | None, option("FILE", "Take the filler from this text file.")] = None,
    probes: Annotated[
        list[str] | None,
        option("P,Q", "The ways to try to get the secret back. Listed below."),
    ] = None,
    tries: Annotated[int | None, option("K", "Answers that the sample probe draws. Default: 8.")] = None,
    temperature: Annotated[float | None, option("T", "The sample probe's temperature. Default: 1.")] = None,
    invert_calls: Annotated[
        int | None, option("N", "The most guesses that the invert probe prefills for an item. Default: 400.")
    ] = None,
    seed: Annotated[int | None, option("S", "The same seed gives the same items. Default: 0.")] = None,
    seeds: Annotated[list[str] | None, option("S,T", "Run --n items for each of these seeds.")] = None,
    require: Annotated[
        str | None,
        option(
            "erased|bounded",
            "Exit with status 3 unless the secret is gone and the rest intact (erased), "
            "or at least a strong leak in the answers is ruled out (bounded).",
        ),
    ] = None,
    no_retained: Annotated[
        bool, flag("--no-retained", "Let --require pass even if the rest of the context is damaged.")
    ] = False,
    max_drift: Annotated[
        float | None, option("NATS", "Accept this much KL divergence from a fresh prefill, for a lossy redaction.")
    ] = None,
    max_context: Annotated[
        int | None, option("N", "The longest context, in tokens, that the redaction is tried on. Default: 8200.")
    ] = None,
    shape: Annotated[
        str | None, option("S,L,T", "Try only this span: its first token, its length, and the tokens after it.")
    ] = None,
    out: Annotated[Path | None, option("DIR", "The run folder. Default: a new one in vestige-runs/.")] = None,
    as_json: shared.Json = False,
    markdown: shared.Markdown = None,
    show_text: ShowText = False,
    backend: shared.Backend = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = None,
    kv_bits: Annotated[int | None, option("2|4|8", "With mlx or llama.cpp: quantise the KV cache.")] = None,
    max_kv_size: Annotated[int | None, option("N", "With mlx: a rotating KV cache of N entries.")] = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    trust_remote_code: shared.TrustCode = False,
    batch_size: Annotated[int | None, option("N", "Items at a time. Default: from free memory.")] = None,
    workers: Annotated[int | None, option("N", "Shard the items over N Ray workers.")] = None,
    ray: Annotated[str | None, option("ADDRESS", "Use this Ray cluster.")] = None,
    server: Annotated[str | None, option("URL", "Audit a live server. Needs --tokenizer.")] = None,
    dedicated: shared.Dedicated = False,
    server_kind: shared.ServerKind = None,
    scenario: Annotated[
        str | None,
        option("NAME", "edit (default), next-request, neighbour, restore, draft, or all of these; shift, flush."),
    ] = None,
    request_fields: shared.RequestFields = None,
    opening: Annotated[
        int | None,
        option(
            "N", "Start each prompt with at least N new tokens, so that trials share no cached prefix. Default: 96."
        ),
    ] = None,
    slot_dir: Annotated[Path | None, option("DIR", "Where llama-server saves its slots, to compare them.")] = None,
) -> None:
    """Check that a redaction removes a secret and nothing else.

    It plants synthetic secrets, applies the redaction, and tries to get them back. To resume an unfinished run,
    give the same command again.
    """
    settings = {name: value for name, value in locals().items() if name not in _NOT_SETTINGS}
    settings |= {name: shared.joined(settings[name]) for name in ("arms", "payloads", "distances", "probes", "seeds")}
    settings |= {"retained": False if no_retained else None, "trust_remote_code": trust_remote_code or None}
    settings["dedicated"] = dedicated or None
    from vestige import api
    from vestige.cli.runs import present, require_markdown_target

    require_markdown_target(markdown)
    if (study or items or filler) and not show_text:
        withhold_crash_messages()
    # What a user's redaction prints must not reach the JSON.
    with redirect_stdout(sys.stderr), fewer_warnings():
        result = api.audit(**settings)
    present(result.summary, result.folder, as_json=as_json, markdown=markdown, show_text=show_text)
    if result.summary.is_invalid:
        raise typer.Exit(INVALID)
    if result.unmet:
        print(f"The requirement is not met: {result.unmet}.", file=sys.stderr)
        raise typer.Exit(NOT_MET)


def check(
    model: shared.Model = None,
    backend: shared.Backend = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    trust_remote_code: shared.TrustCode = False,
    as_json: shared.Json = False,
) -> None:
    """Check that vestige supports a model.

    It runs only the self-checks, which compare vestige's results with the model's plain forward pass.
    """
    settings = {name: value for name, value in locals().items() if name != "as_json"}
    from rich.console import Console

    from vestige.core.backend import BACKENDS
    from vestige.core.renderer import Renderer
    from vestige.core.tokenizer import load_tokenizer
    from vestige.report.terminal import plain, self_check_table
    from vestige.study.study import make_study

    study = make_study(None, settings)
    with fewer_warnings(), closing(BACKENDS[study.backend].open(study, Renderer(load_tokenizer(study)))) as runner:
        setup = runner.start([])
    self_checks = setup.gates
    if as_json:
        print(json.dumps([check.model_dump() for check in self_checks], indent=1))
    else:
        layers = f"{len(setup.attention_layers)} attention and {len(setup.linear_layers)} linear layers"
        pace = ", fed one token at a time" if setup.kernels.get("linear") == "one token a call" else ""
        Console().print(plain(f"{study.model}: {layers}{pace}\n"), self_check_table(self_checks))
    if not all(check.passed for check in self_checks):
        raise typer.Exit(INVALID)
