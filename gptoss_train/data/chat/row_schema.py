"""What a row of a file means: its form, the fields that are heeded, and those that are refused.

The lists follow the formats of OpenAI, TRL, axolotl, LLaMA-Factory and ms-swift. A column that none of them gives a
meaning, such as `id` or `source`, is metadata.
"""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

from gptoss_train.data.chat.marks import MARK_FIELDS, SWITCHES, Mark, mark_of, switch_of
from gptoss_train.data.chat.messages import (
    ASSISTANT,
    CALLING_ROLES,
    FIELDS,
    REASONING_FIELDS,
    SYSTEM,
    TOOLS,
    VARIABLES,
    Conversation,
    Message,
    conversation_of,
    parsed,
    parts_of,
    role_of,
    text_of,
)
from gptoss_train.errors import UserError

ChatRow = dict[str, Any]

# A row without a list of messages has a question and an answer. The first pair that it has counts.
_PAIRS = (
    ("instruction", "output"), ("instruction", "response"), ("prompt", "completion"), ("prompt", "response"),
    ("query", "response"), ("question", "response"), ("question", "answer"), ("input", "output"),
)  # fmt: skip
_QUESTIONS = ("instruction", "prompt", "query", "question")  # a row with several shows them all, in this order
_INPUTS = ("input", "context")  # they follow the question, on a line of their own
# These are refused unless the messages have their text already, as there is no one place to show them.
_SHOWN = ("instruction", "context", "contexts", "passage", "passages", "choices", "options")
_REASONING_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")  # Nemotron's is on
_ANSWERS = ("completion", "response", "output")  # beside messages that end without one
_HISTORY, _FUNCTIONS, _DOCUMENTS = "history", "functions", "documents"
_SYSTEMS = (SYSTEM, "system_prompt")
_TEMPLATE_VARIABLES = ("reasoning_effort", "enable_thinking", "model_identity", "builtin_tools")
_ROW_SWITCHES = (*(key for key in SWITCHES if key != "loss"), "sample_weight", "masked")  # `loss` may be a score

_PREFERENCES = (
    "chosen", "rejected", "chosen_messages", "rejected_messages", "chosen_response", "rejected_response",
    "preferred_output", "non_preferred_output", "completions",
)  # fmt: skip
_VERDICTS = ("label", "kto_tag")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_weights", "weights", "mask", "train_on_turns")
_RENDERING = ("chat_template", "response_format")

# A table needs one of the first, and the others are read where it has them.
LEADING_COLUMNS = tuple(dict.fromkeys([*FIELDS, *(question for question, _ in _PAIRS), *_PREFERENCES]))
COLUMNS = (
    *LEADING_COLUMNS, *(answer for _, answer in _PAIRS), *_INPUTS, *REASONING_FIELDS, *_SYSTEMS, TOOLS, VARIABLES,
    _HISTORY, _FUNCTIONS, _DOCUMENTS, *_TEMPLATE_VARIABLES, *_ROW_SWITCHES, *_VERDICTS, *_MEDIA, *_MASKS, *_RENDERING,
    *_SHOWN, "loss",
)  # fmt: skip

# Messages, parts and calls carry metadata too. A further field is refused if a word of its name is one of these,
_MEANINGFUL_WORDS = re.compile(
    r"loss|mask(s|ed)?|weights?|train(ing|able)?|learn|ignored?|images?|videos?|audios?|attachments?|files?|tools?|"
    r"functions?|calls?|reasoning|thinking|thoughts?|recipient"
)
# unless it ends as the name of a label or a measure does.
_HARMLESS_ENDINGS = ("id", "ids", "name", "count", "tokens", "length", "time", "ms", "signature", "status", "effort")
_HEEDED = ("thinking", "reasoning_content", "tool_calls", *MARK_FIELDS)
_COPIES_OF_REASONING = ("reasoning_details", "thinking_blocks")


class UndesirableAnswerError(UserError):
    """An answer is labelled as one not to imitate."""


@dataclass(frozen=True)
class Chat:
    conversation: Conversation
    marks: list[Mark]  # one for each message


def has_conversation(names: Iterable[str]) -> bool:
    """Whether a row with these fields has a known form, even one that `read_row` refuses."""
    present = set(names)
    return not present.isdisjoint((*FIELDS, *_PREFERENCES)) or any(map(present.issuperset, _PAIRS))


def with_messages(row: ChatRow) -> tuple[ChatRow, str]:
    """Return the row with a list of messages, whichever form it has, and the field of that list."""
    if field := next((field for field in FIELDS if row.get(field)), None):
        return row, field
    pair = next((pair for pair in _PAIRS if all(row.get(key) is not None for key in pair)), None)
    if pair is None:
        _refuse_preferences(row, FIELDS[0])
        return {FIELDS[0]: []}, FIELDS[0]
    shown = (*pair, _HISTORY) if isinstance(row[pair[0]], list) else (*pair, _HISTORY, *_QUESTIONS, *_INPUTS)
    rest = {key: value for key, value in row.items() if key not in shown}
    return rest | {FIELDS[0]: [*_history(row), *_exchange(row, *pair)]}, FIELDS[0]


def parse_chat_row(row: ChatRow, field: str, names: Set[str] | None) -> Chat:
    """Read all that a row from `with_messages` says, or refuse it.

    `names` are those that the template reads. With None, nothing is refused that some template might read.
    """
    _refuse_preferences(row, field)
    _refuse_unheeded_columns(row)
    given = _all_messages(row, field)
    system = _system_prompt(row)
    tools = [tool for key in (TOOLS, _FUNCTIONS) for tool in parsed(row.get(key), list, f"'{key}'") or ()]
    conversation = conversation_of({field: given, SYSTEM: system, TOOLS: tools, VARIABLES: row.get(VARIABLES)}, field)
    assert conversation is not None
    messages = conversation["messages"]
    if system and system.strip() not in messages[0].get("content", ""):
        raise UserError("the row has one system prompt beside its messages, and another among them. Keep one")

    marks = [Mark(False)] * (len(messages) - len(given))
    for number, (message, raw) in enumerate(zip(messages[len(marks) :], given, strict=True), 1):
        marks.append(_read_message(message, raw, f"message {number}", names))
    if switch_of(row, "the row", _ROW_SWITCHES) is False or row.get("loss") is False:
        marks = [Mark(False)] * len(messages)
    conversation = _variables(row) | conversation
    _refuse_unshown_columns(row, field, conversation)
    if names is not None:
        _refuse_unread_variables(conversation, names)
    _respell_functions(conversation)
    return Chat(conversation, marks)


def _all_messages(row: ChatRow, field: str) -> list[Any]:
    """Return the row's messages, with the question or the answer that it keeps beside them if they lack one."""
    messages = parsed(row[field], list, f"'{field}'")
    if role_of(messages[0]) == ASSISTANT and row.get("prompt"):
        messages = [*map(_as_context, _as_messages(row["prompt"], "user")), *messages]
    answer = next((row[key] for key in _ANSWERS if key != field and row.get(key)), None)
    if answer and role_of(messages[-1]) != ASSISTANT:
        messages = [*messages, *_answer(row, answer)]
    return messages


def _exchange(row: ChatRow, question_key: str, answer_key: str) -> list[Message]:
    """Turn Alpaca's or TRL's pair into messages. As in TRL, an answer within the prompt is only context."""
    question, answer = row[question_key], row[answer_key]
    asked: list[Message]
    if isinstance(question, list):
        asked = [_as_context(message) for message in question]
        if any(_has_value(row.get(key)) for key in _INPUTS if key != question_key):
            raise UserError(f"'{question_key}' is a list of messages, and the row has further input. Put that in one")
    else:
        asked = [{"role": "user", "content": _question(row, question_key, answer_key)}]
    if isinstance(answer, list | dict):
        return [*asked, *_answer(row, answer)]
    text = _plain(answer, answer_key)
    return [*asked, *_answer(row, text)] if text.strip() else asked


def _question(row: ChatRow, question_key: str, answer_key: str) -> str:
    """Join all that a row asks, with each column on a line of its own and without those that repeat another."""
    own = _plain(row[question_key], question_key)
    given = {key: row[key] for key in (*_QUESTIONS, *_INPUTS) if row.get(key) not in (None, "", [])}
    if isinstance(given.get("prompt"), list) and any(own in text for text in _texts_in(given["prompt"])):
        del given["prompt"]  # the same question as messages, for reinforcement learning
    texts = {key: _plain(value, key) for key, value in given.items()}
    for key in [key for key in _QUESTIONS if key in texts and key != question_key]:
        other = texts[key].strip()
        if other in own:
            del texts[key]
        elif own and own.strip() in other:
            # Alpaca's `prompt` is the row in a template of its own, which may end with the answer.
            is_rendered = question_key == "instruction" or other.endswith(str(row[answer_key]).strip())
            texts.pop(key if is_rendered else question_key, None)
    return "\n".join(texts.values())


def _answer(row: ChatRow, answer: Any) -> list[Any]:
    """Return the messages of an answer that stands in a column, with the reasoning that stands beside it."""
    messages = _as_messages(answer, ASSISTANT)
    if len(messages) != 1 or role_of(messages[0]) != ASSISTANT or any(map(messages[0].get, REASONING_FIELDS)):
        return messages
    content = "\n".join(_texts_in(messages[0].get("content")))
    is_inline = "</think>" in content
    thoughts = {key: text for key, text in _reasoning(row).items() if not (is_inline and text.strip() in content)}
    return [messages[0] | thoughts]


def _reasoning(row: ChatRow) -> dict[str, str]:
    """Return the row's columns of reasoning, without those that only name a mode."""
    texts = {key: row[key] for key in REASONING_FIELDS if isinstance(row.get(key), str)}
    return {key: text for key, text in texts.items() if text.strip().lower() not in ("", *_REASONING_MODES)}


def _plain(value: Any, key: str) -> str:
    """Return a column's text. The answer to a sum may be stored as a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"'{key}' is not text")
    return str(value)


def _as_messages(value: Any, role: str) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value if isinstance(value, dict) else {"role": role, "content": value}]


def _as_context(message: Any) -> Any:
    if role_of(message) == ASSISTANT and all(message.get(key) is None for key in MARK_FIELDS):
        return message | {"weight": 0}
    return message


def _history(row: ChatRow) -> list[Message]:
    """Turn Alpaca's earlier pairs into messages. As in LLaMA-Factory, their answers are learnt."""
    messages = []
    for earlier in parsed(row.get(_HISTORY), list, f"'{_HISTORY}'") or ():
        if isinstance(earlier, dict):
            messages.append(earlier)
        elif isinstance(earlier, list) and len(earlier) == 2:
            messages += [{"role": "user", "content": earlier[0]}, {"role": ASSISTANT, "content": earlier[1]}]
        else:
            raise UserError(f"'{_HISTORY}' is not a list of pairs, each of a question and its answer")
    return messages


def _system_prompt(row: ChatRow) -> str | None:
    prompts = {text for key in _SYSTEMS if (text := text_of(row.get(key), f"'{key}'")) and text.strip()}
    if len(prompts) > 1:
        raise UserError(f"'{_SYSTEMS[0]}' and '{_SYSTEMS[1]}' differ. Keep one")
    return prompts.pop() if prompts else None


def _variables(row: ChatRow) -> dict[str, Any]:
    """Return the template's variables that stand beside the messages."""
    variables = {key: row[key] for key in _TEMPLATE_VARIABLES if row.get(key) is not None}
    documents = row.get(_DOCUMENTS)
    if isinstance(documents, list) and any(isinstance(each, dict) and "text" in each for each in documents):
        variables[_DOCUMENTS] = documents
    return variables


def _refuse_preferences(row: ChatRow, field: str) -> None:
    """Refuse a row that compares answers, unless its messages are one of them, as UltraFeedback's are."""
    key = next((key for key in _PREFERENCES if row.get(key) and isinstance(row[key], str | list | dict)), None)
    is_chosen = field in _PREFERENCES or (row.get(field) and row[field] == row.get("chosen"))
    if key and not is_chosen:
        raise UserError(
            f"'{key}' makes it a row of preferences, and only supervised fine-tuning is offered. Put the answer to "
            "learn in the messages, and name the other answers' fields in ignore_fields"
        )


def _refuse_verdicts(fields: dict[str, Any], which: str) -> None:
    for key in _VERDICTS:
        if (verdict := str(fields.get(key)).lower()) in ("false", "0", "0.0"):
            raise UndesirableAnswerError(
                f"{key}={verdict} marks {which} as undesirable, as KTO does, and here it would be learnt. Remove it or "
                "give it weight: 0 instead, or name the field in ignore_fields if it means something else"
            )


def _refuse_unshown_columns(row: ChatRow, field: str, conversation: Conversation) -> None:
    """Refuse a column that the answer may rest on, unless the conversation has its text too."""
    columns = {key: row.get(key) for key in (*_SHOWN, _DOCUMENTS) if key != field and key not in conversation}
    columns |= {key: row[key] for key in REASONING_FIELDS if key in _reasoning(row) or isinstance(row.get(key), list)}
    if not any(map(_has_value, columns.values())):
        return
    shown = " ".join(" ".join(_texts_in(conversation)).split())
    for key, value in columns.items():
        if _has_value(value) and any(" ".join(text.split()) not in shown for text in _texts_in(value)):
            raise UserError(
                f"the row has '{key}', whose text is in none of its messages, so the model would not be shown it. Put "
                "it in a message, or name it in ignore_fields if the answers do without"
            )


def _texts_in(value: Any) -> list[str]:
    """List the texts in a value of any depth. A number counts only as an item of a list, as a choice may be one."""
    if isinstance(value, dict):
        return [text for each in value.values() for text in _texts_in(each)]
    if isinstance(value, list):
        return [text for each in value for text in ([str(each)] if isinstance(each, int | float) else _texts_in(each))]
    return [value] if isinstance(value, str) else []


def _refuse_unheeded_columns(row: ChatRow) -> None:
    _refuse_verdicts(row, "its answer")
    if media := next((key for key in _MEDIA if _has_value(row.get(key))), None):
        raise UserError(
            f"the row has '{media}', and the model reads only text. If its answers do without, name it in ignore_fields"
        )
    for key in _MASKS:
        if isinstance(mask := row.get(key), list) and _is_mask(key, mask):
            raise UserError(f"'{key}' beside the messages cannot be heeded. Put weight: 0 on each message not to learn")
    if row.get("mask") not in (None, "", []) and str(row["mask"]).lower() not in ("user", "human"):  # NeMo's role
        raise UserError("'mask' beside the messages cannot be heeded. Put weight: 0 on each message not to learn")
    for key in _RENDERING:
        if isinstance(value := row.get(key), str | dict) and re.search(r"\{%|\{\{|json_schema", str(value)):
            raise UserError(f"'{key}' would change what the model is shown. Put that in a message, and drop it")
    if _has_value(row.get(_HISTORY)):
        raise UserError(f"the row has '{_HISTORY}' beside its messages. Put the earlier turns among them, or drop it")


def _is_mask(key: str, values: list[Any]) -> bool:
    """Tell a mask from `labels` that are topics or classes."""
    return bool(values) and (key != "labels" or -100 in values or all(isinstance(each, bool) for each in values))


def _has_value(value: Any) -> bool:
    return isinstance(value, str | list | dict | bytes) and value not in ("", "[]", [], {}, b"")


def _read_message(message: Message, raw: Message, which: str, names: Set[str] | None) -> Mark:
    """Heed what the spelling of a message leaves in its further fields, and return its mark."""
    content = raw.get("content") or raw.get("value")
    is_call = (raw.get("role") or raw.get("from")) in CALLING_ROLES
    parts = parts_of(content, f"the content of {which}") if isinstance(content, list) and not is_call else []
    if refusal := text_of(message.get("refusal"), f"'refusal' of {which}"):
        if message.get("content") not in (None, "", refusal):
            raise UserError(f"{which} has both content and a refusal. Keep one")
        message["content"] = refusal
    if "content" not in message and "tool_calls" not in message:
        raise UserError(f"{which} has no content")
    heeded = (*_HEEDED, *_COPIES_OF_REASONING) if message.get("thinking") else _HEEDED
    _refuse_unheeded_fields(message, heeded, which, names)
    for part in parts:
        _refuse_unheeded_fields(part.fields, (*SWITCHES, "masked"), f"a part of {which}", set())
    for call in message.get("tool_calls", ()):
        _refuse_unheeded_fields(call | call["function"], ("function",), f"a call of {which}", names)
    mark = mark_of(message, parts, which)
    if mark.is_learnt:
        _refuse_verdicts(message, which)
    return mark


def _refuse_unheeded_fields(fields: dict[str, Any], heeded: Iterable[str], which: str, names: Set[str] | None) -> None:
    if names is None:
        return
    for key in sorted(fields.keys() - heeded):
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+", key)]
        if not any(map(_MEANINGFUL_WORDS.fullmatch, words)) or words[-1] in _HARMLESS_ENDINGS:
            continue
        is_empty = fields[key] in (None, "", [], {}) or (key, fields[key]) == ("recipient", "all")
        if not is_empty and key not in names:
            raise UserError(
                f"{which} has the field {key[:40]!r}, which may change what is shown or learnt, and is not understood. "
                "Spell it as docs/conversations.md does, or name it in ignore_fields if it is metadata"
            )


def _refuse_unread_variables(conversation: Conversation, names: Set[str]) -> None:
    """Refuse the variables that a row has for another template to show. A switch has nothing to lose."""
    for key, value in conversation.items():
        if key not in ("messages", TOOLS) and _has_value(value) and key not in names:
            raise UserError(
                f"the row has {key[:40]!r}, which the chat template never reads. Name a template that does in "
                "tokenizer.chat_template, put it in a message, or name it in ignore_fields"
            )


def _respell_functions(conversation: Conversation) -> None:
    """Put each call's id and arguments, and each tool's schema, where templates look for them."""
    for call in (call for message in conversation["messages"] for call in message.get("tool_calls", ())):
        function = call["function"]
        if "id" in function:  # it was given without a wrapping
            call.setdefault("id", function["id"])
        if other := next((key for key in ("args", "input") if key in function), None):
            function.setdefault("arguments", function[other])
    for number, tool in enumerate(conversation.get(TOOLS) or (), 1):
        function = tool.get("function", tool) if isinstance(tool, dict) else {}
        if schema := function.get("parameters") or function.get("input_schema"):
            function["parameters"] = parsed(schema, dict | list, f"'parameters' of tool {number}")
