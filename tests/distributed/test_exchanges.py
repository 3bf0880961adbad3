"""The exchanges on real ranks, against the references on the whole input."""

import math
import random
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from gptoss_train.config.parallelism import MachineConfig, ParallelConfig
from gptoss_train.distributed.sequence_parallel import SequenceParallelAttention
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import Objective, PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.kernels.attention.operation import attention_reference
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.execution import MetricAccumulator
from gptoss_train.model.spec import ModelSpec
from gptoss_train.optim.optimizer import OptimizerUpdate
from tests.support.models import relative_error
from tests.support.parity import LOSS, make_train_step, row_for, weights_for


def sharded_attention_errors(seeds):
    mesh, worst = set_up_machine(MachineConfig()).mesh, 0.0
    for seed in range(seeds):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shard, window = rng.choice([1, 5, 40, 130]), rng.choice([None, None, 1, 7, 128])
        heads, kv_heads, tokens = 8, rng.choice([1, 2, 4, 8]), shard * mesh.size
        cuts = sorted({*rng.choices(range(1, tokens), k=rng.randrange(4)), tokens})
        documents = Documents(tuple(b - a for a, b in zip([0, *cuts], cuts, strict=False)), mesh.device)
        shapes = [(tokens, count, 8) for count in (heads, heads, kv_heads, kv_heads)] + [(heads,)]
        grad, *whole, sinks = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
        own = slice(mesh.rank * shard, (mesh.rank + 1) * shard)

        inputs = [x.requires_grad_() for x in (*whole, sinks)]
        want = attention_reference(*inputs, documents, window)
        *want_grads, want_sinks = torch.autograd.grad(want, inputs, grad)
        inputs = [x.detach().float().requires_grad_() for x in (*(x[own] for x in whole), sinks)]
        got = SequenceParallelAttention(documents, "torch", mesh.subgroup(mesh.size))(0, *inputs, window, None)
        *got_grads, got_sinks = torch.autograd.grad(got, inputs, grad[own].float())
        pairs = [*zip([got, *got_grads], [x[own] for x in (want, *want_grads)], strict=True)]
        worst = max(worst, *(relative_error(*pair) for pair in [*pairs, (mesh.sum(got_sinks), want_sinks)]))
    return worst


@pytest.mark.parametrize("count", [2, 4])
def test_sharded_attention_matches_the_reference_for_any_shard_window_and_documents(ranks, count):
    assert max(ranks(count, sharded_attention_errors, seeds=30)) < 1e-5


def rows_sent_by_a_windowed_layer():
    mesh = set_up_machine(MachineConfig()).mesh
    attend = SequenceParallelAttention(Documents((300 * mesh.size,), mesh.device), "torch", mesh.subgroup(mesh.size))
    q, k, v = (torch.ones(300, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        attend(0, q, k, v, torch.zeros(4), 128, None).sum().backward()
    return [call.args[3] for call in collective.call_args_list]


def test_a_windowed_layer_sends_127_rows_to_the_next_rank_and_their_gradients_back(ranks):
    first, second, _, last = ranks(4, rows_sent_by_a_windowed_layer)
    assert first == [[0, 127, 0, 0], [0, 0, 0, 0]]
    assert second == [[0, 0, 127, 0], [127, 0, 0, 0]]
    assert last == [[0, 0, 0, 0], [0, 0, 127, 0]]


def syncs_in_the_expert_exchange():
    weights, reads = weights_for("skewed"), []
    train_step, mesh = make_train_step(weights, zero=2, expert=2)
    train_step.engine.load(weights.read)
    batches = make_micro_batches(lambda number: row_for("skewed", 0, number), 4, 160, 2, 1, mesh)

    def noting(name):
        real = getattr(torch.Tensor, name)

        def read(tensor, *arguments):
            reads.append(sys._getframe(1).f_code.co_filename)
            return real(tensor, *arguments)

        return read

    names = ("tolist", "item", "cpu", "numpy", "nonzero", "__int__", "__float__", "__bool__", "__index__")
    with mock.patch.multiple(torch.Tensor, **{name: noting(name) for name in names}):
        train_step.run(batches, PassLayout(1, 2, recompute_layers=2), ModelSpec.of(weights), 1e-4)
    train_step.engine.close()
    return [Path(file).stem for file in reads if "gptoss_train/distributed/" in file or "gptoss_train/model/" in file]


def test_the_expert_exchange_reads_from_the_device_once_for_each_layer(ranks):
    """With four tiles in each of the two layers, and with recomputation. All the metrics take one more read."""
    assert ranks(2, syncs_in_the_expert_exchange) == [["expert_parallel", "expert_parallel", "execution"]] * 2


def most_whole_elements_while_building():
    from gptoss_train.engine.zero import placement

    weights, made, most = weights_for("skewed"), [], [0]

    def allocate(parameter, values, trained, real=placement.allocate):
        real(parameter, values, trained)
        made.append(parameter)
        most[0] = max(most[0], sum(each.numel() for each in made))

    with mock.patch.object(placement, "allocate", allocate):
        train_step, _ = make_train_step(weights, zero=3)
    with mock.patch.object(weights, "read", wraps=weights.read) as read:
        train_step.engine.load(weights.read)
    train_step.engine.close()
    return most[0], sum(stop - start for _, start, stop in (call.args for call in read.call_args_list))


def test_at_stage_3_no_rank_builds_or_reads_more_than_its_share(ranks):
    sizes = [tensor.numel() for tensor in weights_for("skewed").tensors.values()]
    for most, read in ranks(4, most_whole_elements_while_building):
        assert most == max(sizes)
        assert read == math.ceil(sum(sizes) / 4)


def bf16_sum_of_micro_batches(zero):
    """One gradient and then 15 of 1/1024 of it, over that gradient alone. A sum in bf16 would stay at 1."""
    weights, norms = weights_for("skewed"), []
    train_step, mesh = make_train_step(weights, zero=zero, precision="bf16")
    train_step.engine.load(weights.read)
    (batch,) = make_micro_batches(lambda number: row_for("skewed", 0, 0), 2, 160, 1, 1, mesh)
    objective = Objective(
        LOSS, {}, dict.fromkeys(("predicted", "rows", "tokens"), torch.ones(())), 1, MetricAccumulator()
    )
    for scales in ([1], [1] + [2**-10] * 15):
        for scale in scales:
            train_step.engine.backward(
                scale * train_step.engine(batch, PassLayout(1, 1), ModelSpec.of(weights), objective)
            )
        norms.append(train_step.engine.step(OptimizerUpdate(0.0)))
    train_step.engine.close()
    return norms[1] / norms[0]


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_bf16_gradients_accumulate_in_fp32(ranks, zero):
    assert ranks(2, bf16_sum_of_micro_batches, zero=zero) == pytest.approx([1 + 15 / 1024] * 2, rel=1e-5)


def wait_for_slow_work():
    from gptoss_train.distributed.peers import Peers

    set_up_machine(MachineConfig(parallel=ParallelConfig(timeout_minutes=4 / 60)))
    impatient = Peers()
    set_up_machine(MachineConfig())
    return impatient.run_on_rank0(lambda: time.sleep(5) or "done"), impatient.group._get_backend(
        torch.device("cpu")
    ).options._timeout.total_seconds()


def test_ranks_wait_for_work_on_rank_0_past_their_timeout(ranks):
    assert ranks(2, wait_for_slow_work) == [["done", 4], [None, 4]]
