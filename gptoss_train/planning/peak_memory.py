"""The bytes that DeepSpeed allocates on one rank, under the settings of runtime/zero/.

A rank's peak memory: its state, and the worst moment of a step.
"""

import bisect
import math
from dataclasses import dataclass

from gptoss_train.config.stages import Stage
from gptoss_train.planning.activations import estimate_activations
from gptoss_train.planning.job_spec import JobSpec, StagePlan
from gptoss_train.planning.muon_cost import estimate_muon_cost

# DeepSpeed's own, in parameters.
_STAGE_1_BUCKET = 500_000_000


@dataclass(frozen=True)
class ZeroBuffers:
    """What comes and goes, at each moment of a step."""

    head: float
    layer: float  # while a layer's backward pass runs
    after_layer: float  # while its gradients are reduced
    embedding: float
    update: float


@dataclass(frozen=True)
class ZeroState:
    weights: float
    gradients: float
    optimizer: float  # fp32 weights and the optimizer's state
    offloaded: float
    buffers: ZeroBuffers


def zero_state(job: JobSpec, work: StagePlan) -> ZeroState:
    gradients, buffers = (_stage_1, _stage_2, _stage_3)[job.zero_stage - 1](job, work)
    weights = job.width * (job.owned_parameters if job.zero_stage == 3 else job.held)
    optimizer = 4 * (job.updated_parameters + job.state / job.ranks)
    if not job.offload:
        in_place = job.zero_stage == 3 and job.width == 4  # the optimizer updates the weights themselves
        return ZeroState(weights, gradients, optimizer - 4 * job.updated_parameters * in_place, 0, buffers)
    # Beside the optimizer's state and gradients, the host has a sum over micro-batches, or the weights to send back.
    sums = 4 * (job.zero_stage == 3 or (job.zero_stage == 2 and job.width == 4))
    offloaded = optimizer + (4 + sums + job.width * (job.zero_stage < 3)) * job.updated_parameters
    return ZeroState(weights, gradients, 0, offloaded, buffers)


def _largest(job: JobSpec) -> tuple[float, float]:
    """The largest trained parameter of a layer, and of the model, as a rank holds them."""
    in_layer = max(*job.trained.layer_dense, max(job.trained.layer_experts) / job.expert)
    return in_layer, max(in_layer, job.trained.vocabulary)


def piece_gradients(job: JobSpec) -> float:
    """Of the experts that work on a tile together."""
    return job.width * sum(job.trained.layer_experts) / job.expert / job.routes


def _expert_gradients(job: JobSpec, work: StagePlan) -> float:
    """One layer's, as autograd returns them. With several pieces, one piece's are beside the running sum."""
    return piece_gradients(job) * (job.routes + (work.tiles(job) * job.routes > 1))


def _tied(job: JobSpec) -> float:
    """A tied head's gradient waits for the embedding's."""
    return job.width * job.trained.vocabulary * job.model.tie_word_embeddings


def _norm_copy(job: JobSpec) -> float:
    """Gradient norms are taken on a float64 copy of each parameter's part."""
    return 8 * min(_largest(job)[1], job.updated_parameters)


def _stage_1(job: JobSpec, work: StagePlan) -> tuple[float, ZeroBuffers]:
    """Whole gradients, reduced once in a step."""
    layer, embedding = _expert_gradients(job, work) + _tied(job), job.width * job.trained.embedding + _tied(job)
    if job.width < 4 and not job.offload:
        # BF16_Optimizer: bf16 gradients beside their fp32 sums. Groups that fit one bucket are copied into it.
        groups = (
            [job.differentiated] if job.expert == 1 else [job.trained.dense, job.differentiated - job.trained.dense]
        )
        update = 4 * max(sum(size for size in groups if size < _STAGE_1_BUCKET), _largest(job)[1])
        return 6 * job.differentiated, ZeroBuffers(0, layer, 0, embedding, update)
    bucket, own_part = 4 * job.buckets.size, 0 if job.offload and job.width == 4 else 4 * job.updated_parameters
    update = max(own_part, _norm_copy(job))
    return 4 * job.differentiated, ZeroBuffers(bucket, bucket + layer, 0, bucket + embedding, bucket + update)


def _stage_2(job: JobSpec, work: StagePlan) -> tuple[float, ZeroBuffers]:
    """Gradients are reduced in buckets during every backward pass, and a rank keeps its part."""
    in_layer, largest = _largest(job)
    buckets = job.width * job.buckets.size * (2 if job.on_gpu else 1) + _tied(job)
    copies = job.width * (job.ranks > 1) + 4 * (job.width < 4)  # a flat one, and that in fp32
    # With most of the model frozen, the bucket never fills. The embedding comes last, and joins it only if it fits.
    fullest = job.differentiated - job.trained.embedding * (job.differentiated > job.buckets.size)

    def reducing(size: float) -> float:
        # A parameter larger than the bucket is reduced by itself.
        return job.width * size + copies * max(size, min(job.buckets.size, fullest))

    gradients = 4 * (largest if job.width == 4 and job.offload else job.updated_parameters)
    if job.width == 4 and not job.offload and work.split.micro_batches > 1:
        buckets += gradients  # each pass's part has a buffer of its own before it joins the sum
    waiting = job.width * job.trained.head * (job.trained.head > job.buckets.size and not _tied(job))
    return gradients, ZeroBuffers(
        head=0,
        layer=buckets + _expert_gradients(job, work),
        after_layer=buckets + max(reducing(in_layer), reducing(job.trained.head) if waiting else 0),
        embedding=buckets + reducing(job.trained.embedding),
        update=max(_norm_copy(job), 4 * job.updated_parameters * (job.width == 4 and not job.offload)),
    )


def _stage_3(job: JobSpec, work: StagePlan) -> tuple[float, ZeroBuffers]:
    """A layer's weights are gathered for its passes, and its gradients are reduced when they are all there."""
    sizes, trained, buckets, (in_layer, _) = job.sizes, job.trained, job.buckets, _largest(job)
    dense, experts = sum(sizes.layer_dense), sum(sizes.layer_experts) / job.expert
    # A group of one rank gathers nothing.
    gathered = (job.ranks > 1) * dense + (job.expert_replicas > 1) * experts
    vocabulary = (job.ranks > 1) * sizes.vocabulary
    everything = (job.ranks > 1) * (sizes.outside + buckets.size) + sizes.layers * gathered
    # Each module fetches a further layer ahead, until the limit is passed.
    largest = max(*sizes.layer_dense, max(sizes.layer_experts) / job.expert)
    live = job.width * min(everything, buckets.max_live_parameters + largest * (vocabulary > gathered))
    waiting = 4 * buckets.stage3_reduce_size + _tied(job)

    def reducing(size: float) -> float:
        return 4 * max(buckets.stage3_reduce_size, size * (job.width < 4))

    differentiated = sum(trained.layer_dense) + sum(trained.layer_experts) / job.expert
    partition = max(trained.vocabulary / job.ranks, in_layer / job.expert_replicas)
    stepping = max(8 * partition, 0 if job.offload else 4 * min(buckets.size + partition, job.updated_parameters))
    return 0 if job.offload else 4 * job.updated_parameters, ZeroBuffers(
        head=4 * buckets.stage3_reduce_size + live,
        layer=waiting + live + _expert_gradients(job, work),
        after_layer=waiting + live + job.width * differentiated + reducing(in_layer),
        embedding=waiting + job.width * (vocabulary + trained.embedding) + reducing(trained.embedding),
        update=4 * buckets.stage3_reduce_size + stepping,
    )


COMFORTABLE = 0.9  # of the usable memory: the most that the planner fills by its own choice
_CPU_TOKENS, _GPU_TOKENS = 4096, 32_768  # larger micro-batches gain little
MOST_TOKENS = 65_536  # unless each one brings the experts' weights over the network


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors on one rank, at the moment when their sum is largest."""

    on_gpu: bool
    moment: str
    weights: float
    gradients: float
    optimizer: float
    saved: float  # activations
    working: float  # the temporaries of the operation that is running
    buffers: float  # ZeRO's buckets, gathered weights and gradients on their way
    # On the host, and not in `peak`:
    offloaded: float
    snapshot: float  # the copy that checkpoints are written from

    @property
    def host(self) -> float:
        return self.offloaded + self.snapshot

    @property
    def peak(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.saved + self.working + self.buffers

    @property
    def needed(self) -> float:
        """On the device, which on a CPU is also the host."""
        return self.peak + (0 if self.on_gpu else self.host)


def estimate_memory(job: JobSpec, work: StagePlan) -> Memory:
    state, model = zero_state(job, work), estimate_activations(job, work)
    buffers, rest = state.buffers, model.saved * (1 - 1 / job.sizes.layers)
    moments = {
        "loss": (model.saved, max(model.loss, model.head_backward), buffers.head),
        "experts' backward": (model.saved, model.experts_backward, buffers.layer - piece_gradients(job)),
        "experts' gradients": (model.saved, model.experts_matrices, buffers.layer),
        "attention's backward": (model.saved, model.attention_backward, buffers.layer),
        "gradient reduction": (rest, 0, buffers.after_layer),
        "embedding's backward": (0, model.embedding_backward, buffers.embedding),
        "optimizer step": (0, 0, buffers.update),
        # Stages 1 and 2 have freed their copies by then. Stage 3 still holds a flat tensor's gradients.
        "Muon's products": (0, estimate_muon_cost(job).buffers, buffers.update * (job.zero_stage == 3)),
        "evaluation": (0, model.scoring, buffers.head),
    }
    worst = max(moments, key=lambda name: sum(moments[name]))
    return Memory(
        job.on_gpu,
        worst,
        state.weights,
        state.gradients,
        state.optimizer,
        *moments[worst],
        state.offloaded,
        4 * (job.owned_parameters + job.state / job.ranks),
    )


def choose_pass(job: JobSpec, stage: Stage, usable: float) -> StagePlan:
    """With the stage's own micro-batch, or else the largest useful one that fits, or else a single row."""
    gathers_experts = job.zero_stage == 3 and 1 < job.expert < job.ranks
    useful = _CPU_TOKENS if not job.on_gpu else MOST_TOKENS if gathers_experts else _GPU_TOKENS
    tokens = stage.micro_batch_tokens or useful
    most = StagePlan.for_stage(stage, job.ranks, max(1, tokens * stage.sequence_parallel // stage.seq_len))
    if stage.micro_batch_tokens or not job.on_gpu:
        return most
    larger = range(2, most.split.micro_batch_size + 1)
    rows = 1 + bisect.bisect(
        larger,
        COMFORTABLE * usable,
        key=lambda n: estimate_memory(job, StagePlan.for_stage(stage, job.ranks, n)).needed,
    )
    split = StagePlan.for_stage(stage, job.ranks, rows).split
    return StagePlan.for_stage(
        stage, job.ranks, math.ceil(split.sequences_per_group / split.micro_batches)
    )  # as many, but even
