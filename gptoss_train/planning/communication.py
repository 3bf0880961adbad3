"""The bytes that one rank sends in one optimizer step.

The NCCL communicators that a launch opens on one rank, and the GPU memory that their buffers take.
"""

from dataclasses import dataclass

from gptoss_train.planning.hardware import GIB, Cluster
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.muon_cost import estimate_muon_cost
from gptoss_train.planning.parameter_sizes import ParameterSizes


@dataclass(frozen=True)
class Flow:
    sent: float
    group: int  # the ranks that take part
    stride: int = 1  # the distance between them
    calls: int = 1  # the collectives that it takes, if they are all-to-alls


@dataclass(frozen=True)
class Traffic:
    gradients: tuple[Flow, ...]
    weights: tuple[Flow, ...]
    experts: Flow
    attention: Flow
    muon: Flow
    host: float  # between the GPU and its host, both ways

    @property
    def sent(self) -> float:
        flows = (*self.gradients, *self.weights, self.experts, self.attention, self.muon)
        return sum(flow.sent for flow in flows) + self.host


def estimate_traffic(job: JobSpec, work: StagePlan) -> Traffic:
    passes, muon = work.split.micro_batches, estimate_muon_cost(job)
    # A reduction is one trip around a ring. DeepSpeed's stage 1 in bf16 all-reduces, which is two.
    gradient_trips = passes if job.zero_stage > 1 else 2 if job.width < 4 and not job.offload else 1
    weight_trips = (1 + job.backpropagates) * passes if job.zero_stage == 3 else 1
    # Stage 3 adds each micro-batch's gradients to the host's by fetching those and sending the sum back.
    host_gradient_trips = 2 * passes if job.zero_stage == 3 else 1
    return Traffic(
        gradients=_around_rings(job, job.trained, 4 * gradient_trips),
        weights=_around_rings(job, job.sizes if job.zero_stage == 3 else job.trained, job.width * weight_trips),
        experts=_experts(job, work),
        attention=_attention(job, work),
        muon=Flow(muon.sent, job.ranks),
        # The device orthogonalises, so Muon's steps go there and back.
        host=job.offload
        * (job.updated_parameters * (4 * host_gradient_trips + job.width) + 8 * muon.updated_parameters),
    )


def _around_rings(job: JobSpec, sizes: ParameterSizes, bytes_each: float) -> tuple[Flow, ...]:
    """Dense parameters travel among all ranks, and experts among the ranks that hold them."""
    replicas = job.expert_replicas
    return (
        Flow(bytes_each * sizes.dense * (1 - 1 / job.ranks), job.ranks),
        Flow(bytes_each * sizes.experts / job.expert * (1 - 1 / replicas), replicas, job.expert),
    )


def _experts(job: JobSpec, work: StagePlan) -> Flow:
    """Rows go and come back in both passes. Recomputation sends them once more, and needs no answer."""
    rows = work.step_tokens * job.model.num_experts_per_tok * (1 - 1 / job.expert)
    vectors = (
        (2 * (1 + job.backpropagates) * job.sizes.layers + work.recomputed(job)) * job.model.hidden_size * job.width
    )
    sent = rows * (vectors + 8 * job.sizes.layers)  # with each routing weight, and its gradient
    # Each tile has an all-to-all for each expert that a rank holds. The routing weights travel in their own.
    trips = (6 if job.backpropagates else 2) * job.sizes.layers + work.recomputed(job)
    return Flow(sent, job.expert, calls=work.split.micro_batches * work.tiles(job) * job.held_experts * trips)


def _attention(job: JobSpec, work: StagePlan) -> Flow:
    model, degree = job.model, work.stage.sequence_parallel
    heads = 2 * model.num_attention_heads + 2 * max(model.num_key_value_heads, degree)  # q and the output, k and v
    full = work.step_tokens * heads * (1 - 1 / degree)
    halo = min(model.sliding_window - 1, work.micro_batch_tokens * (degree - 1))
    windowed = work.split.micro_batches * halo * 2 * model.num_key_value_heads
    # An exchange runs forward, backward, and again to recompute.
    sent = sum(
        (windowed if window else full) * (1 + job.backpropagates + (layer < work.recomputed(job)))
        for layer, window in enumerate(model.windows)
    )
    passes = (2 if job.backpropagates else 1) * job.sizes.layers + work.recomputed(job)
    calls = round(work.split.micro_batches * passes * (1 + job.sizes.full_layers / job.sizes.layers))
    return Flow(sent * model.head_dim * job.width, degree, calls=calls)


_COMMUNICATOR_BYTES = GIB // 2  # for its rings and its shared buffers, even with a single rank
_CHANNEL_BYTES = 12 * 2**20  # an all-to-all takes 10 MiB to receive and 2 to send, for each peer and channel
# NCCL gives every peer as many channels as the slowest path in the communicator needs.
_NVLINK_CHANNELS = 32
_NETWORK_CHANNELS = 4
_PCIE_CHANNELS = 2


@dataclass(frozen=True)
class Communicator:
    purpose: str
    ranks: int
    all_to_all: bool = False  # such a communicator is always made of consecutive ranks


def list_communicators(job: JobSpec) -> list[Communicator]:
    """List the process groups that run a collective on the device. NCCL takes nothing for a group that runs none."""
    muon_exchanges = job.ranks > 1 and job.muon.flops > 0
    found = [
        Communicator("the world", job.ranks, all_to_all=muon_exchanges),
        Communicator("ZeRO's gathers" if job.zero_stage == 3 else "ZeRO's copy of the world", job.ranks),
    ]
    # The expert and sequence exchanges share a group where their degrees are the same.
    for degree in sorted({job.expert, *job.sequence_degrees} - {1}):
        found.append(Communicator(f"exchanges among {degree} ranks", degree, all_to_all=True))
    if job.expert == 1:
        return found
    if job.zero_stage == 3:
        found.append(Communicator("the experts' gathers", job.expert_replicas))
    if job.trained.experts:
        found.append(Communicator("the experts' gradients", job.expert_replicas))
        uses_bf16_optimizer = job.zero_stage == 1 and job.width == 2 and not job.offload
        if job.zero_stage == 3 or uses_bf16_optimizer:
            found.append(Communicator("the experts' gradient norm", job.expert))
    return found


def nccl_bytes(job: JobSpec, cluster: Cluster) -> int:
    """Return the GPU memory that NCCL holds for the whole launch, outside torch's allocator."""
    if not cluster.on_gpu:
        return 0
    return sum(_buffer_bytes(each, cluster) for each in list_communicators(job))


def _buffer_bytes(communicator: Communicator, cluster: Cluster) -> int:
    if not communicator.all_to_all:
        return _COMMUNICATOR_BYTES
    peers_on_node = min(communicator.ranks, cluster.ranks_per_node) - 1
    if communicator.ranks > cluster.ranks_per_node:
        # The peers on other nodes share one more pool of buffers, however many they are.
        return 2 * _COMMUNICATOR_BYTES + peers_on_node * _NETWORK_CHANNELS * _CHANNEL_BYTES
    channels = _NVLINK_CHANNELS if cluster.device.nvlink else _PCIE_CHANNELS
    return _COMMUNICATOR_BYTES + peers_on_node * channels * _CHANNEL_BYTES
