"""How fast is attention, forward and backward, by back end, layer kind and length? What do the sinks cost?

    python -m benchmarks.speed.attention [--model 20b_slice] [--shapes 4x4096 1x131072]

Each row of a shape is one document. Only the keys that a query sees count as work.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed.timing import DEVICE, DTYPE, MODELS, Shape, Table, noise, options, race
from gptoss_train.errors import UserError
from gptoss_train.kernels.attention.backend import AttentionInputs, WithSinks
from gptoss_train.kernels.attention.operation import get_kernel
from gptoss_train.kernels.attention.selection import choose_backend
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.counts import count_attention_pairs


def both_ways(
    forward: Callable, backward: Callable, inputs: AttentionInputs, grad: torch.Tensor
) -> Callable[[], object]:
    return lambda: backward(inputs, *forward(inputs), grad)


def scaled_dot_product(inputs: AttentionInputs, grad: torch.Tensor, shape: Shape) -> None:
    """torch's public operation, which has no sinks, window or packing. On a GPU it is cuDNN's kernel."""
    batches = (x.unflatten(0, (shape.rows, -1)).transpose(1, 2) for x in (grad, inputs.q, inputs.k, inputs.v))
    grad, *qkv = (x.requires_grad_() for x in batches)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if DEVICE.type == "cuda" else SDPBackend.FLASH_ATTENTION):
        torch.autograd.grad(F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), qkv, grad)


def contenders(inputs: AttentionInputs, shape: Shape) -> dict[str, Callable[[], object]]:
    grad, found = torch.randn_like(inputs.q), {}
    for name in ("flash4", "flash2", "torch"):
        with contextlib.suppress(UserError):
            kernel = get_kernel(choose_backend(name, DEVICE, DTYPE).backend, DEVICE)
            found[name] = both_ways(kernel.forward, kernel.backward, inputs, grad)
            found[f"{name}, no sinks"] = (
                both_ways(kernel.plain_forward, kernel.plain_backward, inputs, grad)
                if isinstance(kernel, WithSinks)
                else both_ways(kernel.forward, kernel.backward, replace(inputs, sinks=None), grad)
            )
    if inputs.window is None:
        found["scaled_dot_product_attention"] = lambda: scaled_dot_product(inputs, grad, shape)
    return found


def main() -> None:
    arguments = options(__doc__, ("8x512 1x4096", "4x4096 1x131072")).parse_args()
    model, table = MODELS[arguments.model], Table(arguments)
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    for shape in arguments.shapes:
        q, k, v = (noise(shape.tokens, count, model.head_dim) for count in (heads, kv_heads, kv_heads))
        for window in (model.sliding_window, None):
            inputs = AttentionInputs(q, k, v, noise(heads), Documents((shape.length,) * shape.rows, DEVICE), window)
            flops = 12 * heads * model.head_dim * shape.rows * count_attention_pairs(shape.length, window)
            results = race(contenders(inputs, shape), arguments.rounds)
            table.add(f"{shape}, {'windowed' if window else 'full'}", flops, results)


if __name__ == "__main__":
    main()
