"""A new way to adapt a model is one `Transform`: it is trained, counted, saved and resumed with no other change."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.config.optimization import OptimizerConfig
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.convert.compatibility import ExportableWeights
from gptoss_train.errors import UserError
from gptoss_train.loading import resolve
from gptoss_train.loading.sources import open_source
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.parameters import ONES, parameter
from gptoss_train.model.spec import Freeze, ModelSpec, Transform, build_model
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.optim.optimizer import list_optimizer_state
from gptoss_train.planning.parameter_sizes import ParameterSizes
from tests.support.models import SMALL, NoisyWeights

GAINS = ["layers.0.attention.gain", "layers.1.attention.gain"]


class AttentionGains(Transform):
    """Freezes the whole model, and trains a gain on each channel of each attention layer's output."""

    def edit_model(self, model):
        Freeze(list(Role)).edit_model(model)
        for block in model.layers:
            block.attention.gain = parameter(model.config.hidden_size, role=Role.ATTENTION, init=ONES)
            block.attention.register_forward_hook(lambda attention, _, out: out * attention.gain)


@contextlib.contextmanager
def with_gains():
    """Stands for the one line that turns a transform's settings into it."""
    build_spec = resolve.build_spec

    def build_with_gains(base, config):
        return build_spec(base, config).with_transforms(AttentionGains())

    with mock.patch.object(resolve, "build_spec", side_effect=build_with_gains) as patched:
        try:
            yield
        finally:
            patched.side_effect = build_spec  # A module that was first imported in the block has kept the mock.


def test_the_counts_the_optimizer_and_the_planner_see_a_transform_that_has_no_weights():
    spec = ModelSpec.from_config(SMALL).with_transforms(AttentionGains())
    added = 2 * SMALL.hidden_size
    plain = sum(tensor.numel() for tensor in NoisyWeights().tensors.values())
    assert ModelCounts.of(spec).total == plain + added
    assert ModelCounts.of(spec).trained == added
    assert ParameterSizes.of(spec).total == plain + added
    assert ParameterSizes.of(spec, trainable_only=True).total == added
    assert list_optimizer_state(spec, OptimizerConfig()) == {name: ["exp_avg", "exp_avg_sq"] for name in GAINS}


def test_an_added_parameter_starts_from_its_init_and_is_used_in_the_forward_pass():
    weights = NoisyWeights()
    tokens = torch.arange(12)[None]
    adapted = build_model(ModelSpec(weights).with_transforms(AttentionGains()))
    logits = adapted(tokens)
    assert torch.equal(logits, build_model(weights)(tokens))
    logits.square().sum().backward()
    assert [name for name, tensor in adapted.named_parameters() if tensor.grad is not None] == GAINS


def test_an_export_does_not_leave_out_a_transforms_parameter():
    spec = ModelSpec(NoisyWeights()).with_transforms(AttentionGains())
    with pytest.raises(UserError, match=r"layers\.0\.attention\.gain, for which gpt-oss's formats have no place"):
        ExportableWeights(spec, "hf")


def test_a_transform_is_trained_saved_and_resumed_under_another_layout(run, stopped_at, tmp_path):
    base = stopped_at(3).checkpoint(3)
    settings = (f"init_from={base}", "~stages.extend")
    whole = replace(run, dir=tmp_path / "whole")
    resumed = replace(run, dir=tmp_path / "resumed")
    assert ", 48 trained" in whole.train(*settings, fault=[with_gains])
    resumed.train(*settings, "run.stop_at_step=2", fault=[with_gains])
    resumed.train(*settings, "parallel.zero_stage=3", "parallel.expert=2", count=2, fault=[with_gains])

    before = Checkpoint(base)
    after = Checkpoint(whole.checkpoint(4))
    assert list(after.manifest.optimizer_state) == GAINS
    for name, declared in parameter_declarations(before.config).items():
        assert torch.equal(after.read(name, 0, declared.size), before.read(name, 0, declared.size)), name
    for name in GAINS:
        gain = after.read(name, 0, 24)
        assert (gain != 1).all()
        assert torch.allclose(Checkpoint(resumed.checkpoint(4)).read(name, 0, 24), gain, rtol=0, atol=1e-6)

    # Without the transform, the gains would be dropped.
    with pytest.raises(UserError, match=r"differ in 2 parameter\(s\), such as layers\.0\.attention\.gain"):
        open_source(whole.dir)
    assert "differ in 2 parameter(s)" in whole.refusal(*settings, "stages.pretrain.steps=6")


def test_a_stage_sets_the_rope_and_marks_only_the_routed_experts_matrices_as_quantized():
    written = {
        "serve": StageConfig(seq_len=64, batch_tokens=64, steps=1, lr=0.0, quantize="mxfp4"),
        "extend": StageConfig(seq_len=256, batch_tokens=256, steps=1, quantize="none"),
    }
    serve, extend = resolve_stages(written, None, 1, False)
    quantized = ModelSpec.from_config(ModelConfig(num_hidden_layers=1, num_shared_experts=1)).for_stage(serve)
    marked = [name for name, declared in quantized.declarations.items() if declared.quantize]
    assert marked == ["layers.0.moe.gate_up", "layers.0.moe.down"]
    assert quantized.quantize == "mxfp4"
    assert quantized.for_stage(extend).quantize is None
    assert quantized.for_stage(extend).rope.yarn_factor == 4
