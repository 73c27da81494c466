"""Imports flow one way."""

import ast
from pathlib import Path

import vestige

ORDER = (
    *("errors", "limits", "files", "reference", "items", "study", "runs", "analysis", "report"),
    *("engine", "checks", "erase", "arms", "probes", "gates", "measure", "servers", "api", "cli", "__main__"),
)


def test_no_package_imports_a_later_one():
    root, upward = Path(vestige.__file__).parent, []
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = ORDER.index(path.relative_to(root).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vestige":
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(path.name, name) for name in names if name in ORDER[own + 1 :]]
    assert upward == []
