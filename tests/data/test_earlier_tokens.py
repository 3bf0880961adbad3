"""Marks and masks are heeded whatever tokens a cache or a prepared folder already has."""

from dataclasses import replace

import pytest

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.preparation.folder_writer import write_prepared_folder
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.errors import UserError
from gptoss_train.terminal import redirect_warnings
from tests.data.chats import assistant, user, write_rows
from tests.data.corpora import files, prepare, stage, stored

PLAIN = {"messages": [user("Q"), assistant("A")]}
IDS = [70, 71, 72, 73]


def check(data):
    """Return the warnings of the check that a launch makes."""
    warnings = []
    with redirect_warnings(warnings.append):
        DataPreparer(data, print).sources.check_loss_masks_applied(["main"])
    return warnings


def earlier_folder(tmp_path, kind, rows):
    data = files(tmp_path, write_rows(tmp_path / "rows.jsonl", rows), kind=kind, val_fraction=0, reader_version=1)
    corpus = prepare(data)
    write_prepared_folder(
        tmp_path / "out", DataPreparer(data, print), corpus.indexes, corpus.tokenizer, TokenizerConfig()
    )
    return files(tmp_path, tmp_path / "out", kind="tokens")


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("chat", [PLAIN, {"messages": [user("Q"), assistant("bad", loss_mask=0), user("R"), assistant("A")]}]),
        ("chat", [PLAIN | {"label": False}]),
        ("files", [{"text": "bad", "loss_weight": 0}]),
        ("tokens", [{"input_ids": IDS, "labels": [-100, -100, *IDS[2:]]}]),
    ],
)
def test_an_earlier_folder_whose_inputs_have_marks_is_refused_only_to_a_new_run(tmp_path, kind, rows):
    data = earlier_folder(tmp_path, kind, rows)
    with pytest.raises(UserError, match=r"did not heed the marks.*rows\.jsonl.*Prepare the files again"):
        check(data)
    assert check(replace(data, reader_version=1)) == []


def test_an_earlier_folder_is_warned_of_only_if_its_conversations_cannot_be_checked(tmp_path):
    data = earlier_folder(tmp_path, "chat", [PLAIN])
    assert check(data) == []
    (tmp_path / "rows.jsonl").unlink()
    (warning,) = check(data)
    assert "could be checked" in warning


def test_cached_tokens_of_weighted_text_are_refused_to_a_new_run(tmp_path):
    data = files(tmp_path, write_rows(tmp_path / "rows.jsonl", [{"text": "bad", "loss_weight": 0}]), val_fraction=0)
    prepare(replace(data, reader_version=1))
    with pytest.raises(UserError, match="line 1: 'loss_weight' is 0"):
        check(data)
    assert check(replace(data, ignore_fields=["loss_weight"])) == []


def test_a_weight_in_a_csv_is_refused_unless_it_is_1(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text,loss_weight,weight\na,1,heavy\nb,,70\n")
    assert stored(prepare(files(tmp_path, path, val_fraction=0))) == ["a", "b"]
    path.write_text("text,loss_weight\na,1\nb,0\n")
    with pytest.raises(UserError, match="line 3: 'loss_weight' is 0"):
        prepare(files(tmp_path, path, val_fraction=0))


def test_a_streams_fingerprint_changes_with_a_mask_and_not_with_the_order_of_the_rows(tmp_path):
    def fingerprint(*hidden):
        masks = [[0] * count + [1] * (5 - count) for count in hidden]
        rows = [{"input_ids": [first, *IDS], "loss_mask": mask} for first, mask in enumerate(masks, 80)]
        found = set()
        for ordered in (rows, rows[::-1]):
            data = files(tmp_path, write_rows(tmp_path / "ids.jsonl", ordered), kind="tokens", val_fraction=0)
            found.add(prepare(data).stream(stage(16), 0).fingerprint)
        (only,) = found
        return only

    assert fingerprint(2, 3) != fingerprint(3, 3)
