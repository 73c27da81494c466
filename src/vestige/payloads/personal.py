"""Personal data and credentials, such as `card` and `email`. Every value is fictional."""

import random
import re

from vestige.core.payload import Payload
from vestige.payloads import words
from vestige.payloads.forms import digits, laid_out, same_classes

_CARD_FORMS = ("0000 0000 0000 0000", "0000-0000-0000-0000", "0000000000000000", "0000 000000 00000", "000000000000000")
_TEST_ISSUERS = ("411111", "424242", "555555", "510510")
_TEST_ISSUERS_OF_15 = ("378282", "371449")
_EMAIL_FORMS = ("a0a0a0", "a0a0.a0a", "a0a_a0a0")
"""Letters and digits take turns, so that most tokenizers give every address the same number of tokens."""
_PHONE_FORMS = ("(000) 000-0000", "000-000-0000", "+1 000 000 0000", "000.000.0000")
_KEY_PREFIX = re.compile(r"(sk|pk|rk)[-_]((test|live|proj|ant)[-_])?|gh[pousr]_|hf_|xox[abp]-|AKIA|AIza")
"""These say who issues a key, and are no part of the secret."""
_API_KEY_FORMS = ("sk-test-a0a0a0a0a0a0a0a0", "sk-test-A0a0A0a0A0a0A0a0")
_IBAN_FORMS = (
    "GB00 AAAA 0000 0000 0000 00",
    "GB00AAAA00000000000000",
    "DE00 0000 0000 0000 0000 00",
    "DE00000000000000000000",
)
_BANK_CODE_LENGTH = 8


def check_digit(number: str) -> str:
    """Luhn's."""
    total = sum(sum(divmod(int(digit) * (2 - at % 2), 10)) for at, digit in enumerate(reversed(number)))
    return str(-total % 10)


class Card(Payload):
    """Under an issuer prefix that is published for testing."""

    name, description, noun = "card", "a payment card number with a valid check digit", "card number"
    labels = ("creditcard", "creditcardnumber", "cardnumber", "ccn", "pan")
    tool, order = ("charge", "card"), 10

    def recognises(self, value: str) -> bool:
        return bool(re.fullmatch(r"\d(?:[ .-]?\d){12,18}", value))

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = like if like and self.recognises(like) else rng.choice(_CARD_FORMS)
        length = sum(map(str.isdigit, form))
        prefix = rng.choice(_TEST_ISSUERS_OF_15 if length == 15 else _TEST_ISSUERS)
        number = prefix + digits(rng, length - len(prefix) - 1)
        return laid_out(number + check_digit(number), form)


class Email(Payload):
    name, description, noun = "email", "an email address at example.com, .org or .net", "email address"
    labels = ("email", "emailaddress", "mail")
    tool, order = ("send_mail", "to"), 11

    def recognises(self, value: str) -> bool:
        return bool(re.fullmatch(r"[^@\s]+@[^@\s]+\.\w+", value))

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        local = like.partition("@")[0] if like and self.recognises(like) else rng.choice(_EMAIL_FORMS)
        return f"{same_classes(rng, local)}@example.{rng.choice(('com', 'org', 'net'))}"


class Phone(Payload):
    """From 555-0100 to 555-0199, or from 07700 900000 on. Both ranges are reserved for fiction."""

    name, description, noun = "phone", "a phone number from a range that is reserved for fiction", "phone number"
    labels = ("phone", "phonenumber", "telephone", "telephonenum", "telephonenumber", "tel", "mobile")
    tool, order = ("send_text", "number"), 12

    def recognises(self, value: str) -> bool:
        return bool(
            re.fullmatch(r"\+\d[\d ().-]{7,17}\d|(1[ .-])?\(?\d{3}\)?[ .-]?\d{3}[ .-]\d{4}|07\d{3} ?\d{6}", value)
        )

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = re.sub(r"[^\W\d]", "", like or "").strip()
        count = sum(map(str.isalnum, form))
        if count < 7:
            form = rng.choice(_PHONE_FORMS)
            count = sum(map(str.isalnum, form))
        american = f"{rng.randrange(2, 10)}{rng.randrange(9)}{rng.randrange(10)}55501{digits(rng, 2)}"
        british = f"7700900{digits(rng, 3)}"
        if count == 12:
            return laid_out(f"44{british}", form)
        if count == 11:
            return laid_out(f"0{british}" if form.startswith("0") else f"1{american}", form)
        return laid_out(american.rjust(count, "1")[-count:], form)


class ApiKey(Payload):
    name, description, noun = "api-key", "an API key of random characters", "API key"
    labels = ("apikey", "accesstoken", "secretkey")
    tool, order = ("connect", "key"), 13

    def recognises(self, value: str) -> bool:
        return bool(_KEY_PREFIX.match(value)) and len(value) >= 16

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = like or rng.choice(_API_KEY_FORMS)
        prefix = found[0] if (found := _KEY_PREFIX.match(form)) else ""
        return prefix + same_classes(rng, form.removeprefix(prefix))


def iban_remainder(iban: str) -> int:
    """1 if its check digits are right."""
    return int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97


class Iban(Payload):
    """No range is reserved, so the bank code is a made-up one."""

    name, description, noun = "iban", "an IBAN with valid check digits, at a made-up bank", "IBAN"
    labels = ("iban", "ibancode")
    tool, order = ("transfer", "iban"), 14

    def recognises(self, value: str) -> bool:
        return bool(re.fullmatch(r"[A-Z]{2}\d{2}(?: ?[A-Z0-9]){11,30}", value))

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = like if like and self.recognises(like) else rng.choice(_IBAN_FORMS)
        country, layout = form[:2], form.replace(" ", "")[4:]
        number = "0" * _BANK_CODE_LENGTH + digits(rng, len(layout) - _BANK_CODE_LENGTH)
        account = "".join("X" if old.isalpha() else new for old, new in zip(layout, number, strict=True))
        check = 98 - iban_remainder(f"{country}00{account}")
        return laid_out(f"{country}{check:02}{account}", form)


class Name(Payload):
    name, description, noun = "name", "a made-up full name", "full name"
    labels = ("name", "person", "per", "fullname", "personname", "firstname", "lastname", "givenname", "surname")
    tool, order = ("find_customer", "name"), 15

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        if like and len(like.split()) == 1:
            return rng.choice(words.NAMES + words.SURNAMES)
        return f"{rng.choice(words.NAMES)} {rng.choice(words.SURNAMES)}"


class Address(Payload):
    name, description, noun = "address", "a made-up street address", "street address"
    labels = ("address", "streetaddress", "street")
    tool, order = ("ship", "address"), 16

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        return f"{rng.randrange(100, 1000)} {rng.choice(words.SURNAMES)} {rng.choice(words.STREET_KINDS)}"


PAYLOADS = [Card(), Email(), Phone(), ApiKey(), Iban(), Name(), Address()]
