"""A parameter that only model/ knows of goes through a whole run."""

import contextlib
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import gptoss_train
from gptoss_train.config.model import Role
from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.gpt_oss import Attention
from gptoss_train.model.layers import Embedding
from gptoss_train.model.parameters import ONES, parameter
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.planning.parameter_sizes import ParameterSizes
from tests.support.models import SMALL, noisy_model, relative_error
from tests.support.ranks import ROOT
from tests.support.runs import command
from tests.training.launches import LAYOUTS

ON = "model.qk_norm=true"


def test_qk_norm_is_torchs_rms_norm_of_each_head():
    attention, x = noisy_model(qk_norm=True).layers[0].attention.double(), torch.randn(9, 40, dtype=torch.float64)
    seen = []

    def attend(layer, q, k, v, *_):
        seen.extend([q, k, v])
        return q

    attention(x, torch.ones(9, 8).double(), torch.zeros(9, 8).double(), ExecutionContext(attend), None)
    q, k, v = attention.qkv(x).view(9, 8, 16).split([4, 2, 2], dim=1)
    want = [F.rms_norm(q, [16], attention.q_norm.weight, 1e-5), F.rms_norm(k, [16], attention.k_norm.weight, 1e-5), v]
    got, want, probe = torch.cat(seen, 1), torch.cat(want, 1), torch.randn(9, 8, 16, dtype=torch.float64)
    leaves = [attention.qkv.weight, attention.q_norm.weight, attention.k_norm.weight]
    gradients = [torch.autograd.grad(each, leaves, probe) for each in (got, want)]
    assert all(relative_error(*pair) < 1e-12 for pair in [(got, want), *zip(*gradients, strict=True)])


def test_it_starts_at_one_trains_and_resumes_under_every_layout_and_is_not_exported(run, tmp_path):
    whole = replace(run, dir=tmp_path / "whole")
    whole.train(ON, "checkpoint.every_steps=1")
    first = gptoss_train.load_model(whole.checkpoint(1)).layers[1].attention.k_norm.weight
    assert 0 < (first - 1).abs().max() < 1.01e-3  # Adam's first step is a vector's rate, ten times the stage's
    for step, (count, layout) in enumerate(LAYOUTS, 2):
        run.train(ON, *layout, f"run.stop_at_step={step}", count=count)
    run.train(ON, "parallel.sequence=2", "parallel.zero_stage=3", count=2)
    assert torch.allclose(run.state(7), whole.state(7), atol=1e-6)
    refusal = command("export", [f"source={run.dir}", f"out={tmp_path / 'out'}"])["error"]
    assert "cannot express model.qk_norm=true" in refusal and not (tmp_path / "out").exists()


@contextlib.contextmanager
def with_own_parameters():
    """A scale before the first layer, and a gain on the full layers alone. The manual's tally is in each layer."""
    (snippet,) = re.findall(
        r"```python\n(if execution.membership.*?)```", (ROOT / "docs/how-to/customize.md").read_text(), re.S
    )
    real = {each: (each.__init__, each.forward) for each in (Embedding, Attention)}

    def embedding(self, config):
        real[Embedding][0](self, config)
        self.scale = parameter(config.hidden_size, role=Role.NORMS, init=ONES)

    def attention(self, config, layer):
        real[Attention][0](self, config, layer)
        self.gain = None if self.window else parameter(1, role=Role.SINKS, init=ONES)

    def embed(self, tokens):
        return real[Embedding][1](self, tokens) * self.scale

    def attend(self, x, cos, sin, execution, saved):
        exec(snippet, {"self": self, "q": self.qkv(x)[:, None], "execution": execution})
        return real[Attention][1](self, x, cos, sin, execution, saved) * (1 if self.window else self.gain)

    with (
        mock.patch.multiple(Embedding, __init__=embedding, forward=embed),
        mock.patch.multiple(Attention, __init__=attention, forward=attend),
    ):
        yield


def test_parameters_and_metrics_anywhere_in_the_model_do_not_depend_on_the_layout(run, tmp_path):
    settings = ("freeze=[embedding]", "stages.pretrain.batch_tokens=96", "run.stop_at_step=2")  # a row is left empty
    alone = replace(run, dir=tmp_path / "alone")
    alone.train(*settings, fault=[with_own_parameters])
    run.train(*settings, "parallel.zero_stage=3", "memory.recompute=true", count=2, fault=[with_own_parameters])
    for name in ("grad_norm", "query_size/0", "query_size/1", "largest_query_size"):
        assert [row[name] for row in run.records()] == pytest.approx([row[name] for row in alone.records()], rel=1e-5)
    with with_own_parameters():
        assert torch.allclose(run.state(2), alone.state(2), atol=1e-6)
        assert (gptoss_train.load_model(run.dir).embedding.scale != 1).all()
        assert "embedding.scale" in command("export", [f"source={run.dir}", f"out={tmp_path / 'out'}"])["error"]


def test_the_plan_counts_a_parameter_that_only_some_layers_have():
    stock = ParameterSizes.of(SMALL).total
    with with_own_parameters():
        assert ParameterSizes.of(SMALL).total == stock + SMALL.hidden_size + 1


def test_a_buffer_is_refused_by_name():
    def init(self, config, real=Embedding.__init__):
        real(self, config)
        self.register_buffer("table", torch.ones(2))

    with (
        mock.patch.object(Embedding, "__init__", init),
        pytest.raises(TypeError, match=r"embedding\.table is a buffer"),
    ):
        parameter_declarations(SMALL)
