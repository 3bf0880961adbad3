"""Writes a prepared folder for `gptoss prepare out=`: all that training needs, and nothing that points outside it.

Every byte is checked against its checksum as it is copied. store/prepared_folder.py reads the result.

The manifest is written last, so a folder that has one is complete. A folder is replaced only if it is this command's
own unfinished or damaged output, since a run may depend on any other.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.cache import ProgressFn, digest, read_record, write_record
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.source_resolver import source_settings
from gptoss_train.data.store.checksums import Checksum, ChecksummedFile, write_checksummed
from gptoss_train.data.store.index import INDEX_FILE, SourceIndex
from gptoss_train.data.store.prepared_folder import (
    PREPARED_MANIFEST,
    UNFINISHED_MARKER,
    PreparedFolder,
    shard_name,
    tokenizer_checksums,
)
from gptoss_train.data.store.shards import MASKED_TOKEN_DTYPE, Shard
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space, file_lock

# This is all that is written before the manifest, and so all that is ever deleted.
_CONTENT_ENTRIES = ("shards", "indexes", "origins", TOKENIZER_FILE, TOKENIZER_CONFIG_FILE)


def check_destination(out: Path, cache: Path) -> None:
    """Refuse an `out` that is a file, that contains the cache, or that has files which this command did not write."""
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    if cache.resolve().is_relative_to(out.resolve()):
        raise UserError(f"out={out} holds data.cache_dir, and a prepared folder stands alone. Name another folder.")

    names = {path.name for path in out.glob("*")} - {"lost+found"}
    has_visible_files = any(not name.startswith(".") for name in names)
    if has_visible_files and not _is_earlier_output(out, names):
        raise UserError(f"out={out} is not empty, and `gptoss prepare` did not write it. Name a new or empty folder.")


def write_prepared_folder(
    out: Path,
    preparer: DataPreparer,
    indexes: dict[str, SourceIndex],
    tokenizer: Tokenizer,
    tokenizer_config: TokenizerConfig,
) -> bool:
    """Copy indexed sources and their tokenizer into a prepared folder.

    Args:
        out: The folder. It must be new, empty, or an earlier output of this function.
        preparer: The preparer that made the indexes, which knows the sources' settings and inputs.
        indexes: The indexes of whole sources, by name.
        tokenizer: The tokenizer that made their ids.
        tokenizer_config: The settings that gave that tokenizer. A run with the same ones uses the folder's copy.

    Returns:
        False if `out` already held the same data, undamaged, and True if it was written.

    Raises:
        UserError: If `out` holds other data, lacks the space, or cannot be written.
    """
    content = _content_digest(indexes, tokenizer, preparer.data.reader_version)
    # Files may have appeared there while the data was being prepared.
    check_destination(out, preparer.cache.root)
    was_written = _has_manifest_for(out, content)
    if was_written and _is_intact(out, indexes, preparer.report):
        return False

    try:
        with file_lock(out / PREPARED_MANIFEST, preparer.report):
            if not was_written and _has_manifest_for(out, content):
                return False  # Another job wrote it while this one waited for the lock.
            with _replacing_content(out):
                needed_bytes = sum(map(_count_stored_bytes, indexes.values()))
                check_free_space(out, needed_bytes, f"Writing out={out}", "Free some space or choose another folder.")
                tokenizer.save(out)
                sources = {}
                for number, (name, index) in enumerate(indexes.items()):
                    sources[name] = _write_source(out, number, name, index, preparer)
                manifest = {
                    "content": content,
                    "tokenizer": {"settings": asdict(tokenizer_config), "files": tokenizer_checksums(out)},
                    "sources": sources,
                }
                write_record(out / PREPARED_MANIFEST, manifest)
    except OSError as error:
        raise UserError(f"out={out} cannot be written: {error}. Free some space or choose another folder.") from None
    return True


def _is_earlier_output(out: Path, names: set[str]) -> bool:
    """Return whether `out`, which has the entries `names`, is a finished or an unfinished prepared folder."""
    if PREPARED_MANIFEST not in names:
        has_only_expected_files = all(name in _CONTENT_ENTRIES or name.startswith(".") for name in names)
        return UNFINISHED_MARKER in names and has_only_expected_files

    try:
        manifest = read_record(out / PREPARED_MANIFEST)
    except UserError:
        # `write_prepared_folder` refuses such a folder too, and says that its manifest is damaged.
        return (out / "indexes" / "0" / INDEX_FILE).is_file()
    return manifest is not None and manifest.keys() >= {"content", "tokenizer", "sources"}


def _content_digest(indexes: dict[str, SourceIndex], tokenizer: Tokenizer, reader_version: int) -> str:
    """Return a digest of everything in a prepared folder that affects training."""
    tables = {}
    shards = []
    for name, index in indexes.items():
        tables[name] = (index.train.fingerprint, index.held_out.fingerprint)
        shards += index.shards

    has_conversations = any(shard.state.conversations for shard in shards)
    fingerprint = tokenizer.fingerprint_for("chat" if has_conversations else "tokens")

    # Where there may be loss masks, the version of the readers decides which tokens take a loss.
    copied_dtypes = {shard.state.dtype for shard in shards if not shard.is_in_place}
    if MASKED_TOKEN_DTYPE in copied_dtypes:
        return digest(fingerprint, tables, reader_version)
    return digest(fingerprint, tables)


def _has_manifest_for(out: Path, content: str) -> bool:
    """Return whether `out` is a finished prepared folder with this content digest. Refuse it if it has another."""
    manifest = read_record(out / PREPARED_MANIFEST, f"Remove {out}, and it will be written again.")
    if manifest and manifest["content"] != content:
        raise UserError(f"out={out} holds other prepared data, which a run may need. Remove it, or name another.")
    return bool(manifest)


def _is_intact(out: Path, indexes: dict[str, SourceIndex], report: ProgressFn) -> bool:
    """Read all of `out`, and return whether it matches its checksums."""
    try:
        PreparedFolder(str(out), out, remote=None, report=report).verify()
    except UserError:
        # A folder that is itself the source of the copy cannot be mended from it.
        if any(out.samefile(index.location.root) for index in indexes.values()):
            raise
        report(f"{out} is damaged, and is written again.")
        return False
    return True


@contextmanager
def _replacing_content(out: Path) -> Iterator[None]:
    """Empty `out` and mark it as unfinished while the body runs. If the body fails, its files are deleted."""
    (out / UNFINISHED_MARKER).touch()
    (out / PREPARED_MANIFEST).unlink(missing_ok=True)
    try:
        _delete_content(out)
        yield
    except BaseException:
        _delete_content(out)
        raise
    finally:
        (out / UNFINISHED_MARKER).unlink()
        (out / f".{PREPARED_MANIFEST}.lock").unlink(missing_ok=True)


def _delete_content(out: Path) -> None:
    """Delete what this module writes before the manifest, and nothing else."""
    for name in _CONTENT_ENTRIES:
        path = out / name
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _count_stored_bytes(index: SourceIndex) -> int:
    """Return about how many bytes the copy of a source takes."""
    shard_bytes = sum(sum(shard.file_sizes.values()) for shard in index.shards)
    return shard_bytes + sum(file.size for file in index.files.values())


def _write_source(
    out: Path,
    number: int,
    name: str,
    index: SourceIndex,
    preparer: DataPreparer,
) -> dict[str, Any]:
    """Copy the shards and the index of the source `name` into `out`, and record the inputs of each shard.

    The files are named by the source's `number`, since its name might not be a valid path.

    Returns:
        The source's entry in the manifest, with the size of each of its files.
    """
    copies = []
    for shard_number, indexed in enumerate(index.indexed_shards):
        shard = _copy_shard(indexed.shard, out / "shards" / shard_name(number, shard_number))
        copies.append(indexed._replace(shard=shard))

    index_folder = out / "indexes" / str(number)
    checksums = {}
    for file_name, file in index.files.items():
        checksums[file_name] = _copy_file(file, file.size, index_folder / file_name)
    index_record = {
        "copies": index.copies,
        "seals": checksums,
        "warnings": index.warnings,
        "shards": [copy.to_json() for copy in copies],
    }
    write_record(index_folder / INDEX_FILE, index_record)

    origins_name = f"origins/{number}.json"
    list_inputs = preparer.shard_inputs(name, index)
    origins = [list_inputs(shard_number) for shard_number in range(len(copies))]
    write_record(out / origins_name, {"shards": origins})

    paths = [out / origins_name, *sorted(index_folder.iterdir())]
    for copy in copies:
        paths += sorted(copy.shard.folder.iterdir())
    prepared = preparer.sources.find_prepared(name)
    return {
        "settings": prepared.stored_settings if prepared else source_settings(preparer.data.by_name[name]),
        "index": index_folder.name,
        "origins": origins_name,
        "files": {str(path.relative_to(out)): path.stat().st_size for path in paths},
    }


def _copy_shard(shard: Shard, folder: Path) -> Shard:
    """Copy the valid part of a shard. An in-place shard gets the ids of the user's file, without its header."""
    checksums = {}
    for name, size in shard.file_sizes.items():
        checksums[name] = _copy_file(shard.file(name), size, folder / name)
    state = replace(shard.state, seals=checksums, offset=0 if shard.is_in_place else None)
    return Shard(folder, state, shard.repair)


def _copy_file(file: ChecksummedFile, size: int, path: Path) -> Checksum:
    """Copy the first `size` bytes of a file to `path`, verifying them, and return the checksum of the copy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_checksummed(path, file.chunks(size))
