"""Muon's maths and its owners. tests/engine/test_parity.py holds every layout to the plain process."""

import random
import shutil
from dataclasses import replace

import pytest
import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.optimization import OptimizerConfig
from gptoss_train.model.weights import parameter_declarations
from gptoss_train.optim import muon
from gptoss_train.optim.muon import RankRange, assign_owners
from gptoss_train.optim.optimizer import OptimizerUpdate, Rescaling, ShardSlice
from tests.support.faults import gradients_scaled
from tests.support.models import SMALL, relative_error
from tests.support.references import PlainMuon, newton_schulz
from tests.support.runs import thorough

MUON = "optimizer=muon"
CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (32, 32)])
@pytest.mark.parametrize(("in_bf16", "limit"), [(False, 1e-4), (True, 5e-2)])
def test_the_plain_process_is_torchs_muon(shape, in_bf16, limit, monkeypatch):
    """torch always orthogonalises in bf16. With that cast turned into a copy, only the maths is compared."""
    if not in_bf16:
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    generator, settings = torch.Generator().manual_seed(0), OptimizerConfig(momentum=0.8, weight_decay=0.5)
    start = torch.randn(shape, generator=generator) / 10
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    plain = PlainMuon({"weight": ours}, SMALL, 0.02, settings)
    reference = torch.optim.Muon([theirs], 0.02, weight_decay=0.5, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(shape, generator=generator)
        plain.step()
        reference.step()
    assert relative_error(ours - start, theirs - start) < limit


def test_matrices_of_any_shape_and_stride_are_each_orthogonalised_alone(monkeypatch):
    monkeypatch.setattr(muon, "BATCH_ELEMENTS", 2000)
    generator = torch.Generator().manual_seed(1)
    shapes = [(24, 40), (40, 24), (24, 40), (8, 8), (50, 60)]
    matrices = [torch.randn(shape, generator=generator) * 10.0**-power for power, shape in enumerate(shapes)]
    matrices += [*torch.randn(16, 48, generator=generator).chunk(2, dim=1), torch.zeros(24, 40)]
    wanted = [0.2 * max(each.shape) ** 0.5 * newton_schulz(each) for each in matrices]
    muon.orthogonalize(matrices, CPU, torch.float32)
    assert all(torch.allclose(got, want.float(), atol=1e-4) for got, want in zip(matrices, wanted, strict=True))
    assert 0.17 < matrices[0].square().mean().sqrt() < 0.22


def hidden_matrices(model):
    return {name: each for name, each in parameter_declarations(model).items() if each.is_hidden_matrix}


@pytest.mark.parametrize("seed", range(20))
def test_wherever_parameters_are_cut_each_matrix_has_one_owner_that_holds_some_of_it(seed):
    rng, declared = random.Random(seed), hidden_matrices(replace(SMALL, num_shared_experts=1))
    ranks, held = rng.randint(1, 9), {}
    for name, each in declared.items():
        edges = [0, *sorted(rng.choice([0, each.size // 2, rng.randrange(each.size)]) for _ in range(ranks - 1))]
        held[name] = list(map(RankRange, edges, [*edges[1:], each.size], rng.sample(range(ranks), ranks)))
    covered = {name: torch.zeros(each.size) for name, each in declared.items()}
    for each in assign_owners(declared, held, ranks):
        assert each.owner in [span.rank for span in each.ranges]
        assert sum(stop - start for start, stop, _ in each.ranges) == each.block.size
        for start, stop, rank in each.ranges:
            assert any(low <= start < stop <= high for low, high, holder in held[each.name] if holder == rank)
            covered[each.name][start:stop] += 1
    assert all((counts == 1).all() for counts in covered.values())


@pytest.mark.parametrize(("ranks", "travelling"), [(8, 4), (64, 68)])
def test_the_work_of_20b_is_even_under_zero_3_and_whole_experts_stay_at_home(ranks, travelling):
    declared = hidden_matrices(ModelConfig(num_hidden_layers=8))
    held = {
        name: [RankRange(each.size * rank // ranks, each.size * (rank + 1) // ranks, rank) for rank in range(ranks)]
        for name, each in declared.items()
    }
    assignments, work = assign_owners(declared, held, ranks), [0] * ranks
    for each in assignments:
        work[each.owner] += each.block.flops
    assert sum(len(each.ranges) > 1 for each in assignments) <= 8 * travelling
    assert max(work) < 1.1 * sum(work) / ranks


@pytest.mark.parametrize("seed", range(10))
def test_a_rescaling_is_the_same_however_the_parameter_is_cut(seed):
    rng, whole, factors = random.Random(seed), torch.arange(1.0, 41), torch.tensor([0.5, 1, 0.25, 0.125])
    edges, update = sorted({0, 40, *rng.sample(range(40), 4)}), OptimizerUpdate(0.0, {"qkv": Rescaling(factors, 7)})
    flat = torch.cat([torch.ones(3), whole])
    update.rescale(
        flat, [ShardSlice("other", 0, 3, 0), *map(ShardSlice, ["qkv"] * 9, edges, edges[1:], [3 + e for e in edges])]
    )
    assert torch.equal(flat, torch.cat([torch.ones(3), (whole[:28].view(4, 7) * factors[:, None]).ravel(), whole[28:]]))


def test_a_checkpoint_moves_between_layouts_and_resumes_bit_for_bit_on_its_own(run, tmp_path):
    whole = replace(run, dir=tmp_path / "whole")
    whole.train(MUON, "checkpoint.every_steps=1")
    run.train(MUON, "run.stop_at_step=2", "parallel.zero_stage=3", count=3)
    run.train(MUON, "run.stop_at_step=4", "parallel.zero_stage=2", "parallel.expert=2", count=2)
    run.train(MUON, "parallel.sequence=2", "memory.offload_optimizer=true", count=2)
    assert torch.allclose(run.state(7), whole.state(7), atol=1e-6)
    state = whole.state(7)
    for step in range(3, 8):
        shutil.rmtree(whole.checkpoint(step))
    whole.train(MUON, "diagnostics.every_steps=1")
    assert torch.equal(whole.state(7), state)
    assert f"init_from={whole.dir}" in whole.refusal("optimizer=adamw")


def test_changing_the_optimizer_is_refused_and_the_advice_works(stopped_at, tmp_path):
    run = stopped_at(2)
    before, message = run.snapshot(), run.refusal(MUON)
    assert "optimizer (adamw -> muon)" in message and f"init_from={run.dir}" in message
    assert run.snapshot() == before
    replace(run, dir=tmp_path / "new").train(MUON, f"init_from={run.dir}", "run.stop_at_step=1")


@pytest.mark.parametrize("zero", [thorough(1), thorough(2), 3])
def test_a_bad_step_leaves_no_trace_in_the_weights_or_the_momentum_and_a_spike_shows_its_norms(run, zero):
    overrides = (MUON, f"parallel.zero_stage={zero}", "stages.pretrain.steps=12", "guard.spike_factor=5")
    overrides += ("precision=bf16", "~stages.extend", "optimizer.qk_clip=3.5")  # just above log(32), so that it acts
    run.train(*overrides, "run.stop_at_step=9", count=2)
    run.train(*overrides, "run.stop_at_step=10", count=2, fault=[gradients_scaled, 100, [10]])
    run.train(*overrides, "run.stop_at_step=11", count=2, fault=[gradients_scaled, "nan", [11]])
    assert torch.equal(run.state(11), run.state(9))
    usual, spike, not_finite = ({k: v for k, v in row.items() if "_norm/" in k} for row in run.records()[8:])
    assert not usual and not not_finite and all(key.startswith("grad_norm/") for key in spike)
    assert sum(norm**2 for norm in spike.values()) ** 0.5 == pytest.approx(run.records()[9]["grad_norm"], rel=1e-4)
