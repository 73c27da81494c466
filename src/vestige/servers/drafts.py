"""Asks a speculative draft table what it holds. The answer never shows that, but the count of drafted tokens does."""

from collections.abc import Sequence

from vestige.servers.adapter import Prompt, Request
from vestige.servers.llama import FORCE
from vestige.servers.player import Player
from vestige.servers.prompts import fresh_text

_LEAD, _TRAIL, _NEW_TOKENS = 32, 80, 4
DRAFT_TOKENS = 2 * _LEAD + _TRAIL + _NEW_TOKENS


def drafted(player: Player, secret: list[int], guesses: Sequence[Sequence[int]], *, at_once: bool) -> list[int]:
    """Send `secret` between fresh text; then count what is drafted after each guess in its place.

    With `at_once` the secret stands earlier in each guess's own prompt, where any n-gram drafter finds it.
    """
    renderer = player.server.adapter.renderer
    lead, trail = fresh_text(renderer, _LEAD), fresh_text(renderer, _TRAIL)
    text = lead + secret + trail
    if not at_once:
        player.send(Request(Prompt(text), _NEW_TOKENS))
    # Drafting starts from the first token of the answer, so that is forced to be the text's next one.
    prompts = ((text if at_once else []) + lead + list(guess) for guess in guesses)
    return [
        player.send(Request(Prompt(tokens), _NEW_TOKENS), logit_bias=[[trail[0], FORCE]], cache_prompt=False).drafted
        for tokens in prompts
    ]
