"""`vestige audit --help`: the options by job, and then the payloads, probes, arms and backends that are installed."""

from typing import Any

from typer.core import TyperCommand

_OTHER = "Other options"
_OPTIONS_BY_JOB = {
    "Common options": "study model redaction require preset n out markdown as_json help",
    "Audit your own chats": "items find plant field scrubber filler show_text",
    "Audit a relay between agents": "relay receiver",
    "Audit a live server": "server dedicated server_kind scenario request_fields opening slot_dir",
    "Tune the release gate": "max_drift no_retained max_context shape",
    "Choose what is measured": "payloads distances arms probes tries temperature invert_calls seed seeds",
    "Load the model": "backend dtype device device_map revision tokenizer trust_remote_code kv_bits max_kv_size",
    "Spread the work": "batch_size workers ray",
}


class AuditHelp(TyperCommand):
    """The registries load only when this help is shown."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {one.name: record for one in self.get_params(ctx) if (record := one.get_help_record(ctx))}
        groups = {job: [records.pop(name) for name in names.split()] for job, names in _OPTIONS_BY_JOB.items()}
        for job, own in (groups | {_OTHER: list(records.values())}).items():
            if own:
                with formatter.section(job):
                    formatter.write_dl(own)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from vestige.core.arm import ARMS
        from vestige.core.backend import BACKENDS
        from vestige.core.payload import PAYLOADS
        from vestige.core.probe import PROBES
        from vestige.relays.shipped import RELAYS

        probes = [probe for probe in PROBES.values() if probe.runs != "always" and not probe.comes_with]
        sections = {
            "Payloads (* by default)": [
                (one.name + "*" * one.is_default, one.description) for one in PAYLOADS.values()
            ],
            "Probes (* by default)": [(one.name + "*" * (one.runs == "by default"), one.description) for one in probes],
            "Arms (built-in redactions and controls)": [
                (arm.name, arm.description) for arm in ARMS.values() if not arm.is_scenario
            ],
            "Relays": [(name, description) for name, (description, _) in RELAYS.items()],
            "Scenarios": [(arm.name, arm.description) for arm in ARMS.values() if arm.is_scenario],
            "Backends": [(one.name, one.description) for one in BACKENDS.values()],
        }
        for title, entries in sections.items():
            # Those with one description, such as the sizes of `bits`, share a line.
            names: dict[str, list[str]] = {}
            for name, description in entries:
                names.setdefault(description, []).append(name)
            with formatter.section(title):
                formatter.write_dl([(", ".join(own), description) for description, own in names.items()], col_max=20)
