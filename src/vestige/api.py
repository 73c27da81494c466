"""`vestige.audit()`. Torch is imported only once the input has been checked."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console

from vestige.auditing.cluster import ray_session
from vestige.auditing.run import Result, RowSource, run
from vestige.auditing.targets import target_of
from vestige.auditing.workers import RaySource
from vestige.core.backend import BACKENDS
from vestige.core.function import UserFunction, describe
from vestige.errors import VestigeError
from vestige.store import folder
from vestige.store.settings import Settings
from vestige.study import registration
from vestige.study.study import make_study, model_name, require_no_loading_options, study_path


def _settings_of(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Those that a model which is already loaded fixes."""
    require_no_loading_options(settings)
    backend = make_study(None, {"backend": settings.get("backend")}).backend
    return dict(zip(("model", "dtype"), BACKENDS[backend].load().name_of(model), strict=True))


def audit(
    study: str | Path | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    redaction: str | Callable[..., Any] | None = None,
    prepare: Callable[..., Any] | None = None,
    scrubber: str | Callable[..., Any] | None = None,
    relay: str | Callable[..., Any] | None = None,
    receiver: Any = None,
    preset: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Check that a redaction removes a secret and nothing else, and write a run folder.

    `study` is a TOML file, and `settings` are keys that override it. `model` and `tokenizer` are names, folders
    or loaded objects. `redaction` is an arm's name, `FILE.py:FUNC`, `MODULE:FUNC` or a callable, which may come
    with a `prepare`. `scrubber`, in its place, is a function from messages to messages. `relay`, also in
    its place, hands the cache to the model `receiver`: it is a built-in one's name, or a function like a redaction.
    Raises `VestigeError` on bad input; a failed check is in the result, and is not raised.
    """
    path = study_path(study, preset)
    if isinstance(model, str | Path):
        settings["model"], model = model_name(model), None
    elif model is not None:
        settings |= _settings_of(model, settings)
        if tokenizer is None and not getattr(model, "name_or_path", None):
            raise VestigeError("give the loaded model's tokenizer too")
    if isinstance(tokenizer, str | Path):
        settings["tokenizer"], tokenizer = model_name(tokenizer), None

    if isinstance(receiver, str | Path):
        settings["receiver"], receiver = model_name(receiver), None
    elif receiver is not None:
        settings["receiver"] = BACKENDS[Settings().backend].load().name_of(receiver)[0]

    function, hashes = None, {}
    names: dict[str, Any] = {"redaction": redaction, "scrubber": scrubber, "relay": relay}
    for key, given in names.items():
        if callable(given):
            names[key], source_hash = describe(given)
            function, hashes = UserFunction.of(names[key], given), {f"source/{names[key]}": source_hash}
    if prepare and function and callable(redaction or relay):
        function, hashes["source/prepare"] = replace(function, prepare=prepare), describe(prepare)[1]
    elif prepare:
        raise VestigeError("`prepare` goes with a callable redaction. In a file, define it beside the redaction")

    registered = registration.find(path)
    chosen = make_study(path, settings | names, registered.protocol if registered else None)
    if not registered and chosen.out and (stored := folder.first_format_protocol(chosen.out)):
        chosen = make_study(path, settings | names, stored)
    if tokenizer is not None:
        tokenizer = BACKENDS[chosen.backend].load().tokenizer_of(tokenizer)
    materials = registration.gather_as(registered, chosen, frozenset([function.name] if function else []), tokenizer)
    materials.hashes.update(hashes)
    if chosen.out:
        folder.require_usable(chosen.out)

    console = Console(stderr=True, quiet=not progress)
    console.print(target_of(chosen, model).first_step)
    with ExitStack() as stack:
        source: RowSource
        for loaded in (model, receiver):
            if getattr(loaded, "training", False):
                stack.callback(loaded.train)
        if chosen.workers or chosen.ray:
            if (model, tokenizer, function, receiver) != (None,) * 4:
                raise VestigeError("Ray workers load the model, tokenizer and redaction themselves: give their names")
            source = RaySource(stack.enter_context(ray_session(chosen)), chosen, materials)
        else:
            from vestige.auditing.pipeline import Pipeline

            source = stack.enter_context(closing(Pipeline(chosen, materials, model, tokenizer, function, receiver)))
        return run(chosen, materials, source, registered, console)
