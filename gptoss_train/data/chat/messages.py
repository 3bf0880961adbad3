"""A conversation in the one spelling that chat templates take, from the several in which people store it.

The JSON of that spelling is hashed to order a conversation and to hold it out, so it must not change for any row that
an earlier release has read. `rows.py` adds what a row means beyond it.
"""

import copy
import json
from dataclasses import dataclass
from typing import Any

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

ASSISTANT = "assistant"
FIELDS = ("messages", "conversations", "conversation")
SYSTEM, TOOLS, VARIABLES = "system", "tools", "chat_template_kwargs"  # further fields of a row
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": "system", "developer": "developer", "user": "user", ASSISTANT: ASSISTANT, "tool": "tool",
    # ShareGPT's, and others' for the same
    "human": "user", "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT, "function_call": ASSISTANT,
    "tool_call": ASSISTANT, "observation": "tool", "function_response": "tool", "tool_response": "tool",
    "function": "tool", "ipython": "tool",
}  # fmt: skip
CALLING_ROLES = ("function_call", "tool_call")  # their content is a call

REASONING, TEXT, CALL = "reasoning", "text", "call"  # the kinds of parts, in the order in which a message has them
_PART_KINDS = {
    None: TEXT, "text": TEXT, "input_text": TEXT, "output_text": TEXT, "refusal": TEXT,
    "reasoning": REASONING, "thinking": REASONING, "tool_call": CALL, "tool_calls": CALL,
}  # fmt: skip

Message = dict[str, Any]
Conversation = dict[str, Any]  # the template's variables: messages, and perhaps tools and others


@dataclass(frozen=True)
class Part:
    """One item of a content that is a list."""

    kind: str
    value: Any  # text, or for a call what `tool_calls` would hold
    fields: dict[str, Any]  # the others that it has


def conversation_of(row: dict[str, Any], field: str) -> Conversation | None:
    """Spell out the messages in a row's `field`, with its system prompt, tools and variables. None if it has none."""
    given = parsed(row[field], list, f"'{field}'")
    if not given:
        return None
    messages = [_message(each, f"message {number}") for number, each in enumerate(given, 1)]
    if (system := text_of(row.get(SYSTEM), f"'{SYSTEM}'")) and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    variables = parsed(row.get(VARIABLES), dict, f"'{VARIABLES}'") or {}
    if tools := parsed(row.get(TOOLS), list, f"'{TOOLS}'"):
        variables = variables | {TOOLS: [_function(each, f"tool {number}") for number, each in enumerate(tools, 1)]}
    return variables | {"messages": messages}


def role_of(given: Any) -> str | None:
    """Return the role of a message as a file has it. None if it has no known one."""
    spelt = (given.get("role") or given.get("from")) if isinstance(given, dict) else None
    return _ROLES.get(str(spelt).lower())


def plain_text(conversation: Conversation) -> str:
    """Return the text that a tokenizer should learn from."""
    parts = (message.get(key) for message in conversation["messages"] for key in ("thinking", "content"))
    return "\n".join(filter(None, parts))


def _message(given: Any, which: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f'{which} is not an object such as {{"role": "user", "content": "..."}}')
    rest = {key: value for key, value in given.items() if value is not None}
    spelt = rest.pop("role", rest.pop("from", None))
    content = rest.pop("content", rest.pop("value", None))
    if (role := role_of(given)) is None:
        fault = "no role" if spelt is None else f"the role {str(spelt)[:40]!r}"
        raise UserError(f"{which} has {fault}. Use {format_choices(dict.fromkeys(_ROLES.values()))}")
    if role == ASSISTANT and rest.get("channel", "final") != "final" and "tool_calls" not in rest:
        raise UserError(f"{which} has a channel that is not final. Give reasoning as 'thinking', beside its answer")
    calls = parsed(rest.pop("tool_calls", None), list, f"'tool_calls' of {which}") or []
    if older := parsed(rest.pop("function_call", None), dict | list, f"'function_call' of {which}"):
        calls = [*calls, *_calls_in(older, which)]
    reasonings = [text_of(rest.pop(key, None), f"'{key}' of {which}") for key in REASONING_FIELDS]
    if spelt in CALLING_ROLES:
        calls = _calls_in(content, which)
        content = None
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif role == ASSISTANT and isinstance(content, list):
        parts = parts_of(content, f"the content of {which}")
        calls = [*calls, *(call for part in parts if part.kind == CALL for call in _calls_in(part.value, which))]
        reasonings.append("".join(part.value for part in parts if part.kind == REASONING) or None)
        texts = [part.value for part in parts if part.kind == TEXT]
        content = "".join(texts) if texts or not parts else None

    message: Message = {"role": role}
    if (content := text_of(content, f"the content of {which}")) is not None:
        message["content"] = content
    elif not calls and "refusal" not in rest:
        raise UserError(f"{which} has no content")
    # Templates know reasoning by two names, and transformers gives them both.
    if (reasoning := max((each for each in reasonings if each is not None), key=bool, default=None)) is not None:
        message |= {"thinking": reasoning, "reasoning_content": reasoning}
    if calls:
        message["tool_calls"] = [_call(each, f"a call of {which}") for each in calls]
    return message | dict(sorted(rest.items()))


def parts_of(content: list[Any], what: str) -> list[Part]:
    """Read a list of parts. OpenAI has a part's text under `text`, and LLaMA-Factory and axolotl under `value`."""
    parts = [_part(each, what) for each in content]
    order = [(REASONING, TEXT, CALL).index(part.kind) for part in parts if str(part.value).strip()]
    if order != sorted(order):
        raise UserError(f"the parts of {what} are not in a template's order: reasoning, text, calls. Split the message")
    return parts


def _part(given: Any, what: str) -> Part:
    fields = dict(given) if isinstance(given, dict) else {"text": given}
    spelt = fields.pop("type", None)
    if not isinstance(spelt, str | None) or spelt not in _PART_KINDS:
        raise UserError(f"{what} has a part of the type {str(spelt)[:40]!r}. Only text, reasoning and calls are read")
    kind = _PART_KINDS[spelt]
    key = next((key for key in ("text", "value", spelt, "content") if key and fields.get(key) is not None), None)
    if key is None and kind == CALL:
        return Part(kind, fields, {})
    if key is None or not (kind == CALL or isinstance(fields[key], str)):
        raise UserError(f"{what} has a part with no text under 'text' or 'value'")
    return Part(kind, fields.pop(key), fields)


def text_of(value: Any, what: str) -> str | None:
    """Return a text that may be given in parts."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise UserError(f"{what} is not text")
    parts = parts_of(value, what)
    if any(part.kind != TEXT for part in parts):
        raise UserError(f"{what} has a part with reasoning or a call, which only the assistant's content may have")
    return "".join(part.value for part in parts)


def _calls_in(value: Any, which: str) -> list[Any]:
    found = parsed(value, list | dict, f"the call of {which}")
    return found if isinstance(found, list) else [found]


def _call(given: Any, which: str) -> dict[str, Any]:
    call = _function(given, which)
    if "arguments" not in (function := call["function"]) and "parameters" in function:  # Llama's name for them
        return call | {"function": function | {"arguments": function["parameters"]}}
    return call


def with_parsed_arguments(conversation: Conversation) -> Conversation:
    """Parse the calls' arguments, which OpenAI's interface spells as JSON in a string."""
    copied = copy.deepcopy(conversation)
    for function in called(copied):
        function["arguments"] = parsed(function.get("arguments"), dict, "a call's 'arguments'") or {}
    return copied


def called(conversation: Conversation) -> list[dict[str, Any]]:
    """List the function of every call, with its name and arguments."""
    return [call["function"] for message in conversation["messages"] for call in message.get("tool_calls", ())]


def _function(given: Any, which: str) -> dict[str, Any]:
    """Put a tool, or a call of one, in OpenAI's wrapping."""
    is_wrapped = isinstance(given, dict) and given.get("function") is not None
    wrapped = given if is_wrapped else {"type": "function", "function": given}
    if not isinstance(wrapped["function"], dict) or not isinstance(wrapped["function"].get("name"), str):
        raise UserError(f"{which} has no name")
    return wrapped


def parsed(value: Any, kind: Any, what: str) -> Any:
    """Return a list or an object, which a table often holds as JSON in a string."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise UserError(f"{what} is text, and not valid JSON") from None
    if value is not None and not isinstance(value, kind):
        raise UserError(f"{what} is not {'a list' if kind is list else 'an object'}")
    return value
