"""One chat in each format: a system prompt, a request, reasoning, a call, its result and a reply."""

import json

CARD = "6011 0009 9013 9424"
SYSTEM, ASKED, THOUGHT, PAID, REPLY = "Be brief.", f"Use {CARD}.", f"Try {CARD}.", f"Paid by {CARD}", f"Took {CARD}."
ARGUMENTS, SCHEMA = {"card": CARD}, {"type": "object", "properties": {"card": {"type": "string"}}}
UUID, SECONDS = "12345678-1234-4234-8234-123456789012", 1718938086.788789
"""A pattern for cards matches these."""


def text(value, kind="text"):
    return {"type": kind, "text": value}


def turns(*contents, key="content"):
    roles = ("user", "assistant", "user", "assistant")
    return [{"role": role, key: content} for role, content in zip(roles, contents, strict=True)]


CALL = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": json.dumps(ARGUMENTS)}}
OPENAI = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": ASKED},
    {"role": "assistant", "content": None, "reasoning_content": THOUGHT, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": PAID},
    {"role": "assistant", "content": REPLY},
]


def openai_with(**fields):
    return {"messages": [*OPENAI[:2], {"role": "assistant", "tool_calls": [CALL], **fields}, *OPENAI[3:]]}


THINKING = {"type": "thinking", "thinking": THOUGHT, "signature": "Eq4Bc1234567890123456=="}
USE = {"type": "tool_use", "id": "c1", "name": "pay", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [text(PAID)]}
ANTHROPIC = turns(ASKED, [THINKING, USE], [RESULT], [text(REPLY)])
MCP = [THINKING, USE | {"type": "mcp_tool_use", "server_name": "s"}, RESULT | {"type": "mcp_tool_result"}, text(REPLY)]
ITEMS = [
    {"type": "message", "role": "user", "content": [text(ASKED, "input_text")]},
    {"type": "reasoning", "id": "rs_1", "summary": [text(THOUGHT, "summary_text")], "encrypted_content": "gAAAAB1="},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "pay", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c1", "output": PAID},
    {"type": "message", "role": "assistant", "content": [text(REPLY, "output_text") | {"annotations": []}]},
]
OTEL = turns(
    [{"type": "text", "content": ASKED}],
    [
        {"type": "reasoning", "content": THOUGHT},
        {"type": "tool_call", "id": "c1", "name": "pay", "arguments": ARGUMENTS},
    ],
    [{"type": "tool_call_response", "id": "c1", "response": PAID}],
    [{"type": "text", "content": REPLY}],
    key="parts",
)
ATTRIBUTES = {
    "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
    "gen_ai.input.messages": OTEL[:3],
    "gen_ai.output.messages": [OTEL[3] | {"finish_reason": "stop"}],
}
LANGCHAIN = [
    {"type": "system", "content": SYSTEM},
    {"type": "human", "content": ASKED, "id": UUID, "additional_kwargs": {}, "response_metadata": {}},
    {
        "type": "ai",
        "content": "",
        "additional_kwargs": {"reasoning_content": THOUGHT, "tool_calls": [CALL]},
        "tool_calls": [{"name": "pay", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}],
    },
    {"type": "tool", "content": PAID, "tool_call_id": "c1", "status": "success"},
    {"type": "ai", "content": REPLY, "usage_metadata": {"input_tokens": 1234}},
]


def any_value(value):
    """As OTLP writes it."""
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": any_value(one)} for key, one in value.items()]}}
    return (
        {"arrayValue": {"values": list(map(any_value, value))}} if isinstance(value, list) else {"stringValue": value}
    )


def otlp(attributes):
    spans = [{"name": "GET /", "spanId": "01"}, {"attributes": any_value(attributes)["kvlistValue"]["values"]}]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def node(role, content, recipient="all"):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    fields = {"id": UUID, "create_time": SECONDS, "weight": 1.0, "metadata": {"request_id": UUID}}
    return {"author": {"role": role, "metadata": {}}, "content": content, "recipient": recipient, **fields}


def export(*messages):
    nodes = {f"n{at}": {"message": one, "parent": f"n{at - 1}"} for at, one in enumerate(messages, 1)}
    return {"title": "Pay", "mapping": {"n0": {"message": None, "parent": None}, **nodes}}


def event(message):
    return {"type": message["role"], "uuid": UUID, "cwd": "/w", "timestamp": "2026-01-02T03:04:05Z", "message": message}


FILES = {
    "openai": [{"messages": OPENAI}],
    "gateway": [{"request": {"messages": OPENAI[:4]}, "response": {"choices": [{"message": OPENAI[4]}]}}],
    "openrouter": [openai_with(reasoning_details=[text(THOUGHT, "reasoning.text") | {"format": "unknown"}])],
    "litellm": [openai_with(reasoning_content=THOUGHT, thinking_blocks=[THINKING])],
    "anthropic": [{"system": [text(SYSTEM) | {"cache_control": {"type": "ephemeral"}}], "messages": ANTHROPIC}],
    "mcp": [{"system": SYSTEM, "messages": [ANTHROPIC[0], {"role": "assistant", "content": MCP}]}],
    "responses": [{"instructions": SYSTEM, "input": ITEMS[:4], "output": ITEMS[4:], "text": {"verbosity": "low"}}],
    "gemini": [
        {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [
                {"parts": [{"text": ASKED}]},
                {
                    "role": "model",
                    "parts": [
                        {"text": THOUGHT, "thought": True},
                        {"functionCall": {"id": "c1", "name": "pay", "args": ARGUMENTS}, "thoughtSignature": "Cq1="},
                    ],
                },
                {"role": "user", "parts": [{"function_response": {"id": "c1", "name": "pay", "response": PAID}}]},
                {"role": "model", "parts": [{"text": REPLY}]},
            ],
        }
    ],
    "bedrock": [
        {
            "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
            "messages": turns(
                [{"text": ASKED}],
                [
                    {"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": "Eq1="}}},
                    {"toolUse": {"toolUseId": "c1", "name": "pay", "input": ARGUMENTS}},
                ],
                [{"toolResult": {"toolUseId": "c1", "content": [{"text": PAID}], "status": "success"}}],
                [{"text": REPLY}],
            ),
        }
    ],
    "vercel": [
        {
            "system": SYSTEM,
            "messages": turns(
                ASKED,
                [
                    text(THOUGHT, "reasoning"),
                    {"type": "tool-call", "toolCallId": "c1", "toolName": "pay", "input": ARGUMENTS},
                ],
                [{"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": PAID}}],
                REPLY,
            ),
        }
    ],
    "vercel-ui": [
        [
            OPENAI[0],
            {"id": "m1", "role": "user", "parts": [text(ASKED)]},
            {
                "role": "assistant",
                "parts": [
                    {"type": "step-start"},
                    text(THOUGHT, "reasoning"),
                    {"type": "tool-pay", "toolCallId": "c1", "state": "done", "input": ARGUMENTS, "output": PAID},
                    text(REPLY),
                ],
            },
        ]
    ],
    "langchain": [LANGCHAIN],
    "langchain-dict": [[{"type": one["type"], "data": one} for one in LANGCHAIN]],
    "langchain-dumpd": [[{"lc": 1, "type": "constructor", "id": ["x"], "kwargs": one} for one in LANGCHAIN]],
    "otel-span": [{"name": "GET /", "context": {"span_id": "0x1"}}, {"name": "chat", "attributes": ATTRIBUTES}],
    "otel-text": [{key: json.dumps(value) for key, value in ATTRIBUTES.items()}],
    "otlp": [otlp(ATTRIBUTES)],
    "otlp-text": [otlp({key: json.dumps(value) for key, value in ATTRIBUTES.items()})],
    "chatgpt": [
        [
            export(
                node("system", ""),
                node("system", SYSTEM),
                node("user", ASKED),
                node("assistant", {"content_type": "thoughts", "thoughts": [{"summary": "", "content": THOUGHT}]}),
                node("assistant", {"content_type": "code", **ARGUMENTS}, "pay"),
                node("tool", {"content_type": "execution_output", "text": PAID}),
                node("assistant", REPLY),
            )
        ]
    ],
    "claude-code": [
        {"type": "file-history-snapshot", "messageId": UUID, "snapshot": {"trackedFileBackups": {}}},
        {"type": "system", "subtype": "informational", "content": SYSTEM},
        {"type": "queue-operation", "operation": "enqueue", "content": ASKED},
        event(ANTHROPIC[0]),
        *(event({"role": "assistant", "id": "msg_1", "content": [block]}) for block in (THINKING, USE)),
        event(ANTHROPIC[2]) | {"toolUseResult": {"stdout": PAID}},
        event(ANTHROPIC[3]),
    ],
    "codex": [
        {"type": "session_meta", "payload": {"id": UUID, "base_instructions": {"text": SYSTEM}}},
        {"type": "event_msg", "payload": {"type": "user_message", "message": ASKED}},
        *({"type": "response_item", "payload": item} for item in ITEMS),
        {"type": "event_msg", "payload": {"type": "task_complete", "last_agent_message": REPLY}},
    ],
    "message-a-line": OPENAI,
}
"""The lines of each file."""
