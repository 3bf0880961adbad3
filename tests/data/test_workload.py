"""The refusals that come before any tokenizing: too little disk, and too long a wait for GPUs."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.pipeline import check_workload, prepare_array_task, prepare_corpus
from gptoss_train.data.preparation.folder_writer import write_prepared_folder
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.slices import DataDemand
from gptoss_train.errors import UserError
from gptoss_train.remote.copies import fetch_files
from gptoss_train.remote.filesystem import RemotePath
from tests.data.corpora import byte_tokenizer, files, prepare, prose, stage, texts_of_lengths, write_jsonl


def with_free_space(monkeypatch, free):
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)


def on_gpus(data):
    return DataPreparer(data, lambda line: None, holds_gpus=True)


@pytest.fixture
def huge(tmp_path):
    """A file of 440 GB that takes no room. Reading any of it would be refused as a hole."""
    with (tmp_path / "web.jsonl").open("wb") as file:
        file.truncate(440 * 10**9)
    return files(tmp_path, tmp_path / "web.jsonl", workers=16)


@pytest.fixture
def small(tmp_path):
    """Even this takes longer than it allows."""
    return files(tmp_path, write_jsonl(tmp_path / "texts.jsonl", prose(3000)), max_prepare_minutes=1e-6)


def test_too_little_disk_is_refused_with_the_sizes_before_anything_is_read(huge, monkeypatch):
    with_free_space(monkeypatch, 50 * 10**9)
    with pytest.raises(
        UserError, match=r"main: 100.0B tokens.* needs about 205.2 GB in .*cache, which has 50.0 GB free"
    ):
        prepare(huge)  # 440 GB at 4.4 bytes a token, and then 2 bytes and the index for each
    assert not huge.cache.exists()


def test_gpus_are_not_held_for_a_long_preparation_but_only_what_the_run_needs_counts(huge, monkeypatch):
    with_free_space(monkeypatch, 10**13)
    long = DataDemand([stage(4096, steps=10_000, rows=1000)])  # 41B tokens, at 16 x 0.3M a second
    with pytest.raises(
        UserError, match=r"idle for about 2.4 hours on 16 .*41.8B tokens, 169.3 GB(.|\n)*gptoss prepare"
    ):
        check_workload(on_gpus(huge), TokenizerConfig(), 201_088, ["main"], long)
    check_workload(DataPreparer(huge, print), TokenizerConfig(), 201_088, ["main"], long)
    check_workload(on_gpus(replace(huge, max_prepare_minutes=None)), TokenizerConfig(), 201_088, ["main"], long)
    check_workload(on_gpus(replace(huge, max_tokens=1e9)), TokenizerConfig(), 201_088, ["main"], long)


@pytest.mark.parametrize("how", ["whole", "sampled", "array", "capped", "touched", "ids"])
def test_prepared_data_is_refused_neither_for_time_nor_for_space(small, tmp_path, monkeypatch, how):
    monkeypatch.setattr("gptoss_train.data.slices.MIN_SLICE_TOKENS", 4000)
    demand, tokenizer = DataDemand([stage(64, steps=100)]), byte_tokenizer()
    data = replace(small, max_tokens=9000) if how == "capped" else small
    if how == "ids":
        np.save(tmp_path / "ids.npy", np.array([*range(1, 99), tokenizer.separator] * 50, np.uint16))
        data = replace(
            small, kind="tokens", paths=[str(tmp_path / "ids.npy")], val_fraction=0, max_prepare_minutes=1e-9
        )
    with pytest.raises(UserError, match="keep the GPUs idle"):
        prepare_corpus(on_gpus(data), tokenizer, 512, ["main"], demand=demand)
    assert not list(data.cache.glob("shards/*"))
    if how == "array":
        prepare_array_task(DataPreparer(data, print), tokenizer, 512, ["main"], 0, 1, demand)
    else:
        prepare_corpus(DataPreparer(data, print), tokenizer, 512, ["main"], demand=None if how == "whole" else demand)
    if how == "touched":
        os.utime(data.paths[0], (0, 0))
    with_free_space(monkeypatch, 0)
    check_workload(on_gpus(data), tokenizer, 512, ["main"], demand)
    assert prepare_corpus(on_gpus(data), tokenizer, 512, ["main"], demand=demand).indexes["main"].train


def test_a_search_for_rare_long_documents_is_judged_once_their_share_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr("gptoss_train.data.slices.MIN_SLICE_TOKENS", 4000)
    texts = texts_of_lengths([40] * 20_000 + [400] * 30)
    data = files(tmp_path, write_jsonl(tmp_path / "texts.jsonl", texts), workers=1, max_prepare_minutes=0.2 / 60)
    demand = DataDemand([stage(400, 40, steps=25, long={"source": "main", "min_length": 100})])
    check_workload(on_gpus(data), byte_tokenizer(), 512, ["main"], demand)  # 11,000 tokens would take 0.04 s
    with pytest.raises(UserError, match="keep the GPUs idle"):
        prepare_corpus(on_gpus(data), byte_tokenizer(), 512, ["main"], demand=demand)


def test_a_download_and_a_prepared_folder_are_refused_for_space_before_they_begin(small, tmp_path, monkeypatch):
    corpus = prepare(small)
    (tmp_path / "weights").write_bytes(bytes(7000))
    with_free_space(monkeypatch, 6000)
    with pytest.raises(UserError, match=r"weights needs about 7\.0 kB in .*copies, which has 6\.0 kB free"):
        fetch_files({tmp_path / "copies" / "weights": RemotePath(f"file://{tmp_path}/weights").file()}, print)
    with pytest.raises(UserError, match=r"Writing out=.* needs about .* 6\.0 kB free"):
        write_prepared_folder(
            tmp_path / "out", DataPreparer(small, print), corpus.indexes, corpus.tokenizer, TokenizerConfig()
        )
    assert not (tmp_path / "copies").exists() and not list((tmp_path / "out").iterdir())
