"""Finds out what a server can do, before scripts are drawn for it."""

import random
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from vestige.core.conversation import Conversation
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter, Prompt, Request
from vestige.servers.client import BusyError, RefusedError, retried
from vestige.servers.fitting import fit_server
from vestige.servers.player import Player, Server, new_salt
from vestige.store.records import ServerFit

SLOT_FILE = "vestige-fuzz-{}.bin"
"""By chat. The names are fixed, so that runs without --slot-dir leave no more than a few files."""
_LONGEST, _LONGEST_IF_UNKNOWN = 2100, 1100
_ROOM = 160
"""Of the context, for a reply and for what a chat template adds."""
_MOST_LORAS = 8
_NEEDS_DEDICATED = "needs --dedicated"
AT_REST = "gone at rest"


@dataclass(frozen=True)
class Features:
    """All that drawing a script depends on."""

    longest: int
    """Tokens in a prompt."""
    context: int
    block: int
    """Of the cache, or the shortest prompt whose reuse could be timed."""
    loras: list[str]
    lacking: dict[str, str]
    """Operations that cannot be played and checks that cannot be made, and why."""
    flood_tokens: int
    """In each request of a flood."""
    aborts_on_resending: bool
    """On a hybrid, llama-server aborts if a slot holds exactly the prompt, as it can after a dropped stream."""
    evicting: tuple[int, int] = (0, 0)
    """For a server with no way to bypass its cache: how many requests of what length push a chat out of it."""


class Words:
    """Tokens that are whole words, so that text made of them comes back as the same tokens."""

    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        vocabulary = sorted((token, text) for text, token in renderer.tokenizer.get_vocab().items())
        plain = [(token, text) for token, text in vocabulary if token not in renderer.controls]
        words = [token for token, text in plain if re.fullmatch(r"[Ġ▁ ][a-z]{2,}", text)]
        self.ids = words[:4000] if len(words) >= 50 else [token for token, text in plain if text.isalnum()]
        if len(self.ids) < 8:
            raise VestigeError("the tokenizer has too few plain words to make prompts of")

    def drawn(self, seed: str, count: int) -> list[int]:
        """A smaller count gives a start of the same tokens."""
        return random.Random(seed).choices(self.ids, k=count)

    def text(self, tokens: list[int]) -> str:
        return str(self.renderer.tokenizer.decode(tokens)).strip()

    def prompt(self, tokens: list[int]) -> Prompt:
        """As it is, or as one message."""
        return Prompt(tokens, Conversation(({"role": "user", "content": self.text(tokens)},)))

    def fresh(self, count: int) -> Prompt:
        return self.prompt(random.SystemRandom().choices(self.ids, k=count))


def flood(server: Server, words: Words, count: int, length: int) -> None:
    for _ in range(count):
        player = Player(server.pinned(False), started=True)
        retried(partial(player.send, Request(words.fresh(length), 2)), BusyError)


def _refusal(act: Callable[[], object]) -> str | None:
    try:
        retried(act)
    except RefusedError as error:
        return f"the server answered {error.status}"
    except VestigeError:  # Such as a call that takes an administrator's key.
        return "the server did not allow it"
    return None


def _find_listing(server: Server, words: Words) -> None:
    """A chat endpoint has been asked already. Others may list fewer tokens than we would like, or none."""
    adapter = server.adapter
    request = Request(words.fresh(12), 4, lists_steps=True, ignores_eos=True)
    for count in (adapter.listed, 5, 1) if adapter.takes_tokens else ():
        adapter.listed, adapter.gives_scores = count, False
        with suppress(RefusedError):
            adapter.gives_scores = any(step.top for step in retried(lambda: Player(server).send(request)).steps)
            return


def _find_evicting(server: Server, words: Words, length: int, most: int) -> tuple[int, int]:
    """Some caches hold a number of prompts, and some a number of tokens."""
    if server.fit.evidence != "reported":
        return 4, 64  # Enough for Ollama, which keeps one chat in each of a few slots.
    for count, tokens in ((2, 64), (12, 64), (12, most), (36, most)):
        player, request = Player(server), Request(words.fresh(length), 2)
        first = player.send(request)
        was_cached = any(player.send(request).reach > first.reach + 16 for _ in range(server.fit.sendings))
        flood(server, words, count, tokens)
        if was_cached and player.send(request).reach <= first.reach + 16:
            return count, tokens
    return 0, 0


def _fit(adapter: Adapter) -> ServerFit:
    """A fault may break the trials. The scripts are then drawn for an ordinary cache, and find it."""
    try:
        return fit_server(adapter, 96, (), 0, pinned=False)
    except VestigeError:
        return ServerFit(engine=adapter.engine)
    finally:
        adapter.clock = None  # Timing would stream every answer.


def _lacking_to_forget(player: Player, words: Words, *, dedicated: bool) -> dict[str, str | None]:
    """Only our own chats are forgotten, so that needs no --dedicated. Other users would change the digests."""
    adapter, route = player.server.adapter, replace(player.route(), session=new_salt())
    if adapter.kind == "vllm":
        retried(lambda: player.send(Request(words.fresh(12), 2), route))
    if _refusal(lambda: adapter.forget(route.session)):
        return {"forget": "needs vLLM with the plug-in vestige_forget"}
    no_digests = _refusal(adapter.block_digests) and "the server runs without VESTIGE_CACHE_DIGEST=1"
    return {AT_REST: no_digests or (None if dedicated else _NEEDS_DEDICATED)}


def _lacking(server: Server, words: Words, loras: list[str], *, dedicated: bool) -> dict[str, str]:
    adapter, player = server.adapter, Player(server.pinned(True))
    slots = None if adapter.slot is not None else "only llama-server has slots"
    if dedicated and not slots:
        retried(lambda: player.send(Request(words.fresh(12), 2)))
        if _refusal(lambda: player.act_on_slot("save", filename=SLOT_FILE.format(0))):
            slots = "the server runs without --slot-save-path"
    flush = None if adapter.takes_tokens else "a chat endpoint has none"
    why = {
        "adapter": None if loras else "the server lists no LoRA adapter",
        "salt": None if adapter.takes_salt else "the server takes no cache_salt",
        **dict.fromkeys(("save", "restore", "erase"), slots or (None if dedicated else _NEEDS_DEDICATED)),
        "flush": flush or (_refusal(player.flush) if dedicated else _NEEDS_DEDICATED),
        "flood": None if dedicated else _NEEDS_DEDICATED,
        **_lacking_to_forget(player, words, dedicated=dedicated),
    }
    return {op: reason for op, reason in why.items() if reason}


def examined(adapter: Adapter, words: Words, longest: int | None, *, dedicated: bool) -> tuple[Server, Features]:
    server = Server(adapter, ServerFit())
    _find_listing(server, words)
    server = replace(server, fit=_fit(adapter))

    block = max(server.fit.block, server.fit.opening if server.fit.opening > 128 else 1)
    wanted = longest or max(_LONGEST if adapter.context else _LONGEST_IF_UNKNOWN, 3 * block + 200)
    context = adapter.context or wanted + _ROOM
    if context < 2 * _ROOM:
        raise VestigeError(f"scripts need a context of {2 * _ROOM} tokens, and this one holds {context}")
    longest, loras = min(wanted, context - _ROOM), adapter.list_loras()[:_MOST_LORAS]
    # The largest flood has 48 requests, and is to fill the cache twice.
    # In llama-server any request displaces a chat, so shorter ones do.
    least = 384 if adapter.slots else 1024
    flood_tokens = min(max(least, (adapter.capacity() or 0) // 24), context - _ROOM) if dedicated else 0
    evicting = (0, 0)
    if dedicated and not adapter.goes_cold:
        evicting = retried(lambda: _find_evicting(server, words, min(longest, block + 128), flood_tokens))
    if evicting[0] and (server.fit.evidence == "reported" or adapter.engine == "Ollama"):
        flood_tokens = evicting[1]
    lacking = _lacking(server, words, loras, dedicated=dedicated)
    return server, Features(
        longest, context, block, loras, lacking, flood_tokens, adapter.engine == "llama-server", evicting
    )
