"""Refusing to load a model for inference where it cannot fit. Only what is certain to be needed counts.

Scoring rows under training's layouts: the one thing that evaluation asks of a model.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.parallelism import check_expert_degree, check_sequence_degree
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.distributed.mesh import Mesh
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import ModelWithLoss, PassLayout
from gptoss_train.engine.machine import Machine, host_bytes
from gptoss_train.errors import UserError
from gptoss_train.loading.inference import defer_read_errors
from gptoss_train.model.kv_cache import KvCache
from gptoss_train.model.spec import build_model
from gptoss_train.model.weights import Weights, build_meta_model
from gptoss_train.planning.hardware import GIB
from gptoss_train.planning.parameter_sizes import ParameterSizes


def check_memory_to_generate(model: ModelConfig, tokens: int, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse unless one device holds the whole model and the key-value cache of so many tokens."""
    weights = ParameterSizes.of(model).total * dtype.itemsize
    cache = KvCache(model, tokens, torch.device("meta"), dtype).nbytes
    room = _free_bytes(device, ranks_on_node=1)
    if weights + cache <= room:
        return
    if weights <= room:
        way_out = "Lower max_tokens, or shorten the prompt."
    elif dtype == torch.float32 and weights / 2 <= room:
        way_out = "Use precision=bf16."
    else:
        way_out = "Use a device with more memory, or `gptoss export` it in MXFP4 for llama.cpp or vLLM."
    raise UserError(
        f"The model does not fit: its weights take {_in_gib(weights)} and the cache of {tokens:,} tokens "
        f"{_in_gib(cache)}, and {device} has {_in_gib(room)} for them. {way_out}"
    )


def check_memory_to_score(model: ModelConfig, machine: Machine) -> None:
    """Refuse unless this rank's device holds its share of the weights."""
    sizes, parallel = ParameterSizes.of(model), machine.config.parallel
    if parallel.zero_stage == 3:
        parameters = sizes.total / machine.mesh.size
    else:
        parameters = sizes.dense + sizes.experts / parallel.expert
    weights = parameters * machine.dtype.itemsize
    room = _free_bytes(machine.device, machine.mesh.local_size)
    if weights > room:
        narrower = ", or use precision=bf16" if machine.dtype == torch.float32 else ""
        raise UserError(
            f"The model does not fit: a rank's weights take {_in_gib(weights)}, and {machine.device} has "
            f"{_in_gib(room)} for them. Spread them over more devices with parallel.zero_stage=3{narrower}."
        )


def _free_bytes(device: torch.device, ranks_on_node: int) -> int:
    """Return what other processes have left of a GPU, or a rank's share of all the host's memory."""
    if device.type == "cpu":
        return host_bytes() // ranks_on_node
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + cached


def _in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


INFERENCE_TOKENS = 8192  # for each rank and pass, or one row if that is more


@dataclass(frozen=True)
class Scores:
    """Both are [rows, seq_len], and 0 where a token has no label."""

    losses: NDArray[np.float32]  # in nats
    hits: NDArray[np.bool_]  # whether the label was the likeliest token


# Takes rows of one length. Every rank calls it with the same rows, and every rank gets all the scores.
Scorer = Callable[[Sequence[PackedSequence]], Scores]


def make_scorer(
    forward: Callable[..., tuple[Tensor, ...]], layout: PassLayout, rope: RopeScaling, mesh: Mesh
) -> Scorer:
    """`forward` is a `ModelWithLoss`, or the engine around one."""

    @torch.no_grad()
    def score(rows: Sequence[PackedSequence]) -> Scores:
        count, seq_len = len(rows), len(rows[0].tokens)
        results = torch.zeros(2, count, seq_len, device=mesh.device)
        for batch in make_micro_batches(
            rows.__getitem__, count, seq_len, layout.micro_rows, layout.sequence_degree, mesh
        ):
            own = torch.zeros(2, len(batch.numbers) * seq_len, device=mesh.device)
            own[0, batch.shard], own[1, batch.shard] = forward(batch, layout, rope)
            for number, values in zip(batch.numbers, own.split(seq_len, dim=1), strict=True):
                if number is not None:
                    results[:, number] = values
        losses, hits = mesh.sum(results).cpu().numpy()
        return Scores(losses, hits > 0)

    return score


@contextlib.contextmanager
def open_for_inference(
    weights: Weights, rope: RopeScaling, machine: Machine, seq_len: int
) -> Iterator[tuple[Module, PassLayout]]:
    """Load `weights` with no optimizer, on all ranks. Gives what to call, and its layout for rows of `seq_len`."""
    parallel, mesh = machine.config.parallel, machine.mesh

    def check() -> None:
        check_expert_degree(parallel.expert, weights.config, mesh.size)
        check_sequence_degree("parallel.sequence", parallel.sequence, weights.config, seq_len, mesh.size)
        check_memory_to_score(weights.config, machine)

    mesh.peers.run_on_all_ranks(check)
    machine.verify_attention(weights.config)
    layout = PassLayout(parallel.sequence, max(1, INFERENCE_TOKENS * parallel.sequence // seq_len))
    if mesh.size == 1:
        yield ModelWithLoss(build_model(weights, machine.device, machine.dtype), machine), layout
        return

    from gptoss_train.engine.zero.engine import sharded_for_inference

    model = build_meta_model(weights.config, rope, parallel.expert)
    module = ModelWithLoss(model, machine)
    with contextlib.ExitStack() as stack:
        with defer_read_errors(weights, mesh.peers) as held:
            sharded = sharded_for_inference(module, model, held, machine.config, machine.device, machine.dtype)
            forward = stack.enter_context(sharded)
        yield forward, layout
