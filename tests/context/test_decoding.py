"""Finding text under its encodings. The standard library's encoders are the independent side."""

import html
import json
import quopri
import random
import re
import unicodedata
from urllib.parse import quote, quote_plus

import pytest

from vestige.core.decoding import find, literal, readings


def upper_escape(character):
    return "\\u" + character.encode("utf-16-be").hex("|", 2).upper().replace("|", "\\u")


ENCODERS = {
    "json": lambda text: json.dumps(text)[1:-1],
    "php": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "go": lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("&", "\\u0026"),
    "dotnet": lambda text: "".join(one if one.isascii() and one.isalnum() else upper_escape(one) for one in text),
    "ascii": lambda text: ascii(text)[1:-1],
    "bytes": lambda text: repr(text.encode())[2:-1],
    "url": quote,
    "lower url": lambda text: re.sub("%..", lambda match: match[0].lower(), quote(text, safe="")),
    "form": quote_plus,
    "html": html.escape,
    "xml": lambda text: html.escape(text).encode("ascii", "xmlcharrefreplace").decode(),
}
VALUES = [
    "José Núñez",
    "a/b&c=d",
    "p%41ss\\n+w&amp;rd",
    "+44 20 7946",
    "🔑key😀",
    "김철수",
    'O\'Brien "Bo" x',
    "王小明",
]


def without(target, raw):
    for start, stop in reversed(find(literal(target) if isinstance(target, str) else target, raw)):
        raw = raw[:start] + "#" + raw[stop:]
    return raw


@pytest.mark.parametrize("value", VALUES)
def test_a_value_is_found_under_any_three_encodings_and_nothing_else_is_cut(value):
    draw = random.Random(value)
    for names in [[name] for name in ENCODERS] + [draw.choices(list(ENCODERS), k=2 + at % 2) for at in range(30)]:
        parts = ["é 5% x\n", unicodedata.normalize(draw.choice(["NFC", "NFD"]), value), " & so/on"]
        for name in names:
            parts = list(map(ENCODERS[name], parts))
        sought = unicodedata.normalize(draw.choice(["NFC", "NFD"]), value)
        assert without(sought, "".join(parts)) == f"{parts[0]}#{parts[2]}", names


@pytest.mark.parametrize(
    ("target", "raw", "left"),
    [
        ("José & Zoë", "Jos\\u00E9%20&amp;+Zoe\u0308!", "#!"),
        ("José", "Jos&eacute; Jos%E9 Jos\\u{e9} Jose", "# # # Jose"),
        ("4111 1111", "４１１１\u00a011\u200b11.", "#."),
        ("O'Brien", "name = 'O''Brien'", "name = '#'"),
        ("é" * 40, quopri.encodestring(("é" * 40).encode()).decode(), "#"),
        ("nancy", "C:\\nancy\\docs", "C:\\#\\docs"),
        ("nancy", '"C:\\\\nancy"', '"C:\\\\#"'),
        ("nancy", '"C:\\nancy"', '"C:#"'),
        (re.compile(r"\b\d{4}\b"), '"pin\\n4821"', '"pin\\n#"'),
        (re.compile(r"\w+@x\.org"), 'got {"to": "a\\nbob@x.org"}', 'got {"to": "a\\n#"}'),
        (re.compile(r"\w+@x\.org"), '"\\"a\\\\nbob@x.org\\""', '"\\"a\\\\n#\\""'),
        (re.compile(r"key=[^\s\"]+"), '"key=abc\\nnext"', '"#\\nnext"'),
        (re.compile(r"key=\S+"), 'got {"a": "key=abc", "b": "key=d\\ne"}', 'got {"a": "#", "b": "#\\ne"}'),
        (re.compile("password.*"), '{"password": "hunter2"}', '{"#'),
        (re.compile(r"^\d{4}$"), '{"pin": "4821"}', '{"pin": "#"}'),
        (re.compile(r"(?<!\w)\d{4}\b"), "密码是4821号", "密码是#号"),
        ("😀é", "%uD83D%uDE00\\303\\251 &#55357;&#56832;Ã©", "# #"),
        ("café", "caf%" + "25" * 12 + "C3%" + "25" * 12 + "A9", "#"),
        (re.compile(r"C:[^\s\"]+"), '"C:\\\\bob\\\\notes"', '"#"'),
        (re.compile(r'"a(?:[^"\\]|\\.)*"'), '["ab\\"cd"]', "[#]"),
        (re.compile(r"\d+"), '"caf\\u00e9 12"', '"caf\\u00e9 #"'),
        (re.compile(r"\d{13,19}"), "LIKE '%4111111111111111%'", "LIKE '%#%'"),
        (re.compile(r"\d{4,}"), "q=pin%204821", "q=pin%20#"),
        (re.compile("Jose\u0301"), "José", "#"),
        (re.compile("[a-z]+"), "é", "é"),
        (re.compile("x*"), "abc", "abc"),
    ],
)
def test_what_is_cut(target, raw, left):
    assert without(target, raw) == left


def test_prose_has_one_reading_and_broken_escapes_do_no_harm():
    assert [one.text for one in readings("50% of AT&T, café")] == ["50% of AT&T, café"]
    draw = random.Random(0)
    pieces = [*"\\u%&#x;9=\n\u0301\u200bﬁ+", "d83d", "C3", "ED", "A0"]
    for _ in range(500):
        raw = "".join(draw.choices(pieces, k=20))
        for one in readings(raw):
            spans = [one.raw_span(at, at + 1) for at in range(len(one.text))]
            assert spans == sorted(spans)
            assert all(0 <= start < stop <= len(raw) for start, stop in spans)
