"""How many bytes does sequence-parallel attention send, against Ulysses on every layer?

    torchrun --standalone --nproc-per-node 4 -m benchmarks.speed.traffic

Real exchanges between real ranks, forward and backward, in bf16 at gpt-oss-20b's head shapes. The bytes are counted
where they enter the collective. The attention kernel is replaced by a sum, since it sends nothing and would take
hours on a CPU.
"""

import argparse
from unittest import mock

import torch
import torch.distributed as dist

from gptoss_train.config.model import ModelConfig
from gptoss_train.distributed import sequence_parallel as sequence
from gptoss_train.distributed.mesh import choose_device, init_distributed
from gptoss_train.kernels.documents import Documents

TARGET = 0.52


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=131_072)
    tokens = parser.parse_args().tokens
    mesh, model = init_distributed(choose_device("auto"), 30), ModelConfig()
    attend = sequence.SequenceParallelAttention(Documents((tokens,), mesh.device), "torch", mesh.subgroup(mesh.size))

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.bfloat16, device=mesh.device, requires_grad=True)

    def bytes_sent(layer, window) -> int:
        sent, real = [], dist.all_to_all_single

        def counted(output, x, receive, send, group):
            sent.append((sum(send) - send[mesh.rank]) * x.shape[1:].numel() * x.element_size())
            return real(output, x, receive, send, group)

        heads = (model.num_attention_heads, model.num_key_value_heads, model.num_key_value_heads)
        q, k, v = (ones(tokens // mesh.size, count, model.head_dim) for count in heads)
        with (
            mock.patch.object(dist, "all_to_all_single", counted),
            mock.patch.object(sequence, "attention", lambda q, k, v, *_, **__: q + k.mean() + v.mean()),
        ):
            layer(q, k, v, ones(heads[0]), window, None).sum().backward()
        return int(mesh.sum(torch.tensor(sum(sent), device=mesh.device)))

    ours = {window: bytes_sent(lambda *arguments: attend(0, *arguments), window) for window in (128, None)}
    ulysses = {window: bytes_sent(attend.ulysses_attention, window) for window in (128, None)}
    if mesh.rank == 0:
        print(f"{tokens:,} tokens on {mesh.size} ranks ({mesh.device.type}), torch {torch.__version__}; total MiB")
        print(f"{'':<12}{'windowed':>12}{'full':>12}{'24 layers':>12}")
        totals = [sum(sent[window] for window in model.windows) for sent in (ours, ulysses)]
        for name, sent, total in zip(("ours", "Ulysses"), (ours, ulysses), totals, strict=True):
            print(f"{name:<12}{sent[128] / 2**20:>12,.1f}{sent[None] / 2**20:>12,.1f}{total / 2**20:>12,.0f}")
        print(f"ratio {totals[0] / totals[1]:.4f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
