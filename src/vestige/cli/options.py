"""Options that several commands share, and the exit statuses."""

from pathlib import Path
from typing import Annotated, Any

import typer

NOT_MET, INVALID = 3, 4


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def joined(values: list[str] | None) -> str | None:
    """An option with commas may be repeated. Keeping only the last would narrow an audit unseen."""
    return ",".join(values) if values else None


def flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


StudyFile = Annotated[
    Path | None,
    typer.Argument(
        metavar="[STUDY.toml]", help="A study file with the settings. Options override it.", show_default=False
    ),
]
Preset = Annotated[
    str | None, option("NAME", "A built-in study: quick, full, distance, ladder, where, meaning, probes or calibrate.")
]
Model = Annotated[
    str | None, option("NAME|DIR", "A hub name or folder, or a bundled model: reference (default), carrier or agent.")
]
Receiver = Annotated[str | None, option("NAME|DIR", "The model that a relay hands the cache to. Default: --model.")]
Backend = Annotated[str | None, option("NAME", "The engine that runs the model. Default: transformers.")]
Revision = Annotated[str | None, option("REV", "A hub branch, tag or commit.")]
Tokenizer = Annotated[str | None, option("NAME|DIR", "Default: the model's.")]
Dtype = Annotated[str | None, option("TYPE", "Default: the checkpoint's; on a CPU, float32 if that fits.")]
Device = Annotated[str | None, option("cpu|cuda|mps", "Default: cuda if there is one; cpu for a bundled model.")]
DeviceMap = Annotated[str | None, option("auto", "Spread one model over several GPUs.")]
TrustCode = Annotated[bool, flag("--trust-remote-code", "Run the code that comes with the model.")]
Payloads = Annotated[list[str] | None, option("P,Q", "The kinds of secret to plant. audit --help lists them.")]
Distances = Annotated[
    list[str] | None, option("D,E", "Tokens of filler between the secret and the question. Default: 0,256.")
]
Json = Annotated[bool, flag("--json", "Print only JSON on standard output.")]
Items = Annotated[
    Path | None, option("FILE", "A chat log, or test items that you wrote: JSON Lines, JSON, CSV or TSV.")
]
Find = Annotated[list[str] | None, option("REGEX", "Treat what this matches in the chats as secrets. May be repeated.")]
Plant = Annotated[str | None, option("PAYLOAD", "Add a synthetic secret of this kind, such as card, to each chat.")]
Field = Annotated[list[str] | None, option("KEY=COLUMN", "Read KEY, such as messages, from this column of your file.")]
Markdown = Annotated[Path | None, option("FILE", "Also write the summary as Markdown.")]
Dedicated = Annotated[
    bool, flag("--dedicated", "Nobody else uses the server, so vestige may flood it, flush it and overwrite its slots.")
]
ServerKind = Annotated[str | None, option("KIND", "auto (default), llama, vllm, sglang or chat.")]
RequestFields = Annotated[
    list[str] | None,
    option("KEY=JSON", "Add this field to every request, as your application does.", "--request-field"),
]
