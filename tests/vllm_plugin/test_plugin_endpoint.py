"""The receipt, from what each engine core answers. tests/servers/test_servers_forget.py has the real server."""

import asyncio
import json
import tomllib
from pathlib import Path

import pytest
import vestige_vllm
from vestige_vllm import endpoint, internals

DONE = {
    "known": True,
    "media": False,
    "pending": False,
    "zeroed_blocks": 2,
    "shared_blocks": 1,
    "requests": 3,
    "workers": 2,
}
HELD = {"known": True, "media": False, "pending": True, "aborted_requests": 1}
ABSENT = DONE | {"known": False, "zeroed_blocks": 0, "requests": 0}


def forget(*rounds):
    """The last round repeats."""
    plugin, rounds = endpoint.Plugin(), list(rounds)

    class Engines:
        async def call(self, *_):
            return rounds.pop(0) if rounds[1:] else rounds[0]

    plugin._engines = Engines()
    answer = asyncio.run(plugin.forget(endpoint.Forget(session_id="chat")))
    return answer.status_code, json.loads(answer.body)


def test_the_answer_waits_for_every_engine_and_adds_up_their_counts():
    counts = {"zeroed_blocks": 4, "shared_blocks": 2, "shared_with_untagged": 0}
    counts |= {"aborted_requests": 1, "requests": 6, "workers": 4}
    assert forget([DONE, HELD], [DONE | {"zeroed_blocks": 0}, DONE]) == (200, {"result": "forgotten", **counts})
    assert forget([ABSENT, DONE])[0] == 200


@pytest.mark.parametrize(
    ("parts", "status", "result"),
    [([DONE, HELD], 503, "pending"), ([DONE, DONE | {"media": True}], 409, "incomplete"), ([ABSENT], 404, "unknown")],
)
def test_what_is_not_done_is_no_success(monkeypatch, parts, status, result):
    monkeypatch.setattr(endpoint, "_SECONDS_TO_WAIT", 0)
    code, receipt = forget(parts)
    assert (code, receipt["result"]) == (status, result) and receipt["reason"]


@pytest.mark.parametrize("version", ["0.31.0", "0.37.0", "0.3.2", "1.32.0"])
def test_another_version_of_vllm_is_refused_only_if_the_plug_in_is_asked_for(monkeypatch, version):
    monkeypatch.setattr(internals, "version", lambda _: version)
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)
    vestige_vllm.register()
    monkeypatch.setenv("VLLM_PLUGINS", "other,vestige_forget")
    with pytest.raises(RuntimeError, match=f"this is {version}"):
        vestige_vllm.register()


def test_it_installs_nothing_else_and_one_file_imports_vllm():
    package = Path(vestige_vllm.__file__).parent
    assert tomllib.loads((package.parent / "pyproject.toml").read_text())["project"]["dependencies"] == []
    sources = {path.name: path.read_text() for path in package.glob("*.py")}
    assert [name for name, text in sources.items() if "from vllm" in text or "import vllm" in text] == ["internals.py"]
    assert not any("from vestige." in text or "import vestige\n" in text for text in sources.values())
