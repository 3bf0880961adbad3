"""What is taken of a folder: its splits, its shards, and the files that no reader knows."""

import json
import re
from dataclasses import replace

import fsspec
import numpy as np
import pytest
import yaml

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.preparation.folder_writer import write_prepared_folder
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.errors import UserError
from tests.data.corpora import byte_tokenizer, files, prepare, stored


def fill(folder, names):
    """Each file holds its own name as its one document."""
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)
    return folder


def listed(data):
    """The training and the held-out files, by their names within the folder `corpus`."""
    sides = DataPreparer(data, print).sources.open_raw("main").inputs()
    return [[item.label.partition("/corpus/")[2] for item in side] for side in sides]


# Each has the training files, the validation files and the test files.
DOWNLOADS = [
    (["data/train-00000-of-00001.jsonl"], ["data/validation-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"]),
    (["en/c4-train.00.jsonl", "en/c4-train.01.jsonl"], ["en/c4-validation.00.jsonl"], []),
    (["train/a.jsonl", "train/unit_test.jsonl"], ["dev/a.jsonl"], ["testing/a.jsonl"]),
    (["my_train.jsonl"], ["val2.jsonl"], ["eval.jsonl"]),
    (["wiki.train.txt"], ["wiki.valid.txt"], ["wiki.test.txt"]),
    (["train/10.txt", "train/11.txt"], ["validation/12.txt"], ["test/13.txt"]),
]


@pytest.mark.parametrize(("train", "validation", "test"), DOWNLOADS)
def test_a_folder_is_split_as_datasets_splits_it(tmp_path, train, validation, test):
    from datasets.data_files import DataFilesDict, get_data_patterns

    folder, lines = fill(tmp_path / "corpus", train + validation + test), []
    theirs = DataFilesDict.from_patterns(get_data_patterns(str(folder)), str(folder))
    assert [name.partition("/corpus/")[2] for name in theirs["train"]] == train
    corpus = prepare(files(tmp_path, folder))
    assert (stored(corpus), stored(corpus, "held_out")) == (train, validation)
    DataPreparer(corpus.data, lines.append).sources.report_splits(["main"])
    assert all(name in " ".join(lines) for name in validation + test)


@pytest.mark.parametrize(
    "names",
    [
        ["dev notes.txt", "training dogs.txt", "The Test of Time.txt", "docs/training.md", "docs/evaluation.md"],
        ["train.py", "test.py", "eval.py", "test_x.py", "model.py", "training/loop.py", "evaluation/run.py"],
        ["main.py", "main_test.py", "requirements.txt", "requirements-dev.txt", "eval.txt", "train.md", "test.md"],
        ["docs/train.md", "docs/eval.md", "docs/install.md", "docs/api.md", "docs/api_test.md"],
        ["data/en-00000-of-00001.jsonl", "data/fr-00000-of-00001.jsonl"],
        ["latest.jsonl", "contest.jsonl", "medieval.jsonl", "tests/a.jsonl"],
    ],
)
def test_books_and_code_are_taken_whole_whatever_their_names(tmp_path, names):
    assert listed(files(tmp_path, fill(tmp_path / "corpus", names), extensions=[".py"])) == [sorted(names), []]


def test_a_data_sets_card_comes_before_the_names_of_its_files(tmp_path):
    folder = fill(tmp_path / "corpus", ["data/a.jsonl", "data/b.jsonl", "data/c.jsonl", "data/dev tools.jsonl"])
    splits = {"train": ["data/a.*", "data/dev*"], "validation": "data/b*", "test": "data/c*"}
    config = {"config_name": "default", "data_files": [{"split": name, "path": path} for name, path in splits.items()]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': [config]})}---\n# Tides\n")
    assert listed(files(tmp_path, folder)) == [["data/a.jsonl", "data/dev tools.jsonl"], ["data/b.jsonl"]]


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["corpus.txt"], ["corpus_test.txt", "val-corpus.txt"]),
        (["input.txt"], ["eval.txt"]),
        (["train.md"], ["test.md"]),
        (["corpus.md"], ["corpus.test.md"]),
        (["training_data/train.jsonl"], ["training_data/test.jsonl", "eval_results/x.jsonl"]),
        (["data/train-00000-of-00001.jsonl"], ["data/devtest-00000-of-00001.jsonl"]),
    ],
)
def test_a_test_file_beside_its_corpus_is_not_trained_on(tmp_path, train, others):
    assert listed(files(tmp_path, fill(tmp_path / "corpus", train + others)))[0] == train


@pytest.mark.parametrize(
    ("splits", "train"),
    [
        ({"train": "a*", "challenge": "b*", "full": "*.jsonl"}, ["a.jsonl"]),
        ({"english": "a*", "devtest": "b*", "french": "c*"}, ["a.jsonl", "c.jsonl"]),
    ],
)
def test_a_cards_split_of_an_unknown_name_is_taken_only_when_asked_for(tmp_path, splits, train):
    folder = fill(tmp_path / "corpus", ["a.jsonl", "b.jsonl", "c.jsonl"])
    config = {"data_files": [{"split": name, "path": path} for name, path in splits.items()]}
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': [config]})}---\n")
    assert listed(files(tmp_path, folder)) == [train, []]
    assert listed(files(tmp_path, folder, split=list(splits)[1])) == [["b.jsonl"], []]


SPLITS = ["test.jsonl", "train.jsonl", "valid.jsonl"]


@pytest.mark.parametrize(
    ("paths", "settings", "train", "held_out"),
    [
        (["*.jsonl"], {}, ["train.jsonl"], ["valid.jsonl"]),
        ([""], {"val_fraction": 0.1}, ["train.jsonl"], []),
        ([""], {"val_paths": ["test.jsonl"]}, ["train.jsonl"], ["test.jsonl"]),
        ([], {"val_paths": [""]}, [], ["valid.jsonl"]),
        ([""], {"split": "all"}, SPLITS, []),
        ([""], {"split": "test", "val_fraction": 0}, ["test.jsonl"], []),
        (SPLITS, {}, SPLITS, []),
        (["", "valid.jsonl"], {}, ["train.jsonl", "valid.jsonl"], []),
        (["test*"], {}, ["test.jsonl"], []),
    ],
)
def test_what_the_user_names_is_meant(tmp_path, paths, settings, train, held_out):
    folder = fill(tmp_path / "corpus", SPLITS)
    settings = settings | {"val_paths": [str(folder / path) for path in settings.get("val_paths", [])]}
    assert listed(files(tmp_path, *(folder / path for path in paths), **settings)) == [train, held_out]


def test_a_folder_of_test_files_alone_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"no file of the split 'train'.*test-0\.jsonl.*data\.split=all"):
        listed(files(tmp_path, fill(tmp_path / "corpus", ["data/test-0.jsonl"])))


@pytest.mark.parametrize("pattern", ["", "/*.jsonl"])
def test_splits_are_told_apart_under_a_url_and_for_conversations(tmp_path, pattern):
    url = f"memory://test/{tmp_path.name}/corpus"
    fsspec.filesystem("memory").pipe({f"{url}/{name}": b"{}" for name in SPLITS})
    assert listed(files(tmp_path, url + pattern, kind="chat")) == [["train.jsonl"], ["valid.jsonl"]]


def test_the_validation_ids_of_nanogpt_are_held_out(tmp_path):
    folder, tokenizer = fill(tmp_path / "corpus", ["prepare.py", "meta.pkl"]), byte_tokenizer()
    (folder / "input.txt").write_text("tide moon " * 1000)
    for name, text in {"train.bin": "tide", "val.bin": "moon"}.items():
        np.array([*tokenizer.encode(text), tokenizer.separator], "<u2").tofile(folder / name)
    corpus = prepare(files(tmp_path, folder, kind="tokens", dtype="uint16"))
    assert (stored(corpus), stored(corpus, "held_out")) == (["tide"], ["moon"])


def test_a_run_that_began_on_test_files_is_told_so_and_may_go_on(tmp_path):
    begun = files(tmp_path, fill(tmp_path / "corpus", SPLITS), reader_version=1)
    with pytest.raises(UserError, match=r"2 validation or test file\(s\), such as \S+test\.jsonl.*data\.split=all"):
        DataPreparer(begun, print).sources.check_no_test_files_trained(["main"])
    DataPreparer(replace(begun, split="all"), print).sources.check_no_test_files_trained(["main"])
    assert listed(replace(begun, split="all")) == [SPLITS, []]


def test_a_folder_that_was_prepared_with_its_test_files_is_refused(tmp_path):
    data = files(tmp_path, fill(tmp_path / "corpus", SPLITS), reader_version=1, val_fraction=0)
    corpus = prepare(data)
    write_prepared_folder(
        tmp_path / "out", DataPreparer(data, print), corpus.indexes, corpus.tokenizer, TokenizerConfig()
    )
    sources = DataPreparer(files(tmp_path, tmp_path / "out", kind="tokens"), print).sources
    with pytest.raises(UserError, match=r"out was prepared by.*test\.jsonl.*prepare the folder again"):
        sources.check_no_test_files_trained(["main"])


@pytest.mark.parametrize(
    ("path", "beside", "fault"),
    [
        ("", "b.jsonl.crdownload", r"b\.jsonl\.crdownload marks an unfinished download"),
        ("*.jsonl", "b.jsonl.part", r"b\.jsonl\.part marks an unfinished download"),
        ("a.jsonl", "a.jsonl.aria2", "marks an unfinished download"),
        ("", "b.jsonl.gz", r"b\.jsonl\.gz is empty"),
        ("", "b-00000-of-00001.jsonl", r"b-00000-of-00001\.jsonl is empty"),
    ],
)
def test_an_unfinished_download_is_refused_unless_the_run_has_begun(tmp_path, path, beside, fault):
    folder, lines = fill(tmp_path / "corpus", ["a.jsonl"]), []
    (folder / beside).touch()
    data = files(tmp_path, folder / path, val_fraction=0)
    with pytest.raises(UserError, match=fault):
        prepare(data)
    assert stored(prepare(replace(data, reader_version=1), report=lines.append)) == ["a.jsonl"]
    assert any(re.match(f"warning: .*{fault}", line) for line in lines), lines


def test_a_missing_shard_is_refused_unless_the_user_has_chosen_the_others(tmp_path):
    names = ["a-00000-of-00003.jsonl", "a-00001-of-00003.jsonl", "best-100-of-2024.jsonl"]
    folder = fill(tmp_path / "corpus", [*names, "cover.png.part"])
    for path in (folder, folder / "*.jsonl"):
        with pytest.raises(UserError, match=r"Only 2 of the 3 files.*data\.allow_missing_shards=true"):
            listed(files(tmp_path, path))
    assert listed(files(tmp_path, folder, allow_missing_shards=True))[0] == names
    assert listed(files(tmp_path, folder / "a-0000[01]-*"))[0] == names[:2]
    assert listed(files(tmp_path, folder / names[0]))[0] == names[:1]


def test_a_folder_is_refused_if_much_of_it_cannot_be_read(tmp_path):
    folder = fill(tmp_path / "corpus", ["a.jsonl"])
    for name in ("cover.png", "LICENSE", "load.py"):
        (folder / name).write_bytes(b"x" * 50_000)
    assert listed(files(tmp_path, folder))[0] == ["a.jsonl"]
    (folder / "b.jsonl.lz4").write_bytes(b"x" * 5000)
    with pytest.raises(UserError, match=r"1 file\(s\) of unknown formats, such as \S+b\.jsonl\.lz4") as refusal:
        listed(files(tmp_path, folder))
    advised_glob = str(refusal.value).split("'")[-2]
    assert listed(files(tmp_path, advised_glob))[0] == ["a.jsonl"]


def test_a_folder_of_code_is_not_taken_for_the_notes_beside_it(tmp_path):
    folder = fill(tmp_path / "corpus", ["notes.txt"])
    for number in range(10):
        (folder / f"{number}.py").write_text("import tide\n" * 100)
    with pytest.raises(UserError, match=r"10 file\(s\) of unknown formats.*data\.extensions="):
        listed(files(tmp_path, folder))


def test_a_run_that_has_begun_does_not_gain_the_files_that_it_could_not_read(tmp_path):
    data = files(tmp_path, fill(tmp_path / "corpus", ["a.jsonl", "b.jsonl.xz"]))
    assert listed(data)[0] == ["a.jsonl", "b.jsonl.xz"]
    assert listed(replace(data, reader_version=1))[0] == ["a.jsonl"]
