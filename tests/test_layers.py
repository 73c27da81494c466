"""Imports flow one way."""

import ast
from pathlib import Path

import vestige

ROOT = Path(vestige.__file__).parent
ORDER = (
    *("errors", "limits", "files", "reference", "store", "stats", "core", "plugins", "checks", "payloads", "importers"),
    *("arms", "probes", "study", "analysis", "report", "backends", "context", "auditing", "api", "cli", "__main__"),
)
# `replay` audits `Context` itself, and the protocol of a backend names a type that holds tensors.
ALLOWED = {("prefill.py", "context"), ("backend.py", "checks")}


def imports():
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((path.relative_to(ROOT), f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)


def test_no_package_imports_a_later_one():
    own = [(path, name.split(".")[1]) for path, name in imports() if name.startswith("vestige.")]
    upward = {
        (path.name, name) for path, name in own if name in ORDER[ORDER.index(path.parts[0].removesuffix(".py")) + 1 :]
    }
    assert upward == ALLOWED


def test_only_its_backend_imports_transformers_models_and_caches():
    outside = {
        name
        for path, name in imports()
        if name.split(".")[0] == "transformers" and path.parts[:2] != ("backends", "transformers")
    }
    assert outside == {"transformers.AutoTokenizer", "transformers.utils.cached_file", "transformers.utils.logging"}
