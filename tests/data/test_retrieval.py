"""The synthetic rows that teach retrieval and copying."""

import re
from collections import Counter

import numpy as np
import pytest

from gptoss_train.config.data import RetrievalConfig
from gptoss_train.data.sampling.needles import retrieval_sequence
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.errors import UserError
from tests.data.corpora import byte_tokenizer, merging_tokenizer, prose


def filler(tokenizer, seq_len):
    """Rows of one short document each, so mostly padding."""

    def row(index):
        tokens = [*tokenizer.encode(prose(1, index)[0])[: seq_len - 1], tokenizer.separator]
        padded = np.array(tokens + [tokenizer.encode("#")[0]] * (seq_len - len(tokens)))
        return PackedSequence(padded, np.full(seq_len, IGNORE_INDEX), (len(tokens),))

    return row


def make(index=0, seq_len=300, seed=0, tokenizer=None, **settings):
    tokenizer = tokenizer or byte_tokenizer()
    return retrieval_sequence(RetrievalConfig(**settings), tokenizer, filler(tokenizer, seq_len), seq_len, seed, index)


def text(row, tokenizer=None):
    return (tokenizer or byte_tokenizer()).decode(row.tokens)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, merging_tokenizer])
@pytest.mark.parametrize(("needles", "seq_len"), [(1, 11), (4, 44), (4, 45), (3, 300), (26, 1000)])
def test_each_needle_is_stated_once_and_asked_for_once_at_the_end(tokenizer, needles, seq_len):
    for index in range(10):
        row = make(index, seq_len, tokenizer=tokenizer(), needles=needles, answers_only=True)
        pairs = re.findall(r"\n@([a-z])=([A-Z])", written := text(row, tokenizer()))
        stated, asked = pairs[:needles], pairs[needles:]
        assert row.lengths == (seq_len,) and len(row.tokens) == seq_len
        assert len(dict(stated)) == needles and sorted(stated) == sorted(asked)
        assert written.endswith("".join(f"\n@{key}={value}" for key, value in asked))
        predicting = np.flatnonzero(row.labels != IGNORE_INDEX)
        assert predicting.tolist() == list(range(seq_len - 2, 0, -5))[:needles][::-1]
        assert tokenizer().decode(row.labels[predicting]) == "".join(value for _, value in asked)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, merging_tokenizer])
@pytest.mark.parametrize("seq_len", [82, 400])
def test_the_passkey_question_does_not_contain_its_answer(tokenizer, seq_len):
    for index in range(20):
        row = make(index, seq_len, tokenizer=tokenizer(), task="passkey", answers_only=True)
        first = np.flatnonzero(row.labels != IGNORE_INDEX)[0]
        prompt, answer = tokenizer().decode(row.tokens[: first + 1]), tokenizer().decode(row.labels[first:-1])
        assert re.fullmatch(r" \d{5}", answer) and prompt.count(answer) == 1
        assert f"\nThe pass key is{answer}. Remember it.\n" in prompt
        assert prompt.endswith("\nWhat is the pass key? The pass key is")


def test_every_next_token_is_predicted_by_default():
    row = make()
    assert row.labels.tolist() == [*row.tokens[1:], IGNORE_INDEX]


def test_the_filler_goes_in_unbroken_without_padding_or_separators():
    around = re.sub(r"\n@.=.\n(?!@)|\n@.=.", "", text(make(7, 2000)))
    assert len(around) == 2000 - 44
    assert "".join(prose(1, index)[0] for index in range(7, 60)).startswith(around)


def test_answers_depths_and_the_order_of_questions_are_uniform():
    texts = [text(make(index, 122, needles=2)) for index in range(1040)]
    pairs = [re.findall(r"@(.)=(.)", written) for written in texts]
    answers = Counter(value for found in pairs for _, value in found[:2])
    assert len(answers) == 26 and sum((count - 80) ** 2 / 80 for count in answers.values()) < 52.6  # p = 0.001
    assert sum(found[0][1] == found[1][1] for found in pairs) == pytest.approx(40, abs=20)
    assert sum(found[0] == found[2] for found in pairs) == pytest.approx(520, abs=55)
    # The earlier of two uniform draws lies, on average, a third of the way in.
    assert np.mean([written.index("\n@") for written in texts]) == pytest.approx(100 / 3, abs=2.5)


def test_a_row_depends_on_its_seed_and_index_and_never_changes():
    assert len({text(make(index, seed=seed)) for index in (0, 1) for seed in (0, 1)}) == 4
    assert text(make(3, 40, seed=5, needles=2)) == "3.0 \n@l=Y\nm\n@h=L\nap tide north\n@l=Y\n@h=L"


@pytest.mark.parametrize(("settings", "seq_len"), [({"needles": 4}, 43), ({"task": "passkey"}, 81)])
def test_rows_too_short_for_the_task_are_refused_whatever_is_drawn(settings, seq_len):
    for index in range(5):
        with pytest.raises(UserError, match=f"takes {seq_len + 1}. Raise the stage's seq_len"):
            make(index, seq_len, tokenizer=merging_tokenizer(), **settings)


@pytest.mark.parametrize("settings", [{"task": "hay"}, {"needles": 0}, {"needles": 27}])
def test_bad_settings_are_named(settings):
    ((key, value),) = settings.items()
    with pytest.raises(UserError, match=f"data.sources.x.retrieval.{key}={value}"):
        RetrievalConfig(**settings).check("data.sources.x.retrieval")


@pytest.mark.parametrize("seq_len", [2, 9, 64, 300])
def test_a_copy_row_repeats_a_passage_of_varying_length_and_can_predict_the_repeats_alone(seq_len):
    periods = set()
    for index in range(20):
        row = make(index, seq_len, task="copy", answers_only=True)
        period = seq_len - 1 - int((row.labels != IGNORE_INDEX).sum())
        assert row.lengths == (seq_len,) and 1 <= period <= max(seq_len / 2, 1)
        assert row.labels[period:-1].tolist() == row.tokens[period + 1 :].tolist() == row.tokens[1:-period].tolist()
        periods.add(period)
    assert len(periods) > 8 or seq_len < 64
