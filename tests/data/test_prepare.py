import fcntl
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from gptoss_train.config.data import DataConfig, MixtureEntry, SourceConfig, TokenizerConfig, check_mixture
from gptoss_train.data import cache
from gptoss_train.data.corpus import open_corpus
from gptoss_train.data.pipeline import prepare_array_task
from gptoss_train.data.preparation import shard_builder
from gptoss_train.data.preparation import tokenizing as batches
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.tokenizer.core import Tokenizer, train_bpe
from gptoss_train.errors import UserError
from tests.data.corpora import (
    byte_tokenizer,
    corpus_of,
    files,
    prepare,
    prose,
    signature,
    stage,
    stored,
    texts_of_lengths,
    write_jsonl,
)

BPE = TokenizerConfig()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Five files, each of which makes a shard in many batches."""
    monkeypatch.setattr(shard_builder, "GROUP_BYTES", 1)
    monkeypatch.setattr(batches, "BATCH_BYTES", 1000)
    for number in range(5):
        write_jsonl(tmp_path / "texts" / f"{number}.jsonl", [None, *prose(60, number), ""])
    return tmp_path / "texts"


@pytest.fixture
def tokenized(monkeypatch):
    """Collects the texts that are tokenized."""
    texts, original = [], Tokenizer.encode_batch
    monkeypatch.setattr(Tokenizer, "encode_batch", lambda self, batch: texts.extend(batch) or original(self, batch))
    return texts


def shard_bytes(data):
    root = Path(data.cache_dir)
    return {path.relative_to(root): path.read_bytes() for path in root.glob("shards/*/[!.]*")}


def test_shards_are_the_same_for_any_workers_and_any_array(tmp_path, folder, tokenized):
    alone, many, array = (files(tmp_path / str(workers), folder, workers=workers) for workers in (1, 5, 2))
    prepare(alone, BPE)
    prepare(many, BPE)
    tokenized.clear()
    for task in (2, 0, 1):
        prepare_array_task(DataPreparer(array, print), BPE, 512, ["main"], task, 3)
    assert len(tokenized) == 300
    prepare(array, BPE)
    assert len(tokenized) <= 301  # measuring tokens' bytes encodes one letter
    assert len(shard_bytes(alone)) == 25
    assert shard_bytes(alone) == shard_bytes(many) == shard_bytes(array)


KILLED = """
import os, signal, sys
from pathlib import Path
from gptoss_train.data.preparation import tokenizing as batches, shard_builder
from gptoss_train.data.store import shards
from tests.data.corpora import files, prepare

shard_builder.GROUP_BYTES, batches.BATCH_BYTES, shard_builder.COMMIT_SECONDS = 1, 1000, 0
write_record, folders = shards.write_record, set()

def die_before_a_commit(path, state):
    folders.add(path.parent)
    if len(folders) == 3 and state["documents"] > 30:
        os.kill(os.getpid(), signal.SIGKILL)
    write_record(path, state)

shards.write_record = die_before_a_commit
prepare(files(Path(sys.argv[1]), sys.argv[2], val_fraction=0))
"""


def test_a_killed_preparation_goes_on_within_the_file_where_it_stopped(tmp_path, folder, tokenized):
    command = [sys.executable, "-c", KILLED, tmp_path / "killed", folder]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600).returncode == -signal.SIGKILL
    killed, clean = (files(tmp_path / name, folder, val_fraction=0) for name in ("killed", "clean"))
    resumed = prepare(killed)
    assert 150 <= len(tokenized) < 165
    assert resumed.summary() == prepare(clean).summary()
    assert shard_bytes(killed) == shard_bytes(clean)


def prepare_as_a_job(data, locks, start):
    """In a process of its own: the texts that it is left with, and how many it tokenized."""
    shard_builder.GROUP_BYTES, batches.BATCH_BYTES = 1, 1000
    if not locks:
        fcntl.flock = mock.Mock(side_effect=OSError("no locks available"))
    with mock.patch.object(Tokenizer, "encode_batch", autospec=True, side_effect=Tokenizer.encode_batch) as encoded:
        start.wait(60)
        return stored(prepare(data, BPE)), sum(len(call.args[1]) for call in encoded.call_args_list)


@pytest.mark.parametrize("locks", [True, False], ids=["locks", "a file system without locks"])
def test_jobs_that_share_a_cache_agree(tmp_path, folder, locks):
    data, spawn = files(tmp_path, folder, val_fraction=0), multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(3, spawn) as pool:
        start = manager.Barrier(3)
        jobs = [pool.submit(prepare_as_a_job, data, locks, start) for _ in range(3)]
        texts, counts = zip(*(job.result() for job in jobs), strict=True)
    assert texts == (sorted(text for number in range(5) for text in prose(60, number)),) * 3
    assert sum(counts) == 300 or not locks


def test_the_cache_serves_the_ready_tokenizer_and_ranks_that_see_no_input(tmp_path, folder, tokenized):
    data, lines = files(tmp_path, folder), []
    first = prepare(data, BPE)
    first.tokenizer.save(tmp_path / "checkpoint")
    tokenized.clear()
    again = [prepare(data, each, report=lines.append) for each in (BPE, Tokenizer.load(tmp_path / "checkpoint"))]
    shutil.rmtree(folder)
    described = json.loads(json.dumps(first.to_json()))
    for corpus in (*again, open_corpus(data, described)):
        assert corpus.stream(stage(32), 0).fingerprint == first.stream(stage(32), 0).fingerprint
        assert signature(corpus.stream(stage(32), 0)) == signature(first.stream(stage(32), 0))
    assert (tokenized, lines) == ([], [])
    shutil.rmtree(data.cache_dir)
    with pytest.raises(UserError, match=r"This rank cannot see .*indexes.* Put data\.cache_dir"):
        open_corpus(data, described)


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o400), Path.touch], ids=["chmod", "touch"])
def test_only_a_change_of_content_redoes_work(tmp_path, folder, tokenized, change):
    def made():
        paths = (path for path in tmp_path.glob("cache/[sit]*/*/*") if path.is_file())
        return {path: path.stat().st_mtime_ns for path in paths}

    data, lines = files(tmp_path, folder), []
    prepare(data, BPE)
    before = made()
    tokenized.clear()
    change(folder / "2.jsonl")
    prepare(data, BPE, report=lines.append)
    assert (made(), lines, tokenized) == (before, [], [])


def test_the_cache_notices_an_edit_that_keeps_size_and_date(tmp_path, folder, tokenized):
    data, path = files(tmp_path, folder, val_fraction=0), folder / "2.jsonl"
    prepare(data)
    before = path.stat()
    path.write_text(path.read_text().replace("moon", "MOON"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    tokenized.clear()
    assert any("MOON" in text for text in stored(prepare(data)))
    assert len(tokenized) == 60


def test_the_cache_notices_a_changed_tokenizer_file_and_text_field(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "the moon", "title": "tides"}\n')
    data = files(tmp_path, tmp_path / "a.jsonl", val_fraction=0)
    for tokenizer in (byte_tokenizer(), train_bpe(prose(50), 300)):
        tokenizer.save(tmp_path / "tokenizer")
        corpus = prepare(data, TokenizerConfig(kind="hf", name=str(tmp_path / "tokenizer")))
        assert corpus.indexes["main"].train.tokens == len(tokenizer.encode("the moon")) + 1
    assert stored(prepare(replace(data, text_field="title"), tokenizer)) == ["tides"]


def test_moved_files_are_not_tokenized_again(tmp_path, folder, tokenized):
    before = prepare(files(tmp_path, folder, val_fraction=0), BPE).stream(stage(32), 0)
    tokenized.clear()
    after = prepare(files(tmp_path, folder.rename(tmp_path / "moved"), val_fraction=0), BPE).stream(stage(32), 0)
    assert (after.fingerprint, tokenized) == (before.fingerprint, [])


def test_rows_depend_on_the_documents_and_not_on_their_files(tmp_path):
    texts = prose(80)
    (tmp_path / "many").mkdir()
    for number, text in enumerate(reversed(texts)):
        (tmp_path / "many" / f"{number}.txt").write_text(text + "\n")
    one = prepare(files(tmp_path / "a", write_jsonl(tmp_path / "one.jsonl", texts)), BPE)
    many = prepare(files(tmp_path / "b", tmp_path / "many"), BPE)
    for each in (stage(32), stage(128, 32)):
        assert one.stream(each, 0).fingerprint == many.stream(each, 0).fingerprint
        assert signature(one.stream(each, 0)) == signature(many.stream(each, 0))


@pytest.mark.parametrize(
    "lost",
    ["shards/*/tokens.bin", "indexes/*/index.json", "shards/*/*.sums", "indexes/*/*.npy", "records/*", "tokenizers/*"],
)
def test_what_a_purge_removed_is_prepared_again(tmp_path, folder, lost):
    data = files(tmp_path, folder)
    before = stored(prepare(data, BPE))
    for path in (tmp_path / "cache").glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert stored(prepare(data, BPE)) == before


def test_a_token_cap_takes_the_first_documents_and_can_be_raised(tmp_path, folder, tokenized):
    texts = [text for number in range(5) for text in prose(60, number)]
    for cap in (12_000, 3000, 25_000):
        count = next(n for n in range(300) if sum(len(text) + 1 for text in texts[:n]) >= cap)
        assert stored(prepare(files(tmp_path, folder, val_fraction=0, max_tokens=cap))) == sorted(texts[:count])
    assert not set(prose(60, 3)) & set(tokenized)
    assert tokenized.count(texts[0]) == 1


def test_preparing_reports_progress_and_ends_with_a_histogram(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "REPORT_SECONDS", 0)
    path, lines = write_jsonl(tmp_path / "a.jsonl", [*texts_of_lengths([4, 7, 7, 32]), None]), []
    prepare(files(tmp_path, path, val_fraction=0), report=lines.append)
    assert lines[1].startswith("main, shard 1 of 1: 4 documents, 50 tokens")
    assert lines[2].startswith("main: 4 document(s) and 50 tokens to train on")
    assert [line.split()[:5] for line in (lines[4], lines[-1])] == [
        ["4", "-", "7", "3", "36.0%"],
        ["32", "-", "63", "1", "64.0%"],
    ]


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match=r"data\.cache_dir=.* cannot be written"):
        corpus_of(tmp_path, ["x"])


@pytest.mark.thorough
def test_the_default_corpus_has_long_documents_on_both_sides(tmp_path):
    corpus = prepare(DataConfig(kind="stdlib", cache_dir=str(tmp_path)), TokenizerConfig(sample_mb=1), 2048)
    index = corpus.indexes["main"]
    assert index.train.longest > 131_072
    assert index.held_out.histogram["length"].min() > 16_384
    assert 1e6 < index.train.tokens < 5e6


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (DataConfig(kind="stdlib", paths=["a.txt"]).check, r"data\.paths=.* no effect.* Add data=files"),
        (DataConfig(kind="hub").check, r"data\.dataset is not set"),
        (DataConfig(encoding="utf-9").check, r"data\.encoding=utf-9 is unknown"),
        (DataConfig(sources={"b": SourceConfig(val_fraction=0.9)}).check, r"data\.sources\.b\.val_fraction=0\.9"),
        (DataConfig(sources={"main": SourceConfig()}).check, r"data\.sources\.main"),
        (TokenizerConfig(kind="hf").check, r"tokenizer\.name is not set"),
        (TokenizerConfig(name="gpt2").check, "Add tokenizer=hf"),
        (lambda: check_mixture("m", {"books": MixtureEntry()}, DataConfig()), r"define data\.sources\.books"),
        (lambda: check_mixture("m", {"main": MixtureEntry(weight=0)}, DataConfig()), "Every weight in m is 0"),
        (lambda: check_mixture("m", {"main": MixtureEntry(weight=-1)}, DataConfig()), r"m\.main\.weight=-1"),
    ],
)
def test_bad_settings_name_the_key(check, message):
    with pytest.raises(UserError, match=message):
        check()
