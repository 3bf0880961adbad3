"""One rank's peak memory: ZeRO's lasting state, plus the activations and buffers at the worst moment of a step.

The formulas for ZeRO follow what the pinned DeepSpeed allocates under the engine's settings. Every result is in bytes.

"Stage 1", 2 and 3 are ZeRO's stages, whereas a `stage_plan` is about one phase of training. `job_spec` defines the
tiles and chunks of the experts' kernel, and a rank's local and updated parameters.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gptoss_train.planning.activations import (
    ActivationMemory,
    estimate_activations,
    estimate_distillation,
    estimate_forward_pass,
)
from gptoss_train.planning.job_spec import (
    BF16_BYTES,
    FP32_BYTES,
    FP64_BYTES,
    JobSpec,
    StagePlan,
    estimate_muon_cost,
)
from gptoss_train.planning.parameter_sizes import ParameterSizes, replica_bucket_size

_BF16_OPTIMIZER_BUCKET = 500_000_000  # values; DeepSpeed fixes it


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes of one rank's tensors, at the moment of a step when their sum is largest.

    Attributes:
        moment: The name of that moment.
        weights: The weights that the forward pass uses.
        teacher: A teacher's weights, which stay for the whole job.
        gradients: The gradients that last from one micro-batch to the next.
        optimizer: The fp32 master weights and the optimizer's state.
        saved_activations: What the forward pass has kept for the backward pass.
        temporaries: What the running operation needs.
        zero_buffers: ZeRO's buckets, gathered weights, and gradients that are not yet reduced.
        scratch: By how much the peak grows if what attention's kernel allocates for itself counts too.
        offloaded: What optimizer offload keeps on the host. It is not in `peak`.
        offloaded_activations: What the forward pass has kept on the host. It is not in `peak`.
        snapshot: The copy on the host from which checkpoints are written, which has no frozen weights. It is not
            in `peak`.
    """

    on_gpu: bool
    moment: str
    weights: float
    teacher: float
    gradients: float
    optimizer: float
    saved_activations: float
    temporaries: float
    zero_buffers: float
    scratch: float
    offloaded: float
    offloaded_activations: float
    snapshot: float

    @property
    def host(self) -> float:
        """The bytes that the rank keeps on its host."""
        return self.offloaded + self.offloaded_activations + self.snapshot

    @property
    def peak(self) -> float:
        """The bytes of the tensors that a step uses on the device."""
        state = self.weights + self.teacher + self.gradients + self.optimizer
        return state + self.saved_activations + self.temporaries + self.zero_buffers

    @property
    def needed_on_device(self) -> float:
        """The bytes that the device must have room for. A CPU is also the host."""
        return self.peak + self.scratch if self.on_gpu else self.peak + self.host


@dataclass(frozen=True)
class _Moment:
    """The bytes that are in use at one moment of a step, beside the weights, gradients and optimizer state."""

    saved_activations: float = 0
    temporaries: float = 0
    zero_buffers: float = 0
    scratch: float = 0  # of a kernel, which is not in the total

    @property
    def total(self) -> float:
        return sum((self.saved_activations, self.temporaries, self.zero_buffers))


@dataclass(frozen=True)
class _ZeroMemory:
    """The bytes of the gradients that last through a step, and those of ZeRO's temporary buffers at each moment."""

    lasting: float
    head: float  # while the head runs
    layer_backward: float  # apart from the gradients of the layer's experts
    layer_reduction: float  # while a layer's gradients are reduced
    embedding_backward: float
    optimizer_step: float


def estimate_memory(job: JobSpec, stage_plan: StagePlan, activations: ActivationMemory | None = None) -> MemoryEstimate:
    """Estimate one rank's memory at the worst moment of a stage's step.

    Most of the work is `estimate_activations`, whose result a caller may give.
    """
    if job.zero_stage == 1:
        gradients = _zero1_memory(job)
    elif job.zero_stage == 2:
        gradients = _zero2_memory(job, stage_plan)
    else:
        gradients = _zero3_memory(job)

    activations = activations or estimate_activations(job, stage_plan)
    moments = _list_moments(job, stage_plan, activations, gradients)
    worst_name = max(moments, key=lambda name: moments[name].total)
    worst = moments[worst_name]

    optimizer_on_device, optimizer_on_host = _optimizer_bytes(job)
    return MemoryEstimate(
        on_gpu=job.on_gpu,
        moment=worst_name,
        weights=_held_weight_bytes(job),
        teacher=_held_weight_bytes(job.teacher) if job.teacher else 0,
        gradients=gradients.lasting,
        optimizer=optimizer_on_device,
        saved_activations=worst.saved_activations,
        temporaries=worst.temporaries,
        zero_buffers=worst.zero_buffers,
        scratch=max(moment.total + moment.scratch for moment in moments.values()) - worst.total,
        offloaded=optimizer_on_host,
        offloaded_activations=activations.offloaded,
        # The replicas divide the writing among them.
        snapshot=(FP32_BYTES * job.trainable.total + job.optimizer_state_bytes) / job.ranks,
    )


def _held_weight_bytes(job: JobSpec) -> float:
    """Return the bytes of the weights that one rank keeps between passes."""
    return job.weight_bytes.total / job.replica_size if job.zero_stage == 3 else job.local_weight_bytes


def _list_moments(
    job: JobSpec,
    stage_plan: StagePlan,
    activations: ActivationMemory,
    zero: _ZeroMemory,
) -> dict[str, _Moment]:
    """Return the moments of a step at which memory may peak, by the names that `gptoss plan` prints."""
    saved = activations.saved
    experts = _expert_gradient_bytes(job, stage_plan)
    teacher = job.teacher_in(stage_plan.stage)
    distillation = estimate_distillation(job, teacher, stage_plan) if teacher else 0
    return {
        "teacher's pass": _make_teacher_moment(job, teacher, stage_plan, zero) if teacher else _Moment(),
        "loss": _Moment(
            saved_activations=saved,
            temporaries=max(activations.loss + distillation, activations.head_backward),
            zero_buffers=zero.head,
        ),
        "experts' backward": _Moment(
            saved_activations=saved,
            temporaries=activations.experts_backward,
            zero_buffers=zero.layer_backward + experts.before_matmuls,
        ),
        "experts' gradients": _Moment(
            saved_activations=saved,
            temporaries=activations.experts_weight_gradients,
            zero_buffers=zero.layer_backward + experts.during_matmuls,
        ),
        "attention's backward": _Moment(
            saved_activations=saved,
            temporaries=activations.attention_backward,
            zero_buffers=zero.layer_backward + experts.afterwards,
            scratch=activations.attention_scratch,
        ),
        # The last layer has freed its activations before the first reduction.
        "gradient reduction": _Moment(
            saved_activations=saved * (1 - 1 / job.sizes.layers),
            zero_buffers=zero.layer_reduction,
        ),
        "embedding's backward": _Moment(
            temporaries=activations.embedding_backward,
            zero_buffers=zero.embedding_backward,
        ),
        "optimizer step": _Moment(zero_buffers=zero.optimizer_step),
        # Stages 1 and 2 have freed their copies by then. Stage 3 still holds a flat tensor's gradients.
        "Muon's matmuls": _Moment(
            temporaries=estimate_muon_cost(job).buffer_bytes,
            zero_buffers=zero.optimizer_step if job.zero_stage == 3 else 0,
        ),
        "evaluation": _Moment(temporaries=activations.evaluation, zero_buffers=zero.head),
    }


def _make_teacher_moment(job: JobSpec, teacher: JobSpec, stage_plan: StagePlan, zero: _ZeroMemory) -> _Moment:
    """Return what a teacher's forward pass holds. The student has its buckets then, and no gathered weights."""
    zero_buffers = zero.head
    if job.zero_stage == 3:
        zero_buffers += _gathered_weight_bytes(teacher) - _gathered_weight_bytes(job)
    return _Moment(temporaries=estimate_forward_pass(teacher, stage_plan), zero_buffers=zero_buffers)


def _optimizer_bytes(job: JobSpec) -> tuple[float, float]:
    """Return the bytes of one rank's master weights and optimizer state: those on the device, and those on the host."""
    state_bytes = FP32_BYTES * job.updated_parameters + job.optimizer_state_bytes / job.replica_size
    if not job.offload_optimizer:
        if job.zero_stage == 3 and not job.bf16:
            # There are no master weights, since the optimizer updates the fp32 weights themselves.
            state_bytes -= FP32_BYTES * job.updated_parameters
        return state_bytes, 0

    # The host also has the fp32 gradients. Some ZeRO stages add a second fp32 buffer for their sum over micro-batches,
    # and stages 1 and 2 add the weights that are to go back to the device.
    extra_bytes_per_parameter = FP32_BYTES
    if job.zero_stage == 3 or (job.zero_stage == 2 and not job.bf16):
        extra_bytes_per_parameter += FP32_BYTES
    if job.zero_stage < 3:
        extra_bytes_per_parameter += job.dtype_bytes
    return 0, state_bytes + extra_bytes_per_parameter * job.updated_parameters


def _zero1_memory(job: JobSpec) -> _ZeroMemory:
    """Estimate ZeRO stage 1, where every rank keeps whole gradients, and they are reduced once in a step."""
    tied_gradient = _tied_gradient_bytes(job)
    embedding_gradient = job.dtype_bytes * job.trainable.embedding + tied_gradient

    if job.bf16 and not job.offload_optimizer:
        # DeepSpeed's BF16_Optimizer keeps bf16 gradients beside their fp32 sums. To reduce the parameter groups
        # that fit in one bucket, it copies them into it.
        group_sizes = [job.local_gradients]
        if job.expert_parallel:
            group_sizes = [job.trainable.dense, job.local_gradients - job.trainable.dense]
        copied_values = sum(size for size in group_sizes if size < _BF16_OPTIMIZER_BUCKET)
        return _ZeroMemory(
            lasting=FP32_BYTES * job.local_gradients + BF16_BYTES * (job.local_gradients - job.direct_gradients),
            head=0,
            layer_backward=tied_gradient,
            layer_reduction=0,
            embedding_backward=embedding_gradient,
            optimizer_step=max(FP32_BYTES * max(copied_values, _largest_trainable(job)), _replica_sum_bytes(job)),
        )

    bucket = FP32_BYTES * job.buckets.size
    # The optimizer's step makes an fp32 copy of the rank's shard of the gradients, unless they go straight to the host.
    shard_copy = 0 if job.offload_optimizer and not job.bf16 else FP32_BYTES * job.updated_parameters
    return _ZeroMemory(
        lasting=FP32_BYTES * job.local_gradients,
        head=bucket,
        layer_backward=bucket + tied_gradient,
        layer_reduction=0,
        embedding_backward=bucket + embedding_gradient,
        optimizer_step=bucket + max(shard_copy, _norm_copy_bytes(job)),
    )


def _zero2_memory(job: JobSpec, stage_plan: StagePlan) -> _ZeroMemory:
    """Estimate ZeRO stage 2, where gradients are reduced in buckets in each backward pass, and a rank keeps a shard."""
    bucket_size = job.buckets.size
    # On a GPU one bucket fills while the other is reduced.
    num_buckets = 2 if job.on_gpu else 1
    buckets = job.dtype_bytes * bucket_size * num_buckets + _tied_gradient_bytes(job)

    lasting = FP32_BYTES * job.updated_parameters
    optimizer_step = _norm_copy_bytes(job)
    if not job.bf16 and job.offload_optimizer:
        # The shard is on the host, and the device has room for one parameter's gradient on its way there.
        lasting = FP32_BYTES * _largest_trainable(job)
    elif not job.bf16:
        optimizer_step = max(optimizer_step, lasting)
        if stage_plan.split.micro_batches > 1:
            # Each micro-batch's shard has a buffer of its own before it joins the sum.
            buckets += lasting

    reduction = _zero2_reduction_bytes(job, _largest_trainable_in_layer(job))
    if job.trainable.head > bucket_size and not _tied_gradient_bytes(job):
        # A head that is too large for the bucket waits, and is reduced when the last layer's gradients come.
        reduction = max(reduction, _zero2_reduction_bytes(job, job.trainable.head))

    return _ZeroMemory(
        lasting=lasting,
        head=0,
        layer_backward=buckets,
        layer_reduction=buckets + reduction,
        embedding_backward=buckets + _zero2_reduction_bytes(job, job.trainable.embedding),
        optimizer_step=optimizer_step,
    )


def _zero2_reduction_bytes(job: JobSpec, parameter_size: float) -> float:
    """Return the bytes of one parameter's new gradient, and of the copies made by the reduction that it sets off."""
    # With most of the model frozen, the bucket never fills. The embedding comes last, and joins it only if it fits.
    bucketed_values = job.local_gradients
    if job.local_gradients > job.buckets.size:
        bucketed_values -= job.trainable.embedding
    elif job.has_packed_experts:
        # This bucket has all the gradients, and each rank's shard of them is reduced by itself.
        bucketed_values = job.updated_parameters
    # A parameter that is larger than the bucket is reduced by itself.
    reduced_values = max(parameter_size, min(job.buckets.size, bucketed_values))

    # The reduction makes a flat copy, and a copy of that in fp32.
    copy_bytes = job.dtype_bytes if job.replica_size > 1 else 0
    if job.bf16:
        copy_bytes += FP32_BYTES
    return job.dtype_bytes * parameter_size + copy_bytes * reduced_values


def _zero3_memory(job: JobSpec) -> _ZeroMemory:
    """Estimate ZeRO stage 3, where a layer's weights are gathered for each pass, and its gradients reduced after it."""
    trainable = job.trainable
    local_experts = sum(trainable.layer_experts) / job.expert_degree
    direct_values = job.direct_gradients / job.sizes.layers
    reduce_size: float = job.buckets.size
    if job.is_first_estimate and job.expert_parallel:
        reduce_size = max(reduce_size, int(local_experts))
    bucket = FP32_BYTES * reduce_size
    waiting_gradients = bucket + _tied_gradient_bytes(job)
    gathered_weights = _gathered_weight_bytes(job)

    bucketed_values = reduce_size
    if job.expert_degree > 1 and local_experts and not job.is_first_estimate:
        # Split experts and dense parameters never share a bucket, so each layer sends it off twice, full or not.
        dense_values = sum(trainable.layer_dense) + trainable.vocab_matrix
        bucketed_values = min(reduce_size, max(local_experts - direct_values, dense_values))

    def reduction_bytes(parameter_size: float, shards: int) -> float:
        """Return the bytes of the fp32 copy that is reduced: the bucket's, or that of a larger bf16 gradient."""
        values = max(bucketed_values, parameter_size) if job.bf16 else bucketed_values
        if job.offload_optimizer and job.on_gpu and not job.is_first_estimate:
            # Each parameter's shard of the sum so far comes to the device in turn, to be added to.
            values += parameter_size / shards
        return FP32_BYTES * values

    largest_in_layer = _largest_trainable_in_layer(job)
    layer_reduction = job.dtype_bytes * (sum(trainable.layer_dense) + local_experts - direct_values)
    # A packed model's bucket may hold all the gradients, and is then reduced only when the backward pass ends.
    if job.local_gradients > reduce_size or not job.has_packed_experts:
        largest_reduced = max(trainable.layer_dense) if direct_values else largest_in_layer
        layer_reduction += reduction_bytes(largest_reduced, job.expert_holders)
    embedding_with_gradient = job.dtype_bytes * (_gathered_vocab_size(job) + trainable.embedding)
    embedding_reduction = reduction_bytes(trainable.embedding, job.replica_size)

    # The optimizer's step takes the norm of each shard in float64, and then goes through one flat fp32 tensor at a
    # time. Such a tensor ends with the shard that takes it past a bucket.
    largest_shard = max(trainable.vocab_matrix / job.replica_size, largest_in_layer / job.expert_holders)
    step_copy = FP64_BYTES * largest_shard if _deepspeed_takes_norms(job) else 0
    step_copy = max(step_copy, _replica_sum_bytes(job))
    if not job.offload_optimizer:
        flat_tensor = min(job.buckets.size + largest_shard, job.updated_parameters)
        step_copy = max(step_copy, FP32_BYTES * flat_tensor)

    return _ZeroMemory(
        lasting=0 if job.offload_optimizer else FP32_BYTES * job.updated_parameters,
        head=bucket + gathered_weights,
        layer_backward=waiting_gradients + gathered_weights,
        layer_reduction=waiting_gradients + gathered_weights + layer_reduction,
        embedding_backward=waiting_gradients + embedding_with_gradient + embedding_reduction,
        optimizer_step=bucket + step_copy,
    )


def _gathered_weight_bytes(job: JobSpec) -> float:
    """Return the most bytes of weights that ZeRO stage 3 has gathered at once."""
    # A group of one rank gathers nothing.
    if job.replica_size == 1:
        return 0

    def gathered_in_layer(sizes: ParameterSizes) -> float:
        experts = sum(sizes.layer_experts) / job.expert_degree if job.expert_holders > 1 else 0
        return sum(sizes.layer_dense) + experts

    elements = job.elements
    layer_elements = gathered_in_layer(elements)
    layer_bytes = gathered_in_layer(job.weight_bytes)
    outside_layers = job.weight_bytes.outside_layers + job.dtype_bytes * job.buckets.size
    whole_model = outside_layers + elements.layers * layer_bytes

    # Each module fetches a further layer ahead, until the limit on elements is passed.
    limit: float = job.buckets.max_live_parameters
    of_vocabulary = 0
    if elements.vocab_matrix > layer_elements:
        limit += max(*elements.layer_dense, max(elements.layer_experts) / job.expert_degree)
        of_vocabulary = elements.vocab_matrix
    # An element of a packed matrix is a single byte.
    of_layers = limit - of_vocabulary
    return min(whole_model, job.dtype_bytes * of_vocabulary + of_layers * layer_bytes / layer_elements)


def _gathered_vocab_size(job: JobSpec) -> int:
    """Return the number of values that ZeRO stage 3 gathers for the embedding or the head."""
    return job.sizes.vocab_matrix if job.replica_size > 1 else 0


def _largest_trainable_in_layer(job: JobSpec) -> float:
    """Return the number of values in a layer's largest trainable parameter, as one rank holds it."""
    largest_of_experts = max(job.trainable.layer_experts) / job.expert_degree
    return max(*job.trainable.layer_dense, largest_of_experts)


def _largest_trainable(job: JobSpec) -> float:
    """Return the number of values in the model's largest trainable parameter, as one rank holds it."""
    return max(_largest_trainable_in_layer(job), job.trainable.vocab_matrix)


class _ExpertGradientBytes(NamedTuple):
    """The bytes of the gradients of one layer's experts, and of all its other sums, in the layer's backward pass."""

    before_matmuls: float  # while the running chunk of experts has yet to compute its own
    during_matmuls: float
    afterwards: float  # while attention is differentiated


def _expert_gradient_bytes(job: JobSpec, stage_plan: StagePlan) -> _ExpertGradientBytes:
    """Follow the gradients of one layer's experts (see `kernels.experts.gradient_sum`)."""
    values = sum(job.trainable.layer_experts) / job.expert_degree
    if job.has_main_grads:
        values -= job.direct_gradients / job.sizes.layers
    rounded = job.dtype_bytes * values
    chunks = job.chunks_per_tile
    layers_in_pieces = stage_plan.layers_in_pieces(job)
    sums_tiles = stage_plan.num_tiles(job) > 1 and layers_in_pieces < job.sizes.layers

    if job.is_first_estimate:
        # The running chunk's gradients lay beside the sum so far.
        held = rounded + rounded / chunks if chunks > 1 or sums_tiles else rounded
        return _ExpertGradientBytes(held - rounded / chunks, held, held)

    held = FP32_BYTES * values if sums_tiles else rounded
    piecewise_sums = FP32_BYTES * (sum(job.trainable.layer_dense) + values) if layers_in_pieces else 0
    return _ExpertGradientBytes(
        before_matmuls=piecewise_sums + (held if sums_tiles or chunks > 1 else 0),
        during_matmuls=piecewise_sums + held,
        afterwards=max(piecewise_sums, rounded + _direct_reduction_bytes(job)),
    )


def _direct_reduction_bytes(job: JobSpec) -> float:
    """Return the bytes of the buffers in which the larger stack of a layer's expert matrices is reduced."""
    if not job.reduces_directly:
        return 0
    values = max(job.expert_matrices.layer_experts) / job.expert_degree
    # It is either received in bf16, or copied to fp32.
    copy_bytes = BF16_BYTES if job.sends_bf16_gradients else FP32_BYTES * job.bf16
    return copy_bytes * values + FP32_BYTES * values / job.expert_holders


def _tied_gradient_bytes(job: JobSpec) -> float:
    """Return the bytes of a tied head's gradient, which waits through the backward pass for the embedding's."""
    if not job.model.tie_word_embeddings:
        return 0
    return job.dtype_bytes * job.trainable.vocab_matrix


def _norm_copy_bytes(job: JobSpec) -> float:
    """Return the bytes of the largest float64 copy that is made of a gradient's shard, to take its norm."""
    largest_shard = min(_largest_trainable(job), job.updated_parameters) if _deepspeed_takes_norms(job) else 0
    return max(FP64_BYTES * largest_shard, _replica_sum_bytes(job))


def _deepspeed_takes_norms(job: JobSpec) -> bool:
    """Return whether DeepSpeed takes each gradient's norm. With replicas it does so only on the way to the host."""
    return job.replicas == 1 or job.offload_optimizer


def _replica_sum_bytes(job: JobSpec) -> float:
    """Return the bytes of the copies that a rank makes of a bucket of gradients, as the replicas sum it."""
    if job.replicas == 1:
        return 0
    bucket_size = min(replica_bucket_size(job.sizes.total), job.updated_parameters)
    # A bucket comes from the host while the one before it is still on the device.
    staged = 2 * FP32_BYTES * bucket_size if job.offload_optimizer and job.on_gpu else 0
    return staged + FP64_BYTES * bucket_size / job.replicas
