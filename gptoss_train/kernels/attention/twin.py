"""Attention as the definition states it, with a tokens x tokens matrix for each document."""

import math

import torch
from torch import Tensor

from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import upcast


def attention_twin(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, documents: Documents, window: int | None) -> Tensor:
    pieces = zip(*(upcast(x).split(list(documents.lengths)) for x in (q, k, v)), strict=True)
    return torch.cat([_one_document(q, k, v, upcast(sinks), window) for q, k, v in pieces]).to(q.dtype)


def lse_twin(q: Tensor, k: Tensor, sinks: Tensor, documents: Documents, window: int | None) -> Tensor:
    pieces = zip(*(upcast(x).split(list(documents.lengths)) for x in (q, k)), strict=True)
    return torch.cat([_logits(q, k, upcast(sinks), window).logsumexp(-1) for q, k in pieces], dim=1)


def _one_document(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, window: int | None) -> Tensor:
    v = v.repeat_interleave(q.shape[1] // v.shape[1], dim=1)
    return torch.einsum("hqk,khd->qhd", _logits(q, k, sinks, window).softmax(-1)[..., :-1], v)


def _logits(q: Tensor, k: Tensor, sinks: Tensor, window: int | None) -> Tensor:
    """[heads, queries, keys and then the sink]."""
    tokens, heads, dim = q.shape
    k = k.repeat_interleave(heads // k.shape[1], dim=1)
    place = torch.arange(tokens, device=q.device)
    distance = place[:, None] - place
    visible = (distance >= 0) & (distance < (window or tokens))
    scores = (torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(dim)).masked_fill(~visible, -math.inf)
    return torch.cat([scores, sinks[:, None, None].expand(heads, tokens, 1)], dim=-1)
