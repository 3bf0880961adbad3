"""Runs with adapters and packed experts, from small weights in the release's form."""

import contextlib
import json
from dataclasses import replace

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.commands import ExportConfig
from gptoss_train.errors import UserError
from gptoss_train.model.spec import ModelSpec, build_model
from gptoss_train.tools.export import export
from tests.convert.published import BLOCKY, save_hf_mxfp4, small_tokenizer, stock_model
from tests.support.models import relative_error
from tests.support.runs import TinyRun, command

ONE_STAGE = ("~stages.extend", "eval.tokens=256")
TOKENS = torch.arange(40)[None]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    tokenizer = small_tokenizer()
    folder = save_hf_mxfp4(tmp_path_factory.mktemp("release"), replace(BLOCKY, vocab_size=tokenizer.size))
    tokenizer.save(folder)
    return folder


@pytest.fixture(scope="module")
def adapted(ranks, corpus_file, release, tmp_path_factory):
    run = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("adapted") / "run")
    printed = run.train(f"init_from={release}", "lora.rank=4", "optimizer.lora_lr_ratio=10", *ONE_STAGE)
    assert "in adapters), " in printed and "packed in 4 bits" in printed
    return run


def test_a_run_starts_as_its_base_and_changes_only_what_it_trains(adapted, release, run):
    run.train(f"init_from={release}", *ONE_STAGE, "run.stop_at_step=1")
    assert adapted.records()[0]["loss"] == run.records()[0]["loss"]

    before = dict(load_model(release).named_parameters())
    for name, tensor in build_model(Checkpoint(adapted.checkpoint(4))).named_parameters():
        if name.endswith("_lora.b"):
            assert tensor.any(), name
        elif name in before:
            is_adapted = any(part in name for part in ("qkv", "attention.out", "gate_up", "down"))
            assert torch.equal(tensor, before[name]) == is_adapted, name


def test_a_resume_under_another_layout_goes_on_as_the_whole_run_did(adapted, release, run):
    settings = (f"init_from={release}", *ONE_STAGE)
    run.train(*settings, "lora.rank=4", "optimizer.lora_lr_ratio=10", "run.stop_at_step=2")
    run.train(*settings, "parallel.zero_stage=3", "parallel.expert=2", count=2)
    whole, resumed = (ModelSpec(Checkpoint(each.checkpoint(4))) for each in (adapted, run))
    for name, declared in whole.declarations.items():
        assert relative_error(resumed.read(name, 0, declared.size), whole.read(name, 0, declared.size)) < 1e-3, name
    assert [row["loss"] for row in run.records()] == pytest.approx([row["loss"] for row in adapted.records()], rel=1e-6)


def test_eval_and_load_model_give_the_model_that_was_trained(adapted, ranks, tmp_path):
    arguments = [f"source={adapted.dir}", "seq_len=32", "eval.tokens=256", f"out={tmp_path / 'eval.json'}"]
    for count, layout in [(1, []), (2, ["parallel.zero_stage=3"])]:
        assert ranks(count, command, name="eval", arguments=arguments + layout)[0]["error"] is None
        loss = json.loads((tmp_path / "eval.json").read_text())["loss"]
        assert loss == pytest.approx(adapted.records("evaluations")[-1]["loss"], rel=1e-6)

    unmerged = build_model(Checkpoint(adapted.checkpoint(4)))
    assert relative_error(load_model(adapted.dir)(TOKENS), unmerged(TOKENS)) < 1e-5
    export(ExportConfig(source=str(adapted.dir), out=str(tmp_path / "hf"), precision="fp32"), lambda _: None)
    assert relative_error(stock_model(tmp_path / "hf")(TOKENS).logits, unmerged(TOKENS)) < 1e-4


@pytest.mark.parametrize(("lora", "sentence"), [(["lora.rank=6"], "go on training"), ([], "are merged")])
def test_a_run_with_adapters_is_a_start_for_another(adapted, run, lora, sentence):
    printed = run.train(f"init_from={adapted.dir}", *lora, *ONE_STAGE)
    assert f"adapters of rank 4. Those on attention and experts {sentence}" in printed
    first, last = run.records("evaluations")[0], adapted.records("evaluations")[-1]
    assert first["loss"] == pytest.approx(last["loss"], rel=1e-6)


def test_frozen_experts_keep_their_adapters_through_a_resume_so_that_a_merge_is_still_scored(adapted, run, tmp_path):
    settings = (f"init_from={adapted.dir}", "freeze=[experts]", *ONE_STAGE)
    printed = run.train(*settings, "run.stop_at_step=2")
    assert "Those on experts are frozen with them" in printed and "packed in 4 bits" in printed
    run.train(*settings, "parallel.zero_stage=3", count=2)
    before, after = (dict(build_model(Checkpoint(each.checkpoint(4))).named_parameters()) for each in (adapted, run))
    assert all(torch.equal(after[name], before[name]) for name in before if "moe.gate_up" in name or "moe.down" in name)

    lines = []
    with contextlib.suppress(UserError):
        export(ExportConfig(source=str(run.dir), out=str(tmp_path / "out"), format="hf_mxfp4"), lines.append)
    assert any(line.startswith("Scoring the export") for line in lines)


def test_unpacked_experts_that_are_on_the_grid_are_packed_too_with_the_same_numbers(release, run, tmp_path):
    export(ExportConfig(source=str(release), out=str(tmp_path / "bf16")), lambda _: None)
    other = replace(run, dir=tmp_path / "other")
    for each, weights in [(run, release), (other, tmp_path / "bf16")]:
        assert "packed in 4 bits" in each.train(f"init_from={weights}", "freeze=[experts]", *ONE_STAGE, count=2)
    assert run.curve() == other.curve()


def test_experts_that_are_off_the_grid_stay_as_they_are(run):
    blocks = ("model.hidden_size=32", "model.intermediate_size=32")
    assert "packed" not in run.train(*blocks, "lora.rank=2", "optimizer=muon", "~stages.extend")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["lora.alpha=8"], "lora.alpha has no effect without adapters"),
        (["lora.rank=0"], "lora.rank"),
        (["lora.rank=4", "lora.alpha=0"], "lora.alpha"),
        (["lora.rank=4", "lora.roles=[]"], "lora.roles is empty"),
        (["lora.rank=4", "lora.roles=[head]"], "attention or experts"),
        (["lora.rank=4", "optimizer.qk_clip=30"], "which lora.roles freezes"),
        (["lora.rank=4", "+stages.extend.quantize=mxfp4"], "their adapters would not be"),
    ],
)
def test_settings_that_cannot_work_are_refused(run, settings, cause):
    assert cause in run.refusal(*settings)
    assert not run.dir.exists()
