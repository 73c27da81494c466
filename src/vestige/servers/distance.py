"""How far apart two answers to the same prompt are, in nats."""

from collections.abc import Sequence

from vestige.servers.adapter import Step


def _excess(own: Step, other: Step) -> float:
    """A token that the other list lacks is at most as likely as its last."""
    last = min(other.top.values())
    return max(logprob - other.top.get(token, last) for token, logprob in own.top.items())


def between_steps(one: Step, other: Step) -> float:
    """The largest difference in a listed token's log-probability."""
    if one.top and other.top:
        return max(0.0, _excess(one, other), _excess(other, one))
    # llama-server lists nothing for a token that it drafted. That token must still be about the likeliest.
    listed, bare = (one, other) if one.top else (other, one)
    last = min(listed.top.values(), default=0.0)
    return max(0.0, listed.top.get(listed.chosen, last) - listed.top.get(bare.chosen, last))


def _choice(step: Step) -> tuple[str, str]:
    """mlx-lm names any of the listed tokens as the chosen one, so the likeliest counts too."""
    return step.chosen, max(step.top, key=step.top.__getitem__, default="")


def by_position(one: Sequence[Step], other: Sequence[Step]) -> list[float]:
    """Up to the first token on which the answers part. After it, they continue different texts."""
    found = []
    for own, theirs in zip(one, other, strict=False):
        found.append(between_steps(own, theirs))
        if _choice(own) != _choice(theirs):
            break
    return found
