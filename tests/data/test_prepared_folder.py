import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from gptoss_train.cli.main import run_command
from gptoss_train.config.data import DataConfig, SourceConfig, TokenizerConfig
from gptoss_train.data.pipeline import list_eval_sources, prepare_corpus, verify_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.errors import UserError
from tests.data import peer_files
from tests.data.corpora import byte_tokenizer, files, flip, prepare, prose, stored, write_jsonl


def arguments(root):
    return [
        "data=files", f"data.paths=['{root}/raw/web.jsonl']", f"data.cache_dir='{root}/raw/cache'",
        "model.vocab_size=300",
        f"+data.sources.code.paths=['{root}/raw/code.jsonl']", "+stages.extend.mixture.code.weight=1",
        f"+data.sources.exam.val_paths=['{root}/raw/exam.jsonl']",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Of three sources, whose text and cache are gone."""
    root = tmp_path_factory.mktemp("prepared")
    for seed, name in enumerate(["web", "code", "exam"]):
        write_jsonl(root / "raw" / f"{name}.jsonl", prose(100, seed))
    run_command("prepare", [*arguments(root), f"out='{root}/out'"])
    shutil.rmtree(root / "raw")
    return root / "out"


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my data [1]")


def opened(path, names=("main",), tokenizer=None, **settings):
    data = DataConfig(kind="tokens", **{"paths": [str(path)], "cache_dir": "/dev/null/none"} | settings)
    preparation = DataPreparer(data, print)
    return prepare_corpus(preparation, tokenizer or TokenizerConfig(), 300, names, list_eval_sources(preparation, []))


def texts(corpus, name):
    return sorted(stored(corpus, "train", name) + stored(corpus, "held_out", name))


def test_it_opens_anywhere_with_all_its_sources_and_writes_nothing(folder):
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}
    corpus = opened(folder, ["main", "code"])
    assert [texts(corpus, name) for name in ("main", "code", "exam")] == [sorted(prose(100, n)) for n in range(3)]
    assert corpus.scored == ["exam"]
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))} == before


def test_a_source_comes_from_the_folder_if_it_is_as_it_was_prepared_or_names_it(original, folder):
    as_then = {"code": SourceConfig(paths=[f"{original.parent}/raw/code.jsonl"])}
    assert texts(opened(folder, ["code"], sources=as_then), "code") == sorted(prose(100, 1))
    named = {"mine": SourceConfig(kind="tokens", paths=[f"{folder}/code"])}
    assert texts(opened(folder, ["mine"], sources=named), "mine") == sorted(prose(100, 1))
    with pytest.raises(UserError, match=r"other\.jsonl does not exist"):
        opened(folder, ["code"], sources={"code": SourceConfig(paths=["other.jsonl"])})


def test_a_change_to_any_file_is_named(folder):
    def read_all():
        corpus = opened(folder)
        verify_corpus(DataPreparer(corpus.data, print), corpus)

    for path in [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]:
        content, name = path.read_bytes(), re.escape(path.name.removesuffix(".sums"))
        for spoil in (flip, lambda path: path.write_bytes(path.read_bytes()[:-9]), Path.unlink):
            spoil(path)
            with pytest.raises(UserError, match=name):
                read_all()
            path.write_bytes(content)
    read_all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": byte_tokenizer()}, "prepared with another tokenizer than that of the weights"),
        ({"val_fraction": 0.3}, r"data\.val_fraction=0\.3 cannot change"),
        ({"val_paths": ["a.npy"]}, "must be the only path of its source"),
        ({"names": ["books"]}, "There is no source 'books'. Use main, code or exam"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(folder, settings, message):
    with pytest.raises(UserError, match=message):
        opened(folder, **settings)


def test_binary_files_are_copied_into_it_and_it_never_replaces_other_data(tmp_path, folder, capsys):
    ids = shutil.copytree(peer_files.FIXTURES / "peers", tmp_path / "ids")
    tokenizer = shutil.copytree(peer_files.FIXTURES / "prepared_v2", tmp_path / "tokenizer")
    given = [
        "data=tokens",
        f"data.paths=['{ids}/megatron_sentences']",
        f"data.cache_dir='{ids}/cache'",
        "data.val_fraction=0",
    ]
    given += ["tokenizer=hf", f"tokenizer.name='{tokenizer}'"]
    for out, message in ((folder, "holds other prepared data"), (tokenizer / "shards", "is not empty")):
        with pytest.raises(UserError, match=message):
            run_command("prepare", [*given, f"out='{out}'"])
    for _ in range(2):
        run_command("prepare", [*given, f"out='{tmp_path}/out'"])
    assert "The same data is already in" in capsys.readouterr().out
    shutil.rmtree(ids)
    shutil.rmtree(tokenizer)
    assert stored(opened(tmp_path / "out", tokenizer=TokenizerConfig(kind="hf", name=str(tokenizer)))) == sorted(
        peer_files.TEXTS
    )


def test_a_damaged_copy_of_the_same_data_is_written_again_but_never_from_itself(original, folder):
    flip(next(folder.rglob("tokens.bin")))
    settings = ["data=tokens", "model.vocab_size=300", "+stages.extend.mixture.code.weight=1", f"out='{folder}'"]
    with pytest.raises(UserError, match=r"tokens\.bin is damaged"):
        run_command("prepare", [*settings, f"data.paths=['{folder}']"])
    run_command("prepare", [*settings, f"data.paths=['{original}']"])
    assert [texts(opened(folder, ["main", "code"]), name) for name in ("main", "code")] == [
        sorted(prose(100, n)) for n in (0, 1)
    ]


def test_it_takes_no_more_of_a_binary_file_than_the_cap(tmp_path):
    tokenizer = peer_files.tokenizer()
    documents = [[*ids, tokenizer.separator] for ids in tokenizer.encode_batch(prose(300))]
    np.save(tmp_path / "a.npy", np.concatenate(documents).astype("<u2"))
    run_command("prepare", [
        "data=tokens", f"data.paths=['{tmp_path}/a.npy']", f"data.cache_dir='{tmp_path}/cache'",
        f"data.max_tokens={sum(map(len, documents[:50]))}", "data.val_fraction=0", f"out='{tmp_path}/out'",
        "tokenizer=hf", f"tokenizer.name='{peer_files.FIXTURES / 'prepared_v2'}'",
    ])  # fmt: skip
    assert (
        np.fromfile(next(tmp_path.glob("out/shards/*/tokens.bin")), "<u2").tolist()
        == np.concatenate(documents[:50]).tolist()
    )
    assert stored(opened(tmp_path / "out")) == sorted(prose(300)[:50])


def test_it_needs_no_source_called_main(original, tmp_path):
    settings = ["data=tokens", "model.vocab_size=300", "+stages.pretrain.mixture.code.weight=1"]
    run_command(
        "prepare",
        [*settings, "+stages.extend.mixture.code.weight=1", f"data.paths=['{original}']", f"out='{tmp_path}/out'"],
    )
    assert texts(opened(tmp_path / "out", ["code"]), "code") == sorted(prose(100, 1))


def test_texts_in_folders_with_its_names_are_still_texts(tmp_path):
    for name in ("shards", "indexes"):
        write_jsonl(tmp_path / "texts" / name / "a.jsonl", [name])
    assert stored(prepare(files(tmp_path, tmp_path / "texts", val_fraction=0))) == ["indexes", "shards"]
    assert stored(prepare(files(tmp_path, tmp_path / "texts" / "shards", val_fraction=0))) == ["shards"]
