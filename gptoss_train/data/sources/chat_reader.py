"""The conversations in a file or a table. Each travels as JSON, in the spelling that templates take."""

import json
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.chat.answers import answer_hashes
from gptoss_train.data.chat.messages import FIELDS, VARIABLES, conversation_of, parsed
from gptoss_train.data.chat.row_schema import (
    COLUMNS,
    LEADING_COLUMNS,
    ChatRow,
    has_conversation,
    parse_chat_row,
    with_messages,
)
from gptoss_train.data.sources.arrow_tables import TABLE_FORMATS, table_batches
from gptoss_train.data.sources.input_file import File
from gptoss_train.data.sources.input_types import ChatInput
from gptoss_train.data.sources.text_reader import JSON_FORMATS, TextReader
from gptoss_train.data.store.shards import MAX_ANSWER_HASHES
from gptoss_train.errors import UserError, as_user_error


class ConversationJson(bytes):
    """A conversation's JSON, by which it is known, with the row that it came from."""

    row: ChatRow
    field: str  # of the row's messages
    where: str  # its line, for errors
    is_first_reader: bool

    @cached_property
    def answer_hashes(self) -> list[int]:
        """The hashes by which a copy of the conversation is known."""
        if not self or self.is_first_reader:
            return []
        with as_user_error(f"{self.where}: "):
            return answer_hashes(parse_chat_row(self.row, self.field, None), MAX_ANSWER_HASHES)


class ConversationReader(TextReader):
    formats, input_kind = JSON_FORMATS, ChatInput

    @property
    def fields(self) -> tuple[str, ...]:
        """Those that may hold a row's messages."""
        field = self.config.text_field
        return FIELDS if field in (SourceConfig.text_field, FIELDS[0]) else (field,)

    @property
    def field(self) -> str:
        """How rows are read, for stamps. The tokens of one version must never serve another."""
        reading = f"conversations in {self.fields[0]}"
        if self.config.is_first_reader:
            return reading
        return f"{reading}, version {self.config.reader_version}, without {sorted(self.config.ignore_fields)}"

    @cached_property
    def _columns(self) -> set[str]:
        return {*self.fields, *COLUMNS}.difference(self.config.ignore_fields)

    def read(self, file: File) -> Iterator[bytes]:
        if self.format(file.name) in TABLE_FORMATS:
            leading = LEADING_COLUMNS if self.fields == FIELDS else self.fields
            others = sorted(self._columns.difference(leading))
            return self.table(file.name, table_batches(file, leading, others, self.limit, self))
        return (self._conversation(row, where) for row, where in self.json_objects(file, self.fields[0]))

    def table(self, label: str, batches: Iterable[Any]) -> Iterator[bytes]:
        number = 0
        for batch in batches:
            self._check_form(batch.schema.names, label)
            for row in batch.select([name for name in batch.schema.names if name in self._columns]).to_pylist():
                number += 1
                row = {name: _without_nulls(value) for name, value in row.items()}
                yield self._conversation(row, f"{label}, row {number}")

    def _check_form(self, names: Iterable[str], where: str) -> None:
        if not (has_conversation(names) if self.fields == FIELDS else self.fields[0] in names):
            raise self.no_field(where, self.fields[0], names)

    def _conversation(self, given: ChatRow, where: str) -> bytes:
        self._check_form(given, where)
        try:
            row = {key: value for key, value in given.items() if key in self._columns}
            if not self.config.is_first_reader:
                row = _without_nans(row)
            row, field = with_messages(row) if self.fields == FIELDS else (row, self.fields[0])
            if self.config.ignore_fields:
                row[field] = [self._without_ignored(each) for each in parsed(row[field], list, f"'{field}'") or ()]
                row[VARIABLES] = self._without_ignored(parsed(row.get(VARIABLES), dict, f"'{VARIABLES}'"))
            conversation = conversation_of(row, field)
            text = conversation and json.dumps(conversation, ensure_ascii=False, default=str)
        except (UserError, RecursionError) as error:
            raise UserError(f"{where}: {error}. Mend or remove the row.") from None
        placed = ConversationJson(self.encoded(text, where))
        placed.row = row
        placed.field = field
        placed.where = where
        placed.is_first_reader = self.config.is_first_reader
        return placed

    def _without_ignored(self, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if key not in self.config.ignore_fields}


def reader_for(key: str, config: SourceConfig) -> TextReader:
    return (ConversationReader if config.kind == "chat" else TextReader)(key, config)


def _without_nans(row: ChatRow) -> ChatRow:
    """Drop the columns and the messages' fields that hold NaN, which pandas writes for a missing value."""

    def present(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: each for key, each in fields.items() if not (isinstance(each, float) and math.isnan(each))}

    return {key: list(map(present, each)) if isinstance(each, list) else each for key, each in present(row).items()}


def _without_nulls(value: Any) -> Any:
    """Drop the null keys, as a table gives each object every key that any of its kind has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
