"""What a run says of its data, and what it does when that fails."""

import contextlib
import json
import os
import re
import shutil
from unittest import mock

import pytest
import torch

from gptoss_train.data.sampling.stream import SequenceStream
from gptoss_train.data.sources.file_source import FileSource
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.loading.inference import load_model
from gptoss_train.tools.charts import loss_chart
from tests.data.corpora import prose, write_jsonl
from tests.support.runs import TinyRun, command, thorough
from tests.training.launches import recording_rows

NASTY = "\x1b[31mred\x07 [bold]${oc.env:HOME}\u202e\nSequence 7: forged"


def said(name, *arguments):
    result = command(name, list(arguments))
    assert result["error"] is None, result["error"]
    return result["out"]


def mixture(root):
    return [
        f"+data.sources.notes.paths=['{root}/notes']", "data.sources.notes.val_fraction=0.2",
        f"+data.sources.exam.val_paths=['{root}/exam.jsonl']", "+stages.pretrain.mixture.main.weight=5",
        "+stages.pretrain.mixture.extra.source=notes", "stages.pretrain.mixture.extra.weight=1",
        "eval.sources=[notes]", "eval.tokens=4096", "eval.retrieval.tasks=[]", "checkpoint.every_steps=1",
        "guard.skip_batches=[3]", "+stages.extend.mixture.main.weight=1",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def mixed(ranks, corpus_file, tmp_path_factory):
    """A run on two entries, and the rows that each step of its first stage really drew."""
    root = tmp_path_factory.mktemp("mixed")
    write_jsonl(root / "notes" / "a.jsonl", [None, *prose(6, 1, (1, 2)), ""])
    write_jsonl(root / "notes" / "b.jsonl", ["", *prose(6, 2, (1, 2)), NASTY])
    write_jsonl(root / "exam.jsonl", prose(5, 3, (2, 4)))
    run = TinyRun(ranks, corpus_file, root / "run")
    run.train(*mixture(root), fault=(recording_rows, str(root / "rows")))
    rows = [json.loads(line) for line in (root / "rows").read_text().splitlines()]
    return run, {step: rows[4 * step - 4 : 4 * step] for step in range(1, 5)}


def losses(model, ids, labels):
    with torch.no_grad():
        logits = model(torch.tensor([ids]))[0].double()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")[torch.tensor(labels) >= 0]


def test_each_entry_has_the_mean_loss_of_its_own_tokens(mixed):
    run, rows = mixed
    for step in (2, 3, 4):
        model, found = load_model(run.checkpoint(step - 1)), {}
        for entry, ids, labels, lengths in rows[step]:
            for stop, length in zip(torch.tensor(lengths).cumsum(0).tolist(), lengths, strict=True):
                found.setdefault(f"loss/entry/{entry}", []).append(
                    losses(model, ids[stop - length : stop], labels[stop - length : stop])
                )
        logged = {key: value for key, value in run.records()[step - 1].items() if key.startswith("loss/entry/")}
        assert logged == pytest.approx({key: float(torch.cat(each).mean()) for key, each in found.items()}, rel=1e-5)
    assert {"loss/entry/extra" in row for row in run.records()[:4]} == {True, False}
    assert run.records()[-1]["loss/entry/main"] == run.records()[-1]["loss"]


@contextlib.contextmanager
def only_rank_0_lists_inputs():
    with mock.patch.object(FileSource, "__init__", None) if os.environ["RANK"] != "0" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("layout", ["parallel.sequence=2", thorough("parallel.zero_stage=3")])
def test_the_layout_changes_no_entrys_loss_and_one_rank_checks_the_inputs(mixed, run, layout):
    run.train(*mixture(mixed[0].dir.parent), layout, "run.until=pretrain", count=2, fault=(only_rank_0_lists_inputs,))
    for ours, alone in zip(run.records(), mixed[0].records(), strict=False):
        expected = {key: value for key, value in alone.items() if key.startswith("loss")}
        assert {key: value for key, value in ours.items() if key.startswith("loss")} == pytest.approx(
            expected, rel=1e-5
        )


def test_each_source_has_a_held_out_curve_of_its_own_whether_or_not_it_is_trained_on(mixed):
    run, _ = mixed
    records = run.records("evaluations")
    assert [sorted(record["sources"]) for record in records] == [["exam", "main", "notes"]] * 4
    assert records[-1]["sources"]["main"]["loss"] == records[-1]["loss"]  # the last stage trains on it alone
    model, tokenizer = load_model(run.dir), Tokenizer.load(run.checkpoint(7))
    documents = [[*ids, tokenizer.separator] for ids in tokenizer.encode_batch(prose(5, 3, (2, 4)))]
    expected = torch.cat([losses(model, ids[:-1], ids[1:]) for ids in documents])
    assert records[-1]["sources"]["exam"]["loss"] == pytest.approx(float(expected.mean()), rel=1e-5)
    _, training, held_out = loss_chart(run.records(), records).axes
    assert [text.get_text() for text in training.get_legend().texts] == ["extra", "main"]
    exam = [record["sources"]["exam"]["loss"] for record in records]
    assert [list(line.get_ydata()) for line in held_out.lines[:2]] == [exam[:1], exam[1:]]  # one for each row length


def test_inspect_prints_what_a_step_really_drew_also_before_it_has_run(mixed):
    run, rows = mixed
    tokenizer = Tokenizer.load(run.checkpoint(7))
    for step in (2, 3):
        out = said("inspect", f"source='{run.dir}'", f"step={step}")
        assert re.findall(r"^Sequence \d: entry (\w+)", out, re.MULTILINE) == [entry for entry, *_ in rows[step]]
        for entry, ids, _, lengths in rows[step]:
            assert entry != "main" or f"    | {tokenizer.decode(ids[: lengths[0]])}\n" in out
    assert said("inspect", *run.arguments(*mixture(run.dir.parent)), "step=3") == out


def test_inspect_traces_each_text_to_its_file_and_row_and_escapes_it(mixed, tmp_path):
    notes = mixed[0].dir.parent / "notes"
    data = ["data=files", f"data.paths=['{notes}']", "data.val_fraction=0", f"data.cache_dir='{tmp_path}/cache'"]
    shape = [
        "model.vocab_size=300",
        "stages.pretrain.seq_len=512",
        "stages.pretrain.batch_tokens=512",
        "~stages.extend",
    ]
    out = said("inspect", *data, *shape)
    found = re.findall(
        r"^  (\S+), document (\d+), tokens 1 to .*\n    \| (.*?)(?:<\|endoftext\|>)?$", out, re.MULTILINE
    )
    assert len(found) == 13
    for path, row, text in found:
        written = json.loads((notes / path).read_text().splitlines()[int(row) - 1])["text"]
        assert text == (r"\x1b[31mred\x07 [bold]${oc.env:HOME}\u202e" if written == NASTY else written)
    assert "\n    | Sequence 7: forged" in out
    said("prepare", *data, *shape, f"out='{tmp_path}/out'")
    assert said("inspect", "data=tokens", f"data.paths=['{tmp_path}/out']", *shape) == out


@pytest.mark.parametrize(
    ("setting", "message"),
    [("step=8", "has steps 1 to 7"), ("seed=1", "seed has no effect"), ("data.val_fraction=0.4", "has changed since")],
)
def test_inspect_never_shows_rows_that_the_run_did_not_have(whole_run, setting, message):
    assert message in command("inspect", [f"source='{whole_run.dir}'", setting])["error"]


def test_a_run_resumes_on_a_prepared_folder_with_its_text_and_cache_gone(stopped_at, whole_run, tmp_path):
    run = stopped_at(2)
    run.corpus = shutil.copy(run.corpus, tmp_path / "texts.jsonl")
    said("prepare", *run.arguments(), f"out='{tmp_path}/out'")
    run.corpus.unlink()
    shutil.rmtree(tmp_path / "cache")
    run.train("data=tokens", f"data.paths=['{(tmp_path / 'out').rename(tmp_path / 'moved')}']")
    assert run.curve() == whole_run.curve()
    assert not (tmp_path / "cache").exists()


@contextlib.contextmanager
def unreadable_from(first_row, rank):
    def row(self, index, original=SequenceStream.sequence):
        if index >= first_row and os.environ.get("RANK", "0") == str(rank):
            raise UserError("tokens.bin cannot be read")
        return original(self, index)

    with mock.patch.object(SequenceStream, "sequence", row):
        yield


def test_a_read_error_on_one_rank_saves_the_last_whole_step_first(run, whole_run):
    assert run.refusal(count=2, fault=(unreadable_from, 8, 1)) == "on rank 1: tokens.bin cannot be read"
    assert run.saved_steps() == [2]
    torch.testing.assert_close(run.state(2), whole_run.state(2), rtol=1e-4, atol=1e-6)
