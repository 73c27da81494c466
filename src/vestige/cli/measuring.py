"""Commands that run a model."""

import json
import sys
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from vestige.cli import options as shared
from vestige.cli.options import INVALID, NOT_MET, flag, option
from vestige.cli.private import ShowText, withhold_crash_messages
from vestige.cli.process import fewer_warnings

_NOT_SETTINGS = ("no_retained", "as_json", "markdown", "show_text")


def audit(
    study: shared.StudyFile = None,
    preset: shared.Preset = None,
    model: shared.Model = None,
    redaction: Annotated[str | None, option("ARM", "Default: evict. Or FILE.py:FUNC, MODULE:FUNC.")] = None,
    scrubber: Annotated[
        str | None, option("FILE.py:FUNC", "Audit a function that rewrites messages, not a cache.")
    ] = None,
    arms: Annotated[list[str] | None, option("A,B", "More arms, beside it and the two controls.")] = None,
    payloads: shared.Payloads = None,
    items: shared.Items = None,
    find: shared.Find = None,
    plant: shared.Plant = None,
    field: shared.Field = None,
    n: Annotated[
        str | None, option("N|auto", "Items for each payload. Default: 32; auto with --require.", "--n")
    ] = None,
    distances: shared.Distances = None,
    filler: Annotated[Path | None, option("FILE", "Your own text as filler.")] = None,
    probes: Annotated[
        list[str] | None,
        option("P,Q", "Listed below."),
    ] = None,
    tries: Annotated[int | None, option("K", "Answers that the sample probe draws. Default: 8.")] = None,
    temperature: Annotated[float | None, option("T", "Its temperature. Default: 1.")] = None,
    invert_calls: Annotated[int | None, option("N", "The invert probe's budget for an item. Default: 400.")] = None,
    seed: Annotated[int | None, option("S", "Default: 0.")] = None,
    seeds: Annotated[list[str] | None, option("S,T", "N items for each of several seeds.")] = None,
    require: Annotated[str | None, option("erased|bounded", "Exit with status 3 unless this holds.")] = None,
    no_retained: Annotated[bool, flag("--no-retained", "Let --require pass even if the rest is damaged.")] = False,
    max_drift: Annotated[float | None, option("NATS", "Let an approximate redaction meet --require.")] = None,
    max_context: Annotated[int | None, option("N", "The longest context in the sweep. Default: 8200.")] = None,
    shape: Annotated[str | None, option("S,L,T", "Sweep only this START,LENGTH,TAIL.")] = None,
    out: Annotated[Path | None, option("DIR", "Default: a folder in vestige-runs/.")] = None,
    as_json: shared.Json = False,
    markdown: shared.Markdown = None,
    show_text: ShowText = False,
    backend: shared.Backend = None,
    dtype: shared.Dtype = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = None,
    kv_bits: Annotated[int | None, option("2|4|8", "With mlx: quantise the KV cache.")] = None,
    max_kv_size: Annotated[int | None, option("N", "With mlx: a rotating KV cache of N entries.")] = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    trust_remote_code: shared.TrustCode = False,
    batch_size: Annotated[int | None, option("N", "Items at a time. Default: from free memory.")] = None,
    workers: Annotated[int | None, option("N", "Shard the items over N Ray workers.")] = None,
    ray: Annotated[str | None, option("ADDRESS", "Use this Ray cluster.")] = None,
    server: Annotated[str | None, option("URL", "Audit a live server. Needs --tokenizer.")] = None,
    server_kind: Annotated[str | None, option("KIND", "auto (default), llama, vllm, sglang or chat.")] = None,
    scenario: Annotated[
        str | None,
        option("NAME", "edit (default), next-request, neighbour, restore, draft, or all of these; shift, flush."),
    ] = None,
    request_fields: Annotated[
        list[str] | None, option("KEY=JSON", "A field that your application sends.", "--request-field")
    ] = None,
    opening: Annotated[int | None, option("N", "The fewest fresh tokens that open a prompt. Default: 96.")] = None,
    slot_dir: Annotated[Path | None, option("DIR", "Where llama-server saves its slots, to compare them.")] = None,
) -> None:
    """Is the secret gone after a redaction, and the rest intact? The same command resumes an unfinished run."""
    settings = {name: value for name, value in locals().items() if name not in _NOT_SETTINGS}
    settings |= {name: shared.joined(settings[name]) for name in ("arms", "payloads", "distances", "probes", "seeds")}
    settings |= {"retained": False if no_retained else None, "trust_remote_code": trust_remote_code or None}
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
    """Run the self-checks alone: does vestige agree with the engine's plain forward pass on this model?"""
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
    gates = setup.gates
    if as_json:
        print(json.dumps([check.model_dump() for check in gates], indent=1))
    else:
        layers = f"{len(setup.attention_layers)} attention and {len(setup.linear_layers)} linear layers"
        pace = ", fed one token at a time" if setup.kernels.get("linear") == "one token a call" else ""
        Console().print(plain(f"{study.model}: {layers}{pace}\n"), self_check_table(gates))
    if not all(check.passed for check in gates):
        raise typer.Exit(INVALID)
