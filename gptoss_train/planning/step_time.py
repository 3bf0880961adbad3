"""The time of one optimizer step on the busiest rank, at the rates in `hardware`.

A step is its matmuls and attention (FLOPs over FLOP/s), plus its memory-bound operations (bytes over bandwidth), plus
the communication that these do not hide. The formulas follow the replay of a traced step in
benchmarks/simulation/timeline.py, to which their constants are fitted.

"Stage 1", 2 and 3 are ZeRO's stages, whereas a `stage_plan` is about one phase of training. Recomputation is activation
checkpointing, and sequence parallelism is what torchtitan calls context parallelism. `job_spec` defines tiles and
chunks. Communication is *exposed* where no compute hides it.
"""

import math
from dataclasses import dataclass

from gptoss_train.config.model import Role
from gptoss_train.model.counts import count_attention_pairs
from gptoss_train.planning.communication import Traffic, Transfer, estimate_traffic
from gptoss_train.planning.hardware import (
    ALL_TO_ALL_OVERLAP_COST,
    HOST_LINK_RATE,
    NETWORK_RING_OVERLAP_COST,
    NODE_RING_OVERLAP_COST,
    Cluster,
)
from gptoss_train.planning.job_spec import BF16_BYTES, FP32_BYTES, JobSpec, StagePlan, estimate_muon_cost
from gptoss_train.planning.layer_memory import LayerMemory

_FORWARD_SHARE = 0.28  # the forward pass's share of a step's compute time
_FP32_SLOWDOWN = 15  # how much slower a GPU's matmuls are in fp32, without its tensor cores

# How often a layer's memory-bound operations read or write a token's vector, forward and backward together.
_RESIDUAL_ACCESSES = 46  # of the hidden size, outside the experts
_RECOMPUTED_RESIDUAL_ACCESSES = 12  # what recomputation adds to that
_DISPATCH_ACCESSES = 8  # of the hidden size, for each of the token's experts
_SWIGLU_ACCESSES = 11  # of the intermediate size, for each of the token's experts
_SHARED_SWIGLU_ACCESSES = 52  # of the intermediate size, for a shared expert, whose SwiGLU is not fused
_UNFUSED_ACCESS_FACTOR = 3
# An adapter's matmuls are so narrow that they are bound by memory too. They read their input, and add to their output.
_ADAPTER_HIDDEN_ACCESSES = 14  # of the hidden size, for each of the token's experts
_ADAPTER_INNER_ACCESSES = 27  # of the intermediate size, for each of the token's experts
_ADAPTER_ATTENTION_ACCESSES = 18  # of the hidden size, and of the size of q
# A layer that runs in pieces copies its tiles into and out of whole tensors.
_PIECEWISE_RESIDUAL_ACCESSES = 9  # of the hidden size
_PIECEWISE_QUERY_ACCESSES = 6  # of the size of q

# The bytes that are read and written for one parameter.
_OPTIMIZER_STEP_BYTES = 60
_MUON_EXTRA_BYTES = 50  # outside its matmuls, beyond AdamW's
_FUSED_QUANTIZE_BYTES = 6
_UNFUSED_QUANTIZE_BYTES = 300
_FUSED_DECODE_BYTES = 17 / 32  # beside writing the value
_UNFUSED_DECODE_BYTES = 35

# The seconds that the host takes to launch a layer's kernels, forward and backward together.
_LAUNCH_SECONDS_PER_LAYER = 1e-3
_LAUNCH_SECONDS_PER_CHUNK = 5e-4  # of experts, for each tile
_LAUNCH_SECONDS_PER_EXCHANGE = 2e-4

_HOST_ADAM_RATE = 0.5e9  # parameters a second, for each rank
_HOST_BF16_STATE_RATE = 0.13e9  # with bf16 moments, whose update is not fused there. It is one core's.

# The shares of ZeRO's collectives that no compute hides.
_STAGE_2_EXPOSED_SHARE = 0.6  # of the reductions, since each bucket waits for the one before
_STAGE_3_EXPOSED_LAYERS = 1.3  # The first gathers of a pass and its last reductions have nothing to hide behind.
_STAGE_3_EXPOSED_SHARE_BEHIND_ATTENTION = 0.74


@dataclass(frozen=True)
class StepTime:
    """The seconds of one optimizer step."""

    compute: float
    # Exposed communication and offload, plus the time by which overlapped communication slows the kernels.
    waiting: float
    # The part of `compute` and `waiting` that is due to Muon.
    muon: float
    # The part of them that is due to a teacher's forward passes.
    teacher: float = 0.0

    @property
    def step(self) -> float:
        """The seconds of the whole step."""
        return self.compute + self.waiting


def estimate_step_time(job: JobSpec, stage_plan: StagePlan, cluster: Cluster) -> StepTime:
    """Estimate the seconds of one optimizer step of a stage.

    It leaves out reading data, evaluations and checkpoints, and assumes that every sequence is one document.
    """
    expert_matmuls = _expert_matmul_seconds(job, stage_plan, cluster)
    compute = expert_matmuls + _dense_matmul_seconds(job, stage_plan, cluster)
    compute += _attention_seconds(job, stage_plan, cluster)
    compute += cluster.memory_seconds(_memory_bound_bytes(job, stage_plan))
    if job.on_gpu:
        # The host launches kernels while the device runs earlier ones, so the slower of the two sets the pace.
        compute = max(compute, _kernel_launch_seconds(job, stage_plan))
    else:
        compute += _kernel_launch_seconds(job, stage_plan)

    traffic = estimate_traffic(job, stage_plan)
    dispatch = _all_to_all_seconds(traffic.experts, cluster, imbalance=job.expert_load)
    if job.overlaps_dispatch:
        # The dispatch can hide only behind the experts' matmuls.
        dispatch -= (1 - ALL_TO_ALL_OVERLAP_COST) * min(dispatch, expert_matmuls)
    waiting = dispatch + _all_to_all_seconds(traffic.attention, cluster)
    waiting += _exposed_zero_seconds(
        job=job,
        stage_plan=stage_plan,
        traffic=traffic,
        cluster=cluster,
        compute_seconds=compute,
    )
    # The replicas' sum comes after the last backward pass, so nothing hides it.
    waiting += _ring_seconds(traffic.replicas, cluster)
    if job.offload_optimizer:
        host_transfers = traffic.offload_bytes / HOST_LINK_RATE
        host_rate = _HOST_BF16_STATE_RATE if job.bf16_state else _HOST_ADAM_RATE
        host_optimizer = job.updated_parameters / host_rate
        waiting += host_transfers + host_optimizer
    if job.offload_activations:
        waiting += _exposed_offload_seconds(job, stage_plan, cluster)

    muon_compute = _muon_compute_seconds(job, cluster)
    muon_exchange = _all_to_all_seconds(traffic.muon, cluster) if traffic.muon.sent else 0.0
    teacher = job.teacher_in(stage_plan.stage)
    of_teacher = estimate_step_time(teacher, stage_plan, cluster) if teacher else StepTime(0.0, 0.0, 0.0)
    return StepTime(
        compute=compute + muon_compute + of_teacher.compute,
        waiting=waiting + muon_exchange + of_teacher.waiting,
        muon=muon_compute + muon_exchange,
        teacher=of_teacher.step,
    )


def _flop_seconds(
    flops: float,
    efficiency: float,
    job: JobSpec,
    cluster: Cluster,
) -> float:
    """Return the seconds of `flops` FLOPs, in kernels that reach the share `efficiency` of the rated FLOP/s."""
    slowdown = _FP32_SLOWDOWN if job.on_gpu and not job.bf16 else 1
    return flops * slowdown / (cluster.device.flops * efficiency)


def _expert_matmul_seconds(
    job: JobSpec,
    stage_plan: StagePlan,
    cluster: Cluster,
) -> float:
    """Return the seconds of the routed experts' matmuls in a step, on the busiest rank.

    A matmul takes 2 FLOPs for each weight and token. A matrix has one in the forward pass, one for its input's
    gradient, and one for its own gradient unless it is frozen.
    """
    model = job.model
    # Recomputation skips the down projection, which is a third of the experts' forward pass.
    recomputed_runs = 2 / 3 * stage_plan.recomputed_layers(job)
    layer_runs = job.layer_passes * job.sizes.layers + recomputed_runs
    # This counts each weight once for every matmul that it is in.
    weights = layer_runs * sum(job.sizes.layer_experts) + job.trainable.experts
    routed_tokens = stage_plan.step_tokens * job.expert_load * model.num_experts_per_tok
    tokens_per_expert = routed_tokens / model.num_local_experts
    return _flop_seconds(
        flops=2 * weights * tokens_per_expert,
        efficiency=cluster.device.efficiency.experts,
        job=job,
        cluster=cluster,
    )


def _dense_matmul_seconds(job: JobSpec, stage_plan: StagePlan, cluster: Cluster) -> float:
    """Return the seconds of a step's matmuls outside the routed experts, whose FLOPs are counted in the same way."""
    sizes = job.sizes
    layer_runs = job.layer_passes * sizes.layers + stage_plan.recomputed_layers(job)
    # These count each weight once for every matmul that it is in.
    layer_weights = layer_runs * sum(sizes.layer_dense)
    layer_weights += sizes.layers * sum(job.trainable.layer_dense)
    layer_weights += _projection_size(job) * _count_extra_projections(job, stage_plan)
    head_weights = job.layer_passes * sizes.head + job.trainable.head
    flops = 2 * (layer_weights + head_weights) * stage_plan.step_tokens
    return _flop_seconds(flops, cluster.device.efficiency.dense, job, cluster)


def _projection_size(job: JobSpec) -> int:
    """Return the number of weights in a layer's projection of q, k and v."""
    return job.model.hidden_size * _qkv_width(job)


def _qkv_width(job: JobSpec) -> int:
    """Return the number of values that a token has in q, k and v together."""
    return (job.model.num_attention_heads + 2 * job.model.num_key_value_heads) * job.model.head_dim


def _count_extra_projections(job: JobSpec, stage_plan: StagePlan) -> int:
    """Count how much more often the layers that run in pieces project q, k and v than whole recomputed layers do."""
    windows = job.model.windows[: stage_plan.layers_in_pieces(job)]
    # The backward pass projects once more wherever it has not kept attention's output as the layer needs it.
    kept_outputs = windows.count(None) if stage_plan.stage.sequence_parallel == 1 else 0
    return 4 * len(windows) - kept_outputs


def _attention_seconds(job: JobSpec, stage_plan: StagePlan, cluster: Cluster) -> float:
    """Return the seconds of a step's attention kernels, if every sequence is one document."""
    model = job.model
    recomputed_windows = model.windows[: stage_plan.recomputed_layers(job)]

    seconds = 0.0
    for window in set(model.windows):
        layers = model.windows.count(window)
        forward_runs = layers
        if window:
            # A recomputed full layer has saved its attention's output, so only a sliding layer runs the kernel again.
            forward_runs += recomputed_windows.count(window)
        seconds += forward_runs * _attention_pass_seconds(job, stage_plan, cluster, window, backward=False)
        if job.backpropagates:
            seconds += layers * _attention_pass_seconds(job, stage_plan, cluster, window, backward=True)
    return seconds


def _attention_pass_seconds(
    job: JobSpec,
    stage_plan: StagePlan,
    cluster: Cluster,
    window: int | None,
    backward: bool,
) -> float:
    """Return the seconds of one pass of one layer's attention kernel over a step's tokens."""
    length = min(stage_plan.stage.seq_len, job.longest_document or stage_plan.stage.seq_len)
    keys_per_query = count_attention_pairs(length, window) / length
    query_values = stage_plan.step_tokens * job.model.num_attention_heads * job.model.head_dim
    # The forward pass has two matmuls like q @ k, so 4 FLOPs for each multiply-add of that. The backward pass has 10,
    # and not the 8 that MFU counts, because a flash kernel computes the scores again.
    flops = (10 if backward else 4) * query_values * keys_per_query
    share = cluster.device.efficiency.attention(keys_per_query, backward, job.flash2)
    return _flop_seconds(flops, share, job, cluster)


def _exposed_offload_seconds(job: JobSpec, stage_plan: StagePlan, cluster: Cluster) -> float:
    """Return the seconds for which a step waits for offloaded activations, as `model.offload` orders the copies."""
    efficiency = cluster.device.efficiency
    tokens = stage_plan.step_tokens
    projection = _flop_seconds(2 * _projection_size(job) * tokens, efficiency.dense, job, cluster)
    active_experts = sum(job.sizes.layer_experts) * job.model.num_experts_per_tok / job.model.num_local_experts
    experts = _flop_seconds(2 * active_experts * tokens, efficiency.experts, job, cluster)

    exposed = 0.0
    earlier_copy = 0.0
    for window in job.model.windows[: stage_plan.recomputed_layers(job)]:
        offloaded = LayerMemory(job, stage_plan, is_full=window is None).offloaded
        copy = stage_plan.split.micro_batches * offloaded / HOST_LINK_RATE
        # A layer's copies to the host hide behind its own forward pass.
        attention = _attention_pass_seconds(job, stage_plan, cluster, window, backward=False)
        exposed += max(copy - (2 * projection + attention + experts), 0)

        # The copies back for the layer before hide behind this layer's backward pass, or in pieces behind its end.
        hiding = 2 * projection
        if not job.head_groups:
            hiding += job.layer_passes * experts
            hiding += _attention_pass_seconds(job, stage_plan, cluster, window, backward=True)
        exposed += max(earlier_copy - hiding, 0)
        earlier_copy = copy
    # Nothing hides the last layer's copies back.
    return exposed + earlier_copy


def _muon_compute_seconds(job: JobSpec, cluster: Cluster) -> float:
    """Return the seconds that Muon's Newton-Schulz matmuls and its pointwise operations add to a step."""
    cost = estimate_muon_cost(job)
    matmuls = _flop_seconds(cost.flops, cluster.device.efficiency.dense, job, cluster)
    return matmuls + cluster.memory_seconds(_MUON_EXTRA_BYTES * cost.updated_parameters)


def _memory_bound_bytes(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes that all memory-bound operations read and write in a step."""
    micro_batches = stage_plan.split.micro_batches * _bytes_per_micro_batch(job, stage_plan)
    optimizer_step = _OPTIMIZER_STEP_BYTES * job.updated_parameters
    return _pointwise_bytes(job, stage_plan) + micro_batches + optimizer_step


def _pointwise_bytes(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes of activations that norms, RoPE, the dispatch, SwiGLU and the loss access in a step."""
    model = job.model
    # These count the values that are accessed for one token.
    dispatch = _DISPATCH_ACCESSES * model.hidden_size
    swiglu = _SWIGLU_ACCESSES * model.intermediate_size * job.expert_load
    layer = model.num_experts_per_tok * (dispatch + swiglu)
    layer += _SHARED_SWIGLU_ACCESSES * model.num_shared_experts * model.intermediate_size
    layer += _RESIDUAL_ACCESSES * model.hidden_size
    query_size = model.num_attention_heads * model.head_dim
    values_per_token = job.sizes.layers * layer + 2 * model.vocab_size
    values_per_token += stage_plan.recomputed_layers(job) * _RECOMPUTED_RESIDUAL_ACCESSES * model.hidden_size

    # Each further projection has its norm and its RoPE, and is copied into the groups of heads or out of them.
    values_per_token += _count_extra_projections(job, stage_plan) * (2 * model.hidden_size + 4 * _qkv_width(job))
    copies = _PIECEWISE_RESIDUAL_ACCESSES * model.hidden_size + _PIECEWISE_QUERY_ACCESSES * query_size
    values_per_token += stage_plan.layers_in_pieces(job) * copies
    if not job.fused:
        values_per_token *= _UNFUSED_ACCESS_FACTOR

    if job.adapter_rank(Role.EXPERTS):
        adapters = _ADAPTER_HIDDEN_ACCESSES * model.hidden_size + _ADAPTER_INNER_ACCESSES * model.intermediate_size
        values_per_token += job.sizes.layers * model.num_experts_per_tok * job.expert_load * adapters
    if job.adapter_rank(Role.ATTENTION):
        values_per_token += job.sizes.layers * _ADAPTER_ATTENTION_ACCESSES * (model.hidden_size + query_size)

    total = stage_plan.step_tokens * values_per_token * job.dtype_bytes
    if not job.backpropagates:
        total *= 1 / 3  # Only the forward pass is left.
    return total


def _bytes_per_micro_batch(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes of weights and weight gradients that one micro-batch accesses, whatever its number of tokens.

    This is why small micro-batches, tiles and loss chunks cost time.
    """
    trainable = job.trainable
    total = 0.0
    if stage_plan.num_tiles(job) > 1 and not job.has_main_grads:
        # The matmuls add to an fp32 sum of the experts' gradients, which is first cleared and in the end rounded.
        rounding_bytes = FP32_BYTES + BF16_BYTES if job.bf16 else 0
        total += (FP32_BYTES + rounding_bytes) * trainable.experts / job.expert_degree
    total += _zero_copy_bytes(job)

    # Each chunk of the loss adds to the head's gradient. The factors are fitted, in bytes for each weight.
    loss_chunks = math.ceil(stage_plan.micro_batch_tokens / job.loss_chunk_tokens)
    head_bytes = (2 * loss_chunks + 7) * trainable.head
    embedding_bytes = 3 * trainable.embedding
    total += head_bytes + embedding_bytes

    if stage_plan.quantizes_experts(job):
        # Both the forward and the backward pass round the experts.
        bytes_per_weight = _FUSED_QUANTIZE_BYTES if job.fused else _UNFUSED_QUANTIZE_BYTES
        total += 2 * bytes_per_weight * job.sizes.experts / job.expert_degree

    # Both passes decode the packed experts for each tile.
    decode_bytes = job.dtype_bytes + (_FUSED_DECODE_BYTES if job.fused else _UNFUSED_DECODE_BYTES)
    total += job.layer_passes * stage_plan.num_tiles(job) * decode_bytes * job.packed.experts / job.expert_degree
    return total


def _zero_copy_bytes(job: JobSpec) -> float:
    """Return the bytes that ZeRO reads and writes for a micro-batch, as it casts, divides, packs and adds gradients.

    Each factor is the bytes that those operations access for one value.
    """
    gradients = job.local_gradients - job.direct_gradients
    if job.zero_stage == 1:
        return 18 * gradients
    if job.zero_stage == 2:
        return 26 * gradients

    direct_shard = job.direct_gradients / job.expert_holders
    shard = job.updated_parameters - direct_shard
    total = 14 * gradients + 12 * shard
    if job.sends_bf16_gradients:
        total += 2 * job.direct_gradients + 16 * direct_shard
    elif job.reduces_directly:
        total += (6 if job.bf16 else 0) * job.direct_gradients + 12 * direct_shard
    if job.expert_parallel:
        # It packs a layer's gradients for one reduction, and its weights for one gather.
        packing = 8 * (gradients + shard)
        if job.expert_holders > 1:
            packing += 4 * job.local_weight_bytes
        total += packing
    return total


def _kernel_launch_seconds(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the seconds that the host takes to launch a step's kernels and collectives."""
    seconds_per_tile = job.chunks_per_tile * _LAUNCH_SECONDS_PER_CHUNK
    if job.expert_parallel:
        seconds_per_tile += job.experts_per_rank * _LAUNCH_SECONDS_PER_EXCHANGE
    seconds_per_layer = _LAUNCH_SECONDS_PER_LAYER + stage_plan.num_tiles(job) * seconds_per_tile
    # Recomputation repeats the forward pass, which is a third of a layer's launches.
    layers = job.sizes.layers + stage_plan.recomputed_layers(job) / 3
    return stage_plan.split.micro_batches * layers * seconds_per_layer


def _exposed_zero_seconds(
    job: JobSpec,
    stage_plan: StagePlan,
    traffic: Traffic,
    cluster: Cluster,
    compute_seconds: float,
) -> float:
    """Return the seconds that ZeRO's reductions and gathers add to a step, after compute has hidden what it can.

    Nothing overlaps on a CPU, or at stage 1, whose collectives come after the last backward pass. Stage 2 hides a part
    of its reductions.
    """
    reductions = sum(_ring_seconds(transfer, cluster) for transfer in traffic.gradients)
    gathers = sum(_ring_seconds(transfer, cluster) for transfer in traffic.weights)
    if not job.on_gpu or job.zero_stage == 1:
        return reductions + gathers
    if job.zero_stage == 2:
        return _STAGE_2_EXPOSED_SHARE * reductions + gathers

    exchange = _all_to_all_seconds(traffic.gradient_exchange, cluster)
    reductions += exchange

    # Stage 3 overlaps both with compute. Three effects each set a lower bound, and the largest one counts.
    # First, some collectives have nothing to hide behind.
    exposed_share = min(1.0, _STAGE_3_EXPOSED_LAYERS / job.sizes.layers)
    if stage_plan.stage.sequence_parallel > 1 and not (job.expert_parallel or job.reduces_directly):
        # NCCL launches in order, so attention's exchange waits for all but the last of a layer's collectives.
        exposed_share = max(exposed_share, _STAGE_3_EXPOSED_SHARE_BEHIND_ATTENTION)
    never_hidden = (reductions + gathers) * exposed_share

    # Second, hidden collectives slow down the kernels beside them.
    transfers = (*traffic.gradients, *traffic.weights)
    kernel_slowdown = sum(_overlap_cost_seconds(transfer, cluster) for transfer in transfers)
    kernel_slowdown += ALL_TO_ALL_OVERLAP_COST * exchange

    # Third, a pass's collectives may take longer than its compute. Where DeepSpeed reduces whole experts, its copies
    # wait for the device between a layer's several reductions, so less of the backward pass can hide them.
    backward_share = 1 - _FORWARD_SHARE if job.expert_parallel or job.reduces_directly else 1 / 3
    forward_excess = gathers / 2 - _FORWARD_SHARE * compute_seconds
    backward_excess = gathers / 2 + reductions - backward_share * compute_seconds
    excess = max(forward_excess, 0) + max(backward_excess, 0)

    return max(never_hidden, kernel_slowdown, excess)


def _ranks_on_node(transfer: Transfer, cluster: Cluster) -> int:
    """Return how many ranks of a transfer's group are on one node."""
    most_on_node = max(1, cluster.ranks_per_node // transfer.rank_stride)
    return min(transfer.group_size, most_on_node)


def _ring_seconds(transfer: Transfer, cluster: Cluster) -> float:
    """Return the seconds that ring collectives take when nothing runs beside them."""
    return cluster.ring_seconds(transfer.sent, transfer.group_size, _ranks_on_node(transfer, cluster))


def _overlap_cost_seconds(transfer: Transfer, cluster: Cluster) -> float:
    """Return the seconds that ring collectives add to a step even when there are enough kernels to hide them."""
    stays_on_node = _ranks_on_node(transfer, cluster) == transfer.group_size
    cost = NODE_RING_OVERLAP_COST if stays_on_node else NETWORK_RING_OVERLAP_COST
    return _ring_seconds(transfer, cluster) * cost


def _all_to_all_seconds(
    transfer: Transfer,
    cluster: Cluster,
    imbalance: float = 1.0,
) -> float:
    """Return the seconds of all-to-alls in which the busiest rank receives `imbalance` times what it sends."""
    return cluster.all_to_all_seconds(
        sent=transfer.sent * imbalance,
        group=transfer.group_size,
        on_node=_ranks_on_node(transfer, cluster),
        calls=transfer.calls,
    )
