"""The bytes of one layer's tensors on one rank: what it saves, and what each part of its backward pass holds.

Each term follows a tensor in model/ or kernels/. A *routed token* is the copy of a token that goes to one of its
experts, so a token has `num_experts_per_tok` of them. A *recomputed* layer uses activation checkpointing, and an
*ordinary* one does not. A *full* layer has no sliding window. *Fused* means under torch.compile. Sequence parallelism
is what torchtitan calls context parallelism. `job_spec` defines stages, tiles, chunks and pieces.
"""

from dataclasses import dataclass
from functools import cached_property

from gptoss_train.config.model import Role
from gptoss_train.kernels.packed import DECODED_AT_ONCE
from gptoss_train.planning.job_spec import FP32_BYTES, JobSpec, StagePlan

_ROUTING_BYTES = 28  # for each routed token: the router's choice and weight, and the indices that sort them
_PLAN_BYTES = 24  # the part of that which is offloaded: the choice and the indices
_SHARED_EXPERT_SAVED_VECTORS = 7  # of the intermediate size, which its unfused SwiGLU saves for each token
_UNFUSED_SWIGLU_BYTES = 44  # of the temporaries in its backward pass, for each value of its output
_UNFUSED_DECODE_BYTES = 5  # of the int8 temporaries, for each value that is being decoded


@dataclass(frozen=True)
class LayerBackward:
    """The bytes that a layer holds in each part of its backward pass.

    They include all that the layer itself had saved, and the gradient of the residual stream.

    Attributes:
        experts: At the worst moment of the experts' backward pass.
        experts_weight_gradients: Later in that pass, while the gradients of the matrices are computed.
        attention: While attention's kernel runs.
        scratch: What that kernel allocates for itself, beside `attention`.
        projection: While the projection of q, k and v, and the norm before it, are differentiated.
    """

    experts: float
    experts_weight_gradients: float
    attention: float
    scratch: float
    projection: float


@dataclass(frozen=True)
class LayerMemory:
    """The tensors of one kind of layer, for one micro-batch of a stage."""

    job: JobSpec
    stage_plan: StagePlan
    is_full: bool

    @cached_property
    def kept(self) -> float:
        """What a recomputed layer keeps on the device, unless it is offloaded."""
        return self._residual + self._kept_attention + self._routed_tokens * _ROUTING_BYTES

    @cached_property
    def offloaded(self) -> float:
        """What an offloaded layer keeps on the host."""
        return self._residual + self._kept_attention + self._routed_tokens * _PLAN_BYTES

    @cached_property
    def saved(self) -> float:
        """What an ordinary layer saves."""
        return self._saved_until_experts + self._saved_by_experts

    def backward(self, is_recomputed: bool, prefetched: float = 0) -> LayerBackward:
        """Estimate the backward pass. `prefetched` is what comes back from the host meanwhile, for the layer before."""
        if is_recomputed and self.job.head_groups:
            return self._backward_in_pieces(prefetched)

        # A recomputed layer runs again up to its router, and then holds what an ordinary one has saved until there.
        before_experts = self._saved_until_experts if is_recomputed else self.saved
        # The experts have the output's gradient and the input's, and join the input's from its tiles in a further one.
        before_experts += 3 * self._residual + prefetched
        experts, weight_gradients = self._experts_temporaries(is_recomputed)
        if self.job.offload_activations:
            # The temporaries are free by then. That is too little to count beside the activations of other layers.
            experts = max(experts - self._residual, 0)
            weight_gradients = max(weight_gradients - self._residual, 0)

        # By now the second norm's input and output are free, and the residual stream has its gradient.
        beside = prefetched + self._hooked_gradient
        before_attention = self._saved_until_experts - self._residual + beside
        attention = before_attention + self._output + self._qkv + self._sink_product
        # Unfused, the norm's backward pass has two fp32 copies beside its three gradients.
        norm = 3 * self._residual + 2 * self._unfused_copy(self._residual)
        return LayerBackward(
            experts=before_experts + experts,
            experts_weight_gradients=before_experts + weight_gradients,
            attention=attention + 2 * self._attention_matrix,
            scratch=self._kernel_scratch,
            projection=beside + 2 * self._residual + max(norm, self._rotation_backward),
        )

    def _backward_in_pieces(self, prefetched: float) -> LayerBackward:
        """Estimate the backward pass of a layer that runs in pieces. `model.piecewise` describes its three parts."""
        groups = self.stage_plan.head_groups(self.job)
        tile_share = self.stage_plan.tile_tokens(self.job) / self._tokens
        # These last through the pass: the layer's input, and the gradient that is updated in place.
        lasting = 2 * self._residual + self._hooked_gradient
        # Attention's output and log-sum-exp, and the output's gradient, are freed group by group.
        attended = 2 * self._output + self._log_sum_exp

        experts, weight_gradients = self._experts_temporaries(is_recomputed=True)
        # Of attention, a tile has only its rows of the output. Its input is a view, but it has an output.
        not_in_tile = self._qkv + self._log_sum_exp + self._attention_matrix
        tile = tile_share * (self._saved_until_experts - not_in_tile)
        before_experts = lasting + attended + self._routed_tokens * _PLAN_BYTES + tile
        if tile_share == 1:
            # The gradient of attention's output comes only after the first tile's experts.
            before_experts -= self._output
        if self._is_exchanged:
            # The kernel's output is kept beside the one that has travelled, and a tile has only the latter.
            before_experts += (1 - tile_share) * self._output

        # q, k and v are projected tile by tile, and then replaced by their gradients group by group.
        projecting = tile_share * (self._residual + 2 * self._qkv)
        differentiating = (self._qkv + self._sink_product + 3 * self._attention_matrix) / groups
        if self._is_exchanged:
            differentiating += (self._qkv + self._output) / groups
        tile_gradients = tile_share * (2 * self._residual + self._qkv + self._rotation_backward)
        return LayerBackward(
            experts=before_experts + experts,
            experts_weight_gradients=before_experts + weight_gradients,
            attention=lasting + attended + self._qkv + max(projecting, differentiating),
            scratch=self._kernel_scratch / groups,
            projection=lasting + self._qkv + prefetched + tile_gradients,
        )

    # Single tensors

    @property
    def _tokens(self) -> int:
        return self.stage_plan.micro_batch_tokens

    @property
    def _routed_tokens(self) -> int:
        return self._tokens * self.job.model.num_experts_per_tok

    @property
    def _is_exchanged(self) -> bool:
        """Whether attention's tensors go through the all-to-alls of Ulysses sequence parallelism."""
        return self.is_full and self.stage_plan.stage.sequence_parallel > 1

    @property
    def _residual(self) -> int:
        """One copy of the residual stream, [tokens, hidden_size]."""
        return self._tokens * self.job.model.hidden_size * self.job.dtype_bytes

    @property
    def _hooked_gradient(self) -> int:
        """The gradient of the layer's output, which ZeRO-3's backward hook holds until the layer's pass is over."""
        return self._residual if self.job.zero_stage == 3 else 0

    @property
    def _output(self) -> int:
        """Attention's output, which is as large as q."""
        return self._tokens * self.job.model.num_attention_heads * self.job.model.head_dim * self.job.dtype_bytes

    @property
    def _qkv(self) -> int:
        """q, k and v together."""
        kv_heads = self.job.model.num_key_value_heads
        if self.is_full:
            # Ulysses sequence parallelism copies key-value heads where there are too few to give each rank one.
            kv_heads = max(kv_heads, self.stage_plan.stage.sequence_parallel)
        return self._output + 2 * self._tokens * kv_heads * self.job.model.head_dim * self.job.dtype_bytes

    @property
    def _log_sum_exp(self) -> int:
        return self._tokens * self.job.model.num_attention_heads * FP32_BYTES

    @property
    def _attention_matrix(self) -> int:
        """The fp32 attention probabilities, which only the reference back end builds."""
        return 0 if self.job.flash_attention else self._log_sum_exp * self.stage_plan.stage.seq_len

    def _unfused_copy(self, tensor_bytes: float) -> float:
        """Return the bytes of a tensor's fp32 copy, which a fused function does not make."""
        return 0 if self.job.fused else tensor_bytes * FP32_BYTES / self.job.dtype_bytes

    # What is saved

    @property
    def _kept_attention(self) -> int:
        """The kernel's result, which a recomputed full layer keeps so that the quadratic part runs once."""
        return self._output + self._log_sum_exp if self.is_full and self.job.flash_attention else 0

    @cached_property
    def _saved_until_experts(self) -> float:
        """What the norms, attention, the router and the shared experts save."""
        job = self.job
        model = job.model
        total = 4 * self._residual  # the input and the output of both norms
        total += self._qkv + self._output + self._log_sum_exp + self._attention_matrix
        total += self._routed_tokens * _ROUTING_BYTES
        if self._is_exchanged:
            # The output is saved both before and after its all-to-all.
            total += self._output

        # These count values for each token. q, k, v and the output each save the narrow middle of their adapter.
        values = 4 * job.adapter_rank(Role.ATTENTION)
        fp32_values = 2 * model.num_local_experts  # the router's logits and probabilities
        if model.qk_norm:
            # Each head is saved as it was before its norm, with the norm's scale.
            normed_heads = model.num_attention_heads + model.num_key_value_heads
            values += normed_heads * model.head_dim
            fp32_values += normed_heads
        values += _SHARED_EXPERT_SAVED_VECTORS * model.intermediate_size * model.num_shared_experts
        return total + self._tokens * (values * job.dtype_bytes + fp32_values * FP32_BYTES)

    @property
    def _saved_by_experts(self) -> float:
        """What an ordinary layer's routed experts save on the busiest rank."""
        job = self.job
        # A routed token saves its gate and up projections, and also itself if it came from another rank.
        values = 2 * job.model.intermediate_size
        if job.expert_parallel:
            values += job.model.hidden_size
        return self._routed_tokens * job.expert_load * values * job.dtype_bytes

    # Temporaries

    @property
    def _sink_product(self) -> float:
        """The fp32 product of the output and its gradient, from which the sinks' gradient is summed unless fused."""
        return self._unfused_copy(self._output)

    @property
    def _rotation_backward(self) -> float:
        """The gradients of q, k and v, before and after RoPE."""
        return 2 * self._qkv + self._unfused_copy(self._output)

    @property
    def _kernel_scratch(self) -> float:
        """What a GPU's flash kernel allocates in its backward pass: dq in fp32, and dk and dv for each query head."""
        if not (self.job.on_gpu and self.job.flash_attention):
            return 0
        return self._output * (FP32_BYTES / self.job.dtype_bytes + 2)

    def _experts_temporaries(self, is_recomputed: bool) -> tuple[float, float]:
        """Return the temporaries in the routed experts' backward pass, which takes one tile at a time.

        A recomputed layer has not saved the tokens' gate and up projections, and computes them again for each tile.

        Returns:
            The bytes at the worst moment, and the bytes later on, while the gradients of the matrices are computed.
        """
        job = self.job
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
            # An adapter's share of the rows' gradient is a tensor of its own, until it is added.
            adapter = hidden_bytes if job.adapter_rank(Role.EXPERTS) else 0
            worst = max(swiglu, weight_gradients + adapter) + recomputed_projections
        else:
            # The loop has the temporaries of only one of a chunk's experts at a time.
            one_expert = 6 * inner_bytes / job.experts_per_chunk
            worst = hidden_bytes + one_expert + recomputed_projections
            weight_gradients = worst

        # In the end the gradients of a token's copies are summed. Unfused, that takes two fp32 vectors for each token.
        summing = hidden_bytes + 2 * self._unfused_copy(hidden_bytes) / model.num_experts_per_tok

        in_transit = self._in_transit(is_recomputed)
        routed_tokens = self.stage_plan.tile_tokens(job) * model.num_experts_per_tok
        rounded_weights = 0.0
        if self.stage_plan.quantizes_experts(job):
            rounded_weights = sum(job.sizes.layer_experts) / job.expert_degree * job.dtype_bytes
        decoded_weights, decoding = self._decoding()

        def bytes_for_tile(in_experts: float) -> float:
            """Return a tile's total, if each routed token takes `in_experts` bytes while its expert works on it."""
            in_chunk = routed_tokens * job.expert_load * in_experts / job.chunks_per_tile
            computing = routed_tokens * in_transit + decoded_weights + max(in_chunk, decoding)
            return rounded_weights + max(computing, routed_tokens * summing)

        return bytes_for_tile(worst), bytes_for_tile(weight_gradients)

    def _decoding(self) -> tuple[float, float]:
        """Return the bytes of one chunk's packed matrices once they are decoded, and of the decoding's temporaries."""
        job = self.job
        chunk_share = job.experts_per_chunk / job.model.num_local_experts
        decoded = sum(job.packed.layer_experts) * chunk_share * job.dtype_bytes
        if job.fused:
            return decoded, 0
        at_once = min(max(job.packed.layer_experts) * chunk_share, DECODED_AT_ONCE["cuda" if job.on_gpu else "cpu"])
        return decoded, _UNFUSED_DECODE_BYTES * at_once

    def _in_transit(self, is_recomputed: bool) -> float:
        """Return the bytes of the dispatch buffers in the experts' backward pass, for each routed token of a tile."""
        job = self.job
        hidden_bytes = job.model.hidden_size * job.dtype_bytes
        if not job.expert_parallel:
            # The token and its gradient are each gathered once. The earlier chunks' results wait for the last one's.
            return hidden_bytes * (2 + (1 - 1 / job.chunks_per_tile))

        # The gradient has one buffer on the rank that sends it, and one on the rank that receives it. A recomputed
        # layer sends the token again too, with two more.
        vectors = 2 if is_recomputed else 1
        in_transit = hidden_bytes * vectors * (1 + job.expert_load)
        if not job.overlaps_dispatch or (is_recomputed and job.head_groups):
            return in_transit

        # The next tile is already on its way, and the results of the previous one are still on their way back.
        num_tiles = self.stage_plan.num_tiles(job)
        next_tile = in_transit if num_tiles > 1 else 0
        previous_tile = hidden_bytes * (1 + job.expert_load) if num_tiles > 2 else 0
        return in_transit + (next_tile + previous_tile)
