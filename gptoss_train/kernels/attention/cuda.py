"""The three CUDA kernels: flash-attn-4, flash-attn 2, and the copy of the latter inside torch."""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.attention.backend import AttentionInputs, WithSinks


def flash_window(window: int) -> tuple[int, int]:
    # flash-attn counts the keys to the left of the query; our window includes the query itself.
    return (window - 1, 0)


def _longest(inputs: AttentionInputs) -> int:
    # An upper bound will do. At exactly 1, FlashAttention-2 takes a decoding path with its own layout of the lse.
    return max(inputs.documents.longest, 2)


def _flash_arguments(inputs: AttentionInputs) -> dict[str, Any]:
    """What both packages take, forward and backward, under the same names."""
    documents = inputs.documents
    return {
        "q": inputs.q,
        "k": inputs.k,
        "v": inputs.v,
        "cu_seqlens_q": documents.cu_seqlens,
        "cu_seqlens_k": documents.cu_seqlens,
        "max_seqlen_q": _longest(inputs),
        "max_seqlen_k": _longest(inputs),
        "softmax_scale": inputs.q.shape[-1] ** -0.5,
        "causal": True,
    }


class Flash4:
    """It has sinks of its own, and its log-sum-exp counts them."""

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        from flash_attn.cute.interface import flash_attn_varlen_func

        window = flash_window(inputs.window) if inputs.window else (None, None)
        return flash_attn_varlen_func(
            **_flash_arguments(inputs), window_size=window, learnable_sink=inputs.sinks, return_lse=True
        )

    def backward(self, inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        from flash_attn.cute.interface import _flash_attn_bwd

        left, right = flash_window(inputs.window) if inputs.window else (None, None)
        return _flash_attn_bwd(
            **_flash_arguments(inputs), out=out, dout=grad, lse=lse,
            window_size_left=left, window_size_right=right, learnable_sink=inputs.sinks,
        )  # fmt: skip


def _flash2_forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    window = flash_window(inputs.window) if inputs.window else (-1, -1)
    out, lse, _ = flash_attn_varlen_func(**_flash_arguments(inputs), window_size=window, return_attn_probs=True)
    return out, lse


def _flash2_backward(inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

    left, right = flash_window(inputs.window) if inputs.window else (-1, -1)
    dq, dk, dv = (torch.empty_like(x) for x in (inputs.q, inputs.k, inputs.v))
    _flash_attn_varlen_backward(
        **_flash_arguments(inputs), dout=grad, out=out, softmax_lse=lse, dq=dq, dk=dk, dv=dv, dropout_p=0.0,
        window_size_left=left, window_size_right=right, softcap=0.0, alibi_slopes=None, deterministic=False,
    )  # fmt: skip
    return dq, dk, dv


def _torch_arguments(inputs: AttentionInputs) -> dict[str, Any]:
    documents = inputs.documents
    left, right = flash_window(inputs.window) if inputs.window else (None, None)
    return {
        "query": inputs.q,
        "key": inputs.k,
        "value": inputs.v,
        "cum_seq_q": documents.cu_seqlens,
        "cum_seq_k": documents.cu_seqlens,
        "max_q": _longest(inputs),
        "max_k": _longest(inputs),
        "dropout_p": 0.0,
        "is_causal": True,
        "window_size_left": left,
        "window_size_right": right,
    }


def _torch_forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._flash_attention_forward(**_torch_arguments(inputs), return_debug_mask=False)
    return out, lse


def _torch_backward(inputs: AttentionInputs, out: Tensor, lse: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    no_dropout_state = torch.empty(2, dtype=torch.uint64, device=out.device)
    return torch.ops.aten._flash_attention_backward(
        **_torch_arguments(inputs), grad_out=grad, out=out, logsumexp=lse,
        rng_state=no_dropout_state, unused=no_dropout_state,
    )  # fmt: skip


FLASH4 = Flash4()
FLASH2 = WithSinks(_flash2_forward, _flash2_backward)
TORCH_CUDA = WithSinks(_torch_forward, _torch_backward)
