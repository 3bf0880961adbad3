"""Training with some of the parameters frozen."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.utils.flop_counter import FlopCounterMode

import gptoss_train
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.counts import ModelCounts
from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.spec import Freeze, ModelSpec
from tests.support.models import noisy_model
from tests.support.parity import ROLES, is_frozen
from tests.training.launches import LAYOUTS

FREEZE = ["experts", "router", "embedding"]
OVERRIDE = f"freeze=[{','.join(FREEZE)}]"


def test_frozen_fp32_weights_pass_through_bf16_training_and_every_layout_unrounded(run, whole_run):
    for step, (count, layout) in enumerate(LAYOUTS, 1):
        settings = (f"init_from={whole_run.dir}", OVERRIDE, "precision=bf16", f"run.stop_at_step={step}")
        run.train(*settings, *layout, count=count)
    before, after = (gptoss_train.load_model(each.dir).state_dict() for each in (whole_run, run))
    assert not torch.equal(before["layers.0.moe.down"], before["layers.0.moe.down"].bfloat16().float())
    assert all(torch.equal(after[name], before[name]) == is_frozen(name, FREEZE) for name in before)
    trained = [name for name in before if not is_frozen(name, FREEZE)]
    manifest = json.loads((run.checkpoint(4) / "manifest.json").read_text())
    assert manifest["optimizer_state"] == {name: ["exp_avg", "exp_avg_sq"] for name in trained}
    with safe_open(run.checkpoint(4) / "rank-00000.safetensors", "pt") as file:
        assert len(file.keys()) == 3 * len(trained)


def test_a_frozen_run_resumes_bit_for_bit_and_may_not_thaw(run):
    layout = (OVERRIDE, "parallel.zero_stage=3", "parallel.expert=2")
    whole = replace(run, dir=run.dir.with_name("whole"))
    assert "trained, on 2 x CPU" in whole.train(*layout, count=2)
    run.train(*layout, "run.stop_at_step=3", count=2)
    assert "freeze (['embedding', 'experts', 'router'] -> ['experts'])" in run.refusal("freeze=[experts]")
    run.train("freeze=[router,embedding,experts]", *layout[1:], count=2)
    assert run.curve() == whole.curve() and torch.equal(run.state(7), whole.state(7))


@contextlib.contextmanager
def reductions_counted(path):
    """The elements that rank 0 hands to reductions of any kind."""
    names = ("all_reduce", "reduce", "reduce_scatter_tensor")
    from deepspeed import comm
    from deepspeed.runtime.zero import stage3

    sizes = []

    def counting(real):
        def call(tensors, *rest, **options):
            sizes.extend(each.numel() for each in (tensors if isinstance(tensors, list) else [tensors]))
            return real(tensors, *rest, **options)

        return call

    with contextlib.ExitStack() as stack:
        for module, name in (*((comm, name) for name in names), (stage3, "reduce_scatter_coalesced")):
            stack.enter_context(mock.patch.object(module, name, counting(getattr(module, name))))
        yield
    if dist.get_rank() == 0:
        Path(path).write_text(str(sum(sizes)))


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_only_trained_gradients_are_reduced(run, whole_run, tmp_path, zero):
    count = tmp_path / "count"
    run.train(
        OVERRIDE, f"parallel.zero_stage={zero}", "run.stop_at_step=1", count=2, fault=[reductions_counted, str(count)]
    )
    weights = gptoss_train.load_model(whole_run.dir).state_dict()
    trained = sum(weight.numel() for name, weight in weights.items() if not is_frozen(name, FREEZE))
    assert int(count.read_text()) == pytest.approx(trained, rel=0.01)


@pytest.mark.parametrize("freeze", [[], ["experts"], ["router", "head"], ["attention", "norms"]])
def test_the_products_that_run_are_those_that_mfu_counts(freeze):
    """Attention is left out of both sides. So are the biases, some of which go through small products."""
    model, documents = noisy_model(mlp_bias=False), Documents((30,), torch.device("cpu"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not is_frozen(name, freeze))
    execution = ExecutionContext(lambda layer, q, k, v, sinks, *_: q + (k + v).sum(1, keepdim=True) + sinks[:, None])

    def in_place(_, left, right, **__):
        return 2 * left[0] * left[1] * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place}) as counter:
        hidden, _ = model.hidden(torch.arange(30), documents.positions, execution)
        model.head(hidden, torch.arange(30)).backward()
    attention = 2 * 12 * 4 * 16 * (30 * 31 // 2)
    spec = ModelSpec.from_config(model.config).with_transforms(Freeze(freeze))
    assert counter.get_total_flops() == ModelCounts.of(spec).flops([30]) - attention


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["freeze=[expert]"], "freeze=expert is not supported. Use embedding, attention, sinks,"),
        (["freeze=experts"], "freeze is a list"),
        ([f"freeze=[{','.join(ROLES)}]"], "nothing to train"),
        (["freeze=[head]", "model.tie_word_embeddings=true"], "Name both, or neither"),
    ],
)
def test_a_freeze_that_cannot_hold_is_refused(overrides, message):
    with pytest.raises(gptoss_train.UserError, match=message):
        gptoss_train.compose(overrides)
