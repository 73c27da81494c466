"""A vLLM plug-in that forgets one conversation. `VLLM_PLUGINS=vestige_forget` turns it on."""

import os

NAME = "vestige_forget"


def register() -> None:
    """vLLM calls this in each of its processes, even if VLLM_PLUGINS is not set."""
    if NAME in os.environ.get("VLLM_PLUGINS", "").split(","):
        from vestige_vllm.internals import add_engine_method

        add_engine_method()
