"""What a run stores about the check of a scrubber on a user's file. None of it is a chat's own text."""

from vestige.store.base import Stored


class ChatPlace(Stored):
    """Where a scrubber failed, and on what form of a value."""

    where: str
    """Such as "line 3"."""
    message: int = 0
    """Counted from 1 in the list that the scrubber got. 0 where no one message is concerned."""
    role: str = ""
    field: str = ""
    noun: str = ""
    """Such as "card number"."""
    layout: str = ""
    """The copy with `#` for each letter and digit."""
    part: str = ""
    """As in `Form`."""
    traits: list[str] = []
    """Its encodings and letter case, and `not-ascii` or `bad-check-digit`."""


class Coverage(Stored):
    """How much of a file a scrubber was checked on."""

    chats: int
    copies: int
    """Whole and partial copies of values, in all chats."""
    coincidences: int = 0
    """Numbers that equal a part of a value no more often than chance explains. They were not judged."""
    first_coincidence: str = ""
    """Such as "line 3"."""
