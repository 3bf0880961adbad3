"""The memory that activations and the model's temporaries take on one rank, for one micro-batch.

Every result is in bytes. A *recomputed* layer uses activation checkpointing, and an *ordinary* one does not. A *full*
layer has no sliding window. *Fused* means under torch.compile. `layer_memory` counts the tensors of a single layer.
"""

from dataclasses import dataclass

from gptoss_train.kernels.loss import SOFTMAX_PARTS
from gptoss_train.planning.job_spec import FP32_BYTES, JobSpec, StagePlan
from gptoss_train.planning.layer_memory import LayerBackward, LayerMemory


@dataclass(frozen=True)
class ActivationMemory:
    """The bytes of the saved activations, and those that each operation needs at its worst.

    Attributes:
        saved: What is kept on the device for the backward pass when the forward pass ends.
        offloaded: What is kept on the host then.
        loss: What the chunked cross-entropy needs on top of `saved`.
        head_backward: What the head's backward pass needs on top of `saved`.
        experts_backward: What the experts' backward pass needs on top of `saved`.
        experts_weight_gradients: What that pass needs later on, while it computes the gradients of the matrices.
        attention_backward: What attention's backward pass needs on top of `saved`.
        attention_scratch: What it needs beyond that, if the tensors that its kernel allocates for itself count too.
        embedding_backward: What the embedding's backward pass needs. Nothing is saved by then.
        evaluation: What scoring a micro-batch needs. It saves nothing.
    """

    saved: float
    offloaded: float
    loss: float
    head_backward: float
    experts_backward: float
    experts_weight_gradients: float
    attention_backward: float
    attention_scratch: float
    embedding_backward: float
    evaluation: float

    @property
    def peak(self) -> float:
        """The most bytes that are in use at once in a forward and a backward pass."""
        return self.saved + max(self.loss, self.head_backward, self.experts_backward, self.attention_backward)


@dataclass(frozen=True)
class _Layers:
    """What all the layers keep for the backward pass, and the backward passes in which they may hold the most."""

    saved: float
    offloaded: float
    # Each has the bytes that the layers before it have saved on the device.
    backward_passes: list[tuple[float, LayerBackward]]


def estimate_activations(job: JobSpec, stage_plan: StagePlan) -> ActivationMemory:
    """Estimate the bytes of one micro-batch's activations and temporaries on one rank."""
    tokens = stage_plan.micro_batch_tokens
    residual = tokens * job.model.hidden_size * job.dtype_bytes
    # RoPE's cosines and sines are shared by all layers.
    rope_angles = tokens * job.model.head_dim * FP32_BYTES
    if job.model.unrotated_fraction:
        rope_angles *= 2

    if job.backpropagates:
        layers = _walk_layers(job, stage_plan)
        # The last copy of the residual stream is the final norm's input.
        saved = layers.saved + rope_angles + residual
    else:
        # Nothing is saved, and a layer's forward pass is what needs the most.
        forward = estimate_forward_pass(job, stage_plan)
        layers = _Layers(saved=0, offloaded=0, backward_passes=[(0, LayerBackward(forward, forward, 0, 0, 0))])
        saved = 0

    experts = []
    weight_gradients = []
    attention = []
    attention_with_scratch = []
    for earlier_layers, layer in layers.backward_passes:
        # The later layers have freed what they saved.
        change = earlier_layers + rope_angles - saved
        experts.append(change + layer.experts)
        weight_gradients.append(change + layer.experts_weight_gradients)
        attention.append(change + max(layer.attention, layer.projection))
        attention_with_scratch.append(change + max(layer.attention + layer.scratch, layer.projection))

    num_logits = min(tokens, job.loss_chunk_tokens) * job.model.vocab_size
    # These are bytes for each logit or weight. The head's gradient is summed over the loss's chunks in fp32.
    training_logit_bytes = 2 * job.dtype_bytes  # the logit and its gradient
    head_gradient_bytes = FP32_BYTES + job.dtype_bytes
    if job.bf16 and not job.fused:
        # Unfused, each of those has an fp32 copy.
        training_logit_bytes += 2 * FP32_BYTES
        head_gradient_bytes += FP32_BYTES
    softmax_bytes = 2 * FP32_BYTES if job.bf16 else FP32_BYTES
    evaluation_logit_bytes = job.dtype_bytes + softmax_bytes / SOFTMAX_PARTS

    embedding_backward = residual
    if job.bf16 and not job.on_gpu:
        embedding_backward += job.trainable.embedding * FP32_BYTES

    # The loss has two more tensors of the residual stream's shape in use while it runs.
    in_use = 2 * residual
    head_gradient_sum = FP32_BYTES * job.trainable.head
    return ActivationMemory(
        saved=saved,
        offloaded=layers.offloaded,
        loss=in_use + head_gradient_sum + num_logits * training_logit_bytes,
        head_backward=in_use + job.trainable.head * head_gradient_bytes,
        experts_backward=max(experts),
        experts_weight_gradients=max(weight_gradients),
        attention_backward=max(attention),
        attention_scratch=max(attention_with_scratch) - max(attention),
        embedding_backward=embedding_backward,
        evaluation=residual + num_logits * evaluation_logit_bytes,
    )


def estimate_forward_pass(job: JobSpec, stage_plan: StagePlan) -> float:
    """Estimate the bytes that a layer needs in a pass without gradients."""
    residual = stage_plan.micro_batch_tokens * job.model.hidden_size * job.dtype_bytes
    return LayerMemory(job, stage_plan, is_full=True).saved + 2 * residual


def estimate_distillation(job: JobSpec, teacher: JobSpec, stage_plan: StagePlan) -> float:
    """Estimate the bytes that the loss needs for a teacher, beyond those of the cross-entropy."""
    tokens = stage_plan.micro_batch_tokens
    targets = tokens * teacher.model.hidden_size * job.dtype_bytes
    if job.zero_stage == 3 and job.replica_size > 1:
        targets += teacher.weight_bytes.head
    logit_bytes = job.dtype_bytes
    if not job.fused:
        # The teacher's probabilities and their logarithms are in fp32. In bf16 the cross-entropy has one such copy too.
        logit_bytes += FP32_BYTES if job.bf16 else 2 * FP32_BYTES
    return targets + min(tokens, job.loss_chunk_tokens) * job.model.vocab_size * logit_bytes


def _walk_layers(job: JobSpec, stage_plan: StagePlan) -> _Layers:
    """Add up what the layers keep, from the first to the last. The recomputed layers are the first ones."""
    kinds = {is_full: LayerMemory(job, stage_plan, is_full) for is_full in (False, True)}
    recomputed = stage_plan.recomputed_layers(job)
    saved = 0.0
    offloaded = 0.0
    prefetched = 0.0
    # Of the layers whose backward passes are alike, the last has the most saved before it.
    saved_before: dict[tuple[bool, bool, float], float] = {}
    for index, window in enumerate(job.model.windows):
        layer = kinds[window is None]
        is_recomputed = index < recomputed
        saved_before[layer.is_full, is_recomputed, prefetched if is_recomputed else 0] = saved
        if not is_recomputed:
            saved += layer.saved
        elif job.offload_activations:
            offloaded += layer.offloaded
            prefetched = layer.offloaded
        else:
            saved += layer.kept

    backward_passes = [
        (before, kinds[is_full].backward(is_recomputed, prefetched))
        for (is_full, is_recomputed, prefetched), before in saved_before.items()
    ]
    return _Layers(saved, offloaded, backward_passes)
