"""What a new run begins from."""

import contextlib
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.errors import UserError
from gptoss_train.model import gpt_oss as transformer
from gptoss_train.model import weights
from tests.convert.published import TOKENS, save_hf, save_hf_mxfp4, save_original, small_tokenizer, stock_model
from tests.support.faults import steps_that_change_nothing
from tests.support.models import relative_error


@pytest.mark.parametrize("form", ["hf", "hf_mxfp4", "original"])
def test_published_weights_reach_zero_3_and_expert_ranks_whole(run, tmp_path, form):
    oracle = save_hf(tmp_path / "hf", max_shard_size="200KB") if form == "hf" else save_hf_mxfp4(tmp_path / "hf")
    source = save_original(tmp_path / "original", oracle) if form == "original" else oracle
    small_tokenizer().save(source)
    layout = ("parallel.zero_stage=3", "parallel.expert=2", "run.stop_at_step=1")
    run.train(f"init_from={source}", *layout, count=4, fault=[steps_that_change_nothing])
    assert relative_error(load_model(run.dir)(TOKENS), stock_model(oracle)(TOKENS).logits) < 1e-4


def test_weights_without_a_tokenizer_get_no_newly_trained_one(run, tmp_path):
    assert "Name theirs" in run.refusal(f"init_from={save_hf(tmp_path / 'hf')}")


@contextlib.contextmanager
def a_hub_that_gives_only_settings(folder):
    with (
        mock.patch("gptoss_train.loading.resolve._fetch_hub_config", return_value=Path(folder)),
        mock.patch("gptoss_train.loading.sources.download_model", side_effect=AssertionError("downloaded")),
    ):
        yield


@pytest.mark.parametrize("override", ["parallel.expert=2", "data.paths=[nowhere.txt]"])
def test_a_bad_layout_or_path_is_refused_before_weights_are_downloaded(run, tmp_path, override):
    fault = [a_hub_that_gives_only_settings, str(save_hf(tmp_path / "hf"))]
    assert override.split("=")[0] in run.refusal("init_from=example/small", override, fault=fault)


def test_the_device_is_named_before_data_is_prepared(run, tmp_path):
    out = run.train(f"data.cache_dir={tmp_path / 'cache'}", "run.stop_at_step=1")
    assert out.index("1 x CPU") < out.index("Training a tokenizer")


@contextlib.contextmanager
def storage_that_starts_as_nan():
    def allocate(parameter, values, trained):
        weights.allocate(parameter, values.fill_(math.nan), trained)

    with mock.patch("gptoss_train.engine.zero.placement.allocate", allocate):
        yield


@pytest.mark.parametrize("zero", [1, 3])
def test_initialisation_reaches_every_value(run, whole_run, zero):
    layout = (f"parallel.zero_stage={zero}", "parallel.expert=2", "run.stop_at_step=1")
    run.train(*layout, count=2, fault=[storage_that_starts_as_nan])
    assert run.state(1).isfinite().all()
    assert run.records()[0]["loss"] == pytest.approx(whole_run.records()[0]["loss"], rel=1e-5)


@contextlib.contextmanager
def loading_that_fails(log):
    """The engine notes in `log` that it is closed."""
    from gptoss_train.engine.zero.engine import ZeroEngine

    def close(engine, real=ZeroEngine.close):
        with Path(log).open("a") as file:
            file.write("closing\n")
        real(engine)

    with mock.patch.multiple(ZeroEngine, close=close, load=mock.Mock(side_effect=UserError("unreadable"))):
        yield


def test_a_failure_to_load_is_logged_before_the_engine_is_closed(run):
    log = run.dir / "logs/train.log"
    assert run.refusal(fault=[loading_that_fails, str(log)]) == "unreadable"
    assert re.findall("unreadable|closing", log.read_text()) == ["unreadable", "closing"]


@contextlib.contextmanager
def exact_angles_at_the_last_position():
    with mock.patch.object(transformer, "rope_cos_sin", wraps=transformer.rope_cos_sin) as rotation:
        yield
    config, rope, _, full, dtype = rotation.call_args.args
    cos, _ = transformer.rope_cos_sin(config, rope, torch.tensor([131_071]), full, dtype)
    assert dtype == torch.bfloat16
    assert cos[0].tolist() == pytest.approx([math.cos(131_071 / 10**index) for index in range(4)], abs=1e-6)


def test_a_bf16_engine_leaves_the_angles_exact(run):
    run.train(
        "precision=bf16", "parallel.zero_stage=3", "run.stop_at_step=1", fault=[exact_angles_at_the_last_position]
    )


def test_a_setting_without_effect_gets_a_warning_and_a_stage_says_what_it_recomputes(run):
    layers = "stages.pretrain.recompute_layers=1", "memory.recompute_layers=1"
    out = run.train("parallel.overlap=true", "stages.extend.recompute=true", *layers)
    assert "parallel.overlap has no effect" in out and "stages.pretrain.recompute_layers has no effect" in out
    assert "memory.recompute_layers has no effect" not in out and out.count("1 of 2 layers recomputed") == 1
