"""The real `datasets` and Hub client against a stand-in server. They read its address on import, hence a process."""

import base64
import gzip
import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from requests import HTTPError

from gptoss_train.cli.app import load_model_preset
from gptoss_train.config.data import DataConfig, TokenizerConfig
from gptoss_train.config.model import RopeScaling
from gptoss_train.data.pipeline import prepare_array_task, prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.sources.hub_source import HubSource
from gptoss_train.data.tokenizer.core import download_tokenizer
from gptoss_train.errors import UserError
from gptoss_train.remote.retry import backoff_seconds
from tests.data.chats import conversations, write_rows
from tests.data.corpora import byte_tokenizer, prepare, prose, stage, stored
from tests.data.hub_server import DATASET, Hub

CARD = b"""---
configs:
- config_name: web
  default: true
  data_files:
  - {split: train, path: web-train-*}
  - {split: validation, path: web-validation-*}
- config_name: books
  data_files:
  - {split: train, path: books-*}
---
"""


def parquet(texts):
    sink = io.BytesIO()
    pq.write_table(pa.table({"url": ["x"] * len(texts), "text": texts}), sink)
    return sink.getvalue()


def repository(seed):
    return {
        "README.md": CARD,
        **{f"web-train-{n}.parquet": parquet([*prose(10, seed + n), None]) for n in range(3)},
        "web-validation-0.parquet": parquet(prose(4, 9)),
        "books-0.parquet": parquet(prose(5, 8)),
    }


def limit_cases(hub, folder, case):
    """The rate limit sets in at one request after another, and only sleeping lets its window pass."""
    from huggingface_hub import hf_hub_download

    from gptoss_train.convert.download import download_model
    from gptoss_train.convert.huggingface import write_config

    settings = write_config(load_model_preset("tiny"), RopeScaling(256, 256), packed=False)
    model = {"config.json": json.dumps(settings).encode(), "model.safetensors": bytes(5000)}
    byte_tokenizer().save(folder / "tokenizer")
    model |= {path.name: path.read_bytes() for path in (folder / "tokenizer").iterdir()}

    def weights():
        hf_hub_download(DATASET, "config.json")  # as `plan` leaves it
        return {path.name: path.read_bytes() for path in download_model(DATASET).iterdir()} == model

    def under_limit(work, requests):
        outcomes = []
        for passed in requests:
            shutil.rmtree(folder / "home" / "hub", ignore_errors=True)
            hub.limited_after, hub.window_left = passed, 0
            outcomes.append([work(passed), hub.limited_after is None])
        hub.limited_after = None
        return outcomes

    def texts(passed):
        return case(cache=f"limit{hub.announces}{passed}")[0] == train_texts(0)

    results, main = {}, hub.branches["main"]
    with patch("time.sleep", hub.sleep):
        results["limited data set"] = under_limit(texts, range(0, 15, 2))
        hub.announces = False
        results["limited with no header"] = under_limit(texts, [0, 6])
        hub.announces = True
        hub.push("main", model)
        results["limited tokenizer"] = under_limit(lambda _: download_tokenizer(DATASET, None).size == 257, range(4))
        results["limited weights"] = under_limit(lambda _: weights(), range(12))
    shutil.rmtree(folder / "home" / "hub")
    results["settings only"] = sorted(path.name for path in download_model(DATASET, with_weights=False).iterdir())
    with patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=500)):
        with pytest.raises(UserError) as refusal:
            download_model(DATASET)
        hub.branches["main"] = main
        results["no space"] = [
            str(refusal.value),
            case(cache="full"),
            case(cache="full", streaming=False, name="books"),
        ]
    return results


def run_cases(folder):
    hub = Hub()
    hub.push("main", repository(0))
    hub.push("other", repository(20))
    lines = "\n".join(json.dumps({"text": text}) for text in prose(5, 7))
    hub.push("json", {"c4-train.00000-of-00001.json.gz": gzip.compress(lines.encode())})
    os.environ.update(HF_ENDPOINT=hub.url, HF_HOME=str(folder / "home"), HF_UPDATE_DOWNLOAD_COUNTS="0")
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # a second host

    def config(cache="cache", **settings):
        defaults = {"kind": "hub", "dataset": DATASET, "val_fraction": 0}
        return DataConfig(cache_dir=str(folder / cache), **defaults | settings)

    def case(tokenizer=None, **settings):
        try:
            corpus = prepare(config(**settings), tokenizer)
        except UserError as error:
            return str(error)
        return [stored(corpus), stored(corpus, "held_out"), corpus.indexes["main"].skipped]

    results = {
        "streamed": case(TokenizerConfig(), val_split="validation"),
        "downloaded": case(streaming=False, val_split="validation"),
        "subset": case(name="books"),
        "revision": case(revision="other"),
        "json": case(revision="json"),
        "cap": case(max_tokens=sum(len(text) + 1 for text in prose(10)) + 1),
        "no data set": case(dataset="example/absent"),
        "no subset": case(name="absent"),
        "no split": case(split="absent"),
        "no field": case(text_field="body"),
        "no tokenizer": case(TokenizerConfig(kind="hf", name="example/absent")),
    }
    sink, chats = io.BytesIO(), conversations(9, turns=1)
    pq.write_table(pa.Table.from_pylist(chats), sink)
    hub.push("chat", {"train-0.parquet": sink.getvalue()})
    on_disk = config(kind="chat", dataset=None, paths=[str(write_rows(folder / "chats.jsonl", chats))])
    indexes = (prepare(each).indexes["main"] for each in (config(kind="chat", revision="chat"), on_disk))
    results["chat"] = [[len(index.train), index.train.fingerprint] for index in indexes]
    rng, notes = random.Random(0), []
    noise = [base64.b64encode(rng.randbytes(1500)) for _ in range(9000)]  # several of the client's 5 MiB blocks
    hub.push("large", {"train.json.gz": gzip.compress(b"".join(b'{"text": "%s"}\n' % text for text in noise), 1)})
    (shard,), _ = HubSource("data", config(revision="large"), folder / "cache", notes.append).inputs()
    with patch("time.sleep"):
        hub.drops = {"train.json.gz": iter([False] * 2 + [True] * 8)}  # more than the Hub's client bridges by itself
        results["hiccup"] = [list(shard.texts()) == noise, notes]
        hub.drops = {"web-train-1.parquet": repeat(True)}
        results["outage"] = case(cache="outage")
        hub.drops, results["busy"] = {}, []
        for passed in range(0, 40, 3):
            hub.statuses = iter([None] * passed + [429, 503] * 4)
            results["busy"].append(case(cache=f"busy{passed}")[0])
        hub.statuses = repeat(502)
        results["down"] = case(cache="down")
        hub.statuses = iter(())
    results |= limit_cases(hub, folder, case)
    results["after an outage"] = case(cache="outage")
    prepare_array_task(DataPreparer(config("array"), print), byte_tokenizer(), 512, ["main"], 0, 2)
    hub.push("main", repository(30))
    results["moved branch"] = case(cache="array")
    for task in range(2):
        prepare_array_task(
            DataPreparer(config("offline", val_fraction=0.1), print), TokenizerConfig(), 512, ["main"], task, 2
        )
    hub.push("many", {f"train-{n}.parquet": parquet(prose(400, n)) for n in range(4)})

    def sampled():
        preparation, run = DataPreparer(config("sampled", revision="many"), print), stage(64, steps=100)
        with patch("gptoss_train.data.slices.MIN_SLICE_TOKENS", 4000):
            return stored(prepare_corpus(preparation, byte_tokenizer(), 512, ["main"], demand=DataDemand([run])))

    results["sampled"] = [sampled()]
    hub.commits.clear()
    results["sampled"].append(sampled())
    results["after an array"] = case(TokenizerConfig(), cache="offline", val_fraction=0.1)
    (folder / "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    command = [sys.executable, "-m", "tests.data.test_hub", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment | {"no_proxy": "*"}, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


def train_texts(seed):
    return sorted(text for n in range(3) for text in prose(10, seed + n))


@pytest.mark.parametrize("case", ["streamed", "downloaded"])
def test_a_data_set_gives_its_splits(results, case):
    assert results[case] == [train_texts(0), sorted(prose(4, 9)), 3]


def test_name_and_revision_choose_the_files(results):
    assert results["subset"][0] == sorted(prose(5, 8))
    assert results["revision"][0] == train_texts(20)
    assert results["json"][0] == sorted(prose(5, 7))


def test_conversations_are_those_of_a_file_with_the_same_rows(results):
    from_hub, from_file = results["chat"]
    assert from_hub == from_file and from_hub[0] == 9


def test_a_token_cap_ends_with_the_document_that_reaches_it(results):
    assert results["cap"][0] == sorted(prose(10) + prose(1, 1))


def test_a_preparation_keeps_to_the_commit_that_it_began_with(results):
    assert results["moved branch"][0] == train_texts(0)


def test_a_dropped_connection_loses_and_repeats_nothing(results):
    same, (note,) = results["hiccup"]
    assert same
    assert re.search(r"dropped after [1-9]", note)
    assert "The same command goes on from where it stopped" in results["outage"]
    assert results["after an outage"][0] == train_texts(0)


def test_a_busy_hub_is_waited_for_at_any_point_but_not_for_ever(results):
    assert results["busy"] == [train_texts(0)] * 14
    assert "502" in results["down"]


@pytest.mark.parametrize("what", ["data set", "with no header", "tokenizer", "weights"])
def test_a_rate_limit_is_waited_out_whichever_request_meets_it(results, what):
    succeeded, met_the_limit = zip(*results[f"limited {what}"], strict=True)
    assert all(succeeded) and sum(met_the_limit) > len(met_the_limit) / 2


def test_the_hubs_announced_window_sets_the_pause():
    def pause(status, **headers):
        return backoff_seconds(1, HTTPError(response=SimpleNamespace(status_code=status, headers=headers)))

    assert pause(429, RateLimit='"api";r=0;t=287') == 288
    assert pause(429, RateLimit='"pages";r=9;t=280, "resolvers";t=40;r=0') == 41
    assert pause(503, RateLimit='"api";r=499;t=287') == 1


def test_a_models_settings_and_tokenizer_come_without_its_weights(results):
    assert "tokenizer.json" in results["settings only"] and "model.safetensors" not in results["settings only"]


def test_the_free_space_is_checked_against_the_sizes_that_the_hub_gives(results):
    weights, streamed, downloaded = results["no space"]
    assert re.search(r"Downloading example/notes needs about .* 0\.5 kB free", weights)
    stored_bytes = sum(len(data) for name, data in repository(0).items() if name.startswith("web-train"))
    assert f"main: {stored_bytes / 3:,.0f} tokens" in streamed and "0.5 kB free" in streamed
    assert "0.5 kB free" in downloaded


def test_a_short_run_takes_a_little_of_every_shard_and_then_needs_no_hub(results):
    texts, offline = results["sampled"]
    assert 6400 < sum(map(len, texts)) < 2 * 6400  # of 250,000
    assert {text[0] for text in texts} == set("0123") and offline == texts


def test_the_index_after_an_array_needs_no_hub(results):
    train, held_out, _ = results["after an array"]
    assert held_out
    assert sum(map(len, train + held_out)) == sum(map(len, train_texts(30)))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("no data set", "data.dataset=example/absent cannot be read"),
        ("no subset", "['web', 'books']"),
        ("no split", "['train', 'validation']"),
        ("no field", "Fields found: 'url', 'text'"),
        ("no tokenizer", "tokenizer.name=example/absent"),
    ],
)
def test_a_wrong_name_gets_a_message_with_the_choices(results, case, words):
    assert words in results[case]


if __name__ == "__main__":
    run_cases(Path(sys.argv[1]))
