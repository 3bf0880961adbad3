"""The output head and the loss of distillation as one operation, a chunk of tokens at a time.

With p the student's distribution over the whole vocabulary, q the teacher's, and w the token's weight:

    loss of a token = (1 - w) * cross-entropy + w * sum(q * (log q - log p))
    gradient of its logits = p - w * q - (1 - w) * one_hot(label)

Each chunk's logits of both models are computed from their hidden states, so neither's ever exist for all tokens.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gptoss_train.kernels.fusion import fused, upcast
from gptoss_train.kernels.loss import chunked_head_loss


class TeacherTargets(NamedTuple):
    """What a teacher predicts for some tokens, before its head. None of it has a gradient."""

    hidden: Tensor  # [tokens, the teacher's hidden size]
    head: Tensor  # [vocabulary, the teacher's hidden size]
    weights: Tensor  # [tokens], in fp32 or better: the weight of each token's KL, which is 0 where it has none


def distillation_loss_reference(hidden: Tensor, head: Tensor, labels: Tensor, teacher: TeacherTargets) -> Tensor:
    """Compute the summed loss from all the logits at once."""
    is_predicted = labels >= 0
    log_p = (hidden @ head.T).log_softmax(-1)[is_predicted]
    log_q = (teacher.hidden @ teacher.head.T).log_softmax(-1)[is_predicted]
    cross_entropy = -log_p.gather(1, labels[is_predicted, None])[:, 0]
    divergence = (log_q.exp() * (log_q - log_p)).sum(-1)
    weights = teacher.weights[is_predicted]
    return ((1 - weights) * cross_entropy + weights * divergence).sum()


def distillation_loss(
    hidden: Tensor,
    head: Tensor,
    labels: Tensor,
    teacher: TeacherTargets,
    chunk_tokens: int,
    watch: Callable[[Tensor, Tensor], None],
) -> Tensor:
    """Return the loss summed over the predicted tokens, in fp32 or better.

    Args:
        hidden: [tokens, hidden], the student's, after its final norm.
        head: [vocabulary, hidden], the student's.
        labels: [tokens], negative where nothing is predicted.
        teacher: The teacher's side, for the same tokens.
        chunk_tokens: The number of tokens whose logits exist at once.
        watch: A callback that gets each token's cross-entropy and its KL. Both are 0 where they do not count.
    """
    cross_entropies = []
    divergences = []

    def differentiate(logits: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        weights = teacher.weights[chunk]
        teacher_logits = teacher.hidden[chunk] @ teacher.head.T
        cross_entropy, divergence, gradient = _losses_and_gradient(logits, teacher_logits, labels[chunk], weights)
        cross_entropies.append(cross_entropy[:, 0])
        divergences.append(divergence[:, 0])
        return torch.lerp(cross_entropy, divergence, weights[:, None]), gradient

    loss = chunked_head_loss(hidden, head, chunk_tokens, differentiate)
    watch(torch.cat(cross_entropies), torch.cat(divergences))
    return loss


@fused(logits=0, teacher_logits=0, labels=0, weights=0)
def _losses_and_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's cross-entropy and KL, both [tokens, 1], and the gradient of the summed loss."""
    index = labels.clamp(min=0)[:, None]
    is_predicted = (labels >= 0)[:, None]
    weights = weights[:, None]
    is_distilled = is_predicted & (weights > 0)

    log_p = upcast(logits).log_softmax(-1)
    log_q = upcast(teacher_logits).log_softmax(-1)
    log_p_label = log_p.gather(1, index)
    q = log_q.exp()
    q_label = q.gather(1, index)
    divergence = log_q.sub_(log_p).mul_(q).sum(-1, keepdim=True)

    # The label's entry is written on its own, because subtracting from a rounded probability would lose its digits.
    gradient = log_p.exp_().addcmul_(q, -weights).mul_(is_predicted).to(logits.dtype)
    at_label = (log_p_label.expm1() + weights * (1 - q_label)) * is_predicted
    gradient.scatter_(1, index, at_label.to(logits.dtype))
    return -log_p_label * is_predicted, divergence * is_distilled, gradient
