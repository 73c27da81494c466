"""Tells from the text around a few characters whether they are a part of a value, or only equal to one."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Iterator

_REACH = 48
_MASK = r"[*•●∗＊×]"
_SURE_END = (
    rf"(?:{_MASK}{{3}}|[•●]{{2}}|#{{4}}|(?<![a-z])x{{2,20}})[ .)-]{{0,2}}"
    r"|(?:\bend(?:s|ing|ed) (?:in|with|on)|\blast[ _-]?(?:\d|two|three|four|five|six|digits?)"
    r"(?:[ _-]digits)?(?: (?:of|on|for) (?:\w+ ){0,3}?\w+)?(?: (?:is|are|were))?|last[ _-]?(?:\d|four)\w*"
    r"|\bendet (?:auf|mit)|\bendziffern|\btermin\w+ (?:en|em|par|con)|\beindig\w+ op|尾号|尾號|末尾|下\d桁)\W{0,6}"
)
_LIKELY_END = (
    rf"{_MASK}|…|\.{{2}}|(?<![a-z])x-?"
    r"|\b(?:ends|ending|suffix|card|visa|mastercard|amex|discover|account|acct|iban)(?: (?:number|no))?\W{1,4}"
)
_END_CUE = re.compile(f"(?:{_SURE_END})$", re.IGNORECASE)
_LIKELY_END_CUE = re.compile(f"(?:{_SURE_END}|{_LIKELY_END})$", re.IGNORECASE)
_EMPHASIS = re.compile(r"(?<!\*)(\*{1,2})\w+\1(?!\*)")
_START_CUE = re.compile(
    r"\b(?:(?:start|begin)\w* (?:with|in)|first[ _-]?(?:\d|four|six|eight)\w*(?: digits)?|bin|iin|prefix)\W{0,6}$", re.I
)
_MASK_AFTER = re.compile(rf"[ .-]?(?:{_MASK}{{2}}[ -]?{_MASK}|[•●]|[xX]{{2,}}(?![a-z]))|…|\.{{3}}")
_MASKED_ADDRESS = re.compile(rf"(?:{_MASK}|…|\.{{3}})+\w{{0,3}}@")
_SPELT_AT = re.compile(r"@| ?[\[({] ?at ?[\])}]| at \w+(?: dot |\.)\w", re.IGNORECASE)
_OTHER_NUMBER = re.compile(
    r"(?:[$€£¥₹]\s?|#|\b(?:order|invoice|ticket|booking|tracking|case|issue|room|suite|flight|port|page|line|item|sku"
    r"|product|plan|build|version|year|zip|price|amount|total|quantity|usd|eur|gbp)"
    r"(?:[ _-]?(?:number|no|id))?(?: is)?\W{0,5})$",
    re.IGNORECASE,
)
_UNIT = re.compile(r" ?(?:[$€£¥%]|(?:usd|eur|gbp|dollars?|euros?|pounds?|points|miles|km|kg|ms|tokens|bytes)\b)", re.I)
_GOES_ON_BEFORE, _GOES_ON_AFTER = re.compile(r"(?:\d[.,:/-]|\d{3} )$"), re.compile(r"[.,:/-]\d| \d{3}")
_NUMBER = re.compile(r"\d+(?:(?:[.,:/-]| (?=\d{3}))\d+)*")
_YEAR = re.compile(r"(?:19|20)\d\d")

BLANK = "\0"
"""Stands in a text where a copy has been taken out."""
_MAY_BE_MASKED = re.compile(rf"{_MASK}|[xX]{{2}}|\d\d|{BLANK}")
_MASKED_VALUE = re.compile(
    rf"(?:{_SURE_END}|{_MASK}|…|\.{{3}})(?:\d{{2,6}}\b|{BLANK})|(?<![a-z])x{{2,}}(?![a-z])|\bx{BLANK}"
    rf"|(?<![\w.])[\w.{BLANK}]{{0,8}}{_MASK}{{1,64}}\w{{0,3}}@[\w.-]+",
    re.IGNORECASE,
)


def without_masked_values(text: str) -> str:
    """Such as "ending in 4444". A scrubber may take these out, whether or not the whole value is in the chat."""
    return _MASKED_VALUE.sub(" ", text) if _MAY_BE_MASKED.search(text) else text


def _is_before(cue: re.Pattern[str], text: str, start: int) -> bool:
    return bool(cue.search(text, max(0, start - _REACH), start))


def _is_letter_or_digit(character: str) -> bool:
    return character.isalnum() and character < "\u2e80"  # Scripts from here on put no spaces around words.


def is_whole_word(text: str, start: int, stop: int) -> bool:
    return not _is_letter_or_digit(text[max(0, start - 1) : start]) and not _is_letter_or_digit(text[stop : stop + 1])


def announces_an_end(text: str, start: int, *, is_short: bool) -> bool:
    """Whether a mask, or words such as "ending in", stand before. Two or three characters need a plainer sign."""
    for stars in (1, 2):
        if start >= stars and _EMPHASIS.match(text, start - stars):
            start -= stars
            break
    return _is_before(_END_CUE if is_short else _LIKELY_END_CUE, text, start)


def announces_a_start(text: str, start: int, stop: int) -> bool:
    return _is_before(_START_CUE, text, start) or bool(_MASK_AFTER.match(text, stop))


def starts_a_name(text: str, start: int, stop: int) -> bool:
    """Whether it is a user name or the start of one, and not the end of a longer one or another address."""
    is_other = re.match(r"[._-]?\w|@\w+\.\w", text[stop : stop + _REACH])
    return not is_other and not re.search(r"\w[._+-]?$", text[max(0, start - 2) : start])


def goes_on_as_address(text: str, stop: int, missing: int) -> bool:
    """Whether the rest of an email address follows, in which `missing` characters of the user name are masked."""
    return bool((_MASKED_ADDRESS if missing else _SPELT_AT).match(text, stop))


def is_unexplained_number(text: str, start: int, stop: int, *, may_be_year: bool = False) -> bool:
    """Whether digits stand by themselves, and nothing says that they are an amount, an order number or the like."""
    if (
        not is_whole_word(text, start, stop)
        or _GOES_ON_AFTER.match(text, stop)
        or _GOES_ON_BEFORE.search(text, max(0, start - 4), start)
    ):
        return False
    return stop - start >= 6 or not (
        _is_before(_OTHER_NUMBER, text, start)
        or _UNIT.match(text, stop)
        or (may_be_year and _YEAR.fullmatch(text, start, stop))
    )


def unexplained_numbers(text: str, lengths: Container[int]) -> Iterator[str]:
    """Their digits, without the separators between them. One with a cue is left out: it needs no counting."""
    for found in _NUMBER.finditer(text):
        digits = re.sub(r"\D", "", found[0])
        is_alone = len(digits) in lengths and is_unexplained_number(text, *found.span())
        if is_alone and not announces_an_end(text, found.start(), is_short=len(digits) < 4):
            yield digits


class Coincidences:
    """Decides for a whole file whether numbers that equal a part of a value, with no cue, are copies of it.

    One four-digit number in 10,000 equals the end of a card number by chance. They are copies if there are more of
    them than that explains.
    """

    _SIGNIFICANCE, _MOST_REMEMBERED = 0.005, 10_000

    def __init__(self) -> None:
        self._expected: dict[int, float] = defaultdict(float)
        self._seen: Counter[int] = Counter()
        self._remembered: set[int] = set()
        self._decided: dict[int, bool] = {}

    def add(self, values: Hashable, parts: Counter[int], numbers: Collection[str], equal: Collection[str]) -> None:
        """For one chat: how many `parts` its values have of each length, its `numbers`, and those `equal` to a part."""
        for number in {*numbers, *equal}:
            # A log repeats a chat's history with each request. That is no further evidence.
            if (pair := hash((values, number))) not in self._remembered:
                self._expected[len(number)] += max(1, parts[len(number)]) / 10 ** len(number)
                self._seen[len(number)] += number in equal
                if number in equal or len(self._remembered) < self._MOST_REMEMBERED:
                    self._remembered.add(pair)

    def are_copies(self, length: int) -> bool:
        """For numbers of this many digits, once every chat has been added."""
        if length not in self._decided:
            mean, seen = max(self._expected[length], 10.0**-length), max(1, self._seen[length])
            fewer = sum(math.exp(count * math.log(mean) - mean - math.lgamma(count + 1)) for count in range(seen))
            self._decided[length] = 1 - fewer < self._SIGNIFICANCE
        return self._decided[length]
