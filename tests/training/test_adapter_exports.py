"""Runs with adapters, from a base in the release's format to what peft or a server loads."""

import json
import re
import shutil
import weakref
from unittest import mock

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import RopeScaling
from gptoss_train.engine import inference
from gptoss_train.errors import UserError
from tests.convert.adapters import (
    ATTENTION,
    EVERYTHING,
    GATE_UP,
    auto_model,
    edit_adapter,
    export,
    load_in_peft,
    logits_of,
    save_adapter,
)
from tests.convert.published import TOKENS, save_hf_mxfp4, small_tokenizer, tensors_in
from tests.support.models import relative_error
from tests.support.runs import TinyRun, command, thorough

ONE_STAGE = ("run.until=pretrain", "stages.pretrain.warmup=0")
ONLY_EXPERTS = ("lora.roles=[experts]", "freeze=[embedding,attention,sinks,router,norms,head]")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = save_hf_mxfp4(tmp_path_factory.mktemp("release"), rope=RopeScaling(32, 32))
    small_tokenizer().save(folder)
    return folder


@pytest.fixture(scope="module")
def adapted(ranks, corpus_file, release, tmp_path_factory):
    """Its first stage keeps the base's RoPE, and its second extends that."""
    run = TinyRun(ranks, corpus_file, tmp_path_factory.mktemp("adapted") / "run")
    run.train(f"init_from={release}", "lora.rank=4", "stages.pretrain.lr=1e-2", "stages.extend.lr=1e-2")
    return run


@torch.no_grad()
def error_of(model, source):
    got = logits_of(model)
    return relative_error(got, load_model(source)(TOKENS)[..., : got.shape[-1]])


def refusal_of_plan(run, *overrides):
    return command("plan", run.arguments(*overrides, "cluster.gpus=1", "cluster.gpu=cpu"))["error"] or ""


def export_on_a_rank(ranks, source, out, *overrides):
    (result,) = ranks(1, command, name="export", arguments=[f"source={source}", f"out={out}", *overrides])
    return result["out"], result["error"]


def losses_in(text):
    return [float(loss) for loss in re.search(r"is (\S+) at the start, (\S+) as trained and (\S+) as", text).groups()]


def test_peft_gives_a_runs_logits_with_all_that_it_trained_in_full(adapted, release, tmp_path):
    export(adapted.checkpoint(4), tmp_path, format="peft")
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == str(release)
    model = load_in_peft(release, tmp_path)
    assert error_of(model, adapted.checkpoint(4)) < 1e-4
    assert error_of(model.merge_and_unload(), adapted.checkpoint(4)) < 1e-4
    assert load_model(tmp_path)(TOKENS).equal(load_model(adapted.checkpoint(4))(TOKENS))


def test_an_extended_run_names_a_base_with_its_yarn(adapted, tmp_path):
    assert "in YaRN, which peft takes from the base" in export(adapted.dir, tmp_path, format="peft")
    assert error_of(auto_model(tmp_path).merge_and_unload(), adapted.dir) < 1e-4
    assert load_model(tmp_path)(TOKENS).equal(load_model(adapted.dir)(TOKENS))


def test_a_run_goes_on_from_an_adapter_with_new_tokens_and_frozen_parts(adapted, run, tmp_path):
    export(adapted.checkpoint(4), tmp_path / "first", format="peft")
    new_tokens = [f"<{number}>" for number in range(303 - small_tokenizer().size)]
    changes = ("lora.rank=8", "freeze=[norms,sinks]", f"tokenizer.add_tokens={new_tokens}", "model.sliding_window=5")
    run.train(f"init_from={tmp_path / 'first'}", *changes, *ONE_STAGE)
    export(run.dir, tmp_path / "second", format="peft")
    model = auto_model(tmp_path / "second")
    assert len(model.lm_head.weight) == 303 and error_of(model, run.dir) < 1e-4
    assert relative_error(load_model(tmp_path / "second")(TOKENS), logits_of(model)) < 1e-4

    shutil.rmtree(tmp_path / "first")
    assert "names no base" in export(run.dir, tmp_path / "third", format="peft")
    assert tensors_in(tmp_path / "second").keys() <= tensors_in(tmp_path / "third").keys()


@pytest.mark.thorough
def test_an_adapter_that_was_merged_needs_a_base_that_has_it(adapted, run, tmp_path):
    run.train(f"init_from={adapted.checkpoint(4)}", "lora.rank=2", *ONE_STAGE)
    with pytest.raises(UserError, match="an earlier adapter was merged"):
        export(run.dir, tmp_path / "out", format="peft")
    export(adapted.checkpoint(4), tmp_path / "base")
    export(run.dir, tmp_path / "out", format="peft", base=str(tmp_path / "base"))
    assert error_of(load_in_peft(tmp_path / "base", tmp_path / "out"), run.dir) < 1e-4


@pytest.mark.parametrize("roles", ["[attention]", thorough("[experts]")])
def test_the_base_may_be_a_run_of_an_architecture_that_exports_rewrite(run, tmp_path, roles):
    base = TinyRun(run.ranks, run.corpus, tmp_path / "pretrained")
    options = ("tie_word_embeddings=true", "attention_bias=false", "mlp_bias=false", "sink_range=[-1e-4,1e-4]")
    base.train(*(f"model.{option}" for option in options), *ONE_STAGE)
    run.train(f"init_from={base.dir}", "lora.rank=2", f"lora.roles={roles}", "stages.pretrain.lr=1e-2", *ONE_STAGE)
    assert "first run: gptoss export" in export(run.dir, tmp_path / "out", format="peft")
    export(base.dir, tmp_path / "base")
    assert error_of(load_in_peft(tmp_path / "base", tmp_path / "out").merge_and_unload(), run.dir) < 1e-4
    assert relative_error(load_model(tmp_path / "out")(TOKENS), load_model(run.dir)(TOKENS)) < 1e-6


@pytest.mark.parametrize("count", [1, thorough(2)])
def test_a_run_starts_as_pefts_model_whether_it_keeps_or_merges_the_adapter(run, release, tmp_path, count):
    want = save_adapter(tmp_path / "adapter", release, **EVERYTHING, rank_pattern={"v_proj": 2}, use_rslora=True)
    for rank in (4, "null"):
        each = TinyRun(run.ranks, run.corpus, tmp_path / f"rank-{rank}")
        unmoved = ("stages.pretrain.lr=1e-12", "stages.pretrain.steps=1", *ONE_STAGE)
        each.train(f"init_from={tmp_path / 'adapter'}", f"lora.rank={rank}", *unmoved, count=count)
        assert relative_error(load_model(each.dir)(TOKENS), want) < 1e-4
        assert bool(Checkpoint(each.checkpoint(1)).adapters) == (rank == 4)


def test_frozen_matrices_keep_their_adapters_apart_and_no_export_replaces_their_base(run, release, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    export(release, base, format="hf_mxfp4")
    save_adapter(adapter, base, **EVERYTHING)
    settings = (f"init_from={adapter}", "freeze=[attention,experts]", *ONE_STAGE)
    assert "adapters that they came with" in run.refusal(*settings, "+stages.pretrain.quantize=mxfp4")

    out = run.train(*settings, "memory.recompute=true", "memory.attention_head_groups=2")
    assert "adapters that they came with" in refusal_of_plan(run, *settings, "+stages.extend.quantize=mxfp4")
    assert "Those on attention and experts are frozen with them" in out and "in adapters" not in out
    before, after = load_model(adapter).state_dict(), load_model(run.dir).state_dict()
    assert all(before[name].equal(after[name]) for name in before if name.endswith(("qkv.weight", "gate_up")))
    assert not before["head.weight"].equal(after["head.weight"])

    with pytest.raises(UserError, match="holds the base that the adapters need"):
        export(run.dir, base, overwrite=True)
    export(run.dir, tmp_path / "again", format="peft")
    assert error_of(load_in_peft(base, tmp_path / "again"), run.dir) < 1e-4

    edit_adapter(adapter, base_model_name_or_path="example/on-the-hub")
    with mock.patch("gptoss_train.loading.sources.download_model") as download:
        export(run.dir, tmp_path / "merged")
    download.assert_not_called()

    export(run.dir, tmp_path / "merged", overwrite=True)
    edit_adapter(adapter, base_model_name_or_path=str(base))
    export(run.dir, shutil.copytree(base, tmp_path / "copy"), overwrite=True)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="may be the base that they need"):
        export(run.dir, moved, overwrite=True)


def test_merged_experts_that_a_run_keeps_frozen_are_never_rounded_unscored(run, release, tmp_path):
    merged = tmp_path / "merged"
    save_adapter(tmp_path / "adapter", release, **EVERYTHING)
    export(tmp_path / "adapter", merged)
    settings = (f"init_from={merged}", "freeze=[experts]", *ONE_STAGE)
    assert "adapters that they came with" in run.refusal(*settings, "+stages.pretrain.quantize=mxfp4")
    assert "adapters that they came with" in refusal_of_plan(run, *settings, "+stages.pretrain.quantize=mxfp4")
    assert not refusal_of_plan(run, *settings)

    assert "The experts hold merged adapters" in run.train(*settings, "run.stop_at_step=1")
    shutil.rmtree(merged)
    assert "adapters that they came with" in refusal_of_plan(run, *settings, "+stages.extend.quantize=mxfp4")
    assert "adapters that they came with" in run.refusal(*settings, "+stages.extend.quantize=mxfp4")
    run.train(*settings)
    with pytest.raises(UserError, match="hold merged adapters"):
        export(run.dir, tmp_path / "out", format="hf_mxfp4")


def test_a_peft_export_records_the_merged_experts_that_it_carries(run, release, tmp_path):
    save_adapter(tmp_path / "first", release, target_modules=[], target_parameters=[GATE_UP])
    run.train(
        f"init_from={tmp_path / 'first'}", "freeze=[experts]", "lora.rank=2", "lora.roles=[attention]", *ONE_STAGE
    )
    export(run.dir, tmp_path / "second", format="peft")
    with pytest.raises(UserError, match="hold merged adapters"):
        export(tmp_path / "second", tmp_path / "out", format="hf_mxfp4")

    export(tmp_path / "first", tmp_path / "merged")
    save_adapter(tmp_path / "third", tmp_path / "merged", target_modules=["q_proj"])
    unbegun = TinyRun(run.ranks, run.corpus, tmp_path / "unbegun")
    for adapter in ("second", "third"):
        settings = (f"init_from={tmp_path / adapter}", "freeze=[experts]", "+stages.pretrain.quantize=mxfp4")
        assert "adapters that they came with" in refusal_of_plan(unbegun, *settings)


def test_a_mean_with_a_quantized_run_keeps_its_share_of_merged_experts(run, release, tmp_path):
    merged = tmp_path / "merged"
    save_adapter(tmp_path / "adapter", release, size=0.01, **EVERYTHING)
    export(tmp_path / "adapter", merged)
    run.train(f"init_from={release}", "freeze=[experts]", "+stages.pretrain.quantize=mxfp4", *ONE_STAGE)
    with pytest.raises(UserError, match="hold merged adapters"):
        export(run.dir, tmp_path / "out", format="hf_mxfp4", average_with=[str(merged)])

    export(run.dir, tmp_path / "out", average_with=[str(merged)])
    name = "layers.0.moe.gate_up"
    before, after, mean = (load_model(each).state_dict()[name] for each in (release, merged, tmp_path / "out"))
    assert relative_error(mean - before, (after - before) / 2) < 1e-3


def test_a_merge_that_keeps_the_gain_reports_what_eval_finds(adapted, release, ranks, tmp_path):
    out, error = export_on_a_rank(ranks, adapted.checkpoint(4), tmp_path / "out", "format=hf_mxfp4")
    assert error is None and "of the gain" in out

    data = [each for each in adapted.arguments() if each.startswith("data")]
    for source, reported in zip((release, adapted.checkpoint(4), tmp_path / "out"), losses_in(out), strict=True):
        arguments = [f"source={source}", f"out={tmp_path / 'eval.json'}", "eval.retrieval.tasks=[]", *data]
        assert ranks(1, command, name="eval", arguments=arguments)[0]["error"] is None
        assert reported == pytest.approx(json.loads((tmp_path / "eval.json").read_text())["loss"], abs=1e-4)


def test_a_merge_that_rounds_the_training_away_is_refused(run, release, ranks, tmp_path):
    base = shutil.copytree(release, tmp_path / "base")
    run.train(f"init_from={base}", "lora.rank=4", *ONLY_EXPERTS, "optimizer.lora_lr_ratio=1", *ONE_STAGE)
    _, error = export_on_a_rank(ranks, run.dir, tmp_path / "out", "format=gguf_mxfp4")
    start, trained, exported = losses_in(error)
    assert "format=hf, format=gguf or format=peft" in error and abs(exported - start) < abs(trained - start) / 2

    shutil.rmtree(base)
    out, error = export_on_a_rank(ranks, run.dir, tmp_path / "out", "format=hf_mxfp4")
    assert "its base is gone" in out and losses_in(error) == [start, trained, exported]
    assert not (tmp_path / "out").exists()

    assert "MXFP4" not in export(run.dir, tmp_path / "gguf", format="gguf")


def test_a_bare_adapter_is_scored_on_the_text_that_the_user_names(adapted, ranks, tmp_path):
    export(adapted.dir, tmp_path / "adapter", format="peft")
    text = (f"data.val_paths=['{adapted.corpus}']", f"data.cache_dir={tmp_path / 'cache'}", "score.tokens=2000")
    out, error = export_on_a_rank(ranks, tmp_path / "adapter", tmp_path / "out", "format=hf_mxfp4", *text)
    assert error is None and losses_in(out)[0] > losses_in(out)[2]


def test_a_merge_is_scored_on_the_gpu_with_one_packed_model_at_a_time(adapted, ranks, gpu_ranks, tmp_path):
    on_cpu, _ = export_on_a_rank(ranks, adapted.dir, tmp_path / "cpu", "format=hf_mxfp4")
    (result,) = gpu_ranks(1, watch_scoring, source=str(adapted.dir), out=str(tmp_path / "gpu"))
    assert losses_in(result["out"]) == pytest.approx(losses_in(on_cpu), abs=0.05)
    assert result["loads"] == [{"device": "cuda", "packed": 4, "others": 0}] * 3


def watch_scoring(source, out):
    models, loads, build = [], [], inference.build_model

    def build_and_count(spec, device, dtype):
        others = sum(model() is not None for model in models)
        model = build(spec, device, dtype)
        models.append(weakref.ref(model))
        packed = sum(parameter.dtype == torch.uint8 for parameter in model.parameters())
        loads.append({"device": device.type, "packed": packed, "others": others})
        return model

    with mock.patch.object(inference, "build_model", build_and_count):
        return {"out": export(source, out, format="hf_mxfp4"), "loads": loads}


def test_merged_experts_that_a_run_trains_go_to_mxfp4_only_after_a_quantized_stage(run, release, tmp_path):
    save_adapter(tmp_path / "adapter", release, size=0.01, **EVERYTHING)
    assert "The experts hold merged adapters" in run.train(f"init_from={tmp_path / 'adapter'}", *ONE_STAGE)
    with pytest.raises(UserError, match="hold merged adapters"):
        export(run.dir, tmp_path / "out", format="hf_mxfp4")

    run.train(f"init_from={tmp_path / 'adapter'}", "stages.pretrain.warmup=0", "+stages.extend.quantize=mxfp4")
    export(run.dir, tmp_path / "out", format="hf_mxfp4")
    assert relative_error(load_model(tmp_path / "out")(TOKENS), load_model(run.dir)(TOKENS)) < 1e-6


def test_training_on_from_a_quantized_stage_remembers_the_merged_experts(run, release, tmp_path):
    save_adapter(tmp_path / "adapter", release, size=0.01, **EVERYTHING)
    settings = (f"init_from={tmp_path / 'adapter'}", "+stages.pretrain.quantize=mxfp4", "+stages.extend.quantize=none")
    run.train(*settings, *ONE_STAGE)
    started, frozen = (TinyRun(run.ranks, run.corpus, tmp_path / name) for name in ("started", "frozen"))
    started.train(f"init_from={run.dir}", *ONE_STAGE, "run.stop_at_step=1")
    frozen.train(f"init_from={run.dir}", "freeze=[experts]", *ONE_STAGE, "run.stop_at_step=1")
    run.train(*settings, "stages.pretrain.warmup=0")

    for trained_unrounded in (run, started):
        with pytest.raises(UserError, match="hold merged adapters"):
            export(trained_unrounded.dir, tmp_path / "out", format="hf_mxfp4")
    export(frozen.dir, tmp_path / "out", format="hf_mxfp4")


def test_merged_attention_survives_a_bf16_export_of_a_quantized_stage(run, release, tmp_path):
    base, merged, out = tmp_path / "base", tmp_path / "merged", tmp_path / "out"
    export(release, base, format="hf_mxfp4", precision="bf16")
    save_adapter(tmp_path / "adapter", base, size=1e-4, target_modules=ATTENTION)
    export(tmp_path / "adapter", merged)
    run.train(f"init_from={merged}", "freeze=[attention,experts]", "+stages.pretrain.quantize=mxfp4", *ONE_STAGE)
    export(run.dir, out, precision="bf16")

    before, after, exported = (attention_values(each) for each in (base, merged, out))
    share_kept = (exported - before) @ (after - before) / (after - before).square().sum()
    assert share_kept == pytest.approx(1, abs=0.2)


def attention_values(source):
    weights = load_model(source).state_dict()
    return torch.cat([weights[name].flatten() for name in weights if name.endswith("qkv.weight")])
