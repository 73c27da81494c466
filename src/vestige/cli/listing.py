"""Ends `vestige audit --help` with the payloads, probes, arms and backends that are installed."""

from typing import Any

from typer.core import TyperCommand


class WithPlugins(TyperCommand):
    """The registries load only when this help is shown."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from vestige.core.arm import ARMS
        from vestige.core.backend import BACKENDS, Need
        from vestige.core.payload import PAYLOADS
        from vestige.core.probe import PROBES

        probes = [probe for probe in PROBES.values() if probe.runs != "always" and not probe.comes_with]
        sections = {
            "Payloads (* by default)": [
                (one.name + "*" * one.is_default, one.description) for one in PAYLOADS.values()
            ],
            "Probes (* by default)": [(one.name + "*" * (one.runs == "by default"), one.description) for one in probes],
            "Arms": [(arm.name, arm.description) for arm in ARMS.values() if Need.SERVER not in arm.needs],
            "Scenarios": [(arm.name, arm.description) for arm in ARMS.values() if Need.SERVER in arm.needs],
            "Backends": [(one.name, one.description) for one in BACKENDS.values()],
        }
        for title, entries in sections.items():
            # Those with one description, such as the sizes of `bits`, share a line.
            names: dict[str, list[str]] = {}
            for name, description in entries:
                names.setdefault(description, []).append(name)
            with formatter.section(title):
                formatter.write_dl([(", ".join(own), description) for description, own in names.items()], col_max=20)
