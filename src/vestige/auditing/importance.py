"""Which attention layers matter most, for the `mask-top` arms."""

from vestige.auditing.rendering import ItemRenderer
from vestige.core.backend import Backend, Tokens
from vestige.payloads.generate import generate

_ITEMS = 8


def rank_layers(backend: Backend, renderer: ItemRenderer, layers: list[int]) -> list[int]:
    """By how well the secret is read through each layer alone, on items that the audit never uses."""
    seed = max(backend.settings.all_seeds) + 1_000_003
    margins = dict.fromkeys(layers, 0.0)
    for payload in backend.settings.payloads or ("code", "label"):
        items = [renderer.render(item) for item in generate(payload, _ITEMS, seed)]
        prefill = backend.prefill([rendered.passage for rendered in items])
        prompts: list[Tokens] = [rendered.question.tokens for rendered in items]
        leads: list[Tokens] = [rendered.question.lead for rendered in items]
        for layer in layers:
            forked = backend.fork([prefill.masked({*layers} - {layer})], list(range(len(items))), prompts)
            replies = backend.score(forked, leads, [rendered.question.candidates for rendered in items])
            for rendered, reply in zip(items, replies, strict=True):
                margins[layer] += reply.scores[rendered.item.planted] - sum(reply.scores) / len(reply.scores)
    return sorted(layers, key=lambda layer: -margins[layer])
