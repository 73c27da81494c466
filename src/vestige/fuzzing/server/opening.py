"""Connects to the server that a fuzzing run names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from vestige.core.renderer import Renderer
from vestige.core.tokenizer import load_tokenizer
from vestige.errors import VestigeError
from vestige.fuzzing.server.features import SLOT_FILE, Words, examined
from vestige.fuzzing.server.target import ServerTarget
from vestige.reference import BUNDLED
from vestige.servers.client import Client, retried
from vestige.servers.detect import connect
from vestige.study.study import make_study

SETTINGS = ("server", "tokenizer", "model", "server_kind", "request_fields", "server_timeout", "trust_remote_code")
"""Those that an audit has too, and that are checked as an audit's are."""


@contextmanager
def server_target(options: dict[str, Any]) -> Iterator[ServerTarget]:
    """`options` are those that were given."""
    own = ("dedicated", "slot_dir", "scripts", "seed", "max_context", "replay", "out")
    if name := next((name for name in options if name not in (*SETTINGS, *own)), None):
        raise VestigeError(f"{name} does not apply to a server")
    folder, dedicated = options.get("slot_dir"), bool(options.get("dedicated"))
    if folder and not folder.is_dir():
        raise VestigeError(f"--slot-dir: {folder} is not a folder")
    settings = make_study(None, {name: options[name] for name in SETTINGS if name in options})
    renderer = Renderer(load_tokenizer(settings))
    words = Words(renderer)
    sample = f"Notes, 42: {words.text(words.drawn('sample', 40))}"

    with closing(Client(str(settings.server), settings.server_timeout)) as client:
        adapter = retried(lambda: connect(client, settings, renderer, sample))
        try:
            server, features = examined(adapter, words, options.get("max_context"), dedicated=dedicated)
            target = ServerTarget(
                server, features, words, has_budget="scripts" not in options, replays="replay" in options
            )
            if not folder and "save" not in features.lacking:
                target.notes.append(
                    f"Files {SLOT_FILE.format('N')} stay in the server's folder. --slot-dir deletes them."
                )
            if settings.tokenizer in BUNDLED:
                target.notes.append(
                    "The bundled models are small instruments: this says nothing about production models."
                )
            yield target
        finally:
            for path in folder.glob(SLOT_FILE.format("[0-9]")) if folder and dedicated else ():
                path.unlink()
