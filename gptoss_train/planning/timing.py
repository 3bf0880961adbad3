"""The time of one optimizer step, from rated figures. It follows benchmarks/timeline.py."""

import math
from dataclasses import dataclass

from gptoss_train.model.counts import visible_pairs
from gptoss_train.planning.hardware import Cluster
from gptoss_train.planning.job import Job, Pass
from gptoss_train.planning.muon import muon_cost
from gptoss_train.planning.traffic import Flow, Traffic, traffic

LINK_EFFICIENCY = 0.7  # of a link's or a memory's rated speed
# Of the rated FLOP/s. On an H100 they are 560, 680 and 500 TFLOP/s.
GROUPED_EFFICIENCY, DENSE_EFFICIENCY, ATTENTION_EFFICIENCY = 0.566, 0.688, 0.506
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
    waiting: float  # for other ranks, and for the host
    muon: float = 0.0  # what it adds to the two

    @property
    def step(self) -> float:
        return self.compute + self.waiting


def step_time(job: Job, work: Pass, cluster: Cluster) -> Time:
    moved, (experts, rest) = traffic(job, work), _arithmetic_seconds(job, work, cluster)
    compute = experts + rest + _bytes_touched(job, work) / (cluster.device.memory_rate * LINK_EFFICIENCY)
    issuing = _issuing_seconds(job, work)
    compute = max(compute, issuing) if job.on_gpu else compute + issuing
    exchange = _exchange_seconds(moved.experts, cluster) * job.expert_load
    if job.overlaps:  # the first piece's rows and the last one's answers are still waited for
        exchange = max(exchange - experts, 0.6 * exchange / (job.routes * work.tiles(job)))
    waiting = exchange + _exchange_seconds(moved.attention, cluster) + _zero_waits(job, work, moved, cluster, compute)
    waiting += moved.host / _HOST_LINK_RATE + job.offload * job.updated / _HOST_ADAM_RATE
    orthogonalising, gathering = _muon_seconds(job, cluster), _exchange_seconds(moved.muon, cluster)
    return Time(compute + orthogonalising, waiting + gathering, orthogonalising + gathering)


def _flop_rate(job: Job, cluster: Cluster, efficiency: float) -> float:
    slowdown = _FP32_SLOWDOWN if job.on_gpu and job.width == 4 else 1
    return cluster.device.flops / slowdown * (cluster.efficiency or efficiency)


def _muon_seconds(job: Job, cluster: Cluster) -> float:
    cost = muon_cost(job)
    touching = _MUON_BYTES * cost.updated / (cluster.device.memory_rate * LINK_EFFICIENCY)
    return cost.flops / _flop_rate(job, cluster, DENSE_EFFICIENCY) + touching


def _arithmetic_seconds(job: Job, work: Pass, cluster: Cluster) -> tuple[float, float]:
    """Of the routed experts' products, and of all others and attention."""
    model, sizes, length, recomputed = job.model, job.sizes, work.stage.seq_len, work.recomputed(job)

    def seconds(flops: float, efficiency: float) -> float:
        return work.step_tokens * flops / _flop_rate(job, cluster, efficiency)

    # A matrix has a product forward, one for its input's gradient, and unless it is frozen one for its own.
    trained, products = job.trained, 1 + job.backpropagates
    # Recomputation skips the second product, which is a third of the experts' forward pass.
    routed = (products * sizes.layers + 2 / 3 * recomputed) * sum(sizes.layer_experts) + trained.experts
    routed *= 2 * model.num_experts_per_tok / model.num_local_experts * job.expert_load
    dense = (products * sizes.layers + recomputed) * sum(sizes.layer_dense) + sizes.layers * sum(trained.layer_dense)
    dense = 2 * (dense + products * sizes.head + trained.head)
    # 10 backward, not the 8 that MFU counts: a flash backward pass computes the scores again.
    pairs = sum(
        visible_pairs(length, window) * (4 + 10 * job.backpropagates + 4 * (window is not None and layer < recomputed))
        for layer, window in enumerate(model.windows)
    )
    attention = seconds(model.num_attention_heads * model.head_dim * pairs / length, ATTENTION_EFFICIENCY)
    experts = seconds(routed, GROUPED_EFFICIENCY if job.grouped else DENSE_EFFICIENCY)
    return experts, seconds(dense, DENSE_EFFICIENCY) + attention


def _bytes_touched(job: Job, work: Pass) -> float:
    """By the operations that wait on memory."""
    model, sizes = job.model, job.sizes
    rows = model.num_experts_per_tok * (8 * model.hidden_size + 11 * model.intermediate_size * job.expert_load)
    rows += _SHARED_EXPERT_TRIPS * model.num_shared_experts * model.intermediate_size
    each_token = sizes.layers * (rows + _STREAM_TRIPS * model.hidden_size) + 2 * model.vocab_size
    each_token += work.recomputed(job) * _RECOMPUTED_STREAM_TRIPS * model.hidden_size
    # Small micro-batches, tiles and chunks cost time, because each one goes through the weights' gradients.
    sums = 3 * (work.tiles(job) - 1) + 2 * (job.routes > 1)
    each_pass = sums * job.width * job.trained.experts / job.expert + _zero_copies(job)
    each_pass += (2 * math.ceil(work.tokens / job.chunk_tokens) + 7) * job.trained.head + 3 * job.trained.embedding
    if work.stage.quantize:  # each direction rounds the experts
        each_pass += 2 * _ROUNDING_BYTES[job.fused] * sizes.experts / job.expert
    small = work.step_tokens * each_token * job.width * (1 if job.fused else 3) * (1 if job.backpropagates else 1 / 3)
    return small + work.split.micro_batches * each_pass + 60 * job.updated


def _zero_copies(job: Job) -> float:
    """The bytes that ZeRO reads and writes for one micro-batch, as it widens, divides, packs and adds gradients."""
    if job.zero_stage < 3:
        return job.differentiated * (18 if job.zero_stage == 1 else 26)
    # Under expert parallelism it packs the gradients for one reduction, and the weights of one gather.
    packing = 8 * (job.differentiated + job.updated) + 4 * job.width * job.held * (job.expert_replicas > 1)
    return 14 * job.differentiated + 12 * job.updated + packing * (job.expert > 1)


def _issuing_seconds(job: Job, work: Pass) -> float:
    each_tile = job.routes * _PIECE_SECONDS + (job.expert > 1) * job.held_experts * _EXCHANGE_SECONDS
    layers = job.sizes.layers + work.recomputed(job) / 3
    return work.split.micro_batches * layers * (_LAYER_SECONDS + work.tiles(job) * each_tile)


def _zero_waits(job: Job, work: Pass, moved: Traffic, cluster: Cluster, compute: float) -> float:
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
    return max(exposed, max(forward, 0) + max(backward, 0))


def _on_this_node(flow: Flow, cluster: Cluster) -> int:
    return min(flow.group, max(1, cluster.ranks_per_node // flow.stride))


def _ring_seconds(flow: Flow, cluster: Cluster) -> float:
    """A ring that leaves a node does so through the network ports of all its members there."""
    near, rate = _on_this_node(flow, cluster), cluster.device.link_rate
    if near < flow.group:
        rate = min(rate, near * cluster.network_rate)
    return flow.sent / (rate * LINK_EFFICIENCY)


def _exchange_seconds(flow: Flow, cluster: Cluster) -> float:
    """In an all-to-all, what goes to other nodes has only this rank's own port."""
    far = (flow.group - _on_this_node(flow, cluster)) / max(flow.group - 1, 1)
    return flow.sent * max((1 - far) / cluster.device.link_rate, far / cluster.network_rate) / LINK_EFFICIENCY
