"""Small tools for writing sentences, and for showing users' and models' text safely."""

import unicodedata


def visible(text: object) -> str:
    """Control characters, such as terminal escapes and direction overrides, written out as escapes."""
    return "".join(
        character.encode("unicode_escape").decode()
        if character != "\n" and unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in str(text)
    )


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
