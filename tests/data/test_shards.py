"""Reading the shards of prepared data, in every version of their format."""

import hashlib
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.data.sampling.epochs import EpochSampler
from gptoss_train.data.store.checksums import RepairHint
from gptoss_train.data.store.index import HISTOGRAM_DTYPE, DocumentTable
from gptoss_train.data.store.shards import Shard, ShardState, TokenStore
from gptoss_train.errors import UserError
from tests.data.corpora import prepare, prose, stage, stored
from tests.data.stored import FIXTURE, ROOT, open_fixture


def open_prepared_fixture():
    """The same documents, as `prepare out=` writes them in format 2."""
    return prepare(DataConfig(kind="tokens", paths=[str(FIXTURE.with_name("prepared_v2"))]), TokenizerConfig())


def row_digest(row_at):
    rows = [row_at(index) for index in (*range(100), 10**9, 2**50)]
    return hashlib.sha256(repr([(r.tokens.tolist(), r.labels.tolist(), r.lengths) for r in rows]).encode()).hexdigest()[
        :16
    ]


def test_version_1_shards_still_open():
    corpus = open_fixture()
    assert sorted(stored(corpus) + stored(corpus, "held_out")) == sorted(prose(40))


MIXTURE = {"main": {"weight": 0.3}, "long": {"source": "main", "weight": 0.7, "min_length": 60}}


@pytest.mark.parametrize(
    ("which", "fingerprint", "rows"),
    [
        (stage(32, name="pretrain"), "3c133086ca5f0912f4f6e66a", "e642286f6d83bc3b"),
        (stage(128, 32, "extend", **MIXTURE), "deeeaed4b999db11ec25ace0", "b07897e1eae4b5e4"),
    ],
    ids=["pretraining", "extension"],
)
def test_a_seed_gives_the_rows_that_it_always_gave(tmp_path, which, fingerprint, rows):
    """Runs that users have begun resume on these rows: a change here is a breaking one."""
    shutil.copytree(FIXTURE, tmp_path / "cache")
    upgraded = open_fixture(tmp_path / "cache", add_checksums=True)
    assert all(shard.state.seals for shard in upgraded.indexes["main"].shards)
    for corpus in (open_fixture(), upgraded, open_fixture(FIXTURE.with_name("shards_v2")), open_prepared_fixture()):
        stream = corpus.stream(which, 7)
        assert (stream.fingerprint, row_digest(stream.sequence)) == (fingerprint, rows)


def test_a_newer_format_is_refused(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "cache")
    (record,) = (tmp_path / "cache").glob("indexes/*/index.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "version": 99}))
    with pytest.raises(UserError, match=r"format version 99.*Upgrade"):
        open_fixture(tmp_path / "cache")


PREPARED = """
import sys
sys.modules.update(dict.fromkeys(["datasets", "huggingface_hub", "pyarrow", "torch"]))
from gptoss_train.config.data import DataConfig, TokenizerConfig, TokenizerConfig
from tests.data.corpora import prepare, stage
corpus = prepare(DataConfig(kind="hub", dataset="example/notes", cache_dir=sys.argv[1]), TokenizerConfig(), 300)
print(len(corpus.stream(stage(32), 0).sequence(0).tokens))
"""


def test_prepared_hub_shards_need_no_hub_client_datasets_or_torch():
    command = [sys.executable, "-c", PREPARED, FIXTURE]
    assert subprocess.run(command, cwd=ROOT, timeout=600, capture_output=True, text=True).stdout == "32\n"


def store_of(folders, counts, dtype="<u2"):
    """Of format 1, so that the files need no checksums."""
    shards = [
        Shard(folder, ShardState(dtype, tokens=count), RepairHint(""))
        for folder, count in zip(folders, counts, strict=True)
    ]
    return TokenStore(shards, SimpleNamespace(separator=0, size=2**20))


def all_at(start, count):
    return SimpleNamespace(count=count, start=lambda number: start)


def test_offsets_past_2_to_the_32_read_back(tmp_path):
    start = 2**32 + 5
    with (tmp_path / "tokens.bin").open("wb") as file:
        file.seek(start * 4)
        file.write(np.array([200_000, 7, 199_999], "<u4").tobytes())
    store = store_of([tmp_path, tmp_path], [start + 3] * 2, "<u4")
    documents = DocumentTable(np.array([(3, 1, 0)], HISTOGRAM_DTYPE), all_at(2 * start + 3, 1), store)
    assert EpochSampler(documents, 3, False, 0).sequence(0).tokens.tolist() == [200_000, 7, 199_999]


def test_a_shard_that_is_purged_during_training_is_named(tmp_path):
    np.arange(10_000, dtype="<u2").tofile(tmp_path / "tokens.bin")
    store = store_of([tmp_path, tmp_path / "gone"], [10_000, 5])
    assert store.read(9000, 2).tolist() == [9000, 9001]
    (tmp_path / "tokens.bin").write_bytes(b"")
    with pytest.raises(UserError, match=r"tokens\.bin has been cut short"):
        store.read(9000, 2)
    with pytest.raises(UserError, match=r"gone/tokens\.bin cannot be read"):
        store.read(10_000, 2)


def test_thousands_of_shards_keep_few_files_open(tmp_path):
    folders = [tmp_path / str(number) for number in range(2000)]
    for number, folder in enumerate(folders):
        folder.mkdir()
        np.array([number], "<u2").tofile(folder / "tokens.bin")
    store, before = store_of(folders, [1] * 2000), psutil.Process().num_fds()
    assert [int(store.read(number, 1)[0]) for number in range(2000)] == list(range(2000))
    assert psutil.Process().num_fds() - before <= 64


@pytest.mark.parametrize(
    ("seq_len", "keep_whole", "rows"),
    [(4096, False, "7836ecb70d4084bb"), (131_072, True, "ae2950ec191778eb")],
    ids=["pretraining", "extension"],
)
def test_a_trillion_tokens_need_no_index_of_rows(tmp_path, seq_len, keep_whole, rows):
    """A billion documents that all start at one place, and so take no memory. Their rows are pinned too."""
    np.arange(2001, dtype="<u2").tofile(tmp_path / "tokens.bin")
    classes = np.array([(length, 500_001, 0) for length in range(2, 2002)], HISTOGRAM_DTYPE)
    places = all_at(0, int(classes["count"].sum()))
    epochs = EpochSampler(DocumentTable(classes, places, store_of([tmp_path], [2001])), seq_len, keep_whole, 0)
    assert 0.98 < epochs.documents.tokens / (epochs.sequences_per_epoch * seq_len) <= 1
    lengths = [epochs.sequence(index).lengths for index in (0, 10**9, 2**50)]
    assert all(sum(each) > 0.98 * seq_len for each in lengths)
    assert hashlib.sha256(repr(lengths).encode()).hexdigest()[:16] == rows


@pytest.mark.parametrize("name", ["shards_v1", "shards_v2", "prepared_v2", "prepared_v3", "prepared_v4"])
def test_every_format_is_read_without_writing_to_its_folder(tmp_path, name):
    """Migration happens in memory, so an old cache or prepared folder may be read-only."""
    folder = shutil.copytree(FIXTURE.with_name(name), tmp_path / name)

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    before = snapshot()
    if name.startswith("shards"):
        corpus = open_fixture(folder)
    else:
        data = DataConfig(kind="tokens", paths=[str(folder)], cache_dir=str(tmp_path / "cache"))
        corpus = prepare(data, TokenizerConfig())
    index = corpus.indexes["main"]
    assert len(index.train.store.read(index.train.start(0), 2)) == 2
    assert index.verify() > 0
    assert snapshot() == before
