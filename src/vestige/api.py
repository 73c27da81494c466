"""`vestige.audit()`. Torch is imported only once the input has been checked."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from vestige.errors import VestigeError
from vestige.measure.run import Result, Source, run
from vestige.runs import folder
from vestige.study import registration
from vestige.study.materials import gather
from vestige.study.study import make_study, preset_path


def _name(source: str | Path) -> str:
    """A `Path` is always a folder: it drops the ./ that tells one from a bundled model or a hub name."""
    return f"./{source}" if isinstance(source, Path) and not source.is_absolute() else str(source)


def audit(
    study: str | Path | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    redaction: str | Callable[..., Any] | None = None,
    prepare: Callable[..., Any] | None = None,
    preset: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Audit a redaction, and write a run folder.

    `study` is a TOML file, and `settings` are its keys, laid over it. `model` and `tokenizer` are names, folders
    or loaded objects. `redaction` is an arm's name, `FILE.py:FUNC`, `MODULE:FUNC` or a callable, which may come
    with a `prepare`. Raises `VestigeError` on bad input; an invalid audit is a verdict, not an error.
    """
    if study and preset:
        raise VestigeError("give a study file or a preset, not both")
    path = preset_path(preset) if preset else Path(study) if study else None
    if isinstance(model, str | Path):
        settings["model"], model = _name(model), None
    elif model is not None:
        if given := [name for name in ("dtype", "device", "device_map", "revision") if settings.get(name)]:
            raise VestigeError(f"{given[0]} cannot be set for a model that is already loaded")
        if tokenizer is None and not model.name_or_path:
            raise VestigeError("give the loaded model's tokenizer too")
        settings |= {
            "model": model.name_or_path or type(model).__name__,
            "dtype": str(model.dtype).removeprefix("torch."),
        }
    if isinstance(tokenizer, str | Path):
        settings["tokenizer"], tokenizer = _name(tokenizer), None
    function, hashes = None, {}
    if callable(redaction):
        from vestige.arms.user import Redaction, describe

        name, source_hash = describe(redaction)
        function, hashes, redaction = Redaction.of(name, redaction), {f"source/{name}": source_hash}, name
        if prepare:
            function, hashes["source/prepare"] = replace(function, prepare=prepare), describe(prepare)[1]
    elif prepare:
        raise VestigeError("`prepare` goes with a callable redaction. In a file, define it beside the redaction")
    chosen = make_study(path, settings | {"redaction": redaction})
    registered = registration.find(path)
    materials = gather(chosen, frozenset([function.name] if function else []))
    materials.hashes.update(hashes)
    if chosen.out:
        folder.require_usable(chosen.out)
    console = Console(stderr=True, quiet=not progress)
    console.print("Checking the server" if chosen.server else "Loading the model and running the gates")
    with ExitStack() as stack:
        source: Source
        if model is not None and model.training:
            stack.callback(model.train)
        if chosen.server:
            if model is not None:
                raise VestigeError("give a server or a loaded model, not both")
            from vestige.servers.source import server_source

            source = stack.enter_context(server_source(chosen, materials, tokenizer))
        elif chosen.workers or chosen.ray:
            if (model, tokenizer, function) != (None, None, None):
                raise VestigeError("Ray workers load the model, tokenizer and redaction themselves: give their names")
            from vestige.measure.workers import ray_source

            source = stack.enter_context(ray_source(chosen, materials))
        else:
            from vestige.measure.local import LocalSource

            source = LocalSource(chosen, materials, model, tokenizer, function)
        return run(chosen, materials, source, registered, console)
