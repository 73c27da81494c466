"""Secrets that people have: valid, synthetic, and the same from a seed in every release."""

import random
import re

import phonenumbers
import pytest
from presidio_analyzer.predefined_recognizers import CreditCardRecognizer, IbanRecognizer
from tiny import bundled_tokenizer

from vestige.core.payload import PAYLOADS
from vestige.files import digest
from vestige.payloads.generate import generate

PERSONAL = ("card", "email", "phone", "api-key", "iban", "name", "address")


def drawn(name, like=None):
    rng = random.Random(0)
    return [PAYLOADS[name].draw(rng, like) for _ in range(200)]


@pytest.mark.parametrize(("name", "recogniser"), [("card", CreditCardRecognizer()), ("iban", IbanRecognizer())])
def test_check_digits_are_valid_by_presidio(name, recogniser):
    for value in drawn(name):
        assert recogniser.validate_result(value)
        assert not recogniser.validate_result(value[:-1] + str((int(value[-1]) + 1) % 10))


def test_addresses_and_numbers_are_from_reserved_ranges():
    assert all(re.fullmatch(r".+@example\.(com|org|net)", value) for value in drawn("email", "someone@bank.co.uk"))
    for value in drawn("phone"):
        assert re.fullmatch(r"\d{3}55501\d\d", str(phonenumbers.parse(value, "US").national_number))
    assert all(value.startswith("+44 7700 900") for value in drawn("phone", "+44 7911 123456"))


@pytest.mark.parametrize("name", PERSONAL)
def test_candidates_have_one_form_and_one_length_in_tokens(name):
    def count(text):
        return len(bundled_tokenizer().encode(text, add_special_tokens=False))

    for item in generate(name, 4, 0, count):
        assert len(item.candidates) >= 8 and len({(len(one), count(one)) for one in item.candidates}) == 1


def test_a_seed_gives_the_same_conversations_in_every_release():
    items = [item.model_dump(exclude_defaults=True) for name in PERSONAL for item in generate(name, 3, 5)]
    assert digest(items)[:16] == "e62e2304831a5815"
