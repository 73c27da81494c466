"""Writes a fault as a short program that needs only Python's standard library."""

import math
import os
from dataclasses import replace
from itertools import groupby
from textwrap import dedent
from typing import Any, NamedTuple

from vestige.fuzzing.server import checking
from vestige.fuzzing.server.checking import Suspicion
from vestige.fuzzing.server.features import AT_REST, SLOT_FILE, Features, Words
from vestige.fuzzing.server.playing import Call, Piece
from vestige.servers.adapter import Adapter, Request, Route
from vestige.servers.player import long_stream
from vestige.study.server_settings import KEY_VARIABLE


class _Dialect(NamedTuple):
    """Expressions in `answer`, in `events` and in `at`."""

    written: str
    streamed: str
    top: str
    reused: str


_EACH_EVENT = "[token for event in events for token in written(event)]"
_CACHED = '(answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0'
_DIALECTS = {
    "llama": _Dialect(
        'answer.get("tokens") or [step["id"] for step in answer.get("completion_probabilities", [])]',
        _EACH_EVENT,
        '{one["id"]: one["logprob"] for one in answer["completion_probabilities"][at]["top_logprobs"]}',
        'answer["timings"]["cache_n"]',
    ),
    "vllm": _Dialect(
        '[int(token.split(":")[1]) for token in answer["choices"][0]["logprobs"]["tokens"]]',
        _EACH_EVENT,
        'answer["choices"][0]["logprobs"]["top_logprobs"][at]',
        _CACHED,
    ),
    "sglang": _Dialect(
        '[one[1] for one in answer["meta_info"]["output_token_logprobs"]]',
        "written(events[-1]) if events else []",
        '{one[1]: one[0] for one in answer["meta_info"]["output_top_logprobs"][at]}',
        'answer["meta_info"]["cached_tokens"]',
    ),
    "chat": _Dialect(
        '(answer["choices"][0]["message"].get("content") or "").strip() or "."',
        '"".join(one["delta"].get("content") or "" for event in events for one in event["choices"]).strip() or "."',
        '{one["token"]: one["logprob"] for one in answer["choices"][0]["logprobs"]["content"][at]["top_logprobs"]}',
        _CACHED,
    ),
}
_FLUSHES = {"vllm": "/reset_prefix_cache?reset_external=true", "sglang": "/flush_cache"}


class _Writer:
    def __init__(self, adapter: Adapter, words: Words, features: Features, suspicion: Suspicion) -> None:
        self.adapter, self.words, self.features, self.suspicion = adapter, words, features, suspicion
        self.calls, self.dialect = suspicion.calls, _DIALECTS[adapter.kind]
        self.pieces = [piece for call in self.calls for piece in call.pieces]
        salts = dict.fromkeys(call.route.salt for call in self.calls if call.request)
        self.salts = {salt: f"salt-{number}" for number, salt in enumerate(salts, 1)}
        sessions = dict.fromkeys(call.route.session for call in self.calls if call.request and call.route.session)
        self.sessions = {session: f"vestige-chat-{number}" for number, session in enumerate(sessions, 1)}
        first, *others = [self._body(call.request, call.route) for call in self.calls if call.request] or [{}]
        self.common = {key: value for key, value in first.items() if all(one.get(key) == value for one in others)}

    def _body(self, request: Request, route: Route) -> dict[str, Any]:
        salted = replace(route, salt=self.salts.get(route.salt, "flood"), session=self.sessions.get(route.session, ""))
        body = self.adapter.fields | self.adapter.body(request, salted)
        return {key: value for key, value in body.items() if key != self.adapter.prompt_field}

    def _longest(self, name: str) -> Piece:
        return max((piece for piece in self.pieces if piece.name == name), key=lambda piece: len(piece.tokens))

    def _expression(self, piece: Piece, *, is_last: bool) -> str:
        is_part = len(piece.tokens) < len(self._longest(piece.name).tokens)
        if piece.role != "assistant":
            return piece.name + f"[:{len(piece.tokens)}]" * is_part
        source = next((call for call in self.calls if call.name == piece.name), None)
        whole = f"written({piece.name})" if source and source.is_answered else piece.name
        return whole + f"[:{len(piece.tokens)}]" * is_last

    def _prompt(self, call: Call) -> str:
        parts = [(one.role, self._expression(one, is_last=one is call.pieces[-1])) for one in call.pieces]
        if call.request and self.adapter.takes_tokens:
            start = call.request.prompt.tokens[: -sum(len(piece.tokens) for piece in call.pieces)]
            return " + ".join([str(start)] * bool(start) + [text for _, text in parts])
        turns = ((role, " + ".join(text for _, text in own)) for role, own in groupby(parts, lambda part: part[0]))
        return f"[{', '.join(f'say({role!r}, {text})' for role, text in turns)}]"

    def _ask(self, call: Call, request: Request) -> str:
        own = {key: value for key, value in self._body(request, call.route).items() if key not in self.common}
        fields = "".join(f", {key}={value!r}" for key, value in own.items())
        if request.drop_after is None:
            return f"ask({self._prompt(call)}{fields})"
        return f"drop({request.drop_after}, {self._prompt(call)}{fields})"

    def _flood(self, count: int, length: int) -> str:
        asked = next(call.request for call in self.calls if call.request)
        body = self._body(Request(asked.prompt, 2), Route("", None, first=False))
        prompt = f"text({length})" if self.adapter.takes_tokens else f'[say("user", text({length}))]'
        field = self.adapter.prompt_field
        return f"for _ in range({count}): post({self.adapter.path!r}, {body!r} | {{{field!r}: {prompt}}}).read()"

    def _forget(self, call: Call) -> str:
        forget = f'post("/v1/forget", {{"session_id": {self.sessions[call.route.session]!r}}})'
        if not (call.running and call.running.request):
            return forget
        body = self._body(long_stream(call.running.request.prompt), call.route)
        send = (
            f"post({self.adapter.path!r}, {body!r} | {{{self.adapter.prompt_field!r}: {self._prompt(call.running)}}})"
        )
        return f"with {send} as stream:\n    stream.readline()\n    {forget}"

    def _action(self, call: Call) -> str:
        op, model = call.step.op, {"model": self.adapter.model}
        if op == "flood":
            return self._flood(call.step.args.get("count", 1), self.features.flood_tokens)
        if op == "forget":
            return self._forget(call)
        if op == "digest":
            return f'{call.name} = set(json.load(post("/v1/cache_digest", None))["blocks"])'
        if op == "flush" and self.adapter.kind in _FLUSHES:
            return f"post({_FLUSHES[self.adapter.kind]!r}, {{}})"
        if op == "flush":
            return f'for slot in range({self.adapter.slots}): post(f"/slots/{{slot}}?action=erase", {model!r})'
        file = {} if op == "erase" else {"filename": SLOT_FILE.format(call.step.seq)}
        return f'post("/slots/{self.adapter.slot}?action={op}", {model | file!r})'

    def _steps(self) -> list[str]:
        lines = []
        for piece in map(self._longest, dict.fromkeys(one.name for one in self.pieces if one.role != "assistant")):
            count = len(piece.tokens)
            drawn = f"(text({piece.period}) * {count})[:{count}]" if piece.period else f"text({count})"
            lines.append(f"{piece.name} = {drawn}")
        for _, members in groupby(self.calls, lambda call: id(call.group or call)):
            calls = list(members)
            sends = [self._ask(call, call.request) for call in calls if call.request]
            if calls[0].name == "cold" and self.features.evicting[0]:
                lines.append(self._flood(*self.features.evicting))
            if (group := calls[0].group) and len(calls) > 1:
                each = "".join(f"    lambda: {send},\n" for send in sends)
                pause = group.step.args.get("pause_ms", 0) / 1000
                lines.append(f"{', '.join(call.name for call in calls)} = together(\n    {pause},\n{each})")
            else:
                lines.append(f"{calls[0].name} = {sends[0]}" if sends else self._action(calls[0]))
        return lines

    def _assertion(self) -> str:
        found, own, other = self.suspicion, self.suspicion.call.name, self.calls[-1].name
        if found.check == AT_REST:
            return 'assert after <= before, f"{len(after - before)} blocks depend on forgotten text"'
        if found.check in (checking.SALTS, checking.ADAPTERS, checking.FORGOTTEN):
            return f'assert reused({own}) <= {found.tolerance:.0f}, f"{{reused({own})}} tokens were reused"'
        if found.check == checking.LOST_HITS:
            return f'assert reused({own}) >= {found.tolerance:.0f}, f"only {{reused({own})}} tokens were reused"'
        if found.check == checking.TEXT:
            return f"assert written({own})[:12] == written({other})[:12]"
        if found.check == checking.CRASH:
            return 'print("The server answered.")'
        if found.check in (checking.NAN, checking.COLLAPSE) and math.isinf(found.gap):
            last = next(call.name for call in reversed(self.calls) if call.is_answered or call is self.calls[0])
            return f"scores = list(top({last}, 0).values())\nassert max(scores) > min(scores) > -9999, scores"
        return dedent(f"""\
            one, other = top({own}, {found.positions[0]}), top({other}, {found.positions[1]})
            gap = max(a[token] - b.get(token, min(b.values())) for a, b in ((one, other), (other, one)) for token in a)
            assert gap <= {found.tolerance:.2g}, f"the log-probabilities differ by {{gap:.2f}} nats\"""")

    def _helpers(self) -> dict[str, str]:
        adapter, ids = self.adapter, self.words.ids
        words = [self.words.text([token]) for token in ids[:: max(1, len(ids) // 12)]]
        source = f"range({ids[0]}, {ids[-1] + 1})" if adapter.takes_tokens else repr(words)
        send = f"post({adapter.path!r}, FIELDS | fields | {{{adapter.prompt_field!r}: prompt}})"
        return {
            "text": f"def text(count): return random.choices({source}, k=count)",
            "say": "def say(role, said): return dict(role=role, content=said if type(said) is str else ' '.join(said))",
            "ask": f"def ask(prompt, **fields): return json.load({send})",
            "drop": dedent(f"""\
                def drop(count, prompt, **fields):
                    with {send} as stream:
                        lines = (line for line in stream if line.startswith(b"data: {{"))
                        events = [json.loads(line[5:]) for _, line in zip(range(count), lines)]
                    time.sleep(0.05)
                    return {self.dialect.streamed}"""),
            "together": dedent("""\
                def together(pause, *sends):
                    with concurrent.futures.ThreadPoolExecutor(len(sends)) as pool:
                        return list(pool.map(lambda at: time.sleep(at * pause) or sends[at](), range(len(sends))))"""),
            "written": f"def written(answer): return {self.dialect.written}",
            "top": f"def top(answer, at): return {self.dialect.top}",
            "reused": f"def reused(answer): return {self.dialect.reused}",
        }

    def program(self) -> str:
        story = "\n".join([*self._steps(), self._assertion()])
        key = f', "Authorization": "Bearer " + os.environ[{KEY_VARIABLE!r}]' * bool(os.environ.get(KEY_VARIABLE))
        data = "json.dumps(body).encode()" + " if body is not None else None" * (self.suspicion.check == AT_REST)
        helpers = dedent(f"""\
            URL = sys.argv[1] if sys.argv[1:] else {self.adapter.client.url!r}
            FIELDS = {self.common!r}
            def post(path, body):
                headers = {{"Content-Type": "application/json"{key}}}
                request = urllib.request.Request(URL + path, {data}, headers)
                return urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(request)""")
        for name, code in self._helpers().items():
            helpers += f"\n{code}" * (f"{name}(" in helpers + story)
        modules = ("concurrent.futures", "json", "os", "random", "sys", "time", "urllib.request")
        return f"import {', '.join(name for name in modules if f'{name}.' in helpers)}\n\n{helpers}\n\n{story}"


def program(adapter: Adapter, words: Words, features: Features, suspicion: Suspicion) -> str:
    return _Writer(adapter, words, features, suspicion).program()
