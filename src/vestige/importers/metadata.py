"""Which fields of a message hold no text of the chat."""

import re
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """The same for `tool_calls`, `toolCalls` and `Tool calls`."""
    return re.sub(r"[\s_-]+", "", key.lower())


def by_plain_key(names: str) -> dict[str, str]:
    return {plain_key(name): name for name in names.split()}


_WRITTEN_BY_MACHINES = by_plain_key("""
    id uuid parent children message_id parent_id item_id call_id tool_call_id tool_use_id approval_id source_id
    approval_request_id container_id tether_id source_analysis_msg_id turn_identifier openai_id
    type content_type object role from status state phase channel finish_reason stop_reason end_turn is_error outcome
    timestamp time ts date created created_at updated_at create_time update_time retrieved_at
    model model_slug provider api version usage usage_metadata tokens logprobs index weight detail
    cache_control cache_point prompt_cache_breakpoint media_resolution video_metadata size_bytes width height
""")
METADATA = {key: name for key, name in _WRITTEN_BY_MACHINES.items() if name not in ("role", "from")} | by_plain_key("""
    metadata response_metadata provider_metadata call_provider_metadata result_provider_metadata provider_options
    modality stop_sequence server_name server_label caller language direction
""")
"""Passed over with a note, where a reader has no use for them."""

_BASE64 = re.compile(r"(data:(?!text/)[^,]*;base64,)?[\w+/=-]+", re.ASCII)
_SEALED = re.compile(r"signature$|^encrypted|^redactedcontent$")
_SHORTEST_BLOB = 256
_RANDOM_ID = re.compile(r"([\w-]*[_:/-])?([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[A-Za-z])[A-Za-z0-9]{16,})")
_MEASURE = re.compile(r"(time|timestamp|edat|sat|tokens|count|index|idx|size|bytes|ms|duration|lines|window)$")


def is_binary(key: str, value: Any) -> bool:
    """A signature, encrypted reasoning, or the bytes of an image in a block that we do not know."""
    if not isinstance(value, str) or value.isdigit() or not (match := _BASE64.fullmatch(value)):
        return False
    is_blob = plain_key(key) in ("data", "bytes", "base64", "blob", "result") and len(value) >= _SHORTEST_BLOB
    return bool(match[1] or is_blob or _SEALED.search(plain_key(key)))


def is_machine_made(keys: list[str], text: str) -> bool:
    """Whether a pattern can match this only by chance, as one for cards matches a time stamp. `keys` lead to it."""
    if "@" in text or not keys:
        return False
    if re.fullmatch(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d:.+Z -]+", text):
        return True
    if len(text.split()) > 1:
        return False
    key = plain_key(keys[-1])
    return bool(
        key in _WRITTEN_BY_MACHINES
        or any(plain_key(outer) in ("usage", "usagemetadata", "tokens", "logprobs") for outer in keys)
        or (_MEASURE.search(key) and re.fullmatch(r"[\d.]+", text))
        or (key.endswith(("id", "ids", "hash", "pointer")) and _RANDOM_ID.fullmatch(text))
        or is_binary(key, text)
        or (key in ("data", "bytes", "base64", "blob") and not text.isdigit() and _BASE64.fullmatch(text))
    )
