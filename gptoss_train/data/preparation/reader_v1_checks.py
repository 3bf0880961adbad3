"""Keeps new runs off tokens that version 1 of the input readers made wrongly, in a cache or in a prepared folder.

That version ignored loss masks and the fields that exclude an answer from the loss, and it trained on a folder's
validation and test files. The stored tokens do not show this, so these checks look at the input files. A run that began
under version 1 must keep its sequences, so the tokens are refused for new runs and are never converted.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, TypeVar

from gptoss_train.config.data import FIRST_READER_VERSION, READER_VERSION, SourceConfig
from gptoss_train.data.cache import DataCache, read_record, write_record
from gptoss_train.data.chat.messages import ASSISTANT
from gptoss_train.data.chat.row_schema import UndesirableAnswerError, parse_chat_row
from gptoss_train.data.preparation.input_reader import InputReader
from gptoss_train.data.sources.chat_reader import ConversationJson, ConversationReader
from gptoss_train.data.sources.file_source import FileSource
from gptoss_train.data.sources.input_file import LocalFile
from gptoss_train.data.sources.input_types import TextInput
from gptoss_train.data.sources.splits import TRAIN_SPLIT, find_splits
from gptoss_train.data.sources.text_reader import PLAIN_FORMATS, TextReader
from gptoss_train.data.sources.token_fields import UnsupportedFieldError
from gptoss_train.data.sources.token_source import TokenSource
from gptoss_train.data.store.prepared_folder import PreparedSource
from gptoss_train.errors import UserError
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

T = TypeVar("T")

# These limits keep the checks quick on a large source.
_MAX_FILES = 64
_MAX_ROWS_PER_TEXT_FILE = 256
_MAX_CONVERSATIONS = 50_000


class _MaskSearch(NamedTuple):
    """The result of looking for loss masks in the inputs of a prepared source."""

    evidence: str | None  # A sentence that says where a mask is, or None if none was found.
    is_conclusive: bool = True  # It is False if the user should be warned that some inputs were not read.


def check_text_has_no_masks(
    key: str,
    config: SourceConfig,
    source: FileSource,
    cache: DataCache,
) -> None:
    """Refuse a source of text whose rows have fields with loss masks or weights.

    Tokenizing refuses such rows too, but it does not run if the cache has their tokens from version 1. This reads the
    first rows of some files, and notes in `cache` that they passed, so it is repeated only when the files change. `key`
    is the source's key in the settings, for the error.
    """
    reader = TextReader(key, config)
    train_inputs, held_out_inputs = source.inputs()
    all_inputs = [*train_inputs, *held_out_inputs]

    # A plain text file has no fields, and so no mask.
    inputs = [entry for entry in all_inputs if reader.format(entry.label) not in PLAIN_FORMATS]
    checked_record = cache.record_path("checked", source.stamp)
    if not inputs or read_record(checked_record) is not None:
        return

    for text_input in _sample_files(inputs):
        assert isinstance(text_input, TextInput)
        error = _find_mask_error(text_input.texts())
        if error:
            raise error

    # A cache that already has everything may be read-only.
    with suppress(OSError):
        write_record(checked_record, {})


def check_prepared_masks(key: str, prepared: PreparedSource, cache: DataCache) -> None:
    """Refuse a prepared source of reader version 1 if its input files have loss masks, which its tokens lack.

    If the files of conversations are gone, or are too many to read, this only warns.

    Args:
        key: The source's key in the settings, for the error.
        prepared: The source. Its folder lists the paths of the inputs that it was made from.
        cache: The cache, which a source of ids needs in order to open its files.
    """
    settings = prepared.settings
    if settings["reader_version"] != FIRST_READER_VERSION or settings["kind"] not in ("chat", "files", "tokens"):
        return

    known_keys = {field.name for field in fields(SourceConfig)}
    known_settings = {name: value for name, value in settings.items() if name in known_keys}
    config = replace(SourceConfig(**known_settings), reader_version=READER_VERSION)
    paths = prepared.folder.list_training_inputs(prepared.name)
    if config.kind == "chat":
        search = _search_conversations(key, config, paths)
    else:
        search = _search_files(key, config, paths, prepared, cache)

    cause = f"{prepared.folder.name} was prepared by a release that did not heed the marks of what is not to be learnt"
    if search.evidence:
        raise UserError(
            f"{cause}, and its source '{prepared.name}' has some: {search.evidence} Prepare the files again, into "
            f"another folder, or name them in {key}.paths."
        )

    if not search.is_conclusive:
        logger.warning(
            f"{cause}. Not all the inputs of its source '{prepared.name}', such as {paths[0]}, could be checked for "
            "them. If they have any, such as loss_mask: 0, those answers are learnt too: prepare the files again."
        )


def find_test_files(prepared: PreparedSource) -> list[str]:
    """List the validation and test files that reader version 1 has put among a prepared source's training text."""
    settings = prepared.settings
    if settings["reader_version"] != FIRST_READER_VERSION or not settings["paths"]:
        return []

    labels = prepared.folder.list_training_inputs(prepared.name)
    root, _, _ = commonprefix(labels).rpartition("/")  # noqa: RUF071  (the labels may be URLs)
    labels_by_path = {label.removeprefix(f"{root}/"): label for label in labels}

    reader = TextReader("data", SourceConfig(extensions=settings["extensions"]))
    plain_text_paths = {path for path in labels_by_path if reader.format(path) in PLAIN_FORMATS}
    splits = find_splits(labels_by_path, plain_text_paths)

    # A file that the user named, or a source of nothing but such files, was meant for training.
    named_files = {Path(path).name for path in settings["paths"]}
    test_files = [
        labels_by_path[path]
        for path, split in splits.items()
        if split != TRAIN_SPLIT and Path(path).name not in named_files
    ]
    return sorted(test_files) if len(test_files) < len(labels) else []


def _sample_files(files: list[T]) -> list[T]:
    """Return up to `_MAX_FILES` of `files`, evenly spaced."""
    stride = len(files) // _MAX_FILES + 1
    return files[::stride]


def _find_mask_error(texts: Iterable[bytes]) -> UnsupportedFieldError | None:
    """Read the first rows of a file, and return the error for a mask among them."""
    try:
        deque(islice(texts, _MAX_ROWS_PER_TEXT_FILE), maxlen=0)  # This reads the rows and discards them.
    except UnsupportedFieldError as error:
        return error
    except UserError:
        return None  # Other errors are left to the work that meets them.
    return None


def _search_files(
    key: str,
    config: SourceConfig,
    paths: list[str],
    prepared: PreparedSource,
    cache: DataCache,
) -> _MaskSearch:
    """Look for a mask in the first rows of the files of text or of ids that are still there."""
    for path in _sample_files(paths):
        if not Path(path).is_file():
            continue

        if config.kind == "files":
            reader = TextReader(key, config)
            has_fields = reader.format(path) not in PLAIN_FORMATS
            if has_fields and _find_mask_error(reader.read(LocalFile.at(path))):
                return _MaskSearch(f"{path} has weights or masks beside its text.")
        elif _has_masked_ids(key, config, path, prepared, cache):
            return _MaskSearch(f"{path} has a loss mask.")
    return _MaskSearch(evidence=None)


def _has_masked_ids(
    key: str,
    config: SourceConfig,
    path: str,
    prepared: PreparedSource,
    cache: DataCache,
) -> bool:
    """Return whether the present readers find a loss mask in one file of ids."""
    try:
        single_file = replace(config, paths=[path], val_paths=[], allow_missing_shards=True)
        source = TokenSource(key, single_file, cache.root, lambda _: None)
        (source_input,), _ = source.inputs()
        reader = InputReader(key, single_file, prepared.folder.tokenizer)
        return reader.as_text(source_input).has_masks()
    except UserError:
        return False  # The file has changed since it was prepared, and is no evidence.


def _search_conversations(key: str, config: SourceConfig, paths: list[str]) -> _MaskSearch:
    """Look for a row with an answer that must take no loss. The search is conclusive if all rows were read."""
    reader = ConversationReader(key, replace(config, reader_version=FIRST_READER_VERSION))
    local_paths = [path for path in _sample_files(paths) if Path(path).is_file()]
    is_conclusive = len(local_paths) == len(paths)
    for path in local_paths:
        try:
            rows = reader.read(LocalFile.at(path))
            first_rows = islice(rows, _MAX_CONVERSATIONS // len(local_paths))
            evidence = next(_describe_masked_answers(first_rows), None)
            if evidence:
                return _MaskSearch(evidence)
            if next(rows, None) is not None:
                is_conclusive = False
        except UserError:
            is_conclusive = False
    return _MaskSearch(evidence=None, is_conclusive=is_conclusive)


def _describe_masked_answers(rows: Iterable[bytes]) -> Iterator[str]:
    """Yield a sentence for each answer that its row excludes from the loss, in whole or in part."""
    for row in filter(None, rows):
        assert isinstance(row, ConversationJson)
        try:
            chat = parse_chat_row(row.row, row.field, None)
        except UndesirableAnswerError:
            yield f"{row.where} has an answer that is labelled as undesirable."
            continue
        for message, mark in zip(chat.conversation["messages"], chat.marks, strict=True):
            if message["role"] == ASSISTANT and (mark.skipped or not mark.is_trained):
                yield f"{row.where} marks an answer."
