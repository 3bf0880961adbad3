"""Which YaRN betas a run gets: a new one, one that has begun, and one that starts from other weights."""

import json
import math
from dataclasses import replace

import gguf
import pytest
import torch

from gptoss_train import load_model
from gptoss_train.evaluation.inference_settings import choose_rope
from gptoss_train.loading.sources import open_source
from tests.convert.published import BLOCKY, TOKENS, edit_config, save_hf, small_tokenizer, stock_model
from tests.support.models import PLAIN, relative_error
from tests.training.earlier_release import as_of_first_defaults
from tests.training.launches import exported

OLD_BETAS = "stages.extend.yarn_betas=[32,1]"


def rope_at(run, step):
    return open_source(run.checkpoint(step)).rope


def test_an_extension_has_whole_bounds_for_the_heads_of_init_from_and_every_export_has_them(run, tmp_path):
    model = replace(BLOCKY, head_dim=32, rope_theta=500.0)  # not those of model.*
    small_tokenizer().save(base := save_hf(tmp_path / "base", model, PLAIN))
    run.train(f"init_from='{base}'", "~stages.pretrain")
    rope = rope_at(run, 3)
    assert 16 * math.log(64 / (2 * math.pi * rope.beta_slow)) / math.log(500) == pytest.approx(6, abs=1e-4)  # from 5.98
    assert choose_rope(open_source(base), 2.0).betas == rope.betas

    for format in ("hf", "hf_mxfp4"):
        assert open_source(exported(run.dir, tmp_path / format, format)).rope == rope
    assert relative_error(load_model(run.dir)(TOKENS), stock_model(tmp_path / "hf")(TOKENS).logits) < 1e-4
    fields = gguf.GGUFReader(exported(run.dir, tmp_path / "gguf", "gguf") / "model.gguf").fields
    stored = [fields[f"gpt-oss.rope.scaling.yarn_beta_{end}"].contents() for end in ("fast", "slow")]
    assert stored == pytest.approx(rope.betas, rel=1e-7)


def test_a_run_begun_by_an_earlier_release_is_extended_as_it_would_have_been_and_so_is_its_branch(run, tmp_path):
    whole, branch = replace(run, dir=tmp_path / "whole"), replace(run, dir=tmp_path / "branch")
    whole.train(OLD_BETAS)
    run.train("run.stop_at_step=2")
    as_of_first_defaults(run)
    assert choose_rope(open_source(run.dir), 4.0).betas == (32, 1)
    run.train("run.stop_at_step=3")  # From here on its checkpoints are today's.
    branch.train(f"resume_from='{run.dir}'")
    run.train()
    assert rope_at(run, 7).betas == (32, 1)
    assert torch.equal(run.state(7), whole.state(7)) and torch.equal(branch.state(7), whole.state(7))


def test_an_earlier_releases_run_may_choose_betas_only_for_a_stage_that_has_not_begun(run, tmp_path):
    run.train(OLD_BETAS, "run.stop_at_step=5")
    as_of_first_defaults(run)
    assert "stages.extend.yarn_betas ([32.0, 1.0] -> [4.0, 0.5])" in run.refusal("stages.extend.yarn_betas=[4,0.5]")
    branch = replace(run, dir=tmp_path / "branch")
    branch.train(f"resume_from='{run.checkpoint(4)}'", "stages.extend.yarn_betas=[4,0.5]")
    assert rope_at(branch, 7).betas == (4, 0.5)


def test_an_earlier_releases_run_keeps_the_betas_of_its_starting_weights(run, tmp_path):
    small_tokenizer().save(base := save_hf(tmp_path / "base"))
    scaling = json.loads((base / "config.json").read_text())["rope_parameters"]
    edit_config(base, rope_parameters=scaling | {"beta_fast": 4.0, "beta_slow": 0.5})
    run.train(f"init_from='{base}'", "run.stop_at_step=2")
    as_of_first_defaults(run)
    run.train(f"init_from='{base}'")
    assert rope_at(run, 7).betas == (4, 0.5)


def test_a_factor_on_a_pretrained_checkpoint_gets_the_betas_that_its_run_has_stated(run):
    run.train("stages.extend.yarn_betas=[4,0.5]", "run.until=pretrain")
    source = open_source(run.dir)
    assert choose_rope(source, 4.0).betas == (4, 0.5)
    assert choose_rope(source, 1.0) == choose_rope(source, None) == source.rope
