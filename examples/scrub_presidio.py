"""Presidio's recognisers as a scrubber. `pip install presidio-analyzer`; these need no language model.

vestige audit --model agent --payloads card,iban --scrubber examples/scrub_presidio.py:scrub --require erased
"""

from presidio_analyzer.predefined_recognizers import CreditCardRecognizer, IbanRecognizer

RECOGNISERS = (IbanRecognizer(), CreditCardRecognizer())


def scrub(value):
    """Every string, wherever it stands in the messages."""
    if isinstance(value, dict):
        return {key: scrub(one) for key, one in value.items()}
    if isinstance(value, list):
        return [scrub(one) for one in value]
    for recogniser in RECOGNISERS if isinstance(value, str) else ():
        found = recogniser.analyze(value, recogniser.supported_entities)
        for one in sorted(found, key=lambda one: -one.start):
            value = f"{value[: one.start]}<{one.entity_type}>{value[one.end :]}"
    return value
