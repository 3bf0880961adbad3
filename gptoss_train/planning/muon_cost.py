"""What Muon's orthogonalisation costs one rank in a step."""

import math
from dataclasses import dataclass

from gptoss_train.optim.muon import BATCH_COPIES, BATCH_ELEMENTS
from gptoss_train.planning.job_spec import JobSpec


@dataclass(frozen=True)
class MuonCost:
    flops: float  # of the busiest rank
    updated_parameters: float  # parameters
    sent: float  # bytes
    buffers: float  # bytes


def estimate_muon_cost(job: JobSpec) -> MuonCost:
    """All of it is zero under AdamW."""
    matrices = job.muon
    if not (total := matrices.dense + matrices.experts):
        return MuonCost(0, 0, 0, 0)
    own, several = total / job.ranks, job.ranks > 1
    if job.zero_stage == 3:  # it cuts every parameter, but between whole experts where they divide
        cut = several * matrices.dense + (job.held_experts % job.expert_replicas > 0) * matrices.experts
        at_once = min(own, job.buckets.size + matrices.largest)
    else:  # one matrix at each border between ranks
        cut, at_once = min(total, (job.ranks - 1) * matrices.largest), own
    # The ranks meet once for each of ZeRO's flat tensors, and one of them may have a matrix more than the mean.
    flops = matrices.flops / job.ranks + several * math.ceil(own / at_once) * matrices.dearest / 2
    owned = max(cut / job.ranks * at_once / own, matrices.largest * (cut > 0))
    working = BATCH_COPIES * min(max(BATCH_ELEMENTS, matrices.largest), at_once)
    sent = 2 * job.width * cut / job.ranks * (1 - 1 / job.ranks)  # to the owner, and back
    return MuonCost(flops, own, sent, job.width * (owned + max(working, 2 * owned)))
