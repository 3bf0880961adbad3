"""Reads the conversations in a JSON file or a table.

Data preparation handles every document as bytes, whose hash orders it and decides whether it is held out. A
conversation is therefore passed on as the JSON of its normalized form (see chat/messages.py), which is the same
whatever format its file has.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.chat.messages import (
    MESSAGES_FIELDS,
    TEMPLATE_KWARGS_FIELD,
    Message,
    normalize_conversation,
    parse_json_field,
)
from gptoss_train.data.chat.row_schema import (
    KNOWN_COLUMNS,
    PRIMARY_COLUMNS,
    Chat,
    ChatRow,
    has_conversation,
    parse_chat_row,
    to_messages_row,
)
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS, read_table_batches
from gptoss_train.data.sources.input_file import InputFile
from gptoss_train.data.sources.input_types import ChatInput
from gptoss_train.data.sources.text_reader import JSON_FORMATS, TextReader
from gptoss_train.data.store.shards import MAX_ANSWER_HASHES
from gptoss_train.errors import UserError, as_user_error


class ConversationJson(bytes):
    """The JSON that identifies a conversation, with the row that it came from. It is empty if the row has no messages.

    Attributes:
        row: The row, with its messages as a list.
        field: The field of the row that holds that list.
        where: The row's place in its file, for errors.
        is_first_reader: Whether its source has reader_version 1.
    """

    row: ChatRow
    field: str
    where: str
    is_first_reader: bool

    @cached_property
    def answer_hashes(self) -> list[int]:
        """The hashes of its first few answers, by which a copy of the conversation is recognized."""
        if not self or self.is_first_reader:
            return []
        with as_user_error(f"{self.where}: "):
            return _hash_answers(parse_chat_row(self.row, self.field, template_names=None))


class ConversationReader(TextReader):
    """Reads the files of a chat source, and yields a `ConversationJson` for each row."""

    text_formats = JSON_FORMATS
    input_type = ChatInput

    @property
    def _detects_format(self) -> bool:
        """Whether rows may have any known format. Otherwise `text_field` names the one field with the messages."""
        return self.config.text_field in (SourceConfig.text_field, MESSAGES_FIELDS[0])

    @property
    def _messages_field(self) -> str:
        """The field that holds the messages: the one that `text_field` names, or by default `messages`."""
        return MESSAGES_FIELDS[0] if self._detects_format else self.config.text_field

    @cached_property
    def _columns(self) -> set[str]:
        """The columns that are read."""
        return {self._messages_field, *KNOWN_COLUMNS}.difference(self.config.ignore_fields)

    @property
    def cache_tag(self) -> str:
        """The part of a cache key that says how rows are read. Reader versions must not share cached tokens."""
        tag = f"conversations in {self._messages_field}"
        if self.config.is_first_reader:
            return tag
        return f"{tag}, version {self.config.reader_version}, without {sorted(self.config.ignore_fields)}"

    def read(self, file: InputFile) -> Iterator[bytes]:
        """Yield the conversations of a JSON, Parquet or Arrow file."""
        if self.format(file.name) not in TABLE_FORMATS:
            rows = self.read_json_objects(file, example_field=self._messages_field)
            return (self._to_conversation(row, where) for row, where in rows)

        primary_columns = PRIMARY_COLUMNS if self._detects_format else (self._messages_field,)
        batches = read_table_batches(
            file,
            one_of=primary_columns,
            optional=sorted(self._columns.difference(primary_columns)),
            max_value_bytes=self.max_document_bytes,
            errors=self,
        )
        return self.read_batches(file.name, batches)

    def read_batches(self, label: str, batches: Iterable[Any]) -> Iterator[bytes]:
        """Yield the conversations in Arrow's tables or record batches. `label` names their file or shard."""
        row_number = 0
        for batch in batches:
            self._check_has_conversation(batch.schema.names, label)
            columns = [name for name in batch.schema.names if name in self._columns]
            for row in batch.select(columns).to_pylist():
                row_number += 1
                row = {name: _without_nulls(value) for name, value in row.items()}
                yield self._to_conversation(row, f"{label}, row {row_number}")

    def _check_has_conversation(self, columns: Iterable[str], where: str) -> None:
        """Refuse a row or a table that has no conversation in any known format."""
        is_known = has_conversation(columns) if self._detects_format else self._messages_field in columns
        if not is_known:
            raise self.missing_field_error(where, self._messages_field, columns)

    def _to_conversation(self, raw_row: ChatRow, where: str) -> ConversationJson:
        """Normalize one row. Its loss marks and other fields are checked later, once the chat template is known."""
        self._check_has_conversation(raw_row, where)
        try:
            row, field = self._clean_row(raw_row)
            conversation = normalize_conversation(row, field)
            text = json.dumps(conversation, ensure_ascii=False, default=str) if conversation else None
        except (UserError, RecursionError) as error:
            raise UserError(f"{where}: {error}. Mend or remove the row.") from None

        result = ConversationJson(self.encode_text(text, where))
        result.row = row
        result.field = field
        result.where = where
        result.is_first_reader = self.config.is_first_reader
        return result

    def _clean_row(self, raw_row: ChatRow) -> tuple[ChatRow, str]:
        """Drop metadata, missing values and ignored fields. Returns the row, and the field that has its messages."""
        row = {key: value for key, value in raw_row.items() if key in self._columns}
        if not self.config.is_first_reader:
            row = _without_nans(row)
        field = self._messages_field
        if self._detects_format:
            row, field = to_messages_row(row)

        if self.config.ignore_fields:
            messages = parse_json_field(row[field], list, f"'{field}'") or ()
            row[field] = [self._without_ignored_fields(message) for message in messages]
            template_kwargs = parse_json_field(
                value=row.get(TEMPLATE_KWARGS_FIELD),
                expected_type=dict,
                label=f"'{TEMPLATE_KWARGS_FIELD}'",
            )
            row[TEMPLATE_KWARGS_FIELD] = self._without_ignored_fields(template_kwargs)
        return row, field

    def _without_ignored_fields(self, fields: Any) -> Any:
        """Drop the keys in the setting `ignore_fields` from a message. Any other value is left for the parser."""
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if key not in self.config.ignore_fields}


def make_reader(key: str, config: SourceConfig) -> TextReader:
    """Return the reader for a source's kind. `key` is that of the source's settings."""
    if config.kind == "chat":
        return ConversationReader(key, config)
    return TextReader(key, config)


def _without_nans(row: ChatRow) -> ChatRow:
    """Drop the columns and the messages' fields that hold NaN, which pandas writes for a missing value."""
    cleaned = _drop_nan_fields(row)
    for key, value in cleaned.items():
        if isinstance(value, list):
            cleaned[key] = [_drop_nan_fields(item) for item in value]
    return cleaned


def _drop_nan_fields(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    present = {}
    for key, value in fields.items():
        is_nan = isinstance(value, float) and math.isnan(value)
        if not is_nan:
            present[key] = value
    return present


def _without_nulls(value: Any) -> Any:
    """Drop null-valued keys at any depth. Arrow gives all structs of a column the same keys, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _hash_answers(chat: Chat) -> list[int]:
    """Hash each of the first MAX_ANSWER_HASHES messages that are trained on, together with all that come before it.

    Two rows that share such a hash teach the same answer to the same history, even if one of them goes on for longer.
    That is how a held-out conversation is recognized among the training data.
    """
    hashes: list[int] = []
    running_hash = hashlib.sha256()
    for message, mark in zip(chat.conversation["messages"], chat.marks, strict=True):
        running_hash.update(json.dumps(_essential_content(message), sort_keys=True, default=str).encode())
        if mark.is_trained and len(hashes) < MAX_ANSWER_HASHES:
            hashes.append(int.from_bytes(running_hash.digest()[:8], "little"))
    return hashes


def _essential_content(message: Message) -> list[Any]:
    """Return a message's role, texts and calls, without the loss marks, ids and metadata that may vary."""
    role = "system" if message["role"] == "developer" else message["role"]
    texts = [message.get(key, "").strip() for key in ("thinking", "content")]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], _parse_arguments(function)) for function in functions]
    return [role, texts, calls]


def _parse_arguments(function: dict[str, Any]) -> Any:
    """Return a call's arguments as an object if they are valid JSON, so that both of their forms hash alike."""
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return arguments or {}
