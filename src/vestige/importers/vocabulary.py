"""The names of fields that errors and notes may repeat. Any other key in a log may be a customer's own text."""

from vestige.importers.metadata import METADATA, by_plain_key, plain_key

UNNAMED = "…"
_KNOWN = METADATA | by_plain_key("""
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
    return _KNOWN.get(plain_key(key), UNNAMED)
