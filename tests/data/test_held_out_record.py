"""Whatever any source holds out reaches neither a batch nor the tokenizer's sample."""

import csv
import json
import random

import numpy as np
import pytest

from gptoss_train.config.data import SourceConfig, TokenizerConfig
from gptoss_train.data.corpus import open_corpus
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation import tokenizer_cache
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.store.index import PlacesReader
from tests.data.corpora import byte_tokenizer, files, pieces, prepare, prose, stage, write_jsonl
from tests.support.runs import command

WORDS_IN_A_WINDOW = 3


def numbered_documents(rng, count):
    """No word occurs twice, so a few words in a row tell which part of which document a text is."""
    lengths = [rng.choice([6, 12, 30, 400 if number % 20 == 0 else 9]) for number in range(count)]
    return [" ".join(f"d{number}w{word}" for word in range(length)) for number, length in enumerate(lengths)]


def windows(texts):
    """The first and last word of a text may be cut, and are left out."""
    found = set()
    for text in texts:
        words = text.replace("\0", "").split()[1:-1]
        found.update(zip(*(words[start:] for start in range(WORDS_IN_A_WINDOW)), strict=False))
    return found


def write_in_some_format(rng, folder, texts, kind):
    folder.mkdir(parents=True)
    form = "ids" if kind == "tokens" else rng.choice(["jsonl", "csv", "txt"])
    if form == "ids":
        ids = [each for text in texts for each in (*byte_tokenizer().encode(text), byte_tokenizer().separator)]
        np.save(folder / "ids.npy", np.array(ids, np.uint16))
    elif form == "jsonl":
        write_jsonl(folder / "texts.jsonl", texts)
    elif form == "csv":
        with (folder / "texts.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *([text] for text in texts)])
    else:
        for number, text in enumerate(texts):
            (folder / f"{number}.txt").write_text(text)
    return [str(folder)]


def random_source(rng, folder, documents, kinds, is_trained):
    kind = rng.choice(kinds)
    settings = {"kind": kind}
    if is_trained:
        settings["paths"] = write_in_some_format(rng, folder / "train", rng.choices(documents, k=40), kind)
    if not is_trained or rng.random() < 0.3:
        settings["val_paths"] = write_in_some_format(rng, folder / "val", rng.sample(documents, 4), kind)
    else:
        settings["val_fraction"] = rng.choice([None, 0, 0.02, 0.1, 0.2])
    return settings


@pytest.mark.parametrize("seed", range(12))
def test_no_held_out_text_reaches_a_batch_or_the_tokenizer(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    documents, learns_tokenizer = numbered_documents(rng, 80), seed % 3 > 0
    kinds = ["files"] if learns_tokenizer else ["files", "tokens"]
    trained = ["main", *(f"source{number}" for number in range(rng.randint(1, 3)))]
    names = [*trained, *["test"] * rng.randint(0, 1)]
    settings = {name: random_source(rng, tmp_path / name, documents, kinds, name in trained) for name in names}
    main = settings.pop("main")
    sources = {name: SourceConfig(**each) for name, each in settings.items()}
    data = files(tmp_path, *main.pop("paths"), **main, sources=sources)
    stages = [
        stage(64, name=f"stage{number}", steps=rng.choice([4, 60]), **{name: {} for name in rng.sample(trained, 2)})
        for number in range(rng.randint(1, 3))
    ]
    if seed % 2:
        monkeypatch.setattr("gptoss_train.data.slices.MIN_SLICE_TOKENS", 1500)
    sample = []
    monkeypatch.setattr(tokenizer_cache, "train_bpe", lambda texts, _: sample.extend(texts) or byte_tokenizer())

    tokenizer = TokenizerConfig() if learns_tokenizer else byte_tokenizer()
    used = {name for each in stages for name in each.sources}
    corpus = prepare_corpus(DataPreparer(data, lambda _: None), tokenizer, 512, used, names, demand=DataDemand(stages))
    corpus = open_corpus(data, json.loads(json.dumps(corpus.to_json())))  # as another rank has it

    held_out = windows(pieces(corpus, corpus.held_out_sequences(4096, 10**6, names)))
    streams = [corpus.stream(each, seed) for each in stages]
    batches = windows(pieces(corpus, [stream.sequence(index) for stream in streams for index in range(400)]))
    assert held_out and batches and bool(sample) == learns_tokenizer
    assert not held_out & batches
    assert not held_out & windows(sample)


def test_a_source_loses_only_the_documents_that_others_hold_out(tmp_path):
    texts = prose(30)
    test = SourceConfig(val_paths=[write_jsonl(tmp_path / "test.jsonl", texts[:10])])
    data = files(tmp_path, write_jsonl(tmp_path / "all.jsonl", texts), val_fraction=0, sources={"test": test})
    corpus = prepare_corpus(DataPreparer(data, lambda _: None), byte_tokenizer(), 512, ["main"], ["test"])
    clean = prepare(files(tmp_path, write_jsonl(tmp_path / "rest.jsonl", texts[10:]), val_fraction=0))
    assert corpus.stream(stage(64), 0).fingerprint == clean.stream(stage(64), 0).fingerprint
    assert corpus.summary()[0].startswith("main: 20 document(s)")


def test_each_source_is_read_a_fixed_number_of_times_however_many_there_are(tmp_path, monkeypatch):
    def cost(count):
        folder, reads = tmp_path / str(count), []
        paths = [write_jsonl(folder / f"{number}.jsonl", prose(30, number)) for number in range(count)]
        data = files(
            folder, paths[0], sources={str(number): SourceConfig(paths=[paths[number]]) for number in range(1, count)}
        )
        with monkeypatch.context() as patched:
            patched.setattr(
                PlacesReader, "read", lambda *arguments, real=PlacesReader.read: reads.append(1) or real(*arguments)
            )
            prepare(data)
        return len(reads), len(list(data.cache.glob("records/*")))

    for few, many in zip(cost(3), cost(12), strict=True):
        assert many <= 4 * few


def prepare_stages(tmp_path, *steps):
    """Each step is a tenth of an epoch."""
    path = write_jsonl(tmp_path / "texts.jsonl", [f"{number:03d}" + "x" * 60 for number in range(10)])
    byte_tokenizer().save(tmp_path)
    arguments = [
        "data=files", f"data.paths=['{path}']", "data.val_fraction=0", f"data.cache_dir='{tmp_path}/cache'",
        "tokenizer=hf", f"tokenizer.name='{tmp_path}'", "~stages.extend", "stages.pretrain.seq_len=64",
        "stages.pretrain.batch_tokens=64", f"stages.pretrain.steps={steps[0]}", f"run.dir='{tmp_path}/run'",
    ]  # fmt: skip
    arguments += [f"+stages.more{number}.steps={count}" for number, count in enumerate(steps[1:])]
    result = command("prepare", arguments)
    assert result["error"] is None
    return result["out"]


def test_epochs_are_counted_over_the_whole_run(tmp_path):
    assert "repeats" not in prepare_stages(tmp_path, 32)
    assert "repeats text of the source 'main' 9.6 times" in prepare_stages(tmp_path, 32, 32, 32)


@pytest.mark.parametrize("marker", ["prepared.json", ".unfinished"])
def test_prepare_replaces_nothing_in_a_folder_that_only_looks_like_its_own(tmp_path, marker):
    out = tmp_path / "out"
    out.mkdir()
    contents = {marker: '{"version": 1}', "tokenizer.json": "mine", "notes.txt": "mine too"}
    for name, text in contents.items():
        (out / name).write_text(text)
    path = write_jsonl(tmp_path / "texts.jsonl", prose(30))
    arguments = ["data=files", f"data.paths=['{path}']", f"data.cache_dir='{tmp_path}/cache'", f"out='{out}'"]
    assert "did not write it" in command("prepare", [*arguments, "model.vocab_size=300"])["error"]
    assert {each.name: each.read_text() for each in out.iterdir()} == contents
