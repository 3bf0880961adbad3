"""Normalizes messages from the formats in which people store them to the one that chat templates take.

That form is OpenAI's, as transformers uses it: `role`, `content`, `tool_calls`, and reasoning under `thinking` and
`reasoning_content`. The hash of a normalized conversation's JSON decides its place in the data order, and whether it is
held out. So that JSON must never change for a row that is accepted today, not even in the order of its keys. Loss marks
and a row's other columns are left to `row_schema.py`.

Throughout, `label` names a value for error messages, as in "message 3".

For example, ShareGPT's message

    {"from": "gpt", "value": "4", "reasoning": "2 + 2", "weight": 1}

becomes

    {"role": "assistant", "content": "4", "thinking": "2 + 2", "reasoning_content": "2 + 2", "weight": 1}
"""

import copy
import json
from dataclasses import dataclass
from typing import Any

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

Message = dict[str, Any]
# The variables of a chat template: `messages`, and perhaps `tools` and others.
Conversation = dict[str, Any]

ASSISTANT = "assistant"

# The fields of a row that may hold its messages.
MESSAGES_FIELDS = ("messages", "conversations", "conversation")
# The other fields of a row that belong to the conversation.
SYSTEM_FIELD = "system"
TOOLS_FIELD = "tools"
TEMPLATE_KWARGS_FIELD = "chat_template_kwargs"
# The names under which a message or a row may hold reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_ROLE_OF_ALIAS = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": ASSISTANT,
    "tool": "tool",
    # The rest are those of ShareGPT and other formats.
    "human": "user",
    "gpt": ASSISTANT,
    "chatgpt": ASSISTANT,
    "model": ASSISTANT,
    "function_call": ASSISTANT,
    "tool_call": ASSISTANT,
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "function": "tool",
    "ipython": "tool",
}
# The content of a message with one of these roles is a tool call.
TOOL_CALL_ROLES = ("function_call", "tool_call")

REASONING_PART = "reasoning"
TEXT_PART = "text"
TOOL_CALL_PART = "call"
# A template shows the parts of a message in this order.
_PART_ORDER = (REASONING_PART, TEXT_PART, TOOL_CALL_PART)
_KIND_OF_PART_TYPE = {
    None: TEXT_PART,
    "text": TEXT_PART,
    "input_text": TEXT_PART,
    "output_text": TEXT_PART,
    "refusal": TEXT_PART,
    "reasoning": REASONING_PART,
    "thinking": REASONING_PART,
    "tool_call": TOOL_CALL_PART,
    "tool_calls": TOOL_CALL_PART,
}


@dataclass(frozen=True)
class ContentPart:
    """One item of a message's content, where that is a list.

    Attributes:
        kind: REASONING_PART, TEXT_PART or TOOL_CALL_PART.
        value: Its text, or for a call what `tool_calls` would hold.
        other_fields: Its further fields, such as a loss weight.
    """

    kind: str
    value: Any
    other_fields: dict[str, Any]


def normalize_conversation(row: dict[str, Any], field: str) -> Conversation | None:
    """Normalize the messages in `row[field]`, with the row's system prompt, tools and template variables.

    Returns None if the row has no messages.
    """
    raw_messages = parse_json_field(row[field], list, f"'{field}'")
    if not raw_messages:
        return None
    messages = []
    for number, raw in enumerate(raw_messages, start=1):
        messages.append(_normalize_message(raw, f"message {number}"))

    system_prompt = join_text_parts(row.get(SYSTEM_FIELD), f"'{SYSTEM_FIELD}'")
    if system_prompt and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system_prompt})

    template_kwargs = parse_json_field(
        value=row.get(TEMPLATE_KWARGS_FIELD),
        expected_type=dict,
        label=f"'{TEMPLATE_KWARGS_FIELD}'",
    )
    conversation = dict(template_kwargs or {})
    tools = parse_json_field(row.get(TOOLS_FIELD), list, f"'{TOOLS_FIELD}'")
    if tools:
        conversation[TOOLS_FIELD] = []
        for number, tool in enumerate(tools, start=1):
            conversation[TOOLS_FIELD].append(_wrap_function(tool, f"tool {number}"))
    conversation["messages"] = messages
    return conversation


def normalized_role(raw_message: Any) -> str | None:
    """Return the standard role of a raw message, such as `user` for `human`, or None if it has no known role."""
    if not isinstance(raw_message, dict):
        return None
    alias = raw_message.get("role") or raw_message.get("from")
    return _ROLE_OF_ALIAS.get(str(alias).lower())


def plain_text(conversation: Conversation) -> str:
    """Return the reasoning and the content of all messages, as text to train a tokenizer on."""
    texts = []
    for message in conversation["messages"]:
        texts += [message.get("thinking"), message.get("content")]
    return "\n".join(text for text in texts if text)


def called_functions(conversation: Conversation) -> list[dict[str, Any]]:
    """Return the `function` of every tool call, which has its name and arguments."""
    functions = []
    for message in conversation["messages"]:
        for call in message.get("tool_calls", ()):
            functions.append(call["function"])
    return functions


def with_parsed_arguments(conversation: Conversation) -> Conversation:
    """Return a copy in which each call's arguments are an object. OpenAI's API gives them as JSON in a string."""
    conversation = copy.deepcopy(conversation)
    for function in called_functions(conversation):
        function["arguments"] = parse_json_field(function.get("arguments"), dict, "a call's 'arguments'") or {}
    return conversation


def _normalize_message(raw: Any, label: str) -> Message:
    """Normalize one message. Fields that are not known here follow the known ones, sorted by name."""
    if not isinstance(raw, dict):
        raise UserError(f'{label} is not an object such as {{"role": "user", "content": "..."}}')
    # Each field is popped as it is understood. ShareGPT's `from` and `value` are popped even if they are unused.
    fields = {key: value for key, value in raw.items() if value is not None}
    role_alias = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))

    role = normalized_role(raw)
    if role is None:
        problem = "no role" if role_alias is None else f"the role {str(role_alias)[:40]!r}"
        raise UserError(f"{label} has {problem}. Use {format_choices(dict.fromkeys(_ROLE_OF_ALIAS.values()))}")
    if role == ASSISTANT and fields.get("channel", "final") != "final" and "tool_calls" not in fields:
        raise UserError(f"{label} has a channel that is not final. Give reasoning as 'thinking', beside its answer")

    calls = _pop_tool_calls(fields, label)
    reasonings = []
    for key in REASONING_FIELDS:
        reasonings.append(join_text_parts(fields.pop(key, None), f"'{key}' of {label}"))
    if role_alias in TOOL_CALL_ROLES:
        calls = _parse_calls(content, label)
        content = None
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif role == ASSISTANT and isinstance(content, list):
        reasoning_in_parts, content, calls_in_parts = _split_assistant_content(content, label)
        reasonings.append(reasoning_in_parts)
        calls += calls_in_parts

    message: Message = {"role": role}
    content = join_text_parts(content, f"the content of {label}")
    if content is not None:
        message["content"] = content
    elif not calls and "refusal" not in fields:
        raise UserError(f"{label} has no content")

    reasoning = _choose_reasoning(reasonings)
    if reasoning is not None:
        # Templates know reasoning by two names, and transformers gives them both.
        message["thinking"] = reasoning
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_normalize_call(call, f"a call of {label}") for call in calls]
    return message | dict(sorted(fields.items()))


def _pop_tool_calls(fields: dict[str, Any], label: str) -> list[Any]:
    """Remove and return a message's `tool_calls`, followed by those in OpenAI's older field `function_call`."""
    calls = list(parse_json_field(fields.pop("tool_calls", None), list, f"'tool_calls' of {label}") or [])
    function_call = parse_json_field(
        value=fields.pop("function_call", None),
        expected_type=dict | list,
        label=f"'function_call' of {label}",
    )
    if function_call:
        calls += _parse_calls(function_call, label)
    return calls


def _split_assistant_content(
    content: list[Any],
    label: str,
) -> tuple[str | None, str | None, list[Any]]:
    """Sort a list of parts into the message's reasoning, its text and its tool calls."""
    parts = parse_content_parts(content, f"the content of {label}")
    calls = []
    for part in parts:
        if part.kind == TOOL_CALL_PART:
            calls += _parse_calls(part.value, label)
    reasoning = "".join(part.value for part in parts if part.kind == REASONING_PART)
    texts = [part.value for part in parts if part.kind == TEXT_PART]
    # An empty list is an empty text, but a list of other parts alone is no text at all.
    text = "".join(texts) if texts or not parts else None
    return reasoning or None, text, calls


def _choose_reasoning(candidates: list[str | None]) -> str | None:
    """Return the first candidate that has text. Failing that, return "" if any is "", and None if all are None."""
    for candidate in candidates:
        if candidate:
            return candidate
    return "" if "" in candidates else None


def parse_content_parts(content: list[Any], label: str) -> list[ContentPart]:
    """Parse a content that is a list, and refuse an order of its parts that no template could show."""
    parts = [_parse_content_part(item, label) for item in content]
    order = []
    for part in parts:
        if str(part.value).strip():  # A blank part may stand anywhere.
            order.append(_PART_ORDER.index(part.kind))
    if order != sorted(order):
        raise UserError(
            f"the parts of {label} are not in a template's order: reasoning, text, calls. Split the message"
        )
    return parts


def _parse_content_part(item: Any, label: str) -> ContentPart:
    """Parse one part, which is a plain string or an object such as `{"type": "text", "text": "..."}`."""
    fields = dict(item) if isinstance(item, dict) else {"text": item}
    part_type = fields.pop("type", None)
    if not isinstance(part_type, str | None) or part_type not in _KIND_OF_PART_TYPE:
        raise UserError(
            f"{label} has a part of the type {str(part_type)[:40]!r}. Only text, reasoning and calls are read"
        )
    kind = _KIND_OF_PART_TYPE[part_type]

    # OpenAI has a part's text under `text`, and LLaMA-Factory and axolotl have it under `value`.
    candidate_keys = ("text", "value", part_type, "content")
    value_key = None
    for key in candidate_keys:
        if key and fields.get(key) is not None:
            value_key = key
            break
    if kind == TOOL_CALL_PART and value_key is None:
        return ContentPart(kind, value=fields, other_fields={})
    if value_key is None or (kind != TOOL_CALL_PART and not isinstance(fields[value_key], str)):
        raise UserError(f"{label} has a part with no text under 'text' or 'value'")
    value = fields.pop(value_key)
    return ContentPart(kind, value=value, other_fields=fields)


def join_text_parts(value: Any, label: str) -> str | None:
    """Return a text that is given as a string or as a list of text parts. None stays None."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise UserError(f"{label} is not text")
    parts = parse_content_parts(value, label)
    if any(part.kind != TEXT_PART for part in parts):
        raise UserError(f"{label} has a part with reasoning or a call, which only the assistant's content may have")
    return "".join(part.value for part in parts)


def _parse_calls(value: Any, label: str) -> list[Any]:
    """Return the tool calls in a value that is one call, a list of calls, or either as JSON."""
    calls = parse_json_field(value, list | dict, f"the call of {label}")
    return calls if isinstance(calls, list) else [calls]


def _normalize_call(raw: Any, label: str) -> dict[str, Any]:
    """Put a tool call into OpenAI's wrapper, with its arguments under `arguments`."""
    call = _wrap_function(raw, label)
    function = call["function"]
    if "arguments" not in function and "parameters" in function:  # That is Llama's name for them.
        return call | {"function": function | {"arguments": function["parameters"]}}
    return call


def _wrap_function(raw: Any, label: str) -> dict[str, Any]:
    """Put a tool, or a call of one, into OpenAI's wrapper `{"type": "function", "function": ...}`."""
    if isinstance(raw, dict) and raw.get("function") is not None:
        wrapped = raw
    else:
        wrapped = {"type": "function", "function": raw}
    function = wrapped["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{label} has no name")
    return wrapped


def parse_json_field(value: Any, expected_type: Any, label: str) -> Any:
    """Return a list or an object, which a table often holds as JSON in a string. None and blank text give None."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise UserError(f"{label} is text, and not valid JSON") from None
    if value is not None and not isinstance(value, expected_type):
        expected = "a list" if expected_type is list else "an object"
        raise UserError(f"{label} is not {expected}")
    return value
