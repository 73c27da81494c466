"""Users' and models' text, made safe to show."""

import unicodedata


def visible(text: object) -> str:
    """Control characters, such as terminal escapes and direction overrides, written out as escapes."""
    return "".join(
        character.encode("unicode_escape").decode()
        if character != "\n" and unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in str(text)
    )
