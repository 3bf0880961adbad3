"""The small modules that the model is built from.

Unlike torch's, they make their parameters with `parameter`, which records each one's role and initialisation.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.kernels.elementwise import rms_norm
from gptoss_train.kernels.loss import LossWatcher, cross_entropy, score_tokens
from gptoss_train.kernels.matmul import linear_fp32
from gptoss_train.model.parameters import ONES, ZEROS, Init, normal, parameter, redeclare


class Adapter(nn.Module):
    """The two matrices of a low-rank adapter. `b` starts at zero, so the adapted matrix starts as it was.

    Beside a `Linear`, `a` is [projections * rank, inputs] and `b` is [outputs, rank], and each of the fused projections
    has rows of its own in both. Beside the routed experts, `a` is [experts, inputs, rank] and `b` is [experts, rank,
    outputs].
    """

    def __init__(self, a_shape: tuple[int, ...], b_shape: tuple[int, ...], role: Role, scale: float) -> None:
        super().__init__()
        self.scale = scale
        is_routed = len(a_shape) == 3
        output_axis = -1 if is_routed else 0
        # This is the variance of peft's initialisation.
        init = Init(std=1 / math.sqrt(3 * a_shape[1]))
        self.a = parameter(*a_shape, role=role, init=init, matrices=(a_shape[output_axis],), split_by_expert=is_routed)
        self.b = parameter(*b_shape, role=role, init=ZEROS, matrices=(b_shape[output_axis],), split_by_expert=is_routed)
        redeclare(self.a, is_adapter=True)
        redeclare(self.b, is_adapter=True)


class Linear(nn.Module):
    """A linear layer. Given several output widths, it fuses as many projections, such as q, k and v, in one matmul."""

    def __init__(self, inputs: int, *outputs: int, bias: bool, role: Role, init: Init) -> None:
        super().__init__()
        self.weight = parameter(sum(outputs), inputs, role=role, init=init, matrices=outputs)
        self.bias = parameter(sum(outputs), role=role, init=ZEROS) if bias else None
        self.output_widths = outputs
        self.weight_lora: Adapter | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Map [tokens, inputs] to [tokens, all the outputs]."""
        out = F.linear(x, self.weight, self.bias)
        adapter = self.weight_lora
        if adapter is None:
            return out
        # On a diagonal, each projection's rows of b meet only its own rows of a.
        b = torch.block_diag(*adapter.b.split(self.output_widths))
        return out.addmm_(F.linear(x, adapter.a), b.T, alpha=adapter.scale)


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

    def forward(self, x: Tensor, tile_tokens: int | None = None) -> Tensor:
        """Normalize each token of [tokens, size], at most `tile_tokens` at a time."""
        return rms_norm(x, self.weight, self.eps, tile_tokens)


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
    """The output head, which gives logits, a summed loss, each token's score, or any other function of its matrix.

    These uses share `forward`, because that is the only place where ZeRO-3 lets a module read its weight.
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
        use: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits, [tokens, vocabulary], or with `labels` the summed cross-entropy.

        Args:
            hidden: [tokens, hidden].
            labels: [tokens], negative where nothing is predicted.
            chunk_tokens: With labels, the number of tokens whose logits exist at once.
            per_token: Whether to return each token's loss and hit in place of the sum. A hit is a label that was the
                likeliest token.
            watch: A callback that gets each token's loss. It is called only if the sum is returned.
            use: A function of `hidden` and the head's matrix, whose result is returned in place of all that.
        """
        if use is not None:
            return use(hidden, self.weight)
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
