"""The teacher of a distillation on its devices. It is sharded like the student, under an engine of its own.

So the student's engine runs the same modules in the same order with a teacher and without, which ZeRO-3's prefetching
relies on. A micro-batch goes through the teacher first, while the student has saved no activations yet.
"""

import contextlib
import math
from dataclasses import replace

import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import MachineConfig, choose_teacher_expert_degree
from gptoss_train.engine.batches import MicroBatch
from gptoss_train.engine.forward import ModelWithLoss, PassLayout, TeacherPass
from gptoss_train.engine.machine import Machine
from gptoss_train.kernels.distillation import TeacherTargets
from gptoss_train.loading.inference import defer_read_errors
from gptoss_train.model.spec import ModelSpec


class Teacher:
    """A frozen model that gives the targets for the student's micro-batches. All its methods are collective."""

    def __init__(self, spec: ModelSpec, machine: Machine, cleanup: contextlib.ExitStack) -> None:
        """Shard the model and load its weights. `cleanup` lets go of it."""
        # DeepSpeed takes seconds to import, which a refused or finished run should not pay.
        from gptoss_train.engine.zero.engine import shard_for_inference

        self._spec = spec
        self._device = machine.device
        machine = replace(machine, config=_adapt_layout(machine.config, spec.config))
        model = spec.build_meta_model(machine.config.parallel.expert)
        with defer_read_errors(spec, machine.mesh.peers) as checked:
            sharded = shard_for_inference(
                module=ModelWithLoss(model, machine),
                model=model,
                spec=checked,
                machine=machine.config,
                device=machine.device,
                dtype=machine.dtype,
            )
            self._forward = cleanup.enter_context(sharded)

    @torch.no_grad()
    def predict(self, batch: MicroBatch, layout: PassLayout, weight: float) -> TeacherTargets:
        """Return the targets of this rank's shard of a micro-batch. A token beyond the teacher's context gets none."""
        context = self._spec.rope.length
        # Nothing reads what the teacher makes of those tokens, so they need not attend to the whole of their document.
        pieces = [min(context, length - start) for length in batch.lengths for start in range(0, length, context)]
        hidden, head = self._forward(TeacherPass(replace(batch, lengths=tuple(pieces))), layout, self._spec)
        _, _, positions, _ = batch.columns.to(self._device, non_blocking=True)
        return TeacherTargets(hidden, head, weights=torch.where(positions < context, float(weight), 0.0))

    def count_targets(self, batch: MicroBatch) -> int:
        """Count the predicted tokens of this rank's shard that lie within the teacher's context."""
        _, labels, positions, _ = batch.columns
        return int(((labels >= 0) & (positions < self._spec.rope.length)).sum())


def _adapt_layout(student: MachineConfig, teacher: ModelConfig) -> MachineConfig:
    """Return the student's layout as far as it divides the teacher, which also has no activations to offload."""
    memory = replace(student.memory, offload_activations=False)
    if memory.attention_head_groups:
        groups = math.gcd(memory.attention_head_groups, teacher.num_key_value_heads)
        memory = replace(memory, attention_head_groups=groups)
    parallel = replace(student.parallel, expert=choose_teacher_expert_degree(teacher, student.parallel.expert))
    return replace(student, memory=memory, parallel=parallel)
