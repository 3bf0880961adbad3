"""How fast is attention, forward and backward, by back end, layer kind and length? What do the sinks cost?

    python -m benchmarks.speed.attention [--model 20b_slice] [--shapes 4x4096 1x131072]

Each sequence of a shape is one document. Only the keys that a query sees count as work.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed.timing import DEVICE, DTYPE, MODELS, Shape, Table, make_parser, noise, time_in_turns
from gptoss_train.errors import UserError
from gptoss_train.kernels.attention.backend import AttentionInputs, WithSinks
from gptoss_train.kernels.attention.operation import get_kernel
from gptoss_train.kernels.attention.selection import choose_backend
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.counts import count_attention_pairs


def forward_and_backward(
    forward: Callable, backward: Callable, inputs: AttentionInputs, grad: torch.Tensor
) -> Callable[[], object]:
    """Return a call that runs both passes of a kernel."""
    return lambda: backward(inputs, *forward(inputs), grad)


def scaled_dot_product(inputs: AttentionInputs, grad: torch.Tensor, shape: Shape) -> None:
    """Run both passes of torch's operation, which has no sinks, window or packing. On a GPU it is cuDNN's kernel."""
    batches = (x.unflatten(0, (shape.sequences, -1)).transpose(1, 2) for x in (grad, inputs.q, inputs.k, inputs.v))
    grad, *qkv = (x.requires_grad_() for x in batches)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if DEVICE.type == "cuda" else SDPBackend.FLASH_ATTENTION):
        torch.autograd.grad(F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True), qkv, grad)


def contenders(inputs: AttentionInputs, shape: Shape) -> dict[str, Callable[[], object]]:
    """Return a call for each back end that this machine has, with and without sinks, and for torch's operation."""
    grad = torch.randn_like(inputs.q)
    calls = {}
    for name in ("flash4", "flash2", "torch"):
        with contextlib.suppress(UserError):
            kernel = get_kernel(choose_backend(name, DEVICE, DTYPE).backend, DEVICE)
            calls[name] = forward_and_backward(kernel.forward, kernel.backward, inputs, grad)
            if isinstance(kernel, WithSinks):
                no_sinks = forward_and_backward(kernel.plain_forward, kernel.plain_backward, inputs, grad)
            else:
                no_sinks = forward_and_backward(kernel.forward, kernel.backward, replace(inputs, sinks=None), grad)
            calls[f"{name}, no sinks"] = no_sinks
    if inputs.window is None:
        calls["scaled_dot_product_attention"] = lambda: scaled_dot_product(inputs, grad, shape)
    return calls


def main() -> None:
    arguments = make_parser(__doc__, cpu_shapes="8x512 1x4096", gpu_shapes="4x4096 1x131072").parse_args()
    model = MODELS[arguments.model]
    table = Table(arguments)
    heads = model.num_attention_heads
    for shape in arguments.shapes:
        q = noise(shape.tokens, heads, model.head_dim)
        k = noise(shape.tokens, model.num_key_value_heads, model.head_dim)
        v = noise(shape.tokens, model.num_key_value_heads, model.head_dim)
        for window in (model.sliding_window, None):
            documents = Documents((shape.length,) * shape.sequences, DEVICE)
            inputs = AttentionInputs(q, k, v, noise(heads), documents, window)
            flops = 12 * heads * model.head_dim * shape.sequences * count_attention_pairs(shape.length, window)
            results = time_in_turns(contenders(inputs, shape), arguments.rounds)
            table.add(f"{shape}, {'windowed' if window else 'full'}", flops, results)


if __name__ == "__main__":
    main()
