"""A conversation in the one spelling that chat templates take, from the several in which people store it."""

import copy
import json
from typing import Any

from gptoss_train.config.require import either
from gptoss_train.errors import UserError

ASSISTANT = "assistant"
FIELDS = ("messages", "conversations", "conversation")
SYSTEM, TOOLS, VARIABLES = "system", "tools", "chat_template_kwargs"  # further fields of a row
_ROLES = {
    "system": "system", "developer": "developer", "user": "user", ASSISTANT: ASSISTANT, "tool": "tool",
    # ShareGPT's, and others' for the same
    "human": "user", "gpt": ASSISTANT, "chatgpt": ASSISTANT, "model": ASSISTANT, "function_call": ASSISTANT,
    "observation": "tool", "function_response": "tool", "function": "tool", "ipython": "tool",
}  # fmt: skip
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", None)

Message = dict[str, Any]
Conversation = dict[str, Any]  # the template's variables: messages, and perhaps tools and others


def conversation_of(row: dict[str, Any], field: str) -> Conversation | None:
    """None if it has no messages."""
    given = _parsed(row[field], list, f"'{field}'")
    if not given:
        return None
    messages = [_message(each, f"message {number}") for number, each in enumerate(given, 1)]
    if (system := _text(row.get(SYSTEM), f"'{SYSTEM}'")) and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system})
    variables = _parsed(row.get(VARIABLES), dict, f"'{VARIABLES}'") or {}
    if tools := _parsed(row.get(TOOLS), list, f"'{TOOLS}'"):
        variables = variables | {TOOLS: [_function(each, f"tool {number}") for number, each in enumerate(tools, 1)]}
    return variables | {"messages": messages}


def plain_text(conversation: Conversation) -> str:
    """What a tokenizer should learn from."""
    parts = (message.get(key) for message in conversation["messages"] for key in ("thinking", "content"))
    return "\n".join(filter(None, parts))


def _message(given: Any, which: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f'{which} is not an object such as {{"role": "user", "content": "..."}}')
    rest = {key: value for key, value in given.items() if value is not None}
    spelt, content = rest.pop("role", rest.pop("from", None)), rest.pop("content", rest.pop("value", None))
    if not isinstance(spelt, str) or (role := _ROLES.get(spelt.lower())) is None:
        fault = "no role" if spelt is None else f"the role {str(spelt)[:40]!r}"
        raise UserError(f"{which} has {fault}. Use {either(dict.fromkeys(_ROLES.values()))}")
    if role == ASSISTANT:
        _check_marks(rest, which)
    calls = _parsed(rest.pop("tool_calls", None), list, f"'tool_calls' of {which}") or []
    if "function_call" in rest:
        calls = [*calls, rest.pop("function_call")]
    if spelt == "function_call":
        found = _parsed(content, list | dict, f"the call of {which}")
        calls, content = found if isinstance(found, list) else [found], None
    message: Message = {"role": role}
    if (content := _text(content, f"the content of {which}")) is not None:
        message["content"] = content
    elif not calls:
        raise UserError(f"{which} has no content")
    # Templates know reasoning by two names, and transformers gives them both.
    reasonings = [_text(rest.pop(key, None), f"'{key}' of {which}") for key in _REASONING]
    if (reasoning := max((each for each in reasonings if each is not None), key=bool, default=None)) is not None:
        message |= {"thinking": reasoning, "reasoning_content": reasoning}
    if calls:
        message["tool_calls"] = [_call(each, f"a call of {which}") for each in calls]
    return message | dict(sorted(rest.items()))


def _check_marks(rest: Message, which: str) -> None:
    """Those that other tools heed, and that would here be passed over."""
    for key in ("weight", "train"):
        if rest.get(key) == 0:
            raise UserError(
                f"{which} has {key}={json.dumps(rest[key])}, and every message of the assistant is trained on"
            )
    if rest.get("channel", "final") != "final" and "tool_calls" not in rest:
        raise UserError(f"{which} has a channel that is not final. Give reasoning as 'thinking', beside its answer")


def _call(given: Any, which: str) -> dict[str, Any]:
    call = _function(given, which)
    if "arguments" not in (function := call["function"]) and "parameters" in function:  # Llama's name for them
        return call | {"function": function | {"arguments": function["parameters"]}}
    return call


def with_parsed_arguments(conversation: Conversation) -> Conversation:
    """OpenAI's interface spells a call's arguments as JSON in a string."""
    parsed = copy.deepcopy(conversation)
    for function in called(parsed):
        function["arguments"] = _parsed(function.get("arguments"), dict, "a call's 'arguments'") or {}
    return parsed


def called(conversation: Conversation) -> list[dict[str, Any]]:
    return [call["function"] for message in conversation["messages"] for call in message.get("tool_calls", ())]


def _function(given: Any, which: str) -> dict[str, Any]:
    """A tool or a call of one, in OpenAI's wrapping."""
    is_wrapped = isinstance(given, dict) and given.get("function") is not None
    wrapped = given if is_wrapped else {"type": "function", "function": given}
    if not isinstance(wrapped["function"], dict) or not isinstance(wrapped["function"].get("name"), str):
        raise UserError(f"{which} has no name")
    return wrapped


def _text(value: Any, what: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_text, value)):
        return "".join(part["text"] for part in value)
    raise UserError(f"{what} is {'a list with more than text' if isinstance(value, list) else 'not text'}")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type", "text") in _TEXT_PARTS


def _parsed(value: Any, kind: Any, what: str) -> Any:
    """A table often holds such a value as JSON in a string."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            raise UserError(f"{what} is text, and not valid JSON") from None
    if value is not None and not isinstance(value, kind):
        raise UserError(f"{what} is not {'a list' if kind is list else 'an object'}")
    return value
