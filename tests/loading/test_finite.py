"""Weights that cannot be read to their end are named, by every command and on every rank."""

import math
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from gptoss_train import load_model
from gptoss_train.errors import UserError
from tests.convert.published import save_hf, small_tokenizer, tensors_in
from tests.support.runs import command

TENSOR = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    """A model whose last expert has one NaN, so that only the last rank reads it."""
    folder = save_hf(tmp_path_factory.mktemp("spoiled"))
    small_tokenizer().save(folder)
    tensors = tensors_in(folder)
    tensors[TENSOR][-1, -1, -1] = math.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_load_model_names_the_tensor_as_the_file_does(spoiled, tmp_path, value):
    folder = shutil.copytree(spoiled, tmp_path / "model")
    tensors = tensors_in(folder)
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 5] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.layers\.0\.self_attn\.k_proj\.weight holds NaN or infinity"):
        load_model(folder)


def test_training_names_the_weights_on_every_rank_and_takes_no_step(run, spoiled):
    refusal = run.refusal(f"init_from={spoiled}", "parallel.zero_stage=3", "parallel.expert=2", count=2)
    assert f"{spoiled} cannot be used: {TENSOR} holds NaN" in refusal
    assert not run.saved_steps()


def test_training_names_the_folder_and_the_tensor_when_a_model_setting_is_restated(run, spoiled):
    refusal = run.refusal(f"init_from={spoiled}", "model.sliding_window=16")
    assert f"{spoiled} cannot be used: {TENSOR} holds NaN" in refusal


@pytest.mark.parametrize("count", [1, 2])
def test_eval_names_the_weights_on_every_rank(run, spoiled, count):
    data = [each for each in run.arguments() if each.startswith("data")]
    layout = ["parallel.zero_stage=3", f"parallel.expert={count}"]
    arguments = [f"source={spoiled}", "eval.tokens=128", "seq_len=64", *data, *layout]
    for result in run.ranks(count, command, name="eval", arguments=arguments):
        assert f"{TENSOR} holds NaN" in result["error"]


def test_generate_names_the_weights(ranks, spoiled):
    (result,) = ranks(1, command, name="generate", arguments=[f"source={spoiled}", "max_tokens=1"])
    assert f"{TENSOR} holds NaN" in result["error"]


def test_an_export_whose_checkpoint_is_pruned_as_a_file_is_mapped_says_so(stopped_at, tmp_path):
    run = stopped_at(3)
    from_file = torch.UntypedStorage.from_file

    def pruned_first(*arguments, **options):
        shutil.rmtree(run.checkpoint(3))
        return from_file(*arguments, **options)

    with mock.patch.object(torch.UntypedStorage, "from_file", pruned_first):
        result = command("export", [f"source={run.dir}", f"out={tmp_path / 'out'}"])
    assert f"{run.checkpoint(3)} was removed while it was in use" in result["error"]
