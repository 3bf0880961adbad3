"""Ids that come with labels, loss masks or the boundaries of packed documents."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gptoss_train.errors import UserError
from tests.data.corpora import byte_tokenizer, files, predictions, prepare, stage

END = byte_tokenizer().separator
_RNG = random.Random(0)
# The ids of each document, and how many of them are its prompt.
DOCUMENTS = [([*_RNG.sample(range(1, 250), size), END], _RNG.randint(2, 4)) for size in (6, 9, 7, 12, 5, 8)]
ANSWERS = Counter((ids[at - 1], ids[at]) for ids, prompt in DOCUMENTS for at in range(prompt, len(ids)))
EVERYTHING = Counter((ids[at - 1], ids[at]) for ids, _ in DOCUMENTS for at in range(1, len(ids)))


def flags(ids, prompt):
    return [0] * prompt + [1] * (len(ids) - prompt)


def labels(ids, prompt):
    return [-100] * prompt + ids[prompt:]


def joined(per_document):
    return [value for document in DOCUMENTS for value in per_document(*document)]


IDS = joined(lambda ids, _: ids)
LENGTHS = [len(ids) for ids, _ in DOCUMENTS]


def source(tmp_path, path, **settings):
    return files(tmp_path, path, kind="tokens", **{"val_fraction": 0} | settings)


def learnt(data):
    """The pairs of a token and its label in one epoch, which fits one row."""
    row = prepare(data).stream(stage(128), 0).sequence(0)
    assert row.tokens.min() >= 0
    return Counter({pair: count for pair, count in predictions([row]).items() if pair[1] != -100})


def table(tmp_path, rows, form="parquet", **settings):
    path = tmp_path / f"rows.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return source(tmp_path, path, **settings)


ROWS = {
    "labels": lambda ids, prompt: {"labels": labels(ids, prompt)},
    "completion_mask": lambda ids, prompt: {"completion_mask": flags(ids, prompt)},
    "assistant_masks": lambda ids, prompt: {"assistant_masks": flags(ids, prompt), "labels": ids},
    "loss_mask": lambda ids, prompt: {"loss_mask": list(map(float, flags(ids, prompt)))},
    "prompt_length": lambda ids, prompt: {"prompt_length": prompt},
    "shifted labels": lambda ids, prompt: {"input_ids": ids[:-1], "labels": labels(ids, prompt)[1:]},
    "shifted mask": lambda ids, prompt: {"input_ids": ids[:-1], "labels": ids[1:], "loss_mask": flags(ids, prompt)[1:]},
    "padding in the labels": lambda ids, prompt: {
        "input_ids": [*ids, 7, 7],
        "labels": [*labels(ids, prompt), -100, -100],
    },
    "padding on the left": lambda ids, prompt: {
        "input_ids": [7, *ids],
        "attention_mask": [0] + [1] * len(ids),
        "labels": [7, *labels(ids, prompt)],
    },
}


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
@pytest.mark.parametrize("name", ROWS)
def test_only_the_answers_of_tokenized_rows_are_predicted(tmp_path, name, form):
    rows = [{"input_ids": ids} | ROWS[name](ids, prompt) for ids, prompt in DOCUMENTS]
    assert learnt(table(tmp_path, rows, form)) == ANSWERS


@pytest.mark.parametrize(
    "boundaries",
    [
        {"position_ids": joined(lambda ids, _: range(len(ids)))},
        {"seq_lengths": LENGTHS},
        {"cu_seqlens": np.cumsum([0, *LENGTHS]).tolist()},
        {"attention_mask": np.repeat(range(1, 7), LENGTHS).tolist()},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_no_label_crosses_a_boundary_of_a_packed_row(tmp_path, boundaries):
    assert learnt(table(tmp_path, [{"input_ids": IDS} | boundaries])) == EVERYTHING
    assert learnt(table(tmp_path, [{"input_ids": IDS, "labels": joined(labels)} | boundaries], "jsonl")) == ANSWERS


def test_padding_at_position_0_is_no_document(tmp_path):
    positions = joined(lambda ids, _: range(len(ids)))
    row = {"input_ids": [*IDS, 7, 7], "labels": [*joined(labels), -100, -100], "position_ids": [*positions, 0, 0]}
    assert learnt(table(tmp_path, [row])) == ANSWERS


def test_the_masks_of_a_named_column_have_its_prefix(tmp_path):
    rows = [
        {"chosen_input_ids": ids, "chosen_labels": labels(ids, prompt), "rejected_labels": [5]}
        for ids, prompt in DOCUMENTS
    ]
    assert learnt(table(tmp_path, rows, text_field="chosen_input_ids")) == ANSWERS


def test_a_row_of_weight_0_or_with_nothing_to_predict_is_skipped(tmp_path):
    rows = [{"input_ids": ids, "label": 3, "token_type_ids": [0] * len(ids)} for ids, _ in DOCUMENTS]
    rows += [{"input_ids": [3, 4, 5], "weight": 0}, {"input_ids": [3, 4, 5], "labels": [-100] * 3}]
    assert learnt(table(tmp_path, rows, "jsonl")) == EVERYTHING


def test_labels_that_hide_nothing_leave_the_rows_of_pretraining_as_they_are(tmp_path):
    plain = [{"input_ids": ids} for ids, _ in DOCUMENTS]
    labelled = [{"input_ids": ids, "labels": labels(ids, 1)} for ids, _ in DOCUMENTS]
    streams = [prepare(table(tmp_path, *given)).stream(stage(4), 0) for given in ([plain], [labelled, "jsonl"])]
    first, second = ([stream.sequence(index).labels.tolist() for index in range(14)] for stream in streams)
    assert first == second


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"labels": [9, 9, 9]}, "holds other tokens than the ids"),
        ({"labels": [4, 5]}, "and the ids differ in length"),
        ({"loss_mask": [0, 0.5, 1]}, "has other values than 0 and 1"),
        ({"weight": "0"}, "is not a flat list of numbers"),
        ({"weight": 2.0}, "is 2, and only weights of 0 and 1"),
        ({"position_ids": [0, 1, 50]}, "skips positions"),
        ({"seq_lengths": [1, 1]}, "does not fit the row's 3 ids"),
        ({"train_on": [0, 1, 1]}, "is unknown"),
    ],
)
def test_a_field_that_cannot_be_heeded_is_refused_until_it_is_ignored_by_name(tmp_path, fields, fault):
    (name,) = fields
    data = table(tmp_path, [{"input_ids": [3, 4, 5]} | fields])
    with pytest.raises(UserError, match=rf"row 1: '{name}' {fault}.*data\.ignore_fields=\[{name}\]"):
        prepare(data)
    assert learnt(replace(data, ignore_fields=[name])) == Counter([(3, 4), (4, 5), (5, END)])


def test_a_run_that_has_begun_keeps_its_rows_and_its_cache_serves_no_new_run(tmp_path):
    data = table(tmp_path, [{"input_ids": ids, "labels": labels(ids, prompt)} for ids, prompt in DOCUMENTS])
    begun = replace(data, reader_version=1)
    assert [learnt(each) for each in (begun, data, begun)] == [EVERYTHING, ANSWERS, EVERYTHING]


def test_no_answer_is_held_out_without_its_prompt(tmp_path):
    rows = [{"input_ids": ids, "labels": labels(ids, prompt)} for ids, prompt in DOCUMENTS]
    index = prepare(table(tmp_path, rows, val_fraction=0.05)).indexes["main"]
    assert len(index.held_out) == 1
    assert len(index.train) == len(DOCUMENTS) - 1


def binary(folder, name, values, dtype):
    folder.mkdir(exist_ok=True)
    np.array(values, dtype).tofile(folder / name)


@pytest.mark.parametrize(
    ("ids_name", "mask_name", "values", "dtype"),
    [
        ("a.ds", "a.ds.loss", joined(flags), "?"),
        ("token_ids_part_0.npy", "labels_mask_part_0.npy", joined(flags), "?"),
        ("a_text_document.bin", "a_label_document.bin", joined(labels), "<i4"),
    ],
)
@pytest.mark.parametrize("names_the_ids", [False, True])
def test_a_mask_beside_a_binary_file_is_heeded(tmp_path, ids_name, mask_name, values, dtype, names_the_ids):
    binary(folder := tmp_path / "ids", ids_name, IDS, "<u2")
    data = source(tmp_path, folder / ids_name if names_the_ids else folder, dtype="uint16")
    assert learnt(data) == EVERYTHING
    binary(folder, mask_name, values, dtype)
    assert learnt(data) == ANSWERS
    binary(folder, mask_name, values[:-3], dtype)
    with pytest.raises(UserError, match=f"{mask_name} .*does not have a value for each"):
        prepare(data)


def test_ids_whose_mask_hides_nothing_stay_in_place(tmp_path):
    binary(folder := tmp_path / "ids", "a.ds", IDS, "<u2")
    binary(folder, "a.ds.loss", [1] * len(IDS), "?")
    assert learnt(source(tmp_path, folder, dtype="uint16")) == EVERYTHING
    assert not list(tmp_path.glob("cache/shards/*/tokens.bin"))


def test_a_file_of_positions_is_not_taken_for_ids(tmp_path):
    binary(folder := tmp_path / "ids", "input_ids.bin", IDS, "<u2")
    binary(folder, "position_ids.bin", joined(lambda ids, _: range(len(ids))), "<u2")
    with pytest.raises(UserError, match=r"position_ids\.bin describes the ids in \S+input_ids\.bin"):
        prepare(source(tmp_path, folder, dtype="uint16"))
