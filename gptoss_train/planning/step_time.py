"""The time of one optimizer step, at the rates of rates.py. It follows benchmarks/simulation/timeline.py."""

import math
from dataclasses import dataclass

from gptoss_train.model.counts import count_attention_pairs
from gptoss_train.planning.communication import Flow, Traffic, estimate_traffic
from gptoss_train.planning.hardware import (
    ALL_TO_ALL_OVERLAP_COST,
    NETWORK_RING_OVERLAP_COST,
    NODE_RING_OVERLAP_COST,
    Cluster,
)
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.muon_cost import estimate_muon_cost

_FORWARD_SHARE = 0.28  # of the arithmetic's time
# Reads and writes of a token's hidden vector by a layer's small operations, outside the experts.
_STREAM_TRIPS, _RECOMPUTED_STREAM_TRIPS = 46, 12
_SHARED_EXPERT_TRIPS = 52  # of its activation, which is not fused
# The host's time to issue a layer's work, forward and backward: for the layer, each piece of a tile, each exchange.
_LAYER_SECONDS, _PIECE_SECONDS, _EXCHANGE_SECONDS = 1e-3, 5e-4, 2e-4
_FP32_SLOWDOWN = 15  # of a GPU without its tensor cores
_MUON_BYTES = 50  # that its step reads and writes for a parameter outside the products, beyond Adam's
_ROUNDING_BYTES = {True: 6, False: 300}  # read and written for a weight, by whether that is fused
_HOST_LINK_RATE = 25e9
_HOST_ADAM_RATE = 0.5e9  # parameters a second, for each rank


@dataclass(frozen=True)
class Time:
    """Seconds."""

    compute: float
    waiting: float  # for other ranks and for the host, with what overlapped traffic takes from the kernels
    muon: float = 0.0  # what it adds to the two

    @property
    def step(self) -> float:
        return self.compute + self.waiting


def estimate_step_time(job: JobSpec, work: StagePlan, cluster: Cluster) -> Time:
    moved = estimate_traffic(job, work)
    experts = _expert_seconds(job, work, cluster)
    compute = experts + _dense_seconds(job, work, cluster) + _attention_seconds(job, work, cluster)
    compute += cluster.memory_seconds(_bytes_touched(job, work))
    issuing = _issuing_seconds(job, work)
    compute = max(compute, issuing) if job.on_gpu else compute + issuing

    exchange = _exchange_seconds(moved.experts, cluster, job.expert_load)
    if job.overlaps:  # it can only hide behind the experts' matmuls
        exchange -= (1 - ALL_TO_ALL_OVERLAP_COST) * min(exchange, experts)
    waiting = exchange + _exchange_seconds(moved.attention, cluster) + _zero_waits(job, work, moved, cluster, compute)
    if job.offload:
        waiting += moved.host / _HOST_LINK_RATE + job.updated_parameters / _HOST_ADAM_RATE

    orthogonalising = _muon_seconds(job, cluster)
    gathering = _exchange_seconds(moved.muon, cluster) if moved.muon.sent else 0.0
    return Time(compute + orthogonalising, waiting + gathering, orthogonalising + gathering)


def _flop_seconds(flops: float, share: float, job: JobSpec, cluster: Cluster) -> float:
    slowdown = _FP32_SLOWDOWN if job.on_gpu and job.width == 4 else 1
    return flops * slowdown / (cluster.device.flops * share)


def _muon_seconds(job: JobSpec, cluster: Cluster) -> float:
    cost = estimate_muon_cost(job)
    multiplying = _flop_seconds(cost.flops, cluster.device.efficiency.dense, job, cluster)
    return multiplying + cluster.memory_seconds(_MUON_BYTES * cost.updated_parameters)


def _matmuls(job: JobSpec) -> int:
    """Count a matrix's matmuls apart from that of its own gradient: one forward, and one for its input's gradient."""
    return 2 if job.backpropagates else 1


def _expert_seconds(job: JobSpec, work: StagePlan, cluster: Cluster) -> float:
    """Return the time of the routed experts' matmuls on the busiest rank."""
    model, sizes = job.model, job.sizes
    # Recomputation skips the second matmul, which is a third of the experts' forward pass.
    layer_passes = _matmuls(job) * sizes.layers + 2 / 3 * work.recomputed(job)
    weights = layer_passes * sum(sizes.layer_experts) + job.trained.experts
    rows_each = work.step_tokens * job.expert_load * model.num_experts_per_tok / model.num_local_experts
    return _flop_seconds(2 * weights * rows_each, cluster.device.efficiency.experts, job, cluster)


def _dense_seconds(job: JobSpec, work: StagePlan, cluster: Cluster) -> float:
    """Return the time of the matmuls outside the routed experts."""
    sizes, trained = job.sizes, job.trained
    layer_passes = _matmuls(job) * sizes.layers + work.recomputed(job)
    weights = layer_passes * sum(sizes.layer_dense) + sizes.layers * sum(trained.layer_dense)
    weights += _matmuls(job) * sizes.head + trained.head
    return _flop_seconds(2 * weights * work.step_tokens, cluster.device.efficiency.dense, job, cluster)


def _attention_seconds(job: JobSpec, work: StagePlan, cluster: Cluster) -> float:
    model, length, efficiency = job.model, work.stage.seq_len, cluster.device.efficiency
    seconds = 0.0
    for window in set(model.windows):
        keys = count_attention_pairs(length, window) / length
        products = work.step_tokens * model.num_attention_heads * model.head_dim * keys
        layers = model.windows.count(window)
        # A recomputed full layer has kept its attention's output.
        recomputed = model.windows[: work.recomputed(job)].count(window) if window else 0
        share = efficiency.attention(keys, backward=False, flash2=job.flash2)
        seconds += _flop_seconds(4 * products * (layers + recomputed), share, job, cluster)
        if job.backpropagates:
            share = efficiency.attention(keys, backward=True, flash2=job.flash2)
            # 10, not the 8 that MFU counts: a flash backward pass computes the scores again.
            seconds += _flop_seconds(10 * products * layers, share, job, cluster)
    return seconds


def _bytes_touched(job: JobSpec, work: StagePlan) -> float:
    """By the operations that wait on memory."""
    model, sizes = job.model, job.sizes
    rows = model.num_experts_per_tok * (8 * model.hidden_size + 11 * model.intermediate_size * job.expert_load)
    rows += _SHARED_EXPERT_TRIPS * model.num_shared_experts * model.intermediate_size
    each_token = sizes.layers * (rows + _STREAM_TRIPS * model.hidden_size) + 2 * model.vocab_size
    each_token += work.recomputed(job) * _RECOMPUTED_STREAM_TRIPS * model.hidden_size
    # Small micro-batches, tiles and chunks cost time, because each one goes through the weights' gradients.
    sums = 3 * (work.tiles(job) - 1) + 2 * (job.routes > 1)
    each_pass = sums * job.width * job.trained.experts / job.expert + _zero_copies(job)
    each_pass += (
        2 * math.ceil(work.micro_batch_tokens / job.loss_chunk_tokens) + 7
    ) * job.trained.head + 3 * job.trained.embedding
    if work.stage.quantize:  # each direction rounds the experts
        each_pass += 2 * _ROUNDING_BYTES[job.fused] * sizes.experts / job.expert
    small = work.step_tokens * each_token * job.width * (1 if job.fused else 3) * (1 if job.backpropagates else 1 / 3)
    return small + work.split.micro_batches * each_pass + 60 * job.updated_parameters


def _zero_copies(job: JobSpec) -> float:
    """The bytes that ZeRO reads and writes for one micro-batch, as it widens, divides, packs and adds gradients."""
    if job.zero_stage < 3:
        return job.differentiated * (18 if job.zero_stage == 1 else 26)
    # Under expert parallelism it packs the gradients for one reduction, and the weights of one gather.
    packing = 8 * (job.differentiated + job.updated_parameters) + 4 * job.width * job.held * (job.expert_replicas > 1)
    return 14 * job.differentiated + 12 * job.updated_parameters + packing * (job.expert > 1)


def _issuing_seconds(job: JobSpec, work: StagePlan) -> float:
    each_tile = job.routes * _PIECE_SECONDS + (job.expert > 1) * job.held_experts * _EXCHANGE_SECONDS
    layers = job.sizes.layers + work.recomputed(job) / 3
    return work.split.micro_batches * layers * (_LAYER_SECONDS + work.tiles(job) * each_tile)


def _zero_waits(job: JobSpec, work: StagePlan, moved: Traffic, cluster: Cluster, compute: float) -> float:
    gradients = sum(_ring_seconds(flow, cluster) for flow in moved.gradients)
    weights = sum(_ring_seconds(flow, cluster) for flow in moved.weights)
    if not job.on_gpu or job.zero_stage == 1:
        return gradients + weights
    if job.zero_stage == 2:  # each bucket waits for the one before
        return 0.6 * gradients + weights
    # Without expert parallelism a layer has several reductions, between which ZeRO's copies wait for the device.
    behind_backward = (1 - _FORWARD_SHARE if job.expert > 1 else 1 / 3) * compute
    forward, backward = weights / 2 - _FORWARD_SHARE * compute, weights / 2 + gradients - behind_backward
    # The first gathers of a pass and its last reductions have nothing to hide behind.
    exposed = (gradients + weights) * min(1.0, 1.3 / job.sizes.layers)
    if work.stage.sequence_parallel > 1 and job.expert == 1:
        # NCCL launches in order, so attention's exchange waits for all but the last of a layer's collectives.
        exposed = max(exposed, 0.74 * (gradients + weights))
    slowdown = sum(_overlap_seconds(flow, cluster) for flow in (*moved.gradients, *moved.weights))
    return max(exposed, slowdown, max(forward, 0) + max(backward, 0))


def _on_this_node(flow: Flow, cluster: Cluster) -> int:
    return min(flow.group, max(1, cluster.ranks_per_node // flow.stride))


def _ring_seconds(flow: Flow, cluster: Cluster) -> float:
    return cluster.ring_seconds(flow.sent, flow.group, _on_this_node(flow, cluster))


def _overlap_seconds(flow: Flow, cluster: Cluster) -> float:
    """Return what a ring adds to the step even when there are enough kernels to hide it behind."""
    stays_on_node = _on_this_node(flow, cluster) == flow.group
    return _ring_seconds(flow, cluster) * (NODE_RING_OVERLAP_COST if stays_on_node else NETWORK_RING_OVERLAP_COST)


def _exchange_seconds(flow: Flow, cluster: Cluster, load: float = 1.0) -> float:
    """Return the time of all-to-alls in which the busiest rank takes in `load` times what it sends."""
    return cluster.all_to_all_seconds(flow.sent * load, flow.group, _on_this_node(flow, cluster), flow.calls)
