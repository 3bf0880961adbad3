"""Writing a prepared folder: all that training needs of a corpus, and nothing that points outside it."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.cache import digest, read_record, write_record
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.source_resolver import settings_of
from gptoss_train.data.store.checksums import Seal, SealedFile, write_sealed
from gptoss_train.data.store.index import RECORD_FILE, SourceIndex, describe_use, size_of
from gptoss_train.data.store.prepared_folder import (
    PREPARED_MANIFEST,
    UNFINISHED_MARKER,
    PreparedFolder,
    origins_file,
    shard_name,
)
from gptoss_train.data.store.shards import CONVERSATION_DTYPE, Shard
from gptoss_train.data.store.tokenizers import tokenizer_checksums
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.files import check_free_space, file_lock

_WRITTEN = ("shards", "indexes", "origins", TOKENIZER_FILE, TOKENIZER_CONFIG_FILE)


def check_destination(out: Path, cache: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    if cache.resolve().is_relative_to(out.resolve()):
        raise UserError(f"out={out} holds data.cache_dir, and a prepared folder stands alone. Name another folder.")
    names = {path.name for path in out.glob("*")} - {"lost+found"}
    if any(not name.startswith(".") for name in names) and not _is_own_output(out, names):
        raise UserError(f"out={out} is not empty, and `gptoss prepare` did not write it. Name a new or empty folder.")


def _is_own_output(out: Path, names: set[str]) -> bool:
    """Recognise a prepared folder by its checksummed manifest, and an unfinished one by its marker and its files."""
    if PREPARED_MANIFEST in names:
        try:
            manifest = read_record(out / PREPARED_MANIFEST)
        except UserError:  # `write_prepared` refuses it too, and says that it is damaged
            return (out / "indexes" / "0" / RECORD_FILE).is_file()
        return manifest is not None and manifest.keys() >= {"content", "tokenizer", "sources"}
    return UNFINISHED_MARKER in names and all(name in _WRITTEN or name.startswith(".") for name in names)


def write_prepared_folder(
    out: Path,
    preparer: DataPreparer,
    indexes: dict[str, SourceIndex],
    tokenizer: Tokenizer,
    tokenizer_config: TokenizerConfig,
) -> bool:
    """False if `out` already holds the same data, undamaged. Every byte is checked as it is copied."""
    tables = {name: (index.train.fingerprint, index.held_out.fingerprint) for name, index in indexes.items()}
    has_chat = any(index.train.store.has_conversations for index in indexes.values())
    copied = [shard.state for index in indexes.values() for shard in index.shards if shard.state.offset is None]
    may_mask = any(state.dtype == CONVERSATION_DTYPE for state in copied)
    version = [preparer.data.reader_version] if may_mask else []  # it decides which tokens are predicted
    content = digest(tokenizer.fingerprint_for("chat" if has_chat else "tokens"), tables, *version)

    def is_there() -> bool:
        manifest = read_record(out / PREPARED_MANIFEST, f"Remove {out}, and it will be written again.")
        if manifest and manifest["content"] != content:
            raise UserError(f"out={out} holds other prepared data, which a run may need. Remove it, or name another.")
        return bool(manifest)

    def is_whole() -> bool:
        try:
            PreparedFolder(str(out), out, None, preparer.report).verify()
        except UserError:
            if any(out.samefile(index.location.root) for index in indexes.values()):
                raise  # it is what would be copied
            preparer.report(f"{out} is damaged, and is written again.")
            return False
        return True

    check_destination(out, preparer.cache)  # files may have appeared while the data was prepared
    if (was_there := is_there()) and is_whole():
        return False
    try:
        with file_lock(out / PREPARED_MANIFEST, preparer.report):
            if not was_there and is_there():
                return False
            (out / UNFINISHED_MARKER).touch()
            (out / PREPARED_MANIFEST).unlink(missing_ok=True)
            try:
                _clear(out)
                needed = sum(map(_stored_bytes, indexes.values()))
                check_free_space(out, needed, f"Writing out={out}", "Free some space or choose another folder.")
                tokenizer.save(out)
                sources = {
                    name: _write_source(out, number, name, preparer, indexes[name])
                    for number, name in enumerate(indexes)
                }
                described = {"settings": asdict(tokenizer_config), "files": tokenizer_checksums(out)}
                write_record(out / PREPARED_MANIFEST, {"content": content, "tokenizer": described, "sources": sources})
            except BaseException:
                _clear(out)
                raise
            finally:
                (out / UNFINISHED_MARKER).unlink()
                (out / f".{PREPARED_MANIFEST}.lock").unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"out={out} cannot be written: {error}. Free some space or choose another folder.") from None
    return True


def _stored_bytes(index: SourceIndex) -> int:
    shards = sum(size for shard in index.shards for size in shard.sizes.values())
    return shards + sum(map(size_of, index.files.values()))


def _write_source(out: Path, number: int, name: str, preparer: DataPreparer, index: SourceIndex) -> dict[str, Any]:
    folder = out / "indexes" / str(number)
    shards = [_copy_shard(shard, out / "shards" / shard_name(number, at)) for at, shard in enumerate(index.shards)]
    seals = {each: _copy(file, size_of(file), folder / each) for each, file in index.files.items()}
    uses = [describe_use(shard, use["held_out"]) for shard, use in zip(shards, index.record["shards"], strict=True)]
    warnings = index.record.get("warnings", {})
    write_record(folder / RECORD_FILE, {"copies": index.copies, "seals": seals, "warnings": warnings, "shards": uses})
    inputs, origins = preparer.shard_inputs(name, index), out / origins_file(number)
    write_record(origins, {"shards": [inputs(at) for at in range(len(shards))]})
    paths = [
        origins,
        *(path for each in (folder, *(shard.folder for shard in shards)) for path in sorted(each.iterdir())),
    ]
    part = preparer.sources.find_prepared(name)
    return {
        "settings": part[0].sources[part[1]]["settings"] if part else settings_of(preparer.data.by_name[name]),
        "index": folder.name,
        "origins": origins_file(number),
        "files": {str(path.relative_to(out)): path.stat().st_size for path in paths},
    }


def _copy_shard(shard: Shard, folder: Path) -> Shard:
    seals = {name: _copy(shard.file(name), size, folder / name) for name, size in shard.sizes.items()}
    state = replace(shard.state, seals=seals, offset=None if shard.state.offset is None else 0)
    return Shard(folder, state, shard.remedy)


def _copy(file: SealedFile, size: int, path: Path) -> Seal:
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_sealed(path, file.chunks(size))


def _clear(out: Path) -> None:
    for path in (out / name for name in _WRITTEN):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
