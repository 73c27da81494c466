"""Names the engine without importing it, so that `vestige --help` does not wait for torch."""

from vestige.plugins import BackendEntry

GPT2 = BackendEntry("gpt2", "GPT-2, computed by hand", "vestige_example_plugin.gpt2:Gpt2Engine")
