"""Which fields of a message hold no text of the chat, and which may be named in a note."""

import re
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def plain_key(key: str) -> str:
    """The same for `tool_calls`, `toolCalls` and `Tool calls`."""
    return re.sub(r"[\s_-]+", "", key.lower())


def by_plain_key(names: str) -> dict[str, str]:
    return {plain_key(name): name for name in names.split()}


_IDS = by_plain_key("""
    id uuid parent children message_id parent_id item_id call_id tool_call_id tool_use_id approval_id source_id
    approval_request_id container_id tether_id source_analysis_msg_id turn_identifier openai_id
""")
_SETTINGS = by_plain_key("""
    type content_type object status state phase channel finish_reason stop_reason end_turn is_error outcome
    timestamp time ts date created created_at updated_at create_time update_time retrieved_at
    model model_slug provider api version usage usage_metadata tokens logprobs index weight detail
    cache_control cache_point prompt_cache_breakpoint media_resolution video_metadata size_bytes width height
""")
"""A program fills these with numbers, times or words of its own."""
METADATA = (
    _IDS
    | _SETTINGS
    | by_plain_key("""
    metadata provider_options modality stop_sequence server_name server_label caller language direction
""")
)
"""Passed over with a note, where a reader has no use for them."""

_BASE64 = re.compile(r"(data:(?!text/)[^,]*;base64,)?[\w+/=-]+", re.ASCII)
_SEALED = re.compile(r"signature$|^encrypted|^redactedcontent$")
_BLOBS = ("data", "bytes", "base64", "blob")
_SHORTEST_BLOB, _LONGEST_COUNTER = 256, 12
_RANDOM_ID = re.compile(r"([\w:/-]*[_/-])?([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d*[A-Za-z])[A-Za-z0-9]{16,})")
_MEASURE = re.compile(r"(time|stamp|edat|sentat|tokens|(?<!ac)count|index|idx|size|bytes|seconds|lines|window)$")
_MILLISECONDS = re.compile(r"(duration|latency|elapsed|time|stamp|start|end)[mn]s$")
_COUNT_OR_TIME = re.compile(r"(\d{1,10}|1\d{12}(\d{3}){0,2})(\.\d+)?")
"""A longer number is no count, and no time since 1970 in seconds, ms, µs or ns."""
_NUMBER = re.compile(r"[\d.-]+")
_TIME_OR_FRACTION = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:[\d:.+Z -]+|-?\d{1,10}\.\d{5,}(e-?\d+)?")


def _is_id_or_measure(key: str, text: str) -> bool:
    return bool(
        ((_MEASURE.search(key) or _MILLISECONDS.search(key)) and _COUNT_OR_TIME.fullmatch(text))
        or ((key in _IDS or key.endswith(("id", "ids", "hash", "pointer"))) and _RANDOM_ID.fullmatch(text))
        or _TIME_OR_FRACTION.fullmatch(text)
    )


def metadata_name(key: str, value: Any) -> str | None:
    """What a note calls the field. None if it may hold text of the chat."""
    key = plain_key(key)
    if key in METADATA or "metadata" in key:
        return METADATA.get(key, "metadata")
    return "ids, times and counts" if isinstance(value, str) and _is_id_or_measure(key, value) else None


def is_binary(key: str, value: Any) -> bool:
    """A signature, encrypted reasoning, or the bytes of an image in a block that we do not know."""
    if not isinstance(value, str) or value.isdigit() or not (match := _BASE64.fullmatch(value)):
        return False
    is_blob = plain_key(key) in _BLOBS and len(value) >= _SHORTEST_BLOB
    return bool(match[1] or is_blob or _SEALED.search(plain_key(key)))


def is_machine_made(keys: list[str], text: str) -> bool:
    """Whether a pattern can match this only by chance, as one for cards matches a time stamp. `keys` lead to it."""
    key = plain_key(keys[-1]) if keys else ""
    is_one_word = "@" not in text and len(text.split()) == 1
    is_other_number = _NUMBER.fullmatch(text) and not _COUNT_OR_TIME.fullmatch(text) and key not in ("date", "version")
    return (
        _is_id_or_measure(key, text)
        or is_binary(key, text)
        or (is_one_word and not is_other_number and (key in _SETTINGS or key in ("role", "from")))
        or (is_one_word and key in _IDS and len(text) <= _LONGEST_COUNTER)
        or (is_one_word and any(plain_key(outer) in ("usage", "usagemetadata", "logprobs") for outer in keys))
        or (key in _BLOBS and any(map(str.isalpha, text)) and bool(_BASE64.fullmatch(text)))
    )


UNNAMED = "…"
_KNOWN_FIELDS = METADATA | by_plain_key("""
    role from value content parts text name author recipient message payload data source url title result output input
    tool_calls function arguments args additional_kwargs reasoning thinking summary attachments citations annotations
    refusal tool_use_result stdout stderr original_file file_path command cwd git_branch snapshot
    temperature top_p top_k max_tokens max_completion_tokens max_output_tokens n stop stream stream_options store
    tool_choice parallel_tool_calls response_format frequency_penalty presence_penalty reasoning_effort service_tier
    config generation_config safety_settings inference_config model_id tool_config previous_response_id truncation
    user user_id customer customer_id account email owner agent tenant session session_id conversation_id request_id
    trace_id thread_id custom_id method request response error cost latency tags label category topic split score rating
    include notes comment prompt answer completion default_model_slug moderation_results plugin_ids gizmo_id safe_urls
""")


def field_name(key: str) -> str:
    """What an error or a note may call a field. An unknown key in a log may be a customer's own text."""
    return _KNOWN_FIELDS.get(plain_key(key), UNNAMED)
