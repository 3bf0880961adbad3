"""What the engine finds out about the machine that it runs on."""

from unittest import mock

import torch

from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import Machine
from gptoss_train.model.spec import ModelSpec
from tests.support.parity import make_train_step, row_for, weights_for


def test_a_gpus_memory_use_is_read_from_its_allocator(monkeypatch):
    statistics = {"allocated_bytes.all.peak": 3 * 2**30, "reserved_bytes.all.peak": 5 * 2**30, "num_alloc_retries": 7}
    monkeypatch.setattr(torch.cuda.memory, "memory_stats_as_nested_dict", lambda device: statistics)
    machine = Machine(MachineConfig(), mock.Mock(device=torch.device("cuda", 0)), torch.bfloat16, None, 2**36)
    assert machine.memory_use() == {"peak_memory_gib": 3, "reserved_memory_gib": 5, "allocator_retries": 7}


def memory_of_a_step():
    weights = weights_for("skewed")
    train_step, mesh = make_train_step(weights)
    train_step.engine.load(weights.read)
    batches = make_micro_batches(lambda number: row_for("skewed", 0, number), 2, 160, 1, 1, mesh)
    own = {"reserved_memory_gib": 5.5 - mesh.rank, "allocator_retries": 3 * mesh.rank}
    with mock.patch.object(Machine, "memory_use", lambda _: own):
        result = train_step.run(batches, PassLayout(1, 1), ModelSpec(weights), 0.0)
    train_step.close()
    return {name: result.metrics[name] for name in own}


def test_each_figure_of_memory_is_that_of_the_rank_where_it_is_largest(ranks):
    assert ranks(2, memory_of_a_step) == [{"reserved_memory_gib": 5.5, "allocator_retries": 3}] * 2
