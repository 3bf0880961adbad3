import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from gptoss_train.config.data import RetrievalConfig, SourceConfig
from gptoss_train.data.sampling import epochs
from gptoss_train.data.sampling.shuffle import permutation, permuted_index
from gptoss_train.data.sequence import IGNORE_INDEX
from gptoss_train.errors import UserError
from tests.data import corpora
from tests.data.corpora import (
    corpus_of,
    files,
    first_epoch,
    pieces,
    prepare,
    prose,
    signature,
    stage,
    texts_of_lengths,
    write_jsonl,
)


def padding(rows):
    return 1 - sum(sum(row.lengths) for row in rows) / sum(len(row.tokens) for row in rows)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpus_of(tmp_path_factory.mktemp("prose"), prose(300))


@pytest.fixture(scope="module")
def two_sources(tmp_path_factory):
    """Lower-case documents of 20 and of 300 tokens, and upper-case ones that fill one and a half rows of 100."""
    folder = tmp_path_factory.mktemp("two")
    lower = write_jsonl(folder / "a.jsonl", texts_of_lengths([20] * 300 + [300] * 20))
    upper = write_jsonl(folder / "b.jsonl", texts_of_lengths([75, 75], letters="ABC"))
    return prepare(files(folder, lower, val_fraction=0, sources={"upper": SourceConfig(paths=[upper], val_fraction=0)}))


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_shuffles_are_permutations(size):
    assert sorted(permuted_index(position, size, 5) for position in range(size)) == list(range(size))
    assert sorted(permutation(size, 5)) == list(range(size))


def test_shuffles_keep_no_trace_of_the_order():
    for order in ([permuted_index(position, 5000, 7) for position in range(5000)], permutation(5000, 7)):
        assert abs(np.corrcoef(order, range(5000))[0, 1]) < 0.05
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@pytest.mark.parametrize("pretrained", [None, 2], ids=["pretraining", "extension"])
@pytest.mark.parametrize("seed", range(8))
def test_each_epoch_predicts_every_token_once_in_a_new_order(tmp_path, monkeypatch, seed, pretrained):
    rng = random.Random(seed)
    for name in ("MIN_BLOCK_DOCUMENTS", "MIN_CHUNKED_BLOCK_SEQUENCES", "MIN_WHOLE_BLOCK_SEQUENCES"):
        monkeypatch.setattr(epochs, name, rng.choice([3, 7, 20]) if seed else 10**6)
    seq_len = rng.choice([8, 33, 64])
    lengths = [rng.choice([2, seq_len - 1, seq_len, seq_len + 1, 2 * seq_len, rng.randint(2, 200)]) for _ in range(150)]
    texts = texts_of_lengths(lengths, seed)
    corpus = corpus_of(tmp_path, texts)
    stream = corpus.stream(stage(seq_len, pretrained), seed)
    first = first_epoch(stream, sum(lengths))
    later = [stream.sequence(10**9 * len(first) + index) for index in range(len(first))]
    for rows in (first, later):
        assert corpora.predictions(rows) == corpora.expected_predictions(corpus.tokenizer, texts)
        assert all(min(row.lengths) > 0 and (row.labels[sum(row.lengths) :] == IGNORE_INDEX).all() for row in rows)
    assert pieces(corpus, first) != pieces(corpus, later)


@pytest.mark.parametrize("pretrained", [None, 16], ids=["pretraining", "extension"])
def test_each_length_in_a_row_is_part_of_one_document(corpus, pretrained):
    whole = "\n".join(text + "\0" for text in prose(300))
    rows = list(map(corpus.stream(stage(256, pretrained), 0).sequence, range(50)))
    assert all(piece in whole for piece in pieces(corpus, rows))
    assert all(((row.labels == IGNORE_INDEX) == (row.tokens == corpus.tokenizer.separator)).all() for row in rows)


def test_pretraining_pads_only_one_row_of_an_epoch(corpus):
    rows = first_epoch(corpus.stream(stage(64), 0), corpus.indexes["main"].train.tokens)
    assert sum(sum(row.lengths) < 64 for row in rows) <= 1


LENGTHS = {  # for rows of 1,024 tokens, with the least share of the fitting documents that must stay whole
    "web": (lambda rng: 2 + int(rng.lognormvariate(4.5, 1.2)), 1.0),
    "uniform": (lambda rng: rng.randint(2, 1024), 0.9),
    "books": (lambda rng: rng.randint(700, 3000), 1.0),
    "too long to pair": (lambda rng: rng.randint(600, 640), 0.6),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_extension_keeps_documents_whole_with_under_two_percent_padding(tmp_path, kind):
    (draw, whole_share), rng = LENGTHS[kind], random.Random(0)
    lengths = [draw(rng) for _ in range(600)]
    texts = texts_of_lengths(lengths)
    corpus = corpus_of(tmp_path, texts)
    rows = first_epoch(corpus.stream(stage(1024, 64), 0), sum(lengths))
    found = set(pieces(corpus, rows))
    assert padding(rows) < 0.02
    assert np.mean([text + "\0" in found for text in texts if len(text) < 1024]) >= whole_share
    assert all(text[:1024] in found for text in texts if len(text) >= 1024)


@pytest.mark.parametrize("seed", range(12))
def test_a_small_source_extends_without_padding_and_its_epochs_stay_complete(tmp_path, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([2, 64, 65, 128, rng.randint(2, 150)]) for _ in range(seed)]
    lengths.append(64 + (rng.randint(1, 40) - sum(lengths)) % 64)
    texts = texts_of_lengths(lengths, seed)
    corpus = corpus_of(tmp_path, texts)
    stream, once = corpus.stream(stage(64, 8), seed), corpora.expected_predictions(corpus.tokenizer, texts)
    for start in (0, 10**9 * sum(lengths)):  # rows at which an epoch begins
        seen = Counter()
        for count in range(1, 80):
            row = stream.sequence(start + count - 1)
            assert sum(row.lengths) == 64
            assert min(row.lengths) > 0
            seen += corpora.predictions([row])
            done = count * 64 // sum(lengths)
            assert seen.keys() <= once.keys()
            assert all(done * times <= seen[pair] <= (done + 1) * times for pair, times in once.items())


def test_a_small_source_keeps_its_long_documents_whole_in_a_new_order(tmp_path):
    texts = texts_of_lengths([2048, 900, 800, 700, 600, *[20] * 150, 300])
    corpus = corpus_of(tmp_path, texts)
    stream = corpus.stream(stage(1024, 64, steps=163), 0)
    found = [piece for piece in pieces(corpus, map(stream.sequence, range(163))) if len(piece) >= 600]
    assert set(found) == {texts[0][:1024], texts[0][1024:] + "\0", *(text + "\0" for text in texts[1:5])}
    assert len(found) >= 6 * 19
    assert len({tuple(found[start : start + 6]) for start in range(0, 6 * 19, 6)}) > 10
    assert stream.describe()[0].endswith("20 epochs of 8,348 tokens in 156 document(s), 0.0% padding")


def test_weights_are_shares_of_tokens_and_min_length_filters(two_sources):
    mixture = {
        "long": {"source": "main", "weight": 3, "min_length": 300},
        "upper": {"weight": 1},
        "main": {"weight": 0},
    }
    stream = two_sources.stream(stage(200, 10, **mixture), 0)
    for start in (0, 2**50):
        found = pieces(two_sources, map(stream.sequence, range(start, start + 400)))
        tokens = Counter()
        for piece in found:
            tokens[piece.isupper()] += len(piece)
        assert tokens[True] / tokens.total() == pytest.approx(0.25, abs=0.005)
        assert {len(piece) for piece in found if not piece.isupper()} == {100, 200}


def test_a_mixture_skips_and_repeats_no_row_of_an_entry(two_sources):
    entries = {"a": {"source": "upper", "weight": 0.37}, "main": {"weight": 1}, "z": {"source": "upper", "weight": 0.2}}
    mixed = pieces(two_sources, map(two_sources.stream(stage(100, **entries), 0).sequence, range(150)))
    alone = pieces(two_sources, map(two_sources.stream(stage(100), 0).sequence, range(150)))
    lower = [piece for piece in mixed if piece.islower()]
    assert len(lower) > 100
    assert lower == [piece for piece in alone if piece.islower()][: len(lower)]


def test_an_entry_with_no_documents_is_refused(two_sources):
    with pytest.raises(UserError, match=r"stages\.stage\.mixture\.main\.min_length=301 leaves no documents.* 300 "):
        two_sources.stream(stage(100, main={"min_length": 301}), 0)


def test_a_stage_tells_its_epochs_and_its_long_context(two_sources):
    stream = two_sources.stream(stage(300, 100, steps=10, rows=2), 0)
    epochs_line, context_line = stream.describe()
    assert re.match(r"main: 100.0% of the tokens, 0.5 epochs of 12,000 tokens in 320 document", epochs_line)
    assert context_line.startswith(f"{20 * 200 / 12_000:.1%} of the tokens have more context than the pretrained 100")
    assert stream.warnings() == []


def test_a_stage_warns_of_no_long_documents_and_of_padding(two_sources):
    (warning,) = two_sources.stream(stage(600, 300), 0).warnings()
    assert "sees no long documents" in warning
    (warning,) = two_sources.stream(stage(200, 10, upper={}), 0).warnings()
    assert warning.startswith("25% of the sequences")


def test_rows_and_fingerprint_change_together(corpus, tmp_path):
    base = stage(64)
    reference = corpus.stream(base, 0)
    same = [replace(base, steps=99, batch_tokens=640, lr=0.1), stage(64, main={"weight": 7, "min_length": 2})]
    for stream in (corpus.stream(each, 0) for each in same):
        assert (stream.fingerprint, signature(stream)) == (reference.fingerprint, signature(reference))
    others = [stage(64, name="other"), stage(65), stage(64, 8), stage(64, main={"min_length": 100})]
    streams = [corpus.stream(base, 1), corpus_of(tmp_path, prose(299)).stream(base, 0)]
    for stream in streams + [corpus.stream(each, 0) for each in others]:
        assert stream.fingerprint != reference.fingerprint
        assert signature(stream) != signature(reference)


def test_a_row_does_not_depend_on_those_read_before(corpus):
    forward, backward = (corpus.stream(stage(256, 16), 3) for _ in range(2))
    indices = [0, 1, 500, 10**9, 2**50]
    expected = [forward.sequence(index).tokens.tolist() for index in indices]
    assert [backward.sequence(index).tokens.tolist() for index in reversed(indices)] == expected[::-1]


def test_a_retrieval_source_hides_its_facts_in_the_main_text(corpus):
    def stream(task, seq_len=256):
        data = replace(
            corpus.data, sources={"recall": SourceConfig(kind="retrieval", retrieval=RetrievalConfig(task=task))}
        )
        return prepare(data).stream(stage(seq_len, 32, main={}, recall={}), 0)

    passkey = stream("passkey")
    found = [piece for piece in pieces(corpus, map(passkey.sequence, range(20))) if "pass key" in piece]
    assert len(set(found)) == 10
    assert all(len(piece) == 256 and len(set(piece.split()) & set(corpora.WORDS)) > 5 for piece in found)
    assert passkey.describe()[1] == "recall: 50.0% of the tokens, synthetic"
    assert passkey.fingerprint != stream("needle").fingerprint
    with pytest.raises(UserError, match="cannot hold the passkey task"):
        stream("passkey", 64)


ENTRIES = {  # the row's length, the pretrained length, and the mixture
    "pretraining": (64, None, {"main": {}}),
    "whole documents": (128, 16, {"main": {}}),
    "joined epochs": (100, 16, {"upper": {}}),
    "less than a row": (200, 16, {"upper": {}}),
    "retrieval": (256, 16, {"recall": {}}),
    "mixture": (128, 16, {"main": {"weight": 0.6}, "upper": {"weight": 0.3}, "recall": {"weight": 0.1}}),
}


@pytest.mark.parametrize("kind", ENTRIES)
def test_a_row_tells_its_lengths_without_reading_tokens(two_sources, monkeypatch, kind):
    for name in ("MIN_BLOCK_DOCUMENTS", "MIN_CHUNKED_BLOCK_SEQUENCES", "MIN_WHOLE_BLOCK_SEQUENCES"):
        monkeypatch.setattr(epochs, name, 20)
    recall = SourceConfig(kind="retrieval", retrieval=RetrievalConfig(task="passkey"))
    corpus = prepare(replace(two_sources.data, sources=two_sources.data.sources | {"recall": recall}))
    seq_len, pretrained, mixture = ENTRIES[kind]
    read, asked = (corpus.stream(stage(seq_len, pretrained, **mixture), 0) for _ in range(2))
    indices = [*range(200), *range(2**44, 2**44 + 20)]
    expected = [read.sequence(index).lengths for index in indices]
    monkeypatch.delattr(type(corpus.indexes["main"].train.store), "read")
    assert [asked.lengths(index) for index in indices] == expected
