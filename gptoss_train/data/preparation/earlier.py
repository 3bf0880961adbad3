"""Checks of tokens that version 1 of the readers may have made, in a cache or in a prepared folder.

That version heeded no marks and no masks, and its tokens do not show where their inputs had some.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from gptoss_train.config.data import FIRST_READER_VERSION, READER_VERSION, SourceConfig
from gptoss_train.data.cache import read_record, write_record
from gptoss_train.data.chat.messages import ASSISTANT
from gptoss_train.data.chat.row_schema import UndesirableAnswerError, parse_chat_row
from gptoss_train.data.preparation.inputs import InputReader
from gptoss_train.data.sources.chat_reader import ConversationJson, ConversationReader
from gptoss_train.data.sources.file_source import FileSource
from gptoss_train.data.sources.input_file import LocalFile
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.data.sources.text_reader import PLAIN_FORMATS, TextReader
from gptoss_train.data.sources.token_fields import UnsupportedFieldError
from gptoss_train.data.sources.token_source import TokenSource
from gptoss_train.data.store.prepared_folder import PreparedFolder
from gptoss_train.errors import UserError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_ROWS = 256  # of each file of text
_MOST_FILES = 64  # of a source
_MOST_CONVERSATIONS = 50_000  # of a source


def check_first_rows(key: str, config: SourceConfig, source: FileSource, cache: Path) -> None:
    """Refuse masks on rows of text, as tokenizing would. The cache may have their tokens from any version."""
    record = cache / "records" / f"checked-{source.stamp}.json"
    reader = TextReader(key, config)
    inputs = [item for side in source.inputs() for item in side if reader.format(item.label) not in PLAIN_FORMATS]
    if not inputs or read_record(record) is not None:
        return
    for item in _spread(inputs):
        assert isinstance(item, TextInput)
        if fault := _masked_text(item.texts()):
            raise fault
    with suppress(OSError):  # a cache that has everything may be read-only
        write_record(record, {})


def check_prepared(key: str, folder: PreparedFolder, source: str, cache: Path) -> None:
    """Refuse a source of a prepared folder whose input files show that it learns what they leave out."""
    settings = folder.sources[source]["settings"]
    kind = settings["kind"]
    if settings.get("reader_version", FIRST_READER_VERSION) != FIRST_READER_VERSION or kind not in (
        "chat",
        "files",
        "tokens",
    ):
        return
    config = SourceConfig(**{each.name: settings[each.name] for each in fields(SourceConfig) if each.name in settings})
    config = replace(config, reader_version=READER_VERSION)
    names = folder.training_inputs(source)
    evidence, is_certain = None, True
    if kind == "chat":
        evidence, is_certain = _marked_conversation(key, config, names)
    else:
        found = (_masked_file(key, config, name, folder, cache) for name in _spread(names) if Path(name).is_file())
        evidence = next(filter(None, found), None)
    cause = f"{folder.name} was prepared by a release that did not heed the marks of what is not to be learnt"
    if evidence:
        raise UserError(
            f"{cause}, and its source '{source}' has some: {evidence} Prepare the files again, into another "
            f"folder, or name them in {key}.paths."
        )
    if not is_certain:
        logger.warning(
            f"{cause}. Not all the inputs of its source '{source}', such as {names[0]}, could be checked for them. If "
            "they have any, such as loss_mask: 0, those answers are learnt too: prepare the files again."
        )


def _spread(items: list[T]) -> list[T]:
    return items[:: len(items) // _MOST_FILES + 1]


def _masked_text(texts: Iterable[bytes]) -> UnsupportedFieldError | None:
    """Return the refusal of a mask among the first rows. Other faults are left to the work that meets them."""
    try:
        deque(islice(texts, _FIRST_ROWS), maxlen=0)
    except UserError as error:
        return error if isinstance(error, UnsupportedFieldError) else None
    return None


def _masked_file(key: str, config: SourceConfig, name: str, folder: PreparedFolder, cache: Path) -> str | None:
    """Describe a mask in the first rows of a file of text or of ids."""
    if config.kind == "files":
        reader = TextReader(key, config)
        is_masked = reader.format(name) not in PLAIN_FORMATS and _masked_text(reader.read(LocalFile.at(name)))
        return f"{name} has weights or masks beside its text." if is_masked else None
    with suppress(UserError):  # the file has changed, and is no evidence
        alone = replace(config, paths=[name], val_paths=[], allow_missing_shards=True)
        (item,), _ = TokenSource(key, alone, cache, lambda _: None).inputs()
        if InputReader(key, alone, folder.tokenizer).as_text(item).has_masks():
            return f"{name} has a loss mask."
    return None


def _marked_conversation(key: str, config: SourceConfig, names: list[str]) -> tuple[str | None, bool]:
    """Describe the first row with an answer that is not to be learnt. Also returns whether all rows were read."""
    reader = ConversationReader(key, replace(config, reader_version=FIRST_READER_VERSION))
    at_hand = [name for name in _spread(names) if Path(name).is_file()]
    is_certain = len(at_hand) == len(names)
    for name in at_hand:
        try:
            rows = reader.read(LocalFile.at(name))
            if evidence := next(_marked(islice(rows, _MOST_CONVERSATIONS // len(at_hand))), None):
                return evidence, True
            is_certain &= next(rows, None) is None
        except UserError:
            is_certain = False
    return None, is_certain


def _marked(rows: Iterable[bytes]) -> Iterator[str]:
    for row in filter(None, rows):
        assert isinstance(row, ConversationJson)
        try:
            chat = parse_chat_row(row.row, row.field, None)
        except UndesirableAnswerError:
            yield f"{row.where} has an answer that is labelled as undesirable."
            continue
        for message, mark in zip(chat.conversation["messages"], chat.marks, strict=True):
            if message["role"] == ASSISTANT and (mark.skipped or not mark.is_learnt):
                yield f"{row.where} marks an answer."
