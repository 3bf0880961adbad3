"""Held-out text is known in whatever form another source has it."""

import json

import numpy as np
import pytest

from gptoss_train.config.data import SourceConfig, TokenizerConfig
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation import duplicates, tokenizer_cache
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.record import TableRecord
from gptoss_train.errors import UserError
from gptoss_train.evaluation.eval_text import EvalText
from tests.data.corpora import byte_tokenizer, files, prepare, prose, stage, stored, write_jsonl

TEXTS = prose(12, words=(12, 24))
FORMS = ["bare", "newline", "padded", "separator first", "packed", "binary"]


def written(folder, texts, form):
    """Write the texts in one form. Returns the kind of their source, and their path."""
    folder.mkdir()
    tokenizer, path = byte_tokenizer(), folder / "texts.jsonl"
    if template := {"bare": "{}", "newline": "{}\n", "padded": "\n {}\u00a0\r\n"}.get(form):
        return "files", write_jsonl(path, [template.format(text) for text in texts])
    rows = [[tokenizer.separator, *tokenizer.encode(f"{text}\n")] for text in texts]
    if form == "binary":
        np.save(path := folder / "ids.npy", np.concatenate(rows).astype(np.uint16))
    else:
        rows = [rows[at] + rows[at + 1] for at in range(0, len(rows), 2)] if form == "packed" else rows
        path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return "tokens", str(path)


def with_exam(tmp_path, trained_form, exam_form, exam_texts, **settings):
    kind, path = written(tmp_path / "train", TEXTS, trained_form)
    exam_kind, exam_path = written(tmp_path / "exam", exam_texts, exam_form)
    sources = {"exam": SourceConfig(kind=exam_kind, val_paths=[exam_path], **settings)}
    data = files(tmp_path, path, kind=kind, val_fraction=0, sources=sources)
    return prepare_corpus(DataPreparer(data, print), byte_tokenizer(), 512, ["main"], ["exam"])


@pytest.mark.parametrize("exam_form", FORMS)
@pytest.mark.parametrize("trained_form", FORMS)
def test_held_out_text_is_dropped_in_any_form(tmp_path, monkeypatch, trained_form, exam_form):
    monkeypatch.setattr(duplicates, "_BATCH_TOKENS", 300)
    corpus = with_exam(tmp_path, trained_form, exam_form, TEXTS[:4])
    (table,) = corpus.trained_tables("main").values()
    places = [place for _, *columns in table.chunks() for place in zip(*columns, strict=True)]
    trained = " ".join(corpus.tokenizer.decode(table.store.read(int(start), int(size))) for start, size in places)
    assert [text for text in TEXTS if text in trained] == TEXTS[4:]


@pytest.mark.parametrize(("texts", "version"), [(prose(4, 1), 2), (TEXTS[:4], 1)], ids=["other text", "begun run"])
def test_rows_stay_as_they_are(tmp_path, texts, version):
    corpus = with_exam(tmp_path, "newline", "bare", texts, reader_version=version)
    alone = prepare(files(tmp_path, *corpus.data.paths, val_fraction=0))
    assert stored(alone) and corpus.stream(stage(64), 0).fingerprint == alone.stream(stage(64), 0).fingerprint


@pytest.mark.parametrize("form", ["newline", "binary"])
def test_a_recorded_table_is_searched_for_copies_too(tmp_path, form):
    corpus = with_exam(tmp_path, form, "bare", TEXTS[:4])
    table = TableRecord.from_table("main", corpus.indexes["main"].train).find(corpus.data.cache, corpus.tokenizer)
    held_out = DataPreparer(corpus.data, print).make_held_out_set([corpus.held_out_text("exam")], corpus.tokenizer)
    assert held_out.find_in_table(table).tolist() == sorted(corpus.held_out_text("exam").hashes().tolist())


def test_a_large_shard_is_read_once(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_MIN_CACHED_TOKENS", 0)
    data = with_exam(tmp_path, "newline", "bare", TEXTS[:4]).data
    monkeypatch.delattr(duplicates.AliasFinder, "_compute")
    assert prepare_corpus(DataPreparer(data, print), byte_tokenizer(), 512, ["main"], ["exam"]).dropped == {"main": 4}


def test_plain_files_in_val_paths_reach_neither_training_nor_the_tokenizer(tmp_path, monkeypatch):
    (exam := tmp_path / "exam.txt").write_text(f"{TEXTS[0]}\n")
    sample = []
    monkeypatch.setattr(tokenizer_cache, "train_bpe", lambda texts, _: sample.extend(texts) or byte_tokenizer())
    data = files(tmp_path, written(tmp_path / "train", TEXTS, "newline")[1], val_paths=[str(exam)])
    corpus = prepare_corpus(DataPreparer(data, print), TokenizerConfig(), 512, ["main"])
    assert corpus.dropped == {"main": 1} and sample == [f"{text}\n" for text in TEXTS[1:]]


def test_a_tokenizer_is_not_learnt_from_a_main_source_that_is_all_held_out(tmp_path):
    web = SourceConfig(paths=[write_jsonl(tmp_path / "web.jsonl", TEXTS)])
    data = files(tmp_path, val_paths=[write_jsonl(tmp_path / "exam.jsonl", TEXTS[:2])], sources={"web": web})
    with pytest.raises(UserError, match="tokenizer=bpe learns from that text"):
        prepare_corpus(DataPreparer(data, print), TokenizerConfig(), 512, ["web"], ["main"])


def test_eval_calls_a_folders_validation_files_its_validation_split(tmp_path):
    write_jsonl(tmp_path / "corpus/train.jsonl", TEXTS[1:])
    write_jsonl(tmp_path / "corpus/validation.jsonl", TEXTS[:1])
    assert EvalText(files(tmp_path, tmp_path / "corpus"), ["main"]).describe().startswith("the validation split of")
