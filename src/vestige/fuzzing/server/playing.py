"""Plays a script on a server, and keeps its own account of what each chat holds."""

import math
import time
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from vestige.core.conversation import Conversation
from vestige.core.system_turns import with_system_turns_fitted
from vestige.fuzzing.script import Script, Step
from vestige.fuzzing.server.features import SLOT_FILE, Features, Words, flood
from vestige.servers.adapter import Prompt, Request, Response, Route
from vestige.servers.client import BusyError, retried
from vestige.servers.player import NEIGHBOUR_TOKENS, Player, Server

SLOT_OPERATIONS = ("save", "restore", "erase")
ARGUMENTS = {
    "system": "count",
    "turn": "count total reply every",
    "edit": "back keep count reply",
    "delete": "back count reply",
    "regenerate": "reply",
    "branch": "source back count reply",
    "short": "count reply",
    "repeat": "count period reply",
    "quote": "count reply",
    "together": "count pause_ms",
    "drop": "count events",
    "adapter": "choice",
    "salt": "choice",
    **dict.fromkeys((*SLOT_OPERATIONS, "flush"), ""),
    "forget": "running",
    "flood": "count",
}
"""Each operation, and the whole numbers that it can take."""
_LEAST_REPLY = 2
"""On a hybrid, llama-server can abort if a prompt that was answered with one token comes again."""
_DROPPED_REPLY = 120
_SECONDS_TO_NOTICE = 0.05


@dataclass(frozen=True)
class Piece:
    """Text that came in one step."""

    name: str
    """A variable of the program that repeats a fault. Pieces of one name begin alike."""
    step: int
    role: str
    tokens: list[int]
    text: str
    period: int = 0


@dataclass
class Chat:
    system: list[Piece] = field(default_factory=list)
    turns: list[list[Piece]] = field(default_factory=list)
    """Each is the user's text and, once there is one, the reply."""
    lora: str = ""
    salt: int = 0

    def pieces(self) -> list[Piece]:
        return [*self.system, *(piece for turn in self.turns for piece in turn)]

    def copy(self) -> "Chat":
        return replace(self, turns=[list(turn) for turn in self.turns])


@dataclass(eq=False)
class Call:
    """One request of a script, or another call such as `save`."""

    name: str
    index: int
    step: Step
    pieces: list[Piece] = field(default_factory=list)
    request: Request | None = None
    route: Route = Route("", None, first=False)
    response: Response = field(default_factory=lambda: Response("", None, None))
    group: "Call | None" = None
    """The `together` that started it."""
    running: "Call | None" = None
    """Of a `forget`: the request that was sent again, and was being answered meanwhile."""

    @property
    def is_answered(self) -> bool:
        return self.request is not None and self.request.drop_after is None


class Play:
    """The same `seed` gives the same tokens."""

    def __init__(self, server: Server, features: Features, words: Words, script: Script, seed: str) -> None:
        self.features, self.words, self.script, self.seed, self.adapter = features, words, script, seed, server.adapter
        self.player = Player(server.pinned(any(step.op in SLOT_OPERATIONS for step in script.steps)))
        self.chats: dict[int, Chat] = {}
        self.calls: list[Call] = []
        self.references: list[Call] = []
        """The cold requests since."""
        self.ran: Counter[str] = Counter()
        self.forgets = any(step.op == "forget" for _, step in self._steps())
        self._in_slot: int | None = None
        self._saved: set[int] = set()
        self._replies: dict[str, Piece] = {}
        self._kept: Container[str] | None = None

    def again(self, kept: Container[str] | None) -> "Play":
        """A twin, in which only the named pieces are as they were here; or, with None, a repeat."""
        other = Play(self.player.server, self.features, self.words, self.script, self.seed)
        other._kept = kept
        other._replies = {name: reply for name, reply in self._replies.items() if kept is None or name in kept}
        return other.run()

    def without_forgets(self) -> "Play":
        """A control. It has a salt of its own, so it finds nothing of this play in the cache."""
        features = replace(self.features, lacking=self.features.lacking | {"forget": "this is the control"})
        other = Play(self.player.server, features, self.words, self.script, self.seed)
        other._replies = dict(self._replies)
        return other.run()

    def prompt(self, pieces: list[Piece]) -> Prompt:
        renderer = self.words.renderer
        if self.adapter.takes_tokens:
            tokens = [token for piece in pieces for token in piece.tokens]
            return Prompt(tokens if pieces and pieces[0].name.startswith("short") else renderer.start + tokens)
        by_role = groupby(pieces, lambda piece: piece.role)
        messages = tuple({"role": role, "content": " ".join(one.text for one in own)} for role, own in by_role)
        fitted = Conversation(tuple(with_system_turns_fitted(list(messages), renderer.template.takes)))
        return Prompt(renderer.render([fitted])[0].ids, Conversation(messages))

    def _piece(self, name: str, index: int, count: int, role: str = "user", period: int = 0) -> Piece:
        name += "_twin" * (self._kept is not None and name not in self._kept)
        tokens = self.words.drawn(f"{self.seed}/{name}", period or count)
        tokens = (tokens * count)[:count]
        return Piece(name, index, role, tokens, self.words.text(tokens), period)

    def _changed(self, index: int, step: Step) -> Chat | None:
        """The chat as the step leaves it, before its reply. None if the step makes no sense."""
        args, op = step.args, step.op
        chat = Chat() if op == "short" else self.chats.get(args.get("source", step.seq), Chat()).copy()
        back, count, name = (
            args.get("back", 0),
            args.get("count", 0),
            f"{'short' if op == 'short' else 'text'}{index + 1}",
        )
        start: list[Piece] = []
        if back > len(chat.turns) or (op in ("edit", "delete") and not back):
            return None
        if op == "delete":
            del chat.turns[-back]
        elif back:
            edited, chat.turns = chat.turns[-back][0], chat.turns[:-back]
            if kept := edited.tokens[: args.get("keep", 0)]:
                start = [replace(edited, tokens=kept, text=self.words.text(kept))]
        elif op == "quote":
            start, count = [self._piece("document", index, count)], 5
        elif op == "salt":
            chat.salt = args.get("choice", 0)
        elif op == "adapter":
            chat.lora = ["", *self.features.loras][args.get("choice", 0) % (len(self.features.loras) + 1)]
        if "total" in args:
            with_one = self.prompt([*chat.pieces(), self._piece(name, index, 1)])
            if (count := args["total"] + 1 - len(with_one.tokens)) < 1:
                return None
        if new := start + [self._piece(name, index, count, period=args.get("period", 0))] * bool(count):
            chat.turns.append(new)
        elif chat.turns:
            chat.turns[-1] = [piece for piece in chat.turns[-1] if piece.role == "user"]
        return chat if chat.turns else None

    def _prepared(self, index: int, step: Step) -> Call | None:
        if not (chat := self._changed(index, step)):
            return None
        prompt = self.prompt(chat.pieces())
        if len(prompt.tokens) > self.features.longest:
            return None
        self.chats[step.seq] = chat
        events = step.args.get("events", 1) if step.op == "drop" else None
        reply = _DROPPED_REPLY if step.op == "drop" else max(_LEAST_REPLY, step.args.get("reply", 0))
        request = Request(prompt, reply, lists_steps=self.adapter.gives_scores, ignores_eos=True, drop_after=events)
        route = self.player.route(salt=f"-{chat.salt}" * bool(chat.salt), lora=chat.lora)
        route = replace(route, session=self._session(step.seq)) if self.forgets else route
        name = f"answer{index + 1}" + "_twin" * (self._kept is not None)
        return Call(name, index, step, chat.pieces(), request, route)

    def _session(self, chat: int) -> str:
        return f"{self.player.salt}-{chat}"

    def is_forgotten(self, call: Call, before: float = math.inf) -> bool:
        """Whether the request's chat was forgotten after it, and before that step."""
        forgets = (one.index for one in self.calls if (one.step.op, one.step.seq) == ("forget", call.step.seq))
        return any(call.index < index < before for index in forgets)

    def _send(self, call: Call) -> None:
        if call.request:
            call.response = retried(partial(self.player.send, call.request, call.route), BusyError)

    def _answer(self, calls: list[Call]) -> None:
        self.calls += calls
        if len(calls) == 1:
            self._send(calls[0])
        elif calls and (group := calls[0].group):
            self.player.together(
                [partial(self._send, call) for call in calls], group.step.args.get("pause_ms", 0) / 1000
            )
            self.ran["together"] += 1
        for call in calls:
            response, chat = call.response, self.chats[call.step.seq]
            tokens = response.tokens or self.words.renderer.plain(response.text)
            reply = Piece(call.name, call.index, "assistant", tokens, response.text.strip() or ".")
            if chat.pieces() == call.pieces and (tokens or not self.adapter.takes_tokens):
                chat.turns[-1].append(self._replies.setdefault(call.name.removesuffix("_twin"), reply))
            self._in_slot = call.step.seq
            self.ran[call.step.op] += 1
            if not call.is_answered:
                time.sleep(_SECONDS_TO_NOTICE)

    def _forget(self, index: int, step: Step) -> None:
        last = next((call for call in reversed(self.calls) if call.request and call.step.seq == step.seq), None)
        if not (last and last.request):
            return
        self.calls.append(call := Call(step.op, index, step, route=last.route))
        forget = partial(retried, partial(self.adapter.forget, last.route.session), BusyError)
        if step.args.get("running") and len(last.request.prompt.tokens) + NEIGHBOUR_TOKENS < self.features.context:
            call.running = last
            self.player.beside(last.request.prompt, forget, route=last.route)
        else:
            forget()
        self.ran[step.op] += 1

    def _act(self, index: int, step: Step) -> None:
        """An operation on the server itself."""
        if (step.op == "save" and self._in_slot != step.seq) or (step.op == "restore" and step.seq not in self._saved):
            return
        self.calls.append(Call(step.op, index, step))
        if step.op == "flood":
            flood(self.player.server, self.words, step.args.get("count", 1), self.features.flood_tokens)
        elif step.op == "flush":
            retried(self.player.flush, BusyError)
        else:
            file = {} if step.op == "erase" else {"filename": SLOT_FILE.format(step.seq)}
            self.player.act_on_slot(step.op, **file)
            self._saved |= {step.seq} if file else set()
        self._in_slot = step.seq if step.op in ("save", "restore") else None
        self.ran[step.op] += 1

    def _steps(self) -> Iterator[tuple[int, Step]]:
        return ((index, step) for index, step in enumerate(self.script.steps) if step.op not in self.features.lacking)

    def run(self) -> "Play":
        waiting: list[Call] = []
        group, left = None, 0
        for index, step in self._steps():
            if step.op == "system":
                self.chats[step.seq] = Chat([self._piece("system", index, step.args.get("count", 1), "system")])
                self.ran[step.op] += 1
                continue
            is_request = step.op not in ("together", "flush", "flood", "forget", *SLOT_OPERATIONS)
            if is_request and (call := self._prepared(index, step)):
                waiting.append(replace(call, group=group))
            left = left - 1 if is_request else 0
            if left <= 0:
                self._answer(waiting)
                waiting, group = [], None
            if step.op == "together":
                group, left = Call("together", index, step), step.args.get("count", 2)
            elif step.op == "forget":
                self._forget(index, step)
            elif not is_request:
                self._act(index, step)
        self._answer(waiting)
        return self

    def cold(self, call: Call, decoded: int = 0, name: str = "cold") -> Call:
        """The call's prompt again without the cache, followed by that many tokens of its answer."""
        reply = Piece(call.name, call.index, "assistant", call.response.tokens[:decoded], "")
        pieces = call.pieces + [reply] * bool(decoded)
        # A reply to token ids is checked against prefills of its own, so only a chat endpoint writes it all again.
        is_whole = call.request and not (self.adapter.takes_tokens and self.adapter.gives_scores)
        count = call.request.new_tokens if call.request and is_whole else _LEAST_REPLY
        request = Request(self.prompt(pieces), count, lists_steps=self.adapter.gives_scores, ignores_eos=True)
        cold = Call(name, call.index, call.step, pieces, request, self.player.route(lora=call.route.lora, cold=True))
        self.references.append(cold)
        self._send(cold)
        return cold
