"""How many bytes does sequence-parallel attention send, against Ulysses on every layer?

    torchrun --standalone --nproc-per-node 4 -m benchmarks.speed.traffic

Real exchanges between real ranks, forward and backward, in bf16 at gpt-oss-20b's head shapes. The bytes are counted
where they enter the collective. The attention kernel is replaced by a sum, since it sends nothing and would take
hours on a CPU.
"""

import argparse
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from gptoss_train.config.model import ModelConfig
from gptoss_train.distributed import sequence_parallel
from gptoss_train.distributed.mesh import Mesh, choose_device, init_distributed
from gptoss_train.kernels.documents import Documents

TARGET = 0.52


def sum_in_place_of_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: object, **__: object):
    """Return a tensor of attention's shape, whose gradient reaches all three inputs."""
    return q + k.mean() + v.mean()


def count_bytes_sent(attend: Callable, window: int | None, model: ModelConfig, tokens: int, mesh: Mesh) -> int:
    """Return the bytes that all ranks send to other ranks in one layer's forward and backward pass. Collective."""
    sent = []
    all_to_all = dist.all_to_all_single

    def counting_all_to_all(output, x, receive, send, group):
        to_other_ranks = sum(send) - send[mesh.rank]
        sent.append(to_other_ranks * x.shape[1:].numel() * x.element_size())
        return all_to_all(output, x, receive, send, group)

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.bfloat16, device=mesh.device, requires_grad=True)

    local_tokens = tokens // mesh.size
    q = ones(local_tokens, model.num_attention_heads, model.head_dim)
    k = ones(local_tokens, model.num_key_value_heads, model.head_dim)
    v = ones(local_tokens, model.num_key_value_heads, model.head_dim)
    sinks = ones(model.num_attention_heads)
    with (
        mock.patch.object(dist, "all_to_all_single", counting_all_to_all),
        mock.patch.object(sequence_parallel, "attention", sum_in_place_of_attention),
    ):
        attend(q, k, v, sinks, window, None).sum().backward()
    return int(mesh.sum(torch.tensor(sum(sent), device=mesh.device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=131_072)
    tokens = parser.parse_args().tokens
    mesh = init_distributed(choose_device("auto"), 30)
    model = ModelConfig()
    documents = Documents((tokens,), mesh.device)
    attention = sequence_parallel.SequenceParallelAttention(documents, "torch", mesh.subgroup(mesh.size))

    sent = {}
    for name, attend in (("ours", partial(attention, 0)), ("Ulysses", attention.ulysses_attention)):
        sent[name] = {window: count_bytes_sent(attend, window, model, tokens, mesh) for window in (128, None)}
    if mesh.rank != 0:
        return

    print(f"{tokens:,} tokens on {mesh.size} ranks ({mesh.device.type}), torch {torch.__version__}; total MiB")
    print(f"{'':<12}{'windowed':>12}{'full':>12}{'24 layers':>12}")
    totals = {}
    for name, by_window in sent.items():
        totals[name] = sum(by_window[window] for window in model.windows)
        windowed = by_window[128] / 2**20
        full = by_window[None] / 2**20
        print(f"{name:<12}{windowed:>12,.1f}{full:>12,.1f}{totals[name] / 2**20:>12,.0f}")
    print(f"ratio {totals['ours'] / totals['Ulysses']:.4f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
