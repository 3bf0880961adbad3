"""The conversations in a file or a table. Each travels as JSON, in the spelling that templates take."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.chat.messages import FIELDS, SYSTEM, TOOLS, VARIABLES, conversation_of
from gptoss_train.data.sources.file import File
from gptoss_train.data.sources.readers import JSON_FORMATS, Reader
from gptoss_train.data.sources.source import ChatInput
from gptoss_train.data.sources.tables import TABLE_FORMATS, table_batches
from gptoss_train.errors import UserError


class Placed(bytes):
    """A conversation that knows its line, for the errors that come when it is rendered."""

    where: str


class ConversationReader(Reader):
    formats, input_kind = JSON_FORMATS, ChatInput

    @property
    def fields(self) -> tuple[str, ...]:
        """Of which a row must have one."""
        field = self.config.text_field
        return FIELDS if field in (SourceConfig.text_field, FIELDS[0]) else (field,)

    @property
    def field(self) -> str:
        return f"conversations in {self.fields[0]}"

    def read(self, file: File) -> Iterator[bytes]:
        if self.format(file.name) in TABLE_FORMATS:
            batches = table_batches(file, self.fields, [SYSTEM, TOOLS, VARIABLES], self.limit, self)
            return self.table(file.name, batches)
        return (self._conversation(row, where) for row, where in self.json_objects(file, self.fields[0]))

    def table(self, label: str, batches: Iterable[Any]) -> Iterator[bytes]:
        wanted = (*self.fields, SYSTEM, TOOLS, VARIABLES)
        number = 0
        for batch in batches:
            if not set(self.fields) & set(names := batch.schema.names):
                raise self.no_field(label, self.fields[0], names)
            for row in batch.select([name for name in names if name in wanted]).to_pylist():
                row = {name: _without_nulls(value) for name, value in row.items()}
                yield self._conversation(row, f"{label}, row {(number := number + 1)}")

    def _conversation(self, row: dict[str, Any], where: str) -> bytes:
        if not (present := [field for field in self.fields if field in row]):
            raise self.no_field(where, self.fields[0], row)
        try:
            conversation = conversation_of(row, next((field for field in present if row[field]), present[0]))
            text = conversation and json.dumps(conversation, ensure_ascii=False, default=str)
        except (UserError, RecursionError) as error:
            raise UserError(f"{where}: {error}. Mend or remove the row.") from None
        placed = Placed(self.encoded(text, where))
        placed.where = where
        return placed


def reader_for(key: str, config: SourceConfig) -> Reader:
    return (ConversationReader if config.kind == "chat" else Reader)(key, config)


def _without_nulls(value: Any) -> Any:
    """A table gives each object every key that any of its kind has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
