import numpy as np
import pytest

from gptoss_train.config.data import SourceConfig, TokenizerConfig
from gptoss_train.data.preparation import holdout
from gptoss_train.data.store import index
from gptoss_train.errors import UserError
from tests.data import corpora
from tests.data.corpora import corpus_of, files, pieces, prepare, prose, stage, stored, write_jsonl


@pytest.mark.parametrize("survey_bytes", [10**8, 20_000], ids=["small source", "large source"])
def test_a_share_is_held_out_and_no_copy_of_it_is_trained_on(tmp_path, monkeypatch, survey_bytes):
    monkeypatch.setattr(holdout, "SURVEY_BYTES", survey_bytes)
    texts = prose(1500) * 2
    corpus = corpus_of(tmp_path, texts, val_fraction=0.1)
    train, held_out = stored(corpus), stored(corpus, "held_out")
    assert sorted(train + held_out) == sorted(texts)
    assert not set(train) & set(held_out)
    assert sum(map(len, held_out)) / sum(map(len, texts)) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("survey_bytes", [10**8, 1000], ids=["small source", "large source"])
@pytest.mark.parametrize("books", [1, 2, 5])
def test_a_few_books_still_train_and_validate(tmp_path, monkeypatch, books, survey_bytes):
    monkeypatch.setattr(holdout, "SURVEY_BYTES", survey_bytes)
    texts = prose(books, words=(4000, 5000))
    corpus = corpus_of(tmp_path, texts, val_fraction=None)
    train, (tail,) = stored(corpus), stored(corpus, "held_out")
    assert sorted(text if text in texts else text + tail for text in train) == sorted(texts)
    assert 0.005 < len(tail) / sum(map(len, texts)) < 0.06


def test_a_cap_on_many_small_files_holds_out_only_the_share(tmp_path):
    for number, text in enumerate(prose(300)):
        (tmp_path / f"{number:03}.txt").write_text(text)
    index = prepare(files(tmp_path, tmp_path, max_tokens=30_000, val_fraction=0.1)).indexes["main"]
    assert 0.04 < index.held_out.tokens / 30_000 < 0.16


def test_val_paths_win_over_paths_and_their_copies_are_dropped(tmp_path):
    texts = prose(20)
    write_jsonl(tmp_path / "all" / "train.jsonl", texts[:15])
    val = write_jsonl(tmp_path / "all" / "val.jsonl", texts[12:])
    corpus = prepare(files(tmp_path, tmp_path / "all", val_paths=[val]))
    assert (stored(corpus), stored(corpus, "held_out")) == (sorted(texts[:12]), sorted(texts[12:]))
    assert "3 training documents were left out" in corpus.summary()[1]


def trained(corpus, name):
    """The texts that a stage on one source gets, from one row that holds them all."""
    stream = corpus.stream(stage(100_000, 8, **{name: {}}), 0)
    return {piece.rstrip("\0") for piece in pieces(corpus, [stream.sequence(0)])}


def test_a_source_never_trains_on_the_held_out_text_of_another(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "CHUNK_DOCUMENTS", 7)
    write_jsonl(tmp_path / "all" / "rest.jsonl", prose(20))
    val = write_jsonl(tmp_path / "all" / "exam.jsonl", prose(5, 1))
    web = SourceConfig(paths=[str(tmp_path / "all")], val_fraction=0)
    lines = []
    corpus = prepare(files(tmp_path, tmp_path / "all", val_paths=[val], sources={"web": web}), report=lines.append)
    assert trained(corpus, "web") == set(prose(20))
    assert "  5 training document(s) were left out or cut short, as other sources hold them out" in lines


def test_two_sources_that_share_a_book_both_stop_at_the_earlier_cut(tmp_path):
    (text,) = prose(1, words=(4000, 4000))
    book = write_jsonl(tmp_path / "book.jsonl", [text])
    again = SourceConfig(paths=[book], val_fraction=0.2)
    corpus = prepare(files(tmp_path, book, val_fraction=0.1, sources={"again": again}))
    (longer_end,) = stored(corpus, "held_out", "again")
    assert trained(corpus, "main") == trained(corpus, "again") == {text.removesuffix(longer_end)}


def test_holding_out_everything_is_refused(tmp_path):
    train, val = (write_jsonl(tmp_path / name, prose(3)) for name in ("a.jsonl", "b.jsonl"))
    with pytest.raises(UserError, match="All the text of data is held out"):
        prepare(files(tmp_path, train, val_paths=[val]))
    with pytest.raises(UserError, match=r"Every file of data\.paths is also in data\.val_paths"):
        prepare(files(tmp_path, train, val_paths=[train]))


def test_the_tokenizer_learns_nothing_from_held_out_text(tmp_path):
    book, secret = prose(1, words=(4000, 4000))[0], " zqxjzqxj" * 40
    one_book = files(tmp_path, write_jsonl(tmp_path / "book.jsonl", [book + secret]))
    val = write_jsonl(tmp_path / "val.jsonl", [secret])
    with_copy = files(tmp_path, write_jsonl(tmp_path / "both.jsonl", [book, secret]), val_paths=[val])
    for data in (one_book, with_copy):
        corpus = prepare(data, TokenizerConfig())
        assert len(corpus.tokenizer.encode("zqxj")) == 4
        assert stored(corpus, "held_out")[0].endswith(secret)
        stream = corpus.stream(stage(64), 0)
        assert not any("z" in piece for piece in pieces(corpus, map(stream.sequence, range(200))))
    trained_on_it = files(tmp_path, *one_book.paths, val_fraction=0)
    assert len(prepare(trained_on_it, TokenizerConfig()).tokenizer.encode("zqxj")) < 4


def test_enough_rows_give_all_held_out_text_exactly_once(tmp_path):
    texts = prose(30, words=(1, 200))
    data = files(
        tmp_path, write_jsonl(tmp_path / "a.jsonl", ["x"]), val_paths=[write_jsonl(tmp_path / "b.jsonl", texts)]
    )
    corpus = prepare(data)
    rows = corpus.held_out_sequences(128, 10**9, ["main"])
    assert corpora.predictions(rows) == corpora.expected_predictions(corpus.tokenizer, texts)
    assert corpus.held_out_sequences(128, 0, ["main"]) == []


def test_a_few_rows_are_long_spread_over_the_book_and_shared_between_sources(tmp_path):
    (book,) = corpora.texts_of_lengths([10_000])
    train = write_jsonl(tmp_path / "a.jsonl", ["x"])
    other = SourceConfig(paths=[train], val_paths=[write_jsonl(tmp_path / "c.jsonl", ["OTHER"])])
    val = write_jsonl(tmp_path / "b.jsonl", [book])
    corpus = prepare(files(tmp_path, train, val_paths=[val], sources={"other": other}))
    short, *long = pieces(corpus, corpus.held_out_sequences(100, 5, ["main", "other"]))
    assert short == "OTHER\0"
    assert [len(piece) for piece in long] == [100] * 4
    assert np.array_equal([book.index(piece) // 2500 for piece in long], range(4))
