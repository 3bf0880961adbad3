"""How fast are the output head and the loss, forward and backward, beside whole logits as transformers makes them?

    python -m benchmarks.speed.loss [--model 20b_slice] [--shapes 4x4096]

It also tries chunks of a quarter and of twice the default size.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.speed.timing import DEVICE, MODELS, Table, make_parser, noise, time_in_turns
from gptoss_train.config.model import ModelConfig
from gptoss_train.kernels.loss import cross_entropy, default_chunk_tokens


def contenders(model: ModelConfig, tokens: int) -> dict[str, Callable[[], object]]:
    """Return our chunked loss at three chunk sizes, and the loss on whole logits."""
    hidden = noise(tokens, model.hidden_size).requires_grad_()
    weight = (0.02 * noise(model.vocab_size, model.hidden_size)).requires_grad_()
    labels = torch.randint(model.vocab_size, (tokens,), device=DEVICE)

    def chunked(size: int) -> Callable[[], object]:
        return lambda: torch.autograd.grad(cross_entropy(hidden, weight, labels, size), (hidden, weight))

    def whole() -> None:
        loss = F.cross_entropy(F.linear(hidden, weight).float(), labels, reduction="sum")
        torch.autograd.grad(loss, (hidden, weight))

    default = default_chunk_tokens(model.vocab_size, DEVICE.type == "cuda")
    sizes = (default, default // 4, 2 * default)
    return {**{f"gptoss, chunks of {size:,}": chunked(size) for size in sizes}, "whole logits": whole}


def main() -> None:
    arguments = make_parser(__doc__, cpu_shapes="8x512", gpu_shapes="4x4096").parse_args()
    model = MODELS[arguments.model]
    table = Table(arguments)
    for shape in arguments.shapes:
        flops = 6 * model.hidden_size * model.vocab_size * shape.tokens
        table.add(f"{shape.tokens:,} tokens", flops, time_in_turns(contenders(model, shape.tokens), arguments.rounds))


if __name__ == "__main__":
    main()
