"""How a copy of a secret is written, so that any other value can be written in the same way.

In an item, a copy that is not written as the secret itself is `{secret}` followed by its form:
`{secret}{as ####.####.####.####}`, or `{secret}{as last 4, ####}`.
"""

import base64
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from vestige.store.item import SECRET

ESCAPES: dict[str, Callable[[str], str]] = {
    "percent": lambda character: "%" + character.encode().hex("%").upper(),
    "backslash": lambda character: re.sub("....", r"\\u\g<0>", character.encode("utf-16-be").hex()),
    "entity": lambda character: f"&#{ord(character)};",
    "quoted-printable": lambda character: "=" + character.encode().hex("=").upper(),
    "full-width": lambda character: chr(ord(character) + 0xFEE0) if character.isascii() else character,
    "decomposed": lambda character: unicodedata.normalize("NFD", character),
}
"""Ways to write one letter or digit."""
WRAPPERS: dict[str, Callable[[bytes], str]] = {
    "hex": bytes.hex,
    "base64": lambda data: base64.b64encode(data).decode(),
    "base64url": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
}
"""Encodings of a whole text."""
_CASES: dict[str, Callable[[str], str]] = {"upper": str.upper, "lower": str.lower, "title": str.title}

_WORD = re.compile(r"[^\W_]+")
_RESERVED = re.compile(r'[#~{}<>",\\\x00-\x1f]')
"""Written as `~` and two hex digits, so that a form can stand in JSON text and between marks."""
PLACEHOLDER = re.compile(
    re.escape(SECRET)
    + r"(?:\{as (?:((?:first|last|word) \d+|from \d+), )?"
    + rf"(?:({'|'.join(_CASES)}), )?(?:(all )?({'|'.join(ESCAPES)}), )?(?:({'|'.join(WRAPPERS)}), )?"
    + r"([^{},#]*#[^{},]*)\})?"
)


@dataclass(frozen=True)
class Form:
    gaps: tuple[str, ...]
    """What stands before, between and after the letters and digits, escapes and all."""
    part: str = ""
    """Such as "last 4", "first 6" or "from 5", in letters and digits; or "word 2". Empty for the whole value."""
    case: str = ""
    escape: str = ""
    escapes_ascii: bool = False
    """Whether `escape` applies to every letter and digit, and not only to those outside ASCII."""
    wrapper: str = ""

    @property
    def length(self) -> int:
        return len(self.gaps) - 1

    def _words(self, value: str) -> list[str]:
        words = _WORD.findall(_CASES[self.case](value) if self.case else value)
        if not self.part:
            return words
        kind, number = self.part.split()[0], int(self.part.split()[1])
        if kind == "word":
            return [words[min(number, len(words)) - 1]] if words else []
        joined = "".join(words)
        if kind == "from":
            return [joined[number - 1 :][: self.length] or joined[-self.length :]]
        return [joined[:number] if kind == "first" else joined[-number:]]

    def _escaped(self, word: str) -> str:
        escape = ESCAPES[self.escape]
        return "".join(escape(one) if self.escapes_ascii or not one.isascii() else one for one in word)

    def write(self, value: str) -> str:
        words = self._words(value)
        pieces, between = list("".join(words)), list(self.gaps[1:-1])
        is_made_of_words = len(words) > 1 and ("@" in value or (" " in value and not any(map(str.isdigit, value))))
        if len(pieces) != self.length or is_made_of_words:
            # Names and domains differ in length, so the separators go between their words. The last stays last.
            used = [""] * (len(words) - 1 - sum(map(bool, between))) + list(filter(None, between))
            pieces, between = words, [*used[: len(words) - 2], *used[-1:]][: max(0, len(words) - 1)]
        if self.escape:
            pieces = list(map(self._escaped, pieces))
        text = self.gaps[0] + "".join(map(str.__add__, pieces, [*between, ""])) + self.gaps[-1]
        return WRAPPERS[self.wrapper](text.encode(errors="replace")) if self.wrapper else text

    @property
    def placeholder(self) -> str:
        layout = "#".join(_RESERVED.sub(lambda found: f"~{ord(found[0]):02x}", gap) for gap in self.gaps)
        options = (self.part, self.case, "all " * self.escapes_ascii + self.escape, self.wrapper, layout)
        return f"{SECRET}{{as {', '.join(filter(None, options))}}}"


def fill(text: str, secret: str, before: str = "", after: str = "") -> str:
    """With the secret in place of each placeholder, in that one's form, and between `before` and `after`."""

    def written(found: re.Match[str]) -> str:
        part, case, is_all, escape, wrapper, layout = found.groups("")
        if not layout:
            return before + secret + after
        gaps = (re.sub("~([0-7][0-9a-f])", lambda code: chr(int(code[1], 16)), gap) for gap in layout.split("#"))
        return before + Form(tuple(gaps), part, case, escape, bool(is_all), wrapper).write(secret) + after

    return PLACEHOLDER.sub(written, text) if SECRET in text else text
