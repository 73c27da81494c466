"""The command that writes a bundled model for llama.cpp."""

from pathlib import Path
from typing import Annotated

import typer

from vestige.errors import VestigeError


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
