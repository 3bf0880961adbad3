"""The scores of `gptoss eval`: held-out loss, the use of distant context, and retrieval."""

import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gptoss_train.config.evaluation import EvalConfig, RetrievalGridConfig
from gptoss_train.data.sequence import IGNORE_INDEX
from gptoss_train.errors import UserError
from gptoss_train.evaluation import document_losses as documents
from gptoss_train.evaluation.evaluator import evaluate
from gptoss_train.evaluation.retrieval_grid import Lift
from tests.data.corpora import (
    byte_tokenizer,
    corpus_of,
    files,
    merging_tokenizer,
    prepare,
    prose,
    texts_of_lengths,
    write_jsonl,
)
from tests.evaluation.scorers import BY_POSITION, NO_RETRIEVAL, scorer
from tests.support.models import noisy_model, transformers_reference


def held_out(folder, texts):
    train, val = write_jsonl(folder / "train.jsonl", prose(5, 9)), write_jsonl(folder / "val.jsonl", texts)
    return prepare(files(folder, train, val_paths=[val]))


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return held_out(tmp_path_factory.mktemp("book"), ["".join(prose(40))])


def of_model(model):
    @torch.no_grad()
    def score_document(tokens, labels):
        logits, labels = model(torch.tensor(tokens)[None])[0], torch.tensor(labels)
        return F.cross_entropy(logits, labels, reduction="none").numpy(), (logits.argmax(-1) == labels).numpy()

    return scorer(score_document)


def reader(reach=math.inf, digits=5):
    """It answers from the text alone, if the fact begins within `reach` characters, and gets only `digits` right."""

    def score_document(tokens, labels):
        text, hits = byte_tokenizer().decode(tokens), np.zeros(len(tokens))
        for at in np.flatnonzero(labels != IGNORE_INDEX)[-30:]:
            seen = text[max(0, at + 1 - reach) : at + 1]
            if cue := re.search(rf"(@.=|pass key is( \d{{0,{digits - 1}}})?)\Z", seen[-20:]):
                guess = seen[seen.index(cue[0]) + len(cue[0]) :][:1]
                hits[at] = guess == byte_tokenizer().decode([labels[at]])
        return np.zeros(len(tokens)), hits

    return scorer(score_document)


def grids(score, corpus, seq_len=1024, pretrained=256, **settings):
    config = EvalConfig(tokens=4096, retrieval=RetrievalGridConfig(**{"tasks": ["needle", "passkey"], **settings}))
    return evaluate(score, corpus, ["main"], seq_len, config, pretrained).retrieval


def test_loss_and_bits_per_byte_are_those_of_transformers_on_the_whole_text(tmp_path):
    text, model = "Größe, 北 and " + prose(1, words=(50, 50))[0], noisy_model(vocab_size=257)
    ids = torch.tensor([[*byte_tokenizer().encode(text), byte_tokenizer().separator]])
    want = float(transformers_reference(model)(ids, labels=ids).loss.detach())
    got = evaluate(of_model(model), held_out(tmp_path, [text]), ["main"], 512, NO_RETRIEVAL, 64)
    size = len(text.encode())  # the separator is predicted, and the first byte is not
    assert (got.tokens, got.bytes) == (size, size - 1)
    assert got.loss == pytest.approx(want, rel=1e-5)
    assert got.bits_per_byte == pytest.approx(want * size / math.log(2) / (size - 1), rel=1e-5)


def test_positions_count_from_each_documents_start_and_skip_what_is_not_predicted(tmp_path):
    got = evaluate(BY_POSITION, held_out(tmp_path, texts_of_lengths([11, 41])), ["main"], 128, NO_RETRIEVAL, 128)
    bands = [(band.start, band.stop, band.tokens, band.loss) for band in got.loss_by_position]
    assert bands == [(0, 16, 26, (45 + 120) / 26), (16, 32, 16, 23.5), (32, 41, 8, 35.5)]


def test_distant_context_compares_the_same_tokens(book):
    by_token = scorer(lambda tokens, labels: (labels * 0.01 + tokens, np.zeros(len(tokens))))
    distant = evaluate(by_token, book, ["main"], 300, NO_RETRIEVAL, 37).distant_context
    assert distant.tokens > 2000 and distant.gain == pytest.approx(0, abs=1e-9)


def test_the_short_context_is_between_half_and_all_of_the_pretrained_length(tmp_path):
    corpus = held_out(tmp_path, texts_of_lengths([65]))
    distant = evaluate(BY_POSITION, corpus, ["main"], 128, NO_RETRIEVAL, 16).distant_context
    # The pieces start at 1, 17, 33 and 49. The first keeps one token beyond 16, and the last has no label at its end.
    long = [16, *range(25, 33), *range(41, 49), *range(57, 64)]
    short = [15, *range(8, 16), *range(8, 16), *range(8, 15)]
    assert (distant.tokens, distant.long_loss, distant.short_loss) == (24, np.mean(long), np.mean(short))
    assert distant.gain == pytest.approx(np.mean(short) - np.mean(long))


def test_short_documents_have_no_distant_context_and_unextended_rows_use_a_quarter(tmp_path):
    corpus = held_out(tmp_path, texts_of_lengths([40, 50]))
    assert evaluate(BY_POSITION, corpus, ["main"], 128, NO_RETRIEVAL, 64).distant_context is None
    assert evaluate(BY_POSITION, corpus, ["main"], 128, NO_RETRIEVAL, 128).distant_context.short_length == 32


def test_a_perfect_reader_passes_every_trial_at_every_length_and_depth(book):
    for grid in grids(reader(), book, depths=3, trials=3).values():
        assert (grid.lengths, grid.depths) == ([256, 512, 1024], [0, 1 / 3, 2 / 3, 1])
        assert grid.correct == grid.trials == [[3] * 3] * 3


def test_a_short_sighted_reader_passes_only_the_depths_that_it_reaches(book):
    for grid in grids(reader(reach=1070), book, 2048, lengths=[1000, 2048], trials=6).values():
        assert grid.correct == [[6, 6, 6, 6], [0, 0, 6, 6]]


def test_a_passkey_with_one_wrong_digit_is_wrong(book):
    assert np.sum(grids(reader(digits=4), book, trials=2)["passkey"].correct) == 0


def test_always_giving_the_same_letter_scores_the_stated_chance(book):
    letter = byte_tokenizer().encode("Q")[0]
    score = scorer(lambda tokens, labels: (np.zeros(len(tokens)), labels == letter))
    grid = grids(score, book, 64, tasks=["needle"], trials=1300)["needle"]
    assert np.sum(grid.correct) == pytest.approx(5200 * grid.chance, abs=45)  # 200, with a deviation of 14


def test_an_untrained_model_scores_at_chance(book):
    found = grids(of_model(noisy_model(vocab_size=257)), book, 128, trials=10)
    assert np.sum(found["needle"].correct) <= 5 and np.sum(found["passkey"].correct) == 0


def believer(reach=math.inf):
    """A loss of 1 for each token that the text within `reach` foretells after the same cue, and of 3 for any other."""

    def score_document(tokens, labels):
        text, losses = byte_tokenizer().decode(tokens), np.full(len(tokens), 3.0)
        for at in np.flatnonzero(labels != IGNORE_INDEX)[-30:]:
            cue = re.search(r"(@.=|pass key is( \d*)?)\Z", text[max(0, at - 20) : at + 1])
            losses[at] -= 2 * bool(cue and cue[0] + text[at + 1] in text[max(0, at - reach) : at])
        return losses, np.zeros(len(tokens))

    return scorer(score_document)


def test_the_lift_is_what_the_fact_adds_to_the_answers_log_probability_even_if_no_trial_is_correct(book):
    found = grids(believer(), book, trials=3)
    assert found["needle"].lift == Lift(2, (2, 2)) and np.sum(found["needle"].correct) == 0
    assert 9 < found["passkey"].lift.mean <= 10  # a decoy may begin with the same digits
    near, far = grids(believer(reach=510), book, lengths=[500, 1024], trials=10)["needle"].lift_by_length
    assert near.mean == 2 and far == Lift(1, (1, 1))  # every text has two of its four needles within reach
    (partly,) = grids(believer(reach=640), book, lengths=[1024], trials=20)["needle"].lift_by_length
    assert 1 < partly.interval[0] < 2 * 640 / 1024 < partly.interval[1] < 1.5


def test_a_model_that_ignores_the_fact_has_no_lift_whatever_else_it_reads(tmp_path):
    tokenizer = merging_tokenizer()
    train, val = write_jsonl(tmp_path / "train.jsonl", prose(5, 9)), write_jsonl(tmp_path / "val.jsonl", prose(40))
    corpus = prepare(files(tmp_path, train, val_paths=[val]), tokenizer)
    nearby = scorer(lambda tokens, labels: (np.arange(len(tokens)) + tokens * 0.1 + labels, np.zeros(len(tokens))))
    assert [grid.lift for grid in grids(nearby, corpus, trials=5).values()] == [Lift(0, (0, 0))] * 2


def test_an_untrained_models_lift_is_zero_within_its_interval(book):
    for grid in grids(of_model(noisy_model(vocab_size=257)), book, 128, trials=25).values():
        assert grid.lift.interval[0] < 0 < grid.lift.interval[1]


def test_the_gains_interval_counts_stretches_of_text_and_not_tokens(tmp_path):
    corpus = held_out(tmp_path, [letter * 127 for letter in "abcdefghijklmnopqrst"])
    first = byte_tokenizer().encode("a")[0]
    score = scorer(lambda tokens, labels: ((len(tokens) == 16) * (tokens - first), np.zeros(len(tokens))))
    distant = evaluate(score, corpus, ["main"], 128, NO_RETRIEVAL, 16).distant_context
    assert distant.interval == pytest.approx((9.5 - 2.769, 9.5 + 2.769), abs=1e-3)  # of the numbers 0 to 19


def test_unset_trials_follow_the_token_budget_and_lengths_that_cannot_work_are_left_out(book):
    found = grids(reader(), book, lengths=[8, 64, 512, 1024, 4096], tokens=2048)
    assert (found["needle"].lengths, [row[0] for row in found["needle"].trials]) == ([64, 512, 1024], [25, 4, 2])
    assert (found["passkey"].lengths, [row[0] for row in found["passkey"].trials]) == ([512, 1024], [1, 1])
    assert grids(reader(), book, 32) == grids(reader(), book, trials=0) == {}


def test_the_scorer_gets_bounded_batches_of_full_length_and_the_bound_changes_nothing(book, monkeypatch):
    config, batches = EvalConfig(tokens=5000, retrieval=RetrievalGridConfig(tasks=["needle", "passkey"], trials=2)), []
    want = evaluate(reader(300), book, ["main"], 1000, config, 100)

    def score(rows):
        batches.append([len(row.tokens) for row in rows])
        return reader(300)(rows)

    monkeypatch.setattr(documents, "BATCH_TOKENS", 2500)
    assert evaluate(score, book, ["main"], 1000, config, 100) == want
    assert {tuple(batch) for batch in batches} == {(1000,), (1000, 1000)}


def test_a_diverged_model_still_gives_valid_json(book):
    score = scorer(lambda tokens, labels: (np.full(len(tokens), np.nan), np.zeros(len(tokens))))
    record = json.loads(
        json.dumps(evaluate(score, book, ["main"], 64, EvalConfig(tokens=64), 16).to_json(), allow_nan=False)
    )
    assert record["loss"] is record["bits_per_byte"] is record["distant_context"]["gain"] is None


def test_a_corpus_with_nothing_held_out_has_no_loss_and_does_not_stop_training(tmp_path):
    record = evaluate(BY_POSITION, corpus_of(tmp_path, prose(5)), ["main"], 64, EvalConfig(), 64).to_json()
    assert (record["tokens"], record["loss"], record["retrieval"]) == (0, None, {})


@pytest.mark.parametrize(
    "change", [{"tasks": ["hay"]}, {"depths": 0}, {"lengths": [0]}, {"trials": -1}, {"needles": 27}]
)
def test_bad_settings_are_named(change):
    with pytest.raises(UserError, match=f"eval.retrieval.{next(iter(change))}="):
        EvalConfig(retrieval=replace(RetrievalGridConfig(), **change)).check()
