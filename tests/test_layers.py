"""Imports flow one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import vestige

ROOT = Path(vestige.__file__).parent
ORDER = (
    *("errors", "limits", "files", "reference", "store", "stats", "core", "payloads", "importers"),
    *("engine", "backends", "plugins", "context", "checks", "arms", "relays", "scrubbers", "probes", "study"),
    *("analysis", "report", "servers", "auditing", "fuzzing", "api", "cli", "__main__"),
)


def imports():
    """Those inside functions, and those for types alone, count too."""
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from ((path.relative_to(ROOT), f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)


def test_no_package_imports_a_later_one():
    own = [(path, name.split(".")[1]) for path, name in imports() if name.startswith("vestige.")]
    upward = {
        (str(path), name) for path, name in own if name in ORDER[ORDER.index(path.parts[0].removesuffix(".py")) + 1 :]
    }
    assert upward == set()


def test_modules_import_in_no_circle():
    modules = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path.relative_to(ROOT)
        for path in ROOT.rglob("*.py")
    }
    graph = TopologicalSorter()
    for path, name in imports():
        if imported := modules.get(name) or modules.get(name.rpartition(".")[0]):
            graph.add(path, *{imported} - {path})
    assert len(list(graph.static_order())) > 100  # A circle raises.


def test_only_its_backend_imports_transformers_models_and_caches():
    outside = {
        name
        for path, name in imports()
        if name.split(".")[0] == "transformers" and path.parts[:2] != ("backends", "transformers")
    }
    assert outside == {
        "transformers",  # For the logits processors that `Context` samples with.
        "transformers.AutoTokenizer",
        "transformers.PreTrainedTokenizerFast",
        *(f"transformers.utils.{name}" for name in ("cached_file", "get_json_schema", "logging")),
    }
