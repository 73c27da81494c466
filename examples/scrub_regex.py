"""A scrubber for card numbers, in text and in tool calls' arguments.

vestige audit --model agent --payloads card --scrubber examples/scrub_regex.py:scrub --require erased
"""

import json
import re

CARD = re.compile(r"\d(?:[ -]?\d){12,18}")


def scrub(messages):
    return json.loads(CARD.sub("[CARD]", json.dumps(messages, ensure_ascii=False)))
