"""The bytes that the model's own tensors take on one rank. Each term follows a tensor in model/ or kernels/."""

from dataclasses import dataclass

from gptoss_train.planning.job_spec import JobSpec, StagePlan


@dataclass(frozen=True)
class Activations:
    saved: float  # kept for the backward pass, when the forward pass ends
    # What each of these needs on top, at its worst:
    loss: float
    head_backward: float
    experts_backward: float
    experts_matrices: float  # later, while their matrices' gradients are worked out
    attention_backward: float
    # With nothing saved:
    embedding_backward: float
    scoring: float

    @property
    def peak(self) -> float:
        return self.saved + max(self.loss, self.head_backward, self.experts_backward, self.attention_backward)


def estimate_activations(job: JobSpec, work: StagePlan) -> Activations:
    model, sizes, tokens, recomputed = job.model, job.sizes, work.micro_batch_tokens, work.recomputed(job)
    stream = tokens * model.hidden_size * job.width  # one copy of the residual stream
    shared = tokens * 7 * model.intermediate_size * model.num_shared_experts * job.width
    until_routed = {full: _attention_saved(job, work, full) + shared for full in (False, True)}
    indices = tokens * model.num_experts_per_tok * 28  # the router's choices and weights, and their sorting
    experts_saved = tokens * _experts_saved(job)
    attention_output = tokens * model.num_attention_heads * (model.head_dim * job.width + 4) if job.flash else 0
    full = [window is None for window in model.windows]
    carried = recomputed * stream + sum(full[:recomputed]) * attention_output
    kept = sum(until_routed[each] + experts_saved for each in full[recomputed:])
    rotation = tokens * model.head_dim * 4 * (2 if model.unrotated_fraction else 1)

    # The last layers are the ones that are kept, and their memory is free again before any other is recomputed.
    experts, scratch = [], []
    if recomputed < sizes.layers:
        experts.append(_experts_scratch(job, work, recomputing=False))
        scratch.append(_attention_scratch(job, work) - experts_saved)
    if recomputed:
        again = until_routed[any(full)] - stream - kept - attention_output * any(full)
        experts.append([again + each for each in _experts_scratch(job, work, recomputing=True)])
        scratch.append(again + _attention_scratch(job, work))

    logits = min(tokens, job.loss_chunk_tokens) * model.vocab_size
    narrow = job.width < 4
    # The logits and their gradient. Unfused, bf16 has an fp32 copy of both.
    logit_bytes = 2 * job.width + 8 * (narrow and not job.fused)
    head, saved = job.trained.head, carried + kept + sizes.layers * indices + rotation + stream
    if not job.backpropagates:  # nothing is saved, and a layer's forward pass is what needs the most
        saved, experts, scratch = 0, [[until_routed[True] + experts_saved] * 2], [0]
    return Activations(
        saved=saved,
        loss=2 * stream + 4 * head + logits * logit_bytes,
        head_backward=2 * stream + head * (4 + job.width + 4 * (narrow and not job.fused)),
        experts_backward=max(each[0] for each in experts) + 2 * stream,
        experts_matrices=max(each[1] for each in experts) + 2 * stream,
        attention_backward=max(scratch),
        embedding_backward=stream + job.trained.embedding * 4 * (narrow and not job.on_gpu),
        scoring=stream + logits * (8 + job.width * narrow),
    )


def _heads(job: JobSpec, work: StagePlan, full: bool) -> tuple[int, int]:
    """The values that one token has in q, and in k. Ulysses copies KV heads where there are too few to share out."""
    model = job.model
    kv_heads = max(model.num_key_value_heads, work.stage.sequence_parallel if full else 1)
    return model.num_attention_heads * model.head_dim, kv_heads * model.head_dim


def _attention_saved(job: JobSpec, work: StagePlan, full: bool) -> float:
    """From a layer's input up to its router."""
    model, (q, kv) = job.model, _heads(job, work, full)
    outputs = 2 if full and work.stage.sequence_parallel > 1 else 1  # before and after the way back
    values = 4 * model.hidden_size + q + 2 * kv + outputs * q
    normed = (model.num_attention_heads + model.num_key_value_heads) * model.qk_norm  # heads, each kept as it was
    values += normed * model.head_dim
    in_fp32 = model.num_attention_heads + 2 * model.num_local_experts + normed
    return work.micro_batch_tokens * (values * job.width + in_fp32 * 4) + _scores(job, work)


def _scores(job: JobSpec, work: StagePlan) -> float:
    """The reference back end's fp32 probabilities."""
    return 0 if job.flash else work.micro_batch_tokens * work.stage.seq_len * job.model.num_attention_heads * 4


def _attention_scratch(job: JobSpec, work: StagePlan) -> float:
    hidden, (q, kv) = job.model.hidden_size, _heads(job, work, True)
    # The output's gradient, dq, dk and dv, and the fp32 sums behind dq or behind the sinks' gradient.
    kernel = (2 * q + 2 * kv) * job.width + q * 4
    norm = 3 * hidden * job.width + (0 if job.fused else 2 * hidden * 4)
    return work.micro_batch_tokens * (max(kernel, norm) + hidden * job.width) + 2 * _scores(job, work)


def _experts_saved(job: JobSpec) -> float:
    """For each token: its rows' first projections, and the rows themselves if they travelled."""
    row = 2 * job.model.intermediate_size + (job.expert > 1) * job.model.hidden_size
    return job.model.num_experts_per_tok * job.expert_load * row * job.width


def _experts_scratch(job: JobSpec, work: StagePlan, recomputing: bool) -> list[float]:
    """In the backward pass: at its worst, and while the matrices' gradients are worked out."""
    model, load, travels = job.model, job.expert_load, job.expert > 1
    hidden, inner = model.hidden_size * job.width, model.intermediate_size * job.width  # bytes of one row
    projected = 2 * inner * recomputing
    if job.grouped or job.fused:  # the gradients of the activation's output and input, and that output again
        later: float = 3 * inner + hidden
        worst = max(4 * inner + (0 if job.fused else 44 * model.intermediate_size), later) + projected
    else:  # one expert at a time
        worst = later = hidden + 6 * inner * job.routes / job.held_experts + projected
    # The rows and their gradients, where they are gathered and where they arrive.
    on_their_way = hidden * (1 + (recomputing or not travels)) * (1 + load * travels)
    if job.overlaps and work.tiles(job) > 1:
        on_their_way += on_their_way + hidden * (1 + load) * (work.tiles(job) > 2)  # the next tile's, and the last's
    summing = hidden * (1 + (0 if job.fused else 2 * 4 / job.width / model.num_experts_per_tok))
    rows = work.tile(job) * model.num_experts_per_tok
    rounded = sum(job.sizes.layer_experts) / job.expert * job.width * bool(work.stage.quantize)
    return [rounded + rows * max(on_their_way + load * each / job.routes, summing) for each in (worst, later)]
