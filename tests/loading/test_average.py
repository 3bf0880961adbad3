"""export average_with."""

from dataclasses import replace

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.model.spec import build_model
from tests.convert.published import BLOCKY
from tests.support.models import NoisyWeights, transformers_reference
from tests.support.runs import command, write_corpus


def export(source, others, out, *more):
    return command("export", [f"source={source}", f"average_with=[{','.join(map(str, others))}]", f"out={out}", *more])


def test_the_export_is_the_mean_of_checkpoints_and_exports_and_is_read_in_pieces(whole_run, tmp_path, monkeypatch):
    first, second, third = (whole_run.checkpoint(step) for step in (7, 5, 2))
    export(second, [], tmp_path / "second")
    sizes, read = [], Checkpoint.read
    with monkeypatch.context() as patch:
        patch.setattr("gptoss_train.convert.writer._CHUNK_VALUES", 1000)
        patch.setattr(Checkpoint, "read", lambda self, name, a, b: sizes.append(b - a) or read(self, name, a, b))
        result = export(first, [tmp_path / "second", third], tmp_path / "mean")
    assert result["error"] is None and result["out"].count("another length") == 1 and max(sizes) <= 1024
    mean, sources = load_model(tmp_path / "mean"), [load_model(each).state_dict() for each in (first, second, third)]
    assert mean.rope == Checkpoint(first).rope
    for name, got in mean.state_dict().items():
        assert torch.equal(got, torch.stack([each[name] for each in sources]).double().mean(0).float())
    refusal = export(first, [tmp_path / "second"], tmp_path / "second", "overwrite=true")["error"]
    assert "the source itself" in refusal


@pytest.mark.parametrize(
    ("overrides", "corpus", "message"),
    [
        (
            ["model.num_local_experts=8", "model.rope_theta=500"],
            0,
            "model.num_local_experts (8, not 4); model.rope_theta",
        ),
        ([], 1, "tokenizer differs"),
    ],
)
def test_weights_that_mean_other_things_are_refused(run, whole_run, tmp_path, overrides, corpus, message):
    other = replace(run, corpus=write_corpus(tmp_path / "texts.jsonl", corpus))
    other.train(*overrides, "run.stop_at_step=1")
    refusal = export(whole_run.dir, [other.dir], tmp_path / "out")["error"]
    assert message in refusal and str(other.dir) in refusal and not (tmp_path / "out").exists()


def test_runs_of_different_seeds_are_refused_and_so_are_their_exports(run, whole_run, tmp_path):
    run.train("seed=7", "run.stop_at_step=1")
    assert (
        "began from seed=7, and the source from seed=0" in export(whole_run.dir, [run.dir], tmp_path / "out")["error"]
    )
    export(run.dir, [], tmp_path / "exported")
    assert "unrelated" in export(whole_run.dir, [tmp_path / "exported"], tmp_path / "out")["error"]
    assert not (tmp_path / "out").exists()


def test_a_branch_is_averaged_with_its_parent_however_far_it_has_moved(run, whole_run, tmp_path, monkeypatch):
    monkeypatch.setattr("gptoss_train.loading.average._LEAST_CORRELATION", 2.0)
    run.train(f"resume_from={whole_run.checkpoint(5)}", "run.stop_at_step=6")
    assert export(whole_run.dir, [run.dir, whole_run.checkpoint(1)], tmp_path / "out")["error"] is None


def test_fine_tunings_of_one_model_are_averaged(tmp_path):
    for seed in (1, 2):
        weights = NoisyWeights(BLOCKY)
        for name, update in NoisyWeights(BLOCKY, seed=seed).tensors.items():
            weights.tensors[name] += update
        transformers_reference(build_model(weights)).save_pretrained(tmp_path / str(seed))
    assert export(tmp_path / "1", [tmp_path / "2"], tmp_path / "out")["error"] is None
