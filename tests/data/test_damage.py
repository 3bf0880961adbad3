import errno
import os
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.preparation import indexing as sorting
from gptoss_train.data.store import checksums
from gptoss_train.data.store.checksums import (
    BLOCK_BYTES,
    EMPTY_CHECKSUM,
    ChecksummedFile,
    ChecksummingWriter,
    RepairHint,
    sums_path_of,
)
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from tests.data.corpora import byte_tokenizer, files, flip, prepare, prose, stage, stored, write_jsonl
from tests.data.stored import FIXTURE, open_fixture


@pytest.mark.parametrize("seed", range(4))
def test_every_read_of_a_growing_file_is_right_or_refused(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "file"
    file, content, earlier = ChecksummedFile(path, sums_path_of(path), EMPTY_CHECKSUM, RepairHint("Mend it.")), b"", []
    for size in rng.choices([1, 100, BLOCK_BYTES - 1, BLOCK_BYTES, 3 * BLOCK_BYTES + 5], k=6):
        with ChecksummingWriter(file) as writer:
            writer.write(data := rng.randbytes(size))
            file, content = replace(file, checksum=writer.commit()), content + data
        earlier.append(file)
    for each in earlier:
        assert b"".join(each.chunks(each.size)) == content[: each.size]
    flip(path, bad := rng.randrange(len(content)))
    for _ in range(200):
        start, stop = sorted(rng.sample(range(len(content) + 1), 2))
        if start // BLOCK_BYTES <= bad // BLOCK_BYTES <= (stop - 1) // BLOCK_BYTES:
            with pytest.raises(UserError, match=r"file is damaged.*Mend it"):
                file.open().read(start, stop - start)
        else:
            assert file.open().read(start, stop - start) == content[start:stop]


@pytest.fixture
def data(tmp_path):
    return files(tmp_path, write_jsonl(tmp_path / "a.jsonl", prose(600)))


@pytest.mark.parametrize(
    "pattern",
    ["shards/*/tokens.bin", "shards/*/tokens.bin.sums", "indexes/*/train.places.npy", "indexes/*/train.lengths.npy"],
)
def test_damage_is_named_when_it_is_read_and_then_rebuilt(data, pattern):
    whole = stored(prepare(data))
    (path,) = Path(data.cache_dir).glob(pattern)
    flip(path)
    with pytest.raises(UserError, match=re.escape(str(path).removesuffix(".sums")) + " is damaged.*prepares it again"):
        stored(prepare(data))
    assert stored(prepare(data)) == whole


def test_a_damaged_list_of_documents_is_never_indexed(data):
    whole = stored(prepare(replace(data, val_fraction=0)))
    flip(*Path(data.cache_dir).glob("shards/*/documents.bin"))
    shutil.rmtree(Path(data.cache_dir, "indexes"))
    with pytest.raises(UserError, match=r"documents\.bin is damaged"):
        prepare(replace(data, val_fraction=0))
    assert stored(prepare(replace(data, val_fraction=0))) == whole


def test_a_record_with_a_changed_digit_is_named(data):
    prepare(data)
    (path,) = Path(data.cache_dir).glob("indexes/*/index.json")
    path.write_text(path.read_text().replace('"copies": 0', '"copies": 1'))
    with pytest.raises(UserError, match=r"index\.json is damaged"):
        prepare(data)


def test_starting_reads_no_tokens(data, monkeypatch):
    prepare(data)
    sizes, pread = [], os.pread
    monkeypatch.setattr(checksums.os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    corpus = prepare(data)
    corpus.stream(stage(32), 0)
    assert sum(sizes) < corpus.indexes["main"].train.tokens / 5


def test_a_users_file_that_rots_in_place_is_named_and_not_accepted(tmp_path):
    np.save(
        path := tmp_path / "a.npy",
        np.array([t for text in prose(50) for t in (*byte_tokenizer().encode(text), 0)], "<u2"),
    )
    data, before = files(tmp_path, path, kind="tokens", val_fraction=0), path.stat()
    prepare(data)
    flip(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(UserError, match=r"a\.npy is damaged.*Restore it"):
            stored(prepare(data))


def test_an_impossible_id_in_a_shard_of_format_1_is_named(tmp_path):
    path = next(shutil.copytree(FIXTURE, tmp_path / "cache").glob("shards/*/tokens.bin"))
    path.write_bytes(b"\xff" * path.stat().st_size)
    with pytest.raises(UserError, match=r"tokens\.bin is damaged: it has the id 65535"):
        stored(open_fixture(tmp_path / "cache"))


@pytest.mark.parametrize("room", range(0, 14))
def test_a_disk_that_fills_at_any_point_leaves_no_litter_and_the_same_command_goes_on(
    tmp_path, data, monkeypatch, room
):
    def fsync(descriptor, calls=iter(range(room))):  # noqa: B008
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(UserError, match=r"cannot be written.*No space left.*The same command goes on"):
            prepare(data)
    assert not list(tmp_path.rglob("*.draft"))
    corpus = prepare(data)
    assert sorted(stored(corpus) + stored(corpus, "held_out")) == sorted(prose(600))


def test_a_draft_that_a_kill_left_is_removed(data):
    folder = prepare(data).indexes["main"].location.folder
    draft = folder.rename(folder.with_name(f".{folder.name}.0123.draft"))
    prepare(data)
    assert not draft.exists()


@pytest.mark.parametrize(("longest", "highest"), [(1, 2**64), (1, 2**50), (40, 2**64), (5000, 20)])
def test_sorting_in_buckets_gives_the_order_of_one_sort(tmp_path, monkeypatch, longest, highest):
    rng, sizes, lexsort = np.random.default_rng(longest), [], np.lexsort
    hashes, lengths = rng.integers(highest, size=5000, dtype=np.uint64), rng.integers(1, longest + 1, 5000)
    expected = sorted(zip(lengths.tolist(), hashes.tolist(), range(5000), strict=True))
    monkeypatch.setattr(sorting, "BUCKET_DOCUMENTS", 200)
    monkeypatch.setattr(np, "lexsort", lambda keys: sizes.append(len(keys[0])) or lexsort(keys))
    parts = [(hashes[part], part, lengths[part]) for part in np.array_split(np.arange(5000), 37)]
    sorting.write_sorted_table(tmp_path, "train", lambda: iter(parts))
    assert np.load(tmp_path / "train.places.npy").tolist() == [each[1:] for each in expected]
    for length, count, total in np.load(tmp_path / "train.lengths.npy").tolist():
        assert (count, total) == ((lengths == length).sum(), sum(hashes[lengths == length].tolist()) % 2**64)
    assert max(sizes) < 400


def test_a_cached_tokenizer_that_has_changed_and_is_still_valid_is_made_again(data):
    first = prepare(data, TokenizerConfig()).tokenizer
    (path,) = Path(data.cache_dir).glob("tokenizers/*/tokenizer.json")
    path.write_text(path.read_text().replace('"add_prefix_space":false', '"add_prefix_space":true'))
    assert Tokenizer.load(path).encode("a") != first.encode("a")
    assert prepare(data, TokenizerConfig()).tokenizer.encode("a") == first.encode("a")
