"""Renders a message through the model's chat template and tokenises it whole, keeping offsets."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from vestige.errors import VestigeError

_MARK = "\ue000vestige\ue001"


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    offsets: list[tuple[int, int]]
    """Characters of the message that each token covers. The template's own lie outside it."""


class Prompter:
    """Turns text into tokens so that only the template can produce a control token."""

    def __init__(self, tokenizer: Any) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise VestigeError("the tokenizer gives no offsets: use one backed by the `tokenizers` library")
        self.tokenizer = tokenizer
        self.controls = set(tokenizer.all_special_ids) | {
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        }
        self.templated = bool(tokenizer.chat_template)
        with_specials, without = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self.start: list[int] = with_specials[: with_specials.index(without[0])] if without else []
        """What the tokenizer puts before plain text, such as BOS. A chat template writes its own."""

    def render(self, messages: Sequence[dict[str, str]], *, reply: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=reply, enable_thinking=False
                )
            )
        except (TemplateError, ValueError) as error:
            raise VestigeError(f"the chat template failed: {error}") from error

    def encode(self, texts: Sequence[str], literal: Sequence[Container[int]]) -> list[Encoded]:
        """Tokenise each text; a control token that stands inside its `literal` characters is spelt out."""
        batch = self.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        results = []
        for text, inside, ids, offsets in zip(texts, literal, batch["input_ids"], batch["offset_mapping"], strict=True):
            result = Encoded([], [])
            for token, (start, stop) in zip(ids, offsets, strict=True):
                pieces = [token]
                if token in self.controls and start in inside and stop - start > 1:
                    pieces = [
                        piece for character in text[start:stop]
                        for piece in self.tokenizer.encode(character, add_special_tokens=False)
                    ]  # fmt: skip
                result.ids.extend(pieces)
                result.offsets.extend([(start, stop)] * len(pieces))
            results.append(result)
        return results

    def plain(self, text: str) -> list[int]:
        return self.encode([text], [range(len(text))])[0].ids

    def prompts(self, messages: Sequence[str], answers: Sequence[str]) -> list[tuple[Encoded, int]]:
        """Each message as a user turn followed by the start of its answer, with the offset of that start."""
        head = self.render([{"role": "user", "content": _MARK}], reply=True).find(_MARK) if self.templated else 0
        texts, shifts, literal = [], [], []
        for message, answer in zip(messages, answers, strict=True):
            prompt = self.render([{"role": "user", "content": message}], reply=True) if self.templated else message
            # Templates may trim a message.
            kept = next((text for text in (message, message.strip()) if prompt.startswith(text, head)), None)
            if kept is None or head < 0:
                raise VestigeError("the chat template rewrites the message, so the span cannot be found in it")
            shifts.append(head - message.index(kept))
            literal.append({*range(head, head + len(kept)), *range(len(prompt), len(prompt) + len(answer))})
            texts.append(prompt + answer)
        start = [] if self.templated else self.start
        return [
            (
                Encoded(
                    start + found.ids,
                    [(-1, 0)] * len(start) + [(a - shift, b - shift) for a, b in found.offsets],
                ),
                len(text) - len(answer) - shift,
            )
            for found, shift, text, answer in zip(self.encode(texts, literal), shifts, texts, answers, strict=True)
        ]
