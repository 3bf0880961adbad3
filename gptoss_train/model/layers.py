"""The small modules that the model is built from.

Unlike torch's, they make their parameters with `parameter`, which records each one's role and initialisation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.kernels.elementwise import rms_norm
from gptoss_train.kernels.loss import LossWatcher, cross_entropy, score_tokens
from gptoss_train.kernels.matmul import linear_fp32
from gptoss_train.model.parameters import ONES, ZEROS, Init, normal, parameter


class Linear(nn.Module):
    """A linear layer. Given several output widths, it fuses as many projections, such as q, k and v, in one matmul."""

    def __init__(self, inputs: int, *outputs: int, bias: bool, role: Role, init: Init) -> None:
        super().__init__()
        self.weight = parameter(sum(outputs), inputs, role=role, init=init, matrices=outputs)
        self.bias = parameter(sum(outputs), role=role, init=ZEROS) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """Map [tokens, inputs] to [tokens, all the outputs]."""
        return F.linear(x, self.weight, self.bias)


class Router(Linear):
    """A linear layer whose logits are fp32. In bf16 they tie often, and a tie always goes to the same expert."""

    def forward(self, x: Tensor) -> Tensor:
        """Map [tokens, hidden] to [tokens, experts]."""
        return linear_fp32(x, self.weight, self.bias)


class RmsNorm(nn.Module):
    """RMSNorm with a learned scale, computed in fp32."""

    def __init__(self, size: int, eps: float, makes_logits: bool = False) -> None:
        super().__init__()
        self.weight = parameter(size, role=Role.NORMS, init=ONES, makes_logits=makes_logits)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """Normalize each token of [tokens, size]."""
        return rms_norm(x, self.weight, self.eps)


class Embedding(nn.Module):
    """The input embedding."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.weight = _vocabulary_matrix(config, Role.EMBEDDING)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map [tokens] to [tokens, hidden]."""
        if tokens.is_cpu and self.weight.dtype == torch.bfloat16:
            # The CPU's backward pass would sum a frequent token's gradient in bf16. CUDA's sums in fp32.
            return F.embedding(tokens, self.weight.float()).bfloat16()
        return F.embedding(tokens, self.weight)


class Head(nn.Module):
    """The output head, which gives logits, a summed loss, or each token's score.

    The three uses share `forward`, because that is the only place where ZeRO-3 lets a module read its weight.
    """

    def __init__(self, config: ModelConfig, embedding: Embedding) -> None:
        super().__init__()
        if config.tie_word_embeddings:
            self.weight = embedding.weight
        else:
            self.weight = _vocabulary_matrix(config, Role.HEAD)

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        chunk_tokens: int = 256,
        per_token: bool = False,
        watch: LossWatcher | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits, [tokens, vocabulary], or with `labels` the summed cross-entropy.

        Args:
            hidden: [tokens, hidden].
            labels: [tokens], negative where nothing is predicted.
            chunk_tokens: With labels, the number of tokens whose logits exist at once.
            per_token: Whether to return each token's loss and hit in place of the sum. A hit is a label that was the
                likeliest token.
            watch: A callback that gets each token's loss. It is called only if the sum is returned.
        """
        if labels is None:
            return F.linear(hidden, self.weight)
        if per_token:
            return score_tokens(hidden, self.weight, labels, chunk_tokens)
        return cross_entropy(hidden, self.weight, labels, chunk_tokens, watch)


def _vocabulary_matrix(config: ModelConfig, role: Role) -> nn.Parameter:
    """Declare a matrix with a row for each token."""
    return parameter(
        config.vocab_size,
        config.hidden_size,
        role=role,
        init=normal(config),
        matrices=(config.vocab_size,),
    )
