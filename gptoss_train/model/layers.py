"""The small modules."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.kernels.loss import Watch, cross_entropy, score_tokens
from gptoss_train.kernels.matmul import linear_fp32
from gptoss_train.kernels.norm import rms_norm
from gptoss_train.model.parameters import ONES, ZEROS, Init, normal, parameter


class Linear(nn.Module):
    """Several `outputs` make one product of as many matrices."""

    def __init__(self, inputs: int, *outputs: int, bias: bool, role: Role, init: Init) -> None:
        super().__init__()
        self.weight = parameter(sum(outputs), inputs, role=role, init=init, matrices=outputs)
        self.bias = parameter(sum(outputs), role=role, init=ZEROS) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Router(Linear):
    """Its logits are fp32: in bf16 they tie often, and a tie always goes to the same expert."""

    def forward(self, x: Tensor) -> Tensor:
        return linear_fp32(x, self.weight, self.bias)


class RmsNorm(nn.Module):
    def __init__(self, size: int, eps: float, makes_logits: bool = False) -> None:
        super().__init__()
        self.weight, self.eps = parameter(size, role=Role.NORMS, init=ONES, makes_logits=makes_logits), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


def _vocabulary(config: ModelConfig, role: Role) -> nn.Parameter:
    size = config.vocab_size
    return parameter(size, config.hidden_size, role=role, init=normal(config), matrices=(size,))


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = _vocabulary(config, Role.EMBEDDING)

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.is_cpu and self.weight.dtype == torch.bfloat16:
            # The CPU's backward pass would sum a frequent token's gradient in bf16. CUDA's sums in fp32.
            return F.embedding(tokens, self.weight.float()).bfloat16()
        return F.embedding(tokens, self.weight)


class Head(nn.Module):
    """The output head. Its three uses share `forward`, the only place where ZeRO-3 lets it read its weight."""

    def __init__(self, config: ModelConfig, embedding: Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight if config.tie_word_embeddings else _vocabulary(config, Role.HEAD)

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        chunk_tokens: int = 256,
        per_token: bool = False,
        watch: Watch | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Without labels, the logits. With them, the summed loss, or each token's loss and hit."""
        if labels is None:
            return F.linear(hidden, self.weight)
        if per_token:
            return score_tokens(hidden, self.weight, labels, chunk_tokens)
        return cross_entropy(hidden, self.weight, labels, chunk_tokens, watch)
