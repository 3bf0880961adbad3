"""The memory that activations and the model's temporaries take on one rank, for one micro-batch.

Each term follows a tensor in model/ or kernels/, and every result is in bytes. A *routed token* is the copy of a token
that goes to one of its experts, so a token has `num_experts_per_tok` of them. A *recomputed* layer uses activation
checkpointing, and an *ordinary* one does not. A *full* layer has no sliding window. *Fused* means under torch.compile.
Sequence parallelism is what torchtitan calls context parallelism. `job_spec` defines stages, tiles and chunks.
"""

from dataclasses import dataclass

from gptoss_train.planning.job_spec import FP32_BYTES, JobSpec, StagePlan

_ROUTING_BYTES = 28  # for each routed token: the router's choice and weight, and the indices that sort them
_SHARED_EXPERT_SAVED_VECTORS = 7  # of the intermediate size, which its unfused SwiGLU saves for each token
_UNFUSED_SWIGLU_BYTES = 44  # of the temporaries in its backward pass, for each value of its output


@dataclass(frozen=True)
class ActivationMemory:
    """The bytes of the saved activations, and those that each operation needs at its worst.

    Attributes:
        saved: What is kept for the backward pass when the forward pass ends.
        loss: What the chunked cross-entropy needs on top of `saved`.
        head_backward: What the head's backward pass needs on top of `saved`.
        experts_backward: What the experts' backward pass needs on top of `saved`.
        experts_weight_gradients: What that pass needs later on, while it computes the gradients of the matrices.
        attention_backward: What attention's backward pass needs on top of `saved`.
        embedding_backward: What the embedding's backward pass needs. Nothing is saved by then.
        evaluation: What scoring a micro-batch needs. It saves nothing.
    """

    saved: float
    loss: float
    head_backward: float
    experts_backward: float
    experts_weight_gradients: float
    attention_backward: float
    embedding_backward: float
    evaluation: float

    @property
    def peak(self) -> float:
        """The most bytes that are in use at once in a forward and a backward pass."""
        return self.saved + max(self.loss, self.head_backward, self.experts_backward, self.attention_backward)


@dataclass(frozen=True)
class _LayerTemporaries:
    """The bytes that one layer's backward pass needs on top of the saved activations, in each of its phases."""

    experts: float
    experts_weight_gradients: float
    attention: float


def estimate_activations(job: JobSpec, stage_plan: StagePlan) -> ActivationMemory:
    """Estimate the bytes of one micro-batch's activations and temporaries on one rank."""
    residual = _residual_bytes(job, stage_plan)
    if job.backpropagates:
        saved = _saved_bytes(job, stage_plan)
        layers = _list_layer_temporaries(job, stage_plan)
    else:
        # Nothing is saved, and a layer's forward pass is what needs the most.
        saved = 0
        forward = _saved_until_router(job, stage_plan, full_attention=True)
        forward += _saved_by_experts(job, stage_plan)
        layers = [_LayerTemporaries(experts=forward, experts_weight_gradients=forward, attention=0)]

    num_logits = min(stage_plan.micro_batch_tokens, job.loss_chunk_tokens) * job.model.vocab_size
    # These are bytes for each logit or weight. The head's gradient is summed over the loss's chunks in fp32.
    training_logit_bytes = 2 * job.dtype_bytes  # the logit and its gradient
    head_gradient_bytes = FP32_BYTES + job.dtype_bytes
    if job.bf16 and not job.fused:
        # Unfused, each of those has an fp32 copy.
        training_logit_bytes += 2 * FP32_BYTES
        head_gradient_bytes += FP32_BYTES
    evaluation_logit_bytes = 2 * FP32_BYTES
    if job.bf16:
        evaluation_logit_bytes += job.dtype_bytes

    embedding_backward = residual
    if job.bf16 and not job.on_gpu:
        embedding_backward += job.trainable.embedding * FP32_BYTES

    # The loss and the experts each have two more tensors of the residual stream's shape in use while they run.
    in_use = 2 * residual
    head_gradient_sum = FP32_BYTES * job.trainable.head
    return ActivationMemory(
        saved=saved,
        loss=in_use + head_gradient_sum + num_logits * training_logit_bytes,
        head_backward=in_use + job.trainable.head * head_gradient_bytes,
        experts_backward=max(layer.experts for layer in layers) + in_use,
        experts_weight_gradients=max(layer.experts_weight_gradients for layer in layers) + in_use,
        attention_backward=max(layer.attention for layer in layers),
        embedding_backward=embedding_backward,
        evaluation=residual + num_logits * evaluation_logit_bytes,
    )


def _residual_bytes(job: JobSpec, stage_plan: StagePlan) -> int:
    """Return the bytes of one copy of the residual stream, [tokens, hidden_size]."""
    return stage_plan.micro_batch_tokens * job.model.hidden_size * job.dtype_bytes


def _saved_bytes(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes that the whole model has saved for the backward pass when its forward pass ends."""
    model = job.model
    tokens = stage_plan.micro_batch_tokens
    residual = _residual_bytes(job, stage_plan)

    # A recomputed layer saves its input. A full one also saves attention's output, so the quadratic part runs once.
    recomputed = stage_plan.recomputed_layers(job)
    recomputed_full = model.windows[:recomputed].count(None)
    by_recomputed_layers = recomputed * residual
    by_recomputed_layers += recomputed_full * _attention_output_bytes(job, stage_plan)

    # Every layer keeps its routing, also a recomputed one. RoPE's cosines and sines are shared by all layers.
    routed_tokens = tokens * model.num_experts_per_tok
    routing = job.sizes.layers * routed_tokens * _ROUTING_BYTES
    rope_angles = tokens * model.head_dim * FP32_BYTES
    if model.unrotated_fraction:
        rope_angles *= 2
    by_ordinary_layers = _saved_by_ordinary_layers(job, stage_plan)
    # The last copy of the residual stream is the final norm's input.
    return by_recomputed_layers + by_ordinary_layers + routing + rope_angles + residual


def _saved_by_ordinary_layers(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes that are saved by all the layers that are not recomputed."""
    experts = _saved_by_experts(job, stage_plan)
    full_layer = _saved_until_router(job, stage_plan, full_attention=True) + experts
    sliding_layer = _saved_until_router(job, stage_plan, full_attention=False) + experts
    # The recomputed layers are the first ones.
    recomputed = stage_plan.recomputed_layers(job)
    windows = job.model.windows[recomputed:]
    return sum(full_layer if window is None else sliding_layer for window in windows)


def _saved_until_router(
    job: JobSpec,
    stage_plan: StagePlan,
    full_attention: bool,
) -> float:
    """Return the bytes that one layer saves in its norms, its attention, its router and its shared experts."""
    model = job.model
    tokens = stage_plan.micro_batch_tokens
    query_size, key_size = _query_and_key_sizes(job, stage_plan, full_attention)

    # These count values for each token.
    values = 4 * model.hidden_size  # the input and the output of both norms
    values += 2 * query_size  # q, and attention's output
    values += 2 * key_size  # k and v
    fp32_values = model.num_attention_heads  # attention's log-sum-exps
    fp32_values += 2 * model.num_local_experts  # the router's logits and probabilities
    if full_attention and stage_plan.stage.sequence_parallel > 1:
        # The output is saved both before and after its all-to-all.
        values += query_size
    if model.qk_norm:
        # Each head is saved as it was before its norm, with the norm's scale.
        normed_heads = model.num_attention_heads + model.num_key_value_heads
        values += normed_heads * model.head_dim
        fp32_values += normed_heads
    values += _SHARED_EXPERT_SAVED_VECTORS * model.intermediate_size * model.num_shared_experts

    bytes_per_token = values * job.dtype_bytes + fp32_values * FP32_BYTES
    return tokens * bytes_per_token + _attention_matrix_bytes(job, stage_plan)


def _saved_by_experts(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes that one layer's routed experts save on the busiest rank."""
    model = job.model
    # A routed token saves its gate and up projections, and also itself if it came from another rank.
    values = 2 * model.intermediate_size
    if job.expert_parallel:
        values += model.hidden_size
    bytes_per_token = model.num_experts_per_tok * job.expert_load * values * job.dtype_bytes
    return stage_plan.micro_batch_tokens * bytes_per_token


def _query_and_key_sizes(
    job: JobSpec,
    stage_plan: StagePlan,
    full_attention: bool,
) -> tuple[int, int]:
    """Return the number of values that one token has in q, and the number that it has in k."""
    model = job.model
    kv_heads = model.num_key_value_heads
    if full_attention:
        # Ulysses sequence parallelism copies key-value heads where there are too few to give each rank one.
        kv_heads = max(kv_heads, stage_plan.stage.sequence_parallel)
    query_size = model.num_attention_heads * model.head_dim
    key_size = kv_heads * model.head_dim
    return query_size, key_size


def _attention_output_bytes(job: JobSpec, stage_plan: StagePlan) -> int:
    """Return the bytes of the output and the log-sum-exp that a recomputed full layer saves from a flash kernel."""
    if not job.flash_attention:
        return 0
    bytes_per_head = job.model.head_dim * job.dtype_bytes + FP32_BYTES
    return stage_plan.micro_batch_tokens * job.model.num_attention_heads * bytes_per_head


def _attention_matrix_bytes(job: JobSpec, stage_plan: StagePlan) -> int:
    """Return the bytes of one layer's fp32 attention probabilities, which only the reference back end builds."""
    if job.flash_attention:
        return 0
    query_key_pairs = stage_plan.micro_batch_tokens * stage_plan.stage.seq_len
    return query_key_pairs * job.model.num_attention_heads * FP32_BYTES


def _list_layer_temporaries(job: JobSpec, stage_plan: StagePlan) -> list[_LayerTemporaries]:
    """Estimate the temporaries of an ordinary layer and of a recomputed one, where the stage has such a layer."""
    recomputed = stage_plan.recomputed_layers(job)
    attention = _attention_backward_bytes(job, stage_plan)
    layers = []

    if recomputed < job.sizes.layers:
        experts, weight_gradients = _experts_backward_bytes(job, stage_plan, is_recomputed=False)
        ordinary_layer = _LayerTemporaries(
            experts=experts,
            experts_weight_gradients=weight_gradients,
            # By the time of attention's backward pass, the layer's experts have freed what they saved.
            attention=attention - _saved_by_experts(job, stage_plan),
        )
        layers.append(ordinary_layer)

    if recomputed:
        # The layer runs again up to its router, beside the input and the attention output that it had saved. The
        # ordinary layers are the last ones, so their activations are free again before any layer is recomputed.
        has_full_layer = None in job.model.windows
        growth = _saved_until_router(job, stage_plan, has_full_layer)
        growth -= _residual_bytes(job, stage_plan)
        growth -= _saved_by_ordinary_layers(job, stage_plan)
        if has_full_layer:
            growth -= _attention_output_bytes(job, stage_plan)
        experts, weight_gradients = _experts_backward_bytes(job, stage_plan, is_recomputed=True)
        recomputed_layer = _LayerTemporaries(
            experts=growth + experts,
            experts_weight_gradients=growth + weight_gradients,
            attention=growth + attention,
        )
        layers.append(recomputed_layer)

    return layers


def _attention_backward_bytes(job: JobSpec, stage_plan: StagePlan) -> float:
    """Return the bytes of the temporaries in the backward pass of a full layer's attention, or of the norm before."""
    hidden_size = job.model.hidden_size
    query_size, key_size = _query_and_key_sizes(job, stage_plan, full_attention=True)

    # The kernel has the output's gradient, dq, dk and dv, and the fp32 sums behind dq or behind the sinks' gradient.
    gradient_values = 2 * query_size + 2 * key_size
    kernel_bytes = gradient_values * job.dtype_bytes + query_size * FP32_BYTES
    # The norm has three gradients of the hidden size, and unfused also two fp32 copies.
    norm_bytes = 3 * hidden_size * job.dtype_bytes
    if not job.fused:
        norm_bytes += 2 * hidden_size * FP32_BYTES

    bytes_per_token = max(kernel_bytes, norm_bytes) + hidden_size * job.dtype_bytes
    return stage_plan.micro_batch_tokens * bytes_per_token + 2 * _attention_matrix_bytes(job, stage_plan)


def _experts_backward_bytes(
    job: JobSpec,
    stage_plan: StagePlan,
    is_recomputed: bool,
) -> tuple[float, float]:
    """Return the bytes of the temporaries in the routed experts' backward pass, which takes one tile at a time.

    A recomputed layer has not saved the tokens' gate and up projections, and computes them again for each tile.

    Returns:
        The bytes at the worst moment, and the bytes later on, while the gradients of the matrices are computed.
    """
    model = job.model
    # Until `bytes_for_tile` multiplies them, these figures are bytes for each routed token.
    hidden_bytes = model.hidden_size * job.dtype_bytes
    inner_bytes = model.intermediate_size * job.dtype_bytes
    recomputed_projections = 2 * inner_bytes if is_recomputed else 0

    worst: float
    weight_gradients: float
    if job.grouped_experts or job.fused:
        # These are the gradients of SwiGLU's output and input, and that output again.
        swiglu = 4 * inner_bytes
        if not job.fused:
            swiglu += _UNFUSED_SWIGLU_BYTES * model.intermediate_size
        weight_gradients = 3 * inner_bytes + hidden_bytes
        worst = max(swiglu, weight_gradients) + recomputed_projections
    else:
        # The loop has the temporaries of only one of a chunk's experts at a time.
        one_expert = 6 * inner_bytes * job.chunks_per_tile / job.experts_per_rank
        worst = hidden_bytes + one_expert + recomputed_projections
        weight_gradients = worst

    # In the end the gradients of a token's copies are summed. Unfused, that takes two fp32 vectors for each token.
    summing: float = hidden_bytes
    if not job.fused:
        summing *= 1 + 2 * FP32_BYTES / job.dtype_bytes / model.num_experts_per_tok

    in_transit = _in_transit_bytes(job, stage_plan, is_recomputed)
    routed_tokens = stage_plan.tile_tokens(job) * model.num_experts_per_tok
    quantized_weights = 0.0
    if stage_plan.quantizes_experts(job):
        quantized_weights = sum(job.sizes.layer_experts) / job.expert_degree * job.dtype_bytes

    def bytes_for_tile(in_experts: float) -> float:
        """Return a tile's total, if each routed token takes `in_experts` bytes while its expert works on it."""
        computing = in_transit + job.expert_load * in_experts / job.chunks_per_tile
        return quantized_weights + routed_tokens * max(computing, summing)

    return bytes_for_tile(worst), bytes_for_tile(weight_gradients)


def _in_transit_bytes(job: JobSpec, stage_plan: StagePlan, is_recomputed: bool) -> float:
    """Return the bytes of the dispatch buffers in the experts' backward pass, for each routed token of a tile."""
    hidden_bytes = job.model.hidden_size * job.dtype_bytes
    if not job.expert_parallel:
        # The token and its gradient are each gathered once.
        return 2 * hidden_bytes

    # The gradient has one buffer on the rank that sends it, and one on the rank that receives it. A recomputed layer
    # sends the token again too, with two more.
    vectors = 2 if is_recomputed else 1
    in_transit = hidden_bytes * vectors * (1 + job.expert_load)
    if not job.overlaps_dispatch:
        return in_transit

    # The next tile is already on its way, and the results of the previous one are still on their way back.
    num_tiles = stage_plan.num_tiles(job)
    next_tile = in_transit if num_tiles > 1 else 0
    previous_tile = hidden_bytes * (1 + job.expert_load) if num_tiles > 2 else 0
    return in_transit + (next_tile + previous_tile)
