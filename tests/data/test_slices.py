"""Preparing only what a run needs. Sizes are scaled down, and each byte is a token, so the texts give every count."""

import gzip
import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import pytest

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.corpus import open_corpus
from gptoss_train.data.pipeline import prepare_array_task, prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.sampling.stream import first_sequence_index
from gptoss_train.data.slices import DataDemand
from gptoss_train.errors import UserError
from tests.data.chats import conversations, write_rows
from tests.data.corpora import byte_tokenizer, files, flip, prepare, stage, stored, texts_of_lengths, write_jsonl

LENGTH = 40  # of a short document, which fills a row of this length exactly
TOPICS = ("abc", "def", "ghi", "jkl")
DOCUMENTS = 5000  # of each topic


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr("gptoss_train.data.slices.MIN_SLICE_TOKENS", 4000)
    monkeypatch.setattr("gptoss_train.data.preparation.shard_builder.GROUP_BYTES", 1)


@pytest.fixture
def many_blocks(monkeypatch):
    monkeypatch.setattr("gptoss_train.data.slices.BLOCK_BYTES", 1)


@pytest.fixture(scope="module")
def texts():
    """Sorted by topic, as a crawl is by site."""
    return [text for topic in TOPICS for text in texts_of_lengths([LENGTH] * DOCUMENTS, letters=topic)]


def split_into(folder, texts, count, **settings):
    size = len(texts) // count
    for number in range(count):
        write_jsonl(folder / "texts" / f"{number:03d}.jsonl", texts[number * size : (number + 1) * size])
    return files(folder, folder / "texts", **settings)


def rows(count, name="first", **mixture):
    return stage(LENGTH, name=name, steps=count, **mixture)


def prepared(data, *stages, after=None, current=None, report=None, scored=()):
    """As a new run prepares it, or one that has begun the stage `current` on the corpus `after`."""
    demand = DataDemand(stages, after.slices if after else {}, current)
    names = {name for each in stages for name in each.sources}
    preparation = DataPreparer(data, report or (lambda line: None))
    return prepare_corpus(preparation, byte_tokenizer(), 512, names, scored, demand=demand)


def trained_on(corpus, one, count=None):
    stream = corpus.stream(one, 0)
    return [corpus.tokenizer.decode(stream.sequence(index).tokens[:-1]) for index in range(count or one.steps)]


def held_out(corpus):
    return sorted(
        corpus.tokenizer.decode(row.tokens[:-1]) for row in corpus.held_out_sequences(LENGTH, 10**6, ["main"])
    )


def tokenized(data):
    """The tokens in the cache, by the sizes of its files."""
    return sum(path.stat().st_size for path in data.cache.glob("shards/*/tokens.bin")) // 2


@pytest.mark.parametrize("inputs", [1, 8, 80])
def test_a_short_run_tokenizes_a_fair_sample_of_a_sorted_source_and_repeats_nothing(
    tmp_path, texts, many_blocks, inputs
):
    data, short = split_into(tmp_path, texts, inputs), rows(800)
    seen = trained_on(prepared(data, short), short)
    assert len(set(seen)) == 800 and set(seen) <= set(texts)
    held = 0.05 * len(texts) * LENGTH  # the held-out share of so small a source
    assert tokenized(data) < 1.5 * 800 * LENGTH + held
    topics = Counter(next(topic for topic in TOPICS if text[0] in topic) for text in seen)
    assert all(150 < topics[topic] < 250 for topic in TOPICS)  # 200, within four standard deviations


def test_stages_and_entries_share_no_document_and_train_on_none_that_is_held_out(tmp_path, texts):
    data = split_into(tmp_path, texts, 4)
    first, second = rows(300), rows(400, "second", one={"source": "main"}, other={"source": "main"})
    corpus = prepared(data, first, second)
    seen = trained_on(corpus, first) + trained_on(corpus, second)
    assert len(set(seen)) == 700
    whole = prepare(replace(data, cache_dir=str(tmp_path / "whole")))
    assert held_out(corpus) == stored(whole, "held_out")
    assert not set(seen) & set(held_out(corpus))


def test_held_out_files_are_whole_and_their_copies_are_not_trained_on(tmp_path, texts):
    data = split_into(tmp_path, texts, 4, val_paths=[write_jsonl(tmp_path / "exam.jsonl", texts[::4])])
    corpus = prepared(data, short := rows(500))
    assert held_out(corpus) == sorted(texts[::4])
    assert len(set(trained_on(corpus, short)) - set(texts[::4])) == 500


@pytest.mark.parametrize("before", ["regrouped", "whole", "shorter", "longer", "array"])
def test_the_rows_depend_neither_on_the_files_nor_on_what_the_cache_held(tmp_path, texts, before):
    run = rows(500)
    expected = trained_on(prepared(split_into(tmp_path / "plain", texts, 4), run), run)
    data = split_into(tmp_path, texts[::-1] if before == "regrouped" else texts, 10 if before == "regrouped" else 4)
    if before == "whole":
        prepare(data)
    elif before == "array":
        for task in range(3):
            prepare_array_task(DataPreparer(data, print), byte_tokenizer(), 512, ["main"], task, 3, DataDemand([run]))
    elif before != "regrouped":
        prepared(data, rows(150 if before == "shorter" else 2000))
    had = tokenized(data)
    assert trained_on(prepared(data, run), run) == expected
    if before == "array":  # its tasks go by an estimate, and the last command makes up for any shortfall
        assert had > 500 * LENGTH and tokenized(data) - had < 0.2 * 500 * LENGTH
    else:
        assert (tokenized(data) == had) == (before in ("whole", "longer"))
    assert tokenized(data) <= len(texts) * LENGTH


def test_touched_files_are_not_tokenized_again(tmp_path, texts):
    data, run = split_into(tmp_path, texts, 4), rows(500)
    expected, had = trained_on(prepared(data, run), run), tokenized(data)
    for path in (tmp_path / "texts").iterdir():
        os.utime(path, (0, 0))
    assert trained_on(prepared(data, run), run) == expected
    assert tokenized(data) == had


@pytest.mark.parametrize("inputs", [4, 80])
def test_a_lengthened_stage_keeps_its_rows_and_repeats_only_once_the_source_is_used_up(
    tmp_path, texts, many_blocks, inputs
):
    data = split_into(tmp_path, texts[::5], inputs)
    corpus = prepared(data, short := rows(200))
    seen, exam = trained_on(corpus, short), held_out(corpus)
    substitute = corpus.stream(short, 0).sequence(first_sequence_index(short, 3, 1)).tokens.tolist()
    every = stored(prepare(replace(data, cache_dir=str(tmp_path / "whole"))))
    for count in (700, 1500, 5000):
        corpus = prepared(data, longer := rows(count), after=corpus, current="first")
        now = trained_on(corpus, longer)
        assert now[: len(seen)] == seen and held_out(corpus) == exam
        assert corpus.stream(longer, 0).sequence(first_sequence_index(longer, 3, 1)).tokens.tolist() == substitute
        distinct = min(count, len(every))
        assert len(set(now[:distinct])) == distinct
        seen = now
    assert tokenized(data) == len(texts[::5]) * LENGTH  # each document once


def test_a_later_stage_that_is_lengthened_sees_every_document_before_it_repeats_one(tmp_path, texts):
    data, stages = split_into(tmp_path, texts[::10], 4), [rows(600), rows(200, "second")]
    every = stored(prepare(replace(data, cache_dir=str(tmp_path / "whole"))))
    longer = rows(len(every), "second")
    corpus = prepared(data, longer, after=prepared(data, *stages), current="second")
    assert sorted(trained_on(corpus, longer)) == every


def test_a_lengthened_stage_notices_a_change_in_its_further_text(tmp_path, texts):
    data = split_into(tmp_path, texts, 4)
    longer = prepared(data, rows(900), after=prepared(data, rows(200)), current="first")
    last = trained_on(longer, rows(900))[-1]
    split_into(tmp_path, ["" if text == last else text for text in texts], 4)
    with pytest.raises(UserError, match="has changed since stage first was lengthened"):
        prepared(data, rows(900), after=longer, current="first")


@pytest.mark.parametrize("place", ["first file", "last file"])
def test_an_entry_gets_enough_long_documents_wherever_they_lie(tmp_path, texts, place):
    long = texts_of_lengths([400] * 300)
    data = split_into(tmp_path, texts, 4, val_fraction=0)
    write_jsonl(tmp_path / "texts" / ("0.jsonl" if place == "first file" else "z.jsonl"), long)
    extension = stage(400, 40, steps=60, long={"source": "main", "min_length": 100})
    seen = trained_on(prepared(data, extension), extension)
    assert len(set(seen)) == 60 and set(seen) <= set(long)
    assert tokenized(data) < 0.7 * (len(texts) * LENGTH + 300 * 400)


@pytest.mark.parametrize(
    ("documents", "steps", "settings"),
    [(90, 5, {}), (1000, 1500, {}), (4000, 100, {"prepare_all": True}), (4000, 100, {"max_tokens": 50_000})],
)
def test_a_small_source_a_long_stage_and_a_stated_choice_give_the_rows_of_the_whole(
    tmp_path, texts, documents, steps, settings
):
    data, run = split_into(tmp_path, texts[:documents], 2, **settings), rows(steps)
    corpus, whole = prepared(data, run), prepare(replace(data, cache_dir=str(tmp_path / "whole")))
    assert corpus.stream(run, 0).fingerprint == whole.stream(run, 0).fingerprint
    assert trained_on(corpus, run) == trained_on(whole, run)
    assert corpus.summary() == whole.summary()


def test_compressed_files_that_hold_more_than_their_size_suggests_give_the_same_rows(tmp_path, texts):
    run, path = rows(500), tmp_path / "texts.jsonl.gz"
    path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))
    plain = prepared(split_into(tmp_path / "plain", texts, 4), run)
    assert trained_on(prepared(files(tmp_path, path), run), run) == trained_on(plain, run)


def test_conversations_are_sampled_too(tmp_path):
    data = files(tmp_path, write_rows(tmp_path / "chats.jsonl", conversations(600)), kind="chat")
    run = stage(1024, steps=6)
    corpus = prepared(data, run)
    assert len(corpus.indexes["main"].train) < 300
    parts = [part for index in range(6) for part in corpus.stream(run, 0).origin(index)[1]]
    assert len({(part.document_start, part.offset) for part in parts}) == len(parts) > 6


@pytest.mark.parametrize("has_files", [False, True])
def test_a_source_that_is_only_scored_has_its_held_out_text_and_little_else(tmp_path, texts, has_files):
    exam = [write_jsonl(tmp_path / "exam.jsonl", texts[:9])] if has_files else []
    data = split_into(tmp_path, texts, 4, val_paths=exam)
    corpus = prepared(data, scored=["main"])
    assert held_out(corpus) == stored(prepare(replace(data, cache_dir=str(tmp_path / "whole"))), "held_out")
    assert tokenized(data) < (len(held_out(corpus)) + 100) * LENGTH


def test_a_slice_loses_the_text_that_another_source_holds_out(tmp_path, texts):
    copy = SourceConfig(paths=[str(tmp_path / "texts")], val_fraction=0)
    data = split_into(tmp_path, texts, 4, sources={"copy": copy})
    corpus = prepared(data, run := rows(2000, main={}, copy={}))
    assert corpus.dropped["copy"] > 0
    assert not set(trained_on(corpus, run, 4000)) & set(held_out(corpus))


def test_another_rank_opens_the_same_slices_and_a_damaged_one_is_made_again(tmp_path, texts, many_blocks):
    data, run = split_into(tmp_path, texts, 80), rows(300)
    corpus = prepared(data, run)
    other = open_corpus(data, json.loads(json.dumps(corpus.to_json())))
    expected = trained_on(corpus, run)
    assert (trained_on(other, run), held_out(other)) == (expected, held_out(corpus))
    flip(max(data.cache.glob("indexes/*/selected.places.npy"), key=lambda path: path.stat().st_size))
    with pytest.raises(UserError, match="prepares it again"):
        trained_on(prepared(data, run), run)
    assert trained_on(prepared(data, run), run) == expected
    shutil.rmtree(data.cache)
    assert trained_on(prepared(data, run, after=corpus, current="first"), run) == expected
