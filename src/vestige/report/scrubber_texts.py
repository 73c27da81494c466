"""What the check of a scrubber on a user's file found, in words. None of them is a chat's own."""

from vestige.report.text import counted
from vestige.store.records import Cause
from vestige.store.scrubbing import ChatPlace, Coverage

INTACT_UNKNOWN = "For a scrubber, this is decided only once the secret is gone."
_TRAITS = {
    "percent": "percent-encoded",
    "backslash": "with backslash escapes",
    "entity": "with HTML entities",
    "quoted-printable": "quoted-printable",
    "full-width": "in full-width characters",
    "decomposed": "with decomposed accents",
    "hex": "in hex",
    "base64": "in base64",
    "base64url": "in base64",
    "upper": "in upper case",
    "lower": "in lower case",
    "title": "in another letter case",
    "not-ascii": "with characters outside ASCII",
    "bad-check-digit": "with a wrong check digit: if that makes it no secret, narrow --find",
}


def _copy(place: ChatPlace) -> str:
    """Such as "the last 4 characters of a card number (####)"."""
    if not place.noun:
        return "the secret"
    kind, _, number = place.part.partition(" ")
    parts = {"": "", "word": "one word of ", "from": "a middle part of "}
    part = parts.get(kind, f"the {kind} {number} character{'s' * (number != '1')} of ")
    details = [f"written {place.layout!r}"] * bool(place.layout) + [_TRAITS.get(name, name) for name in place.traits]
    article = "an" if place.noun[0].lower() in "aeiou" else "a"
    return f"{part}{article} {place.noun}" + f" ({', '.join(details)})" * bool(details)


def fault_text(cause: Cause, place: ChatPlace) -> str:
    at = place.where + f", message {place.message} ({place.role}), {place.field}" * bool(place.message)
    text = {
        "copy-left": f"{at}: the scrubber leaves {_copy(place)}",
        "copy-in-tools": f"{at}: {_copy(place)} also appears in `tools`, which the model reads but no scrubber gets",
        "trace-left": f"{at}: the scrubbed text depends on {_copy(place)}, as it does where a mask keeps a part of it",
        "word-lost": f"{at}: the scrubber removes or changes a word that is no part of a secret",
        "not-repeatable": f"{at}: the scrubber gives another result each time, so erasure cannot be shown",
    }.get(cause.code, cause.text)
    return text + f" (also in {counted(cause.count - 1, 'other chat')})" * (cause.count > 1)


def _chats(coverage: Coverage) -> str:
    return "the file's one chat" if coverage.chats == 1 else f"all {coverage.chats:,} chats of the file"


def gone_text(coverage: Coverage | None) -> str:
    if coverage is None:
        return "Whichever secret a conversation holds, the scrubber leaves the same text."
    copies = f", with {counted(coverage.copies, 'copy', 'copies')} of values" * bool(coverage.copies)
    text = f"Whichever secret a chat holds, the scrubber leaves the same text: in {_chats(coverage)}{copies}."
    if coverage.coincidences:
        text += (
            f" Not judged: {counted(coverage.coincidences, 'number')} equal to a part of a value, the "
            f"first at {coverage.first_coincidence}. Chance explains that many in this file."
        )
    return text


def intact_text(coverage: Coverage | None) -> str:
    return f"Every word outside the spans is still there{f', in {_chats(coverage)}' if coverage else ''}."
