"""A rank's peak memory: its state, and the worst moment of a step."""

import bisect
import math
from dataclasses import dataclass

from gptoss_train.config.stages import Stage
from gptoss_train.planning.activations import activations
from gptoss_train.planning.job import Job, Pass
from gptoss_train.planning.muon import muon_cost
from gptoss_train.planning.zero import piece_gradients, zero_state

COMFORTABLE = 0.9  # of the usable memory: the most that the planner fills by its own choice
_CPU_TOKENS, _GPU_TOKENS = 4096, 32_768  # larger micro-batches gain little
MOST_TOKENS = 65_536  # unless each one brings the experts' weights over the network


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank, at the moment when their sum is largest."""

    on_gpu: bool
    moment: str
    weights: float
    gradients: float
    optimizer: float
    saved: float  # activations
    working: float  # the temporaries of the operation that is running
    buffers: float  # ZeRO's buckets, gathered weights and gradients on their way
    # On the host, and not in `peak`:
    offloaded: float
    snapshot: float  # the copy that checkpoints are written from

    @property
    def host(self) -> float:
        return self.offloaded + self.snapshot

    @property
    def peak(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.saved + self.working + self.buffers

    @property
    def needed(self) -> float:
        """On the device, which on a CPU is also the host."""
        return self.peak + (0 if self.on_gpu else self.host)


def memory(job: Job, work: Pass) -> Memory:
    state, model = zero_state(job, work), activations(job, work)
    buffers, rest = state.buffers, model.saved * (1 - 1 / job.sizes.layers)
    moments = {
        "loss": (model.saved, max(model.loss, model.head_backward), buffers.head),
        "experts' backward": (model.saved, model.experts_backward, buffers.layer - piece_gradients(job)),
        "experts' gradients": (model.saved, model.experts_matrices, buffers.layer),
        "attention's backward": (model.saved, model.attention_backward, buffers.layer),
        "gradient reduction": (rest, 0, buffers.after_layer),
        "embedding's backward": (0, model.embedding_backward, buffers.embedding),
        "optimizer step": (0, 0, buffers.update),
        # Stages 1 and 2 have freed their copies by then. Stage 3 still holds a flat tensor's gradients.
        "Muon's products": (0, muon_cost(job).buffers, buffers.update * (job.zero_stage == 3)),
        "evaluation": (0, model.scoring, buffers.head),
    }
    worst = max(moments, key=lambda name: sum(moments[name]))
    return Memory(
        job.on_gpu,
        worst,
        state.weights,
        state.gradients,
        state.optimizer,
        *moments[worst],
        state.offloaded,
        4 * (job.owned + job.state / job.ranks),
    )


def choose_pass(job: Job, stage: Stage, usable: float) -> Pass:
    """With the stage's own micro-batch, or else the largest useful one that fits, or else a single row."""
    gathers_experts = job.zero_stage == 3 and 1 < job.expert < job.ranks
    useful = _CPU_TOKENS if not job.on_gpu else MOST_TOKENS if gathers_experts else _GPU_TOKENS
    tokens = stage.micro_batch_tokens or useful
    most = Pass.of(stage, job.ranks, max(1, tokens * stage.sequence_parallel // stage.seq_len))
    if stage.micro_batch_tokens or not job.on_gpu:
        return most
    larger = range(2, most.split.micro_rows + 1)
    rows = 1 + bisect.bisect(
        larger, COMFORTABLE * usable, key=lambda n: memory(job, Pass.of(stage, job.ranks, n)).needed
    )
    split = Pass.of(stage, job.ranks, rows).split
    return Pass.of(stage, job.ranks, math.ceil(split.rows_per_group / split.micro_batches))  # as many, but even
