"""Parses one row of a fine-tuning data set, and refuses it if any of its meaning would be lost.

The formats are those of OpenAI, TRL, axolotl, LLaMA-Factory and ms-swift. Every field that one of them gives a meaning
is either supported or refused, because ignoring it would silently train on something other than what the file's
maker meant. A column that none of them knows, such as `id` or `source`, is metadata.

Reading takes two steps. `to_messages_row` turns a question and an answer in columns of their own into a list of
messages. `parse_chat_row` then normalizes the messages, reads their *loss marks* (which say what is trained on;
see marks.py), and runs the checks.
"""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Any

from gptoss_train.data.chat.marks import (
    FLAG_FIELDS,
    MARK_FIELDS,
    MASKED_FLAG,
    TRAIN_FLAGS,
    LossMark,
    read_loss_mark,
    read_train_flag,
)
from gptoss_train.data.chat.messages import (
    ASSISTANT,
    MESSAGES_FIELDS,
    REASONING_FIELDS,
    SYSTEM_FIELD,
    TEMPLATE_KWARGS_FIELD,
    TOOL_CALL_ROLES,
    TOOLS_FIELD,
    Conversation,
    Message,
    join_text_parts,
    normalize_conversation,
    normalized_role,
    parse_content_parts,
    parse_json_field,
)
from gptoss_train.errors import UserError

ChatRow = dict[str, Any]

# A row without a list of messages has a question and an answer. The first of these pairs that it has counts.
_QUESTION_ANSWER_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    ("question", "response"),
    ("question", "answer"),
    ("input", "output"),
)
# If a row has several of these columns, the user's message joins them in this order.
_QUESTION_COLUMNS = ("instruction", "prompt", "query", "question")
# These columns follow the question in that message, each on a line of its own.
_INPUT_COLUMNS = ("input", "context")
# If a row's messages end without an answer, the first of these columns supplies it.
_ANSWER_COLUMNS = ("completion", "response", "output")
_SYSTEM_COLUMNS = (SYSTEM_FIELD, "system_prompt")
_HISTORY_COLUMN = "history"
_FUNCTIONS_COLUMN = "functions"
_DOCUMENTS_COLUMN = "documents"
_TEMPLATE_VARIABLE_COLUMNS = (
    "reasoning_effort",
    "enable_thinking",
    "model_identity",
    "builtin_tools",
)
# Flags that say whether the whole row is trained on. `loss` is not among them, since as a column it may be a score.
_ROW_FLAG_COLUMNS = (
    *(key for key in TRAIN_FLAGS if key != "loss"),
    "sample_weight",
    MASKED_FLAG,
)
# A column of reasoning with one of these values only names a mode, as Nemotron's "on" does.
_REASONING_MODES = (
    "on",
    "off",
    "true",
    "false",
    "yes",
    "no",
    "none",
    "low",
    "medium",
    "high",
)

# These columns are refused unless their text is also in the messages, as there is no standard place to insert it.
_CONTEXT_COLUMNS = (
    "instruction",
    "context",
    "contexts",
    "passage",
    "passages",
    "choices",
    "options",
)
# The next five groups are refused whenever their value would change the input or the loss.
_PREFERENCE_COLUMNS = (
    "chosen",
    "rejected",
    "chosen_messages",
    "rejected_messages",
    "chosen_response",
    "rejected_response",
    "preferred_output",
    "non_preferred_output",
    "completions",
)
_KTO_LABEL_FIELDS = ("label", "kto_tag")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
_MASK_COLUMNS = (
    "labels",
    "completion_mask",
    "assistant_masks",
    "loss_weights",
    "weights",
    "mask",
    "train_on_turns",
)
_RENDERING_COLUMNS = ("chat_template", "response_format")

# A table of conversations must have one of these.
PRIMARY_COLUMNS = tuple(
    dict.fromkeys(
        [
            *MESSAGES_FIELDS,
            *(question for question, _ in _QUESTION_ANSWER_PAIRS),
            *_PREFERENCE_COLUMNS,
        ]
    )
)
# Every column that has a meaning. No other is read.
KNOWN_COLUMNS = (
    *PRIMARY_COLUMNS,
    *(answer for _, answer in _QUESTION_ANSWER_PAIRS),
    *_INPUT_COLUMNS,
    *REASONING_FIELDS,
    *_SYSTEM_COLUMNS,
    TOOLS_FIELD,
    TEMPLATE_KWARGS_FIELD,
    _HISTORY_COLUMN,
    _FUNCTIONS_COLUMN,
    _DOCUMENTS_COLUMN,
    *_TEMPLATE_VARIABLE_COLUMNS,
    *_ROW_FLAG_COLUMNS,
    *_KTO_LABEL_FIELDS,
    *_MEDIA_COLUMNS,
    *_MASK_COLUMNS,
    *_RENDERING_COLUMNS,
    *_CONTEXT_COLUMNS,
    "loss",
)

# An unknown field of a message, a part or a call is refused if its name has one of these words. Any other is metadata.
_SUSPICIOUS_WORD = re.compile(
    r"loss|mask(s|ed)?|weights?|train(ing|able)?|learn|ignored?|images?|videos?|audios?|attachments?|files?|tools?|"
    r"functions?|calls?|reasoning|thinking|thoughts?|recipient"
)
# A field whose name ends in one of these words is always metadata, such as `tool_call_id` or `reasoning_tokens`.
_METADATA_SUFFIXES = (
    "id",
    "ids",
    "name",
    "count",
    "tokens",
    "length",
    "time",
    "ms",
    "signature",
    "status",
    "effort",
)
_SUPPORTED_MESSAGE_FIELDS = (
    "thinking",
    "reasoning_content",
    "tool_calls",
    *MARK_FIELDS,
)
# Some APIs repeat a message's reasoning in these.
_REASONING_COPY_FIELDS = ("reasoning_details", "thinking_blocks")


class UndesirableAnswerError(UserError):
    """An answer is labelled as one not to imitate, as in data for KTO."""


@dataclass(frozen=True)
class Chat:
    """A normalized conversation, with a loss mark for each of its messages."""

    conversation: Conversation
    marks: list[LossMark]


def has_conversation(column_names: Iterable[str]) -> bool:
    """Return whether a row with these columns has a known format, even one that `parse_chat_row` refuses."""
    columns = set(column_names)
    if not columns.isdisjoint((*MESSAGES_FIELDS, *_PREFERENCE_COLUMNS)):
        return True
    return any(columns.issuperset(pair) for pair in _QUESTION_ANSWER_PAIRS)


def to_messages_row(row: ChatRow) -> tuple[ChatRow, str]:
    """Return the row with a list of messages, whichever format it has, and the name of that list's field.

    For example, Alpaca's row {"instruction": "Add these.", "input": "2, 2", "output": "4"} gets a user's message with
    the first two on a line each, and an assistant's with the third. A row of no known format gets no messages.
    """
    for field in MESSAGES_FIELDS:
        if row.get(field):
            return row, field

    field = MESSAGES_FIELDS[0]
    for question_key, answer_key in _QUESTION_ANSWER_PAIRS:
        if row.get(question_key) is None or row.get(answer_key) is None:
            continue
        consumed = {question_key, answer_key, _HISTORY_COLUMN}
        if not isinstance(row[question_key], list):
            consumed.update(_QUESTION_COLUMNS, _INPUT_COLUMNS)
        converted = {key: value for key, value in row.items() if key not in consumed}
        converted[field] = _history_messages(row)
        converted[field] += _pair_messages(row, question_key, answer_key)
        return converted, field

    _check_not_preference_row(row, field)
    return {field: []}, field


def parse_chat_row(row: ChatRow, field: str, template_names: Set[str] | None) -> Chat:
    """Turn a row from `to_messages_row` into a conversation with loss marks, or refuse it.

    Args:
        field: The field that holds the messages.
        template_names: The variables and fields that the chat template reads. None means that the template is not
            known yet, and skips the checks that depend on it.
    """
    _check_not_preference_row(row, field)
    _check_no_unsupported_columns(row)
    raw_messages = _complete_messages(row, field)
    conversation = _build_conversation(row, field, raw_messages)
    marks = _read_loss_marks(row, conversation["messages"], raw_messages, template_names)

    conversation = _template_variables(row) | conversation
    _check_context_is_shown(row, field, conversation)
    if template_names is not None:
        _check_variables_are_read(conversation, template_names)
    _normalize_function_fields(conversation)
    return Chat(conversation, marks)


# Questions and answers in columns of their own.


def _history_messages(row: ChatRow) -> list[Message]:
    """Turn Alpaca's earlier pairs into messages. As in LLaMA-Factory, their answers are trained on."""
    messages = []
    for item in parse_json_field(row.get(_HISTORY_COLUMN), list, f"'{_HISTORY_COLUMN}'") or ():
        if isinstance(item, dict):
            messages.append(item)
        elif isinstance(item, list) and len(item) == 2:
            question, answer = item
            messages.append({"role": "user", "content": question})
            messages.append({"role": ASSISTANT, "content": answer})
        else:
            raise UserError(f"'{_HISTORY_COLUMN}' is not a list of pairs, each of a question and its answer")
    return messages


def _pair_messages(row: ChatRow, question_key: str, answer_key: str) -> list[Message]:
    """Turn Alpaca's or TRL's pair into messages. As in TRL, an answer within the prompt takes no loss."""
    question = row[question_key]
    prompt: list[Message]
    if isinstance(question, list):
        prompt = [_without_loss(message) for message in question]
        if any(_has_content(row.get(key)) for key in _INPUT_COLUMNS if key != question_key):
            raise UserError(f"'{question_key}' is a list of messages, and the row has further input. Put that in one")
    else:
        prompt = [{"role": "user", "content": _join_question(row, question_key, answer_key)}]

    answer = row[answer_key]
    if not isinstance(answer, list | dict):
        answer = _column_text(answer, answer_key)
        if not answer.strip():
            return prompt
    return [*prompt, *_answer_messages(row, answer)]


def _join_question(row: ChatRow, question_key: str, answer_key: str) -> str:
    """Build the user's message from the question and input columns, one to a line, without any that repeats another."""
    question = _column_text(row[question_key], question_key)
    columns = {}
    for key in (*_QUESTION_COLUMNS, *_INPUT_COLUMNS):
        if row.get(key) not in (None, "", []):
            columns[key] = row[key]
    prompt = columns.get("prompt")
    if isinstance(prompt, list) and any(question in text for text in _collect_texts(prompt)):
        del columns["prompt"]  # It is the same question as messages, for reinforcement learning.
    texts = {key: _column_text(value, key) for key, value in columns.items()}

    for key in _QUESTION_COLUMNS:
        if key == question_key or key not in texts:
            continue
        other = texts[key].strip()
        if other in question:
            del texts[key]
        elif question and question.strip() in other:
            # Alpaca's `prompt` is the row in Alpaca's own template, which may end with the answer. Any other column
            # that contains the question is the fuller one.
            is_rendered = question_key == "instruction" or other.endswith(str(row[answer_key]).strip())
            texts.pop(key if is_rendered else question_key, None)
    return "\n".join(texts.values())


def _answer_messages(row: ChatRow, answer: Any) -> list[Any]:
    """Turn an answer that stands in a column into messages, with the reasoning that stands beside it."""
    messages = _as_messages(answer, ASSISTANT)
    if len(messages) != 1 or normalized_role(messages[0]) != ASSISTANT:
        return messages
    message = messages[0]
    if any(message.get(key) for key in REASONING_FIELDS):
        return messages

    reasoning = _reasoning_columns(row)
    content = "\n".join(_collect_texts(message.get("content")))
    if "</think>" in content:  # The answer may have the same reasoning inline.
        reasoning = {key: text for key, text in reasoning.items() if text.strip() not in content}
    return [message | reasoning]


def _reasoning_columns(row: ChatRow) -> dict[str, str]:
    """Return the row's columns of reasoning, without those that are blank or only name a mode."""
    columns = {}
    for key in REASONING_FIELDS:
        text = row.get(key)
        if isinstance(text, str) and text.strip().lower() not in ("", *_REASONING_MODES):
            columns[key] = text
    return columns


def _column_text(value: Any, key: str) -> str:
    """Return a column's text. A number is allowed too, as in the answer to a maths question."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"'{key}' is not text")
    return str(value)


def _as_messages(value: Any, role: str) -> list[Any]:
    """Turn a text, a message or a list of messages into a list of messages. A text is given the role."""
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value]
    return [{"role": role, "content": value}]


def _without_loss(message: Any) -> Any:
    """Give an assistant's message the weight 0, unless it has a loss mark of its own."""
    if normalized_role(message) == ASSISTANT and all(message.get(key) is None for key in MARK_FIELDS):
        return message | {"weight": 0}
    return message


# The steps of `parse_chat_row`.


def _complete_messages(row: ChatRow, field: str) -> list[Any]:
    """Return the row's messages, with the question or the answer that it keeps in a column if they lack one."""
    messages = parse_json_field(row[field], list, f"'{field}'")
    if normalized_role(messages[0]) == ASSISTANT and row.get("prompt"):
        prompt = [_without_loss(message) for message in _as_messages(row["prompt"], "user")]
        messages = [*prompt, *messages]
    answer = next((row[key] for key in _ANSWER_COLUMNS if key != field and row.get(key)), None)
    if answer and normalized_role(messages[-1]) != ASSISTANT:
        messages = [*messages, *_answer_messages(row, answer)]
    return messages


def _build_conversation(
    row: ChatRow,
    field: str,
    raw_messages: list[Any],
) -> Conversation:
    """Normalize the messages together with the system prompt and the tools, each of which has two possible columns."""
    system_prompt = _system_prompt(row)
    tools: list[Any] = []
    for key in (TOOLS_FIELD, _FUNCTIONS_COLUMN):
        tools += parse_json_field(row.get(key), list, f"'{key}'") or ()
    merged_row = {
        field: raw_messages,
        SYSTEM_FIELD: system_prompt,
        TOOLS_FIELD: tools,
        TEMPLATE_KWARGS_FIELD: row.get(TEMPLATE_KWARGS_FIELD),
    }
    conversation = normalize_conversation(merged_row, field)
    assert conversation is not None
    if system_prompt and system_prompt.strip() not in conversation["messages"][0].get("content", ""):
        raise UserError("the row has one system prompt beside its messages, and another among them. Keep one")
    return conversation


def _system_prompt(row: ChatRow) -> str | None:
    """Return the system prompt that stands in either of its columns, and refuse two that differ."""
    texts = [join_text_parts(row.get(key), f"'{key}'") for key in _SYSTEM_COLUMNS]
    prompts = {text for text in texts if text and text.strip()}
    if len(prompts) > 1:
        raise UserError(f"'{_SYSTEM_COLUMNS[0]}' and '{_SYSTEM_COLUMNS[1]}' differ. Keep one")
    return prompts.pop() if prompts else None


def _read_loss_marks(
    row: ChatRow,
    messages: list[Message],
    raw_messages: list[Any],
    template_names: Set[str] | None,
) -> list[LossMark]:
    """Check each message, and return their loss marks. A flag on the whole row can switch them all off."""
    # A system prompt from a column has no raw message.
    inserted = len(messages) - len(raw_messages)
    marks = [LossMark(is_trained=False)] * inserted
    for number, (message, raw) in enumerate(zip(messages[inserted:], raw_messages, strict=True), start=1):
        marks.append(_check_message_and_read_mark(message, raw, f"message {number}", template_names))
    if read_train_flag(row, "the row", _ROW_FLAG_COLUMNS) is False or row.get("loss") is False:
        return [LossMark(is_trained=False)] * len(messages)
    return marks


def _check_message_and_read_mark(
    message: Message,
    raw: Message,
    label: str,
    template_names: Set[str] | None,
) -> LossMark:
    """Check the fields that normalizing left on a message, and return its loss mark.

    OpenAI's field `refusal`, in which an assistant declines to answer, becomes the message's content.

    Args:
        message: The normalized message, which is changed in place.
        raw: The same message as the file has it, whose content still has its parts.
    """
    raw_content = raw.get("content") or raw.get("value")
    is_tool_call = (raw.get("role") or raw.get("from")) in TOOL_CALL_ROLES
    parts = []
    if isinstance(raw_content, list) and not is_tool_call:
        parts = parse_content_parts(raw_content, f"the content of {label}")

    refusal = join_text_parts(message.get("refusal"), f"'refusal' of {label}")
    if refusal:
        if message.get("content") not in (None, "", refusal):
            raise UserError(f"{label} has both content and a refusal. Keep one")
        message["content"] = refusal
    if "content" not in message and "tool_calls" not in message:
        raise UserError(f"{label} has no content")

    if template_names is not None:
        supported = list(_SUPPORTED_MESSAGE_FIELDS)
        if message.get("thinking"):
            supported += _REASONING_COPY_FIELDS
        _check_no_unknown_fields(message, supported, template_names, label)
        for part in parts:
            # The template sees only the joined text of the parts, and none of their fields.
            _check_no_unknown_fields(
                fields=part.other_fields,
                supported=FLAG_FIELDS,
                template_names=set(),
                label=f"a part of {label}",
            )
        for call in message.get("tool_calls", ()):
            _check_no_unknown_fields(
                fields=call | call["function"],
                supported=["function"],
                template_names=template_names,
                label=f"a call of {label}",
            )

    mark = read_loss_mark(message, parts, label)
    if mark.is_trained:
        _check_not_undesirable(message, label)
    return mark


def _template_variables(row: ChatRow) -> dict[str, Any]:
    """Return the template's variables that stand in columns of their own."""
    variables = {key: row[key] for key in _TEMPLATE_VARIABLE_COLUMNS if row.get(key) is not None}
    documents = row.get(_DOCUMENTS_COLUMN)
    if isinstance(documents, list) and any(isinstance(item, dict) and "text" in item for item in documents):
        variables[_DOCUMENTS_COLUMN] = documents
    return variables


def _normalize_function_fields(conversation: Conversation) -> None:
    """Put each call's id and arguments, and each tool's schema, where templates look for them. Works in place."""
    for message in conversation["messages"]:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if "id" in function:  # The call was given without a wrapper.
                call.setdefault("id", function["id"])
            for alias in ("args", "input"):
                if alias in function:
                    function.setdefault("arguments", function[alias])

    for number, tool in enumerate(conversation.get(TOOLS_FIELD) or (), start=1):
        function = tool.get("function", tool) if isinstance(tool, dict) else {}
        schema = function.get("parameters") or function.get("input_schema")
        if schema:
            function["parameters"] = parse_json_field(
                value=schema,
                expected_type=dict | list,
                label=f"'parameters' of tool {number}",
            )


# The checks.


def _check_not_preference_row(row: ChatRow, field: str) -> None:
    """Refuse a row that compares answers, unless its messages are one of the answers, as in UltraFeedback."""
    if field in _PREFERENCE_COLUMNS or (row.get(field) and row[field] == row.get("chosen")):
        return
    for key in _PREFERENCE_COLUMNS:
        if row.get(key) and isinstance(row[key], str | list | dict):
            raise UserError(
                f"'{key}' makes it a row of preferences, and only supervised fine-tuning is offered. Put the answer to "
                "learn in the messages, and name the other answers' fields in ignore_fields"
            )


def _check_not_undesirable(fields: dict[str, Any], label: str) -> None:
    """Refuse a row or a message that has a negative label for KTO."""
    for key in _KTO_LABEL_FIELDS:
        value = str(fields.get(key)).lower()
        if value in ("false", "0", "0.0"):
            raise UndesirableAnswerError(
                f"{key}={value} marks {label} as undesirable, as KTO does, and here it would be learnt. Remove it or "
                "give it weight: 0 instead, or name the field in ignore_fields if it means something else"
            )


def _check_no_unsupported_columns(row: ChatRow) -> None:
    """Refuse the columns that would change the input or the loss in a way that is not supported."""
    _check_not_undesirable(row, "its answer")
    for key in _MEDIA_COLUMNS:
        if _has_content(row.get(key)):
            raise UserError(
                f"the row has '{key}', and the model reads only text. If its answers do without, name it in "
                "ignore_fields"
            )

    mask_keys = [key for key in _MASK_COLUMNS if _is_mask_list(key, row.get(key))]
    # In NeMo's format `mask` names a role, and masking the user is what happens anyway.
    if row.get("mask") not in (None, "", []) and str(row["mask"]).lower() not in ("user", "human"):
        mask_keys.append("mask")
    if mask_keys:
        raise UserError(
            f"'{mask_keys[0]}' beside the messages is not supported. Put weight: 0 on each message not to learn"
        )

    for key in _RENDERING_COLUMNS:
        value = row.get(key)
        if isinstance(value, str | dict) and re.search(r"\{%|\{\{|json_schema", str(value)):
            raise UserError(f"'{key}' would change what the model is shown. Put that in a message, and drop it")
    if _has_content(row.get(_HISTORY_COLUMN)):
        raise UserError(
            f"the row has '{_HISTORY_COLUMN}' beside its messages. Put the earlier turns among them, or drop it"
        )


def _is_mask_list(key: str, value: Any) -> bool:
    """Return whether a column is a list that masks tokens or turns. `labels` may just list topics or classes."""
    if not isinstance(value, list) or not value:
        return False
    if key != "labels":
        return True
    return -100 in value or all(isinstance(item, bool) for item in value)


def _check_context_is_shown(
    row: ChatRow,
    field: str,
    conversation: Conversation,
) -> None:
    """Refuse a column of context or reasoning whose text is not in the conversation, as the model would not see it."""
    keys = []
    for key in (*_CONTEXT_COLUMNS, _DOCUMENTS_COLUMN):
        if key != field and key not in conversation:
            keys.append(key)
    reasoning = _reasoning_columns(row)
    for key in REASONING_FIELDS:
        if key in reasoning or isinstance(row.get(key), list):
            keys.append(key)
    keys = [key for key in keys if _has_content(row.get(key))]
    if not keys:
        return

    shown = _collapse_whitespace(" ".join(_collect_texts(conversation)))
    for key in keys:
        if any(_collapse_whitespace(text) not in shown for text in _collect_texts(row[key])):
            raise UserError(
                f"the row has '{key}', whose text is in none of its messages, so the model would not be shown it. Put "
                "it in a message, or name it in ignore_fields if the answers do without"
            )


def _check_no_unknown_fields(
    fields: dict[str, Any],
    supported: Iterable[str],
    template_names: Set[str],
    label: str,
) -> None:
    """Refuse a field that neither we nor the template read, if its name suggests that it matters."""
    for key in sorted(fields.keys() - supported):
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+", key)]
        if not any(_SUSPICIOUS_WORD.fullmatch(word) for word in words):
            continue
        if words[-1] in _METADATA_SUFFIXES:
            continue
        value = fields[key]
        is_empty = value in (None, "", [], {}) or (key == "recipient" and value == "all")
        if is_empty or key in template_names:
            continue
        raise UserError(
            f"{label} has the field {key[:40]!r}, which may change what is shown or learnt, and is not understood. "
            "Spell it as docs/reference/chat-format.md does, or name it in ignore_fields if it is metadata"
        )


def _check_variables_are_read(
    conversation: Conversation,
    template_names: Set[str],
) -> None:
    """Refuse a template variable with text that this template never reads. An unread number or flag is harmless."""
    for key, value in conversation.items():
        if key not in ("messages", TOOLS_FIELD) and _has_content(value) and key not in template_names:
            raise UserError(
                f"the row has {key[:40]!r}, which the chat template never reads. Name a template that does in "
                "tokenizer.chat_template, put it in a message, or name it in ignore_fields"
            )


def _has_content(value: Any) -> bool:
    """Return whether a value is a text or a container, and is not empty."""
    if not isinstance(value, str | list | dict | bytes):
        return False
    return value not in ("", "[]", [], {}, b"")


def _collect_texts(value: Any) -> list[str]:
    """Return the texts in a value of any depth. A number counts only as an item of a list, as a choice may be one."""
    if isinstance(value, str):
        return [value]
    texts = []
    if isinstance(value, dict):
        for item in value.values():
            texts += _collect_texts(item)
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, int | float):
                texts.append(str(item))
            else:
                texts += _collect_texts(item)
    return texts


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
