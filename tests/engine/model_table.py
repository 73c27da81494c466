"""The stored outcome of each model type, and the tables that docs/models.md makes of them."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_FILE = Path(__file__).parent / "model_types.json"
_GENERATED = re.compile(r"(?<=<!-- make model-types -->\n).*(?=<!-- end -->)", re.DOTALL)
PASSED, REFUSED = "passed: ", "refused: "


@dataclass
class Record:
    transformers: str
    outcomes: dict[str, str]
    """For each type, `PASSED` and the state that it keeps, or `REFUSED` and the cause."""

    @classmethod
    def read(cls):
        return cls(**json.loads(_FILE.read_text(encoding="utf-8")))

    def write(self):
        _FILE.write_text(json.dumps(vars(self), indent=1, sort_keys=True) + "\n", encoding="utf-8")

    def grouped(self, kind):
        """The types of each outcome of this kind, the largest group first."""
        groups = defaultdict(list)
        for name, outcome in sorted(self.outcomes.items()):
            if outcome.startswith(kind):
                groups[outcome.removeprefix(kind)].append(name)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _table(heading, groups):
    rows = (f"| {text} | {', '.join(f'`{name}`' for name in names)} |" for text, names in groups.items())
    return "\n".join([f"| {heading} | `model_type` |", "|---|---|", *rows])


def with_tables(page, record):
    passed, refused = record.grouped(PASSED), record.grouped(REFUSED)
    counts = [sum(map(len, groups.values())) for groups in (passed, refused)]
    rare = sorted(names[0] for names in refused.values() if len(names) == 1)
    refused = {cause: names for cause, names in refused.items() if len(names) > 1}
    refused["of a cause of its own, which `vestige check` gives"] = rare
    parts = [
        f"Of the {sum(counts)} causal model types in transformers {record.transformers}, {counts[0]} pass and "
        f"{counts[1]} are refused.",
        _table("passes, and keeps", passed),
        _table("refused, because", refused),
    ]
    return _GENERATED.sub(lambda match: "\n" + "\n\n".join(parts) + "\n\n", page)
