"""The bundled models: instruments trained for vestige, described in `README.md` beside this file."""

from pathlib import Path

BUNDLED = ("reference", "carrier", "agent")


def locate(name: str) -> str:
    """The folder of a bundled model; any other name as it is. Write `./carrier` for a folder of that name."""
    return str(Path(__file__).parent / name) if name in BUNDLED else name
