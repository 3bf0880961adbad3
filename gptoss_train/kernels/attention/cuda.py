"""The three CUDA attention kernels: flash-attn-4, flash-attn 2, and the copy of the latter inside torch.

All take packed documents and a window as they are. Only flash-attn-4 has sinks, and `WithSinks` adds them to the
others. The backward passes are called directly, because they must be given our own output and log-sum-exp.

The two flash-attn packages are optional, so each is imported where it is used.
"""

from typing import Any

import torch
from torch import Tensor

from gptoss_train.kernels.attention.backend import AttentionInputs, WithSinks


def flash_window(window: int) -> tuple[int, int]:
    """Convert our window, which includes the query itself, to flash-attn's counts of keys to its left and right."""
    return (window - 1, 0)


def _window_size(inputs: AttentionInputs, unlimited: int | None) -> tuple[int | None, int | None]:
    """Return a kernel's left and right window. `unlimited` is that kernel's value for no window."""
    if inputs.window:
        return flash_window(inputs.window)
    return (unlimited, unlimited)


def _max_seqlen(inputs: AttentionInputs) -> int:
    """Return the bound on a document's length that a kernel sizes its grid by."""
    # An upper bound will do. At exactly 1, FlashAttention-2 takes a decoding path with its own layout of the lse.
    return max(inputs.documents.longest, 2)


def _flash_arguments(inputs: AttentionInputs) -> dict[str, Any]:
    """Return the arguments that both flash-attn packages take, forward and backward, under the same names."""
    documents = inputs.documents
    return {
        "q": inputs.q,
        "k": inputs.k,
        "v": inputs.v,
        "cu_seqlens_q": documents.cu_seqlens,
        "cu_seqlens_k": documents.cu_seqlens,
        "max_seqlen_q": _max_seqlen(inputs),
        "max_seqlen_k": _max_seqlen(inputs),
        "softmax_scale": inputs.q.shape[-1] ** -0.5,
        "causal": True,
    }


class Flash4:
    """flash-attn-4 as an `AttentionKernel`. It has sinks of its own, and its log-sum-exp counts them."""

    def forward(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp."""
        from flash_attn.cute.interface import flash_attn_varlen_func

        return flash_attn_varlen_func(
            **_flash_arguments(inputs),
            window_size=_window_size(inputs, unlimited=None),
            learnable_sink=inputs.sinks,
            return_lse=True,
        )

    def backward(
        self,
        inputs: AttentionInputs,
        out: Tensor,
        lse: Tensor,
        grad: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the gradients of q, k, v and the sinks."""
        from flash_attn.cute.interface import _flash_attn_bwd

        left, right = _window_size(inputs, unlimited=None)
        return _flash_attn_bwd(
            **_flash_arguments(inputs),
            out=out,
            dout=grad,
            lse=lse,
            window_size_left=left,
            window_size_right=right,
            learnable_sink=inputs.sinks,
        )


def _flash2_forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, without sinks, from flash-attn 2."""
    from flash_attn.flash_attn_interface import flash_attn_varlen_func

    out, lse, _ = flash_attn_varlen_func(
        **_flash_arguments(inputs),
        window_size=_window_size(inputs, unlimited=-1),
        return_attn_probs=True,
    )
    return out, lse


def _flash2_backward(
    inputs: AttentionInputs,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
) -> tuple[Tensor, ...]:
    """Return dq, dk and dv from flash-attn 2, which fills tensors that it is given."""
    from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

    left, right = _window_size(inputs, unlimited=-1)
    dq = torch.empty_like(inputs.q)
    dk = torch.empty_like(inputs.k)
    dv = torch.empty_like(inputs.v)
    _flash_attn_varlen_backward(
        **_flash_arguments(inputs),
        dout=grad,
        out=out,
        softmax_lse=lse,
        dq=dq,
        dk=dk,
        dv=dv,
        dropout_p=0.0,
        window_size_left=left,
        window_size_right=right,
        softcap=0.0,
        alibi_slopes=None,
        deterministic=False,
    )
    return dq, dk, dv


def _torch_arguments(inputs: AttentionInputs) -> dict[str, Any]:
    """Return the arguments that both passes of torch's own kernel take."""
    documents = inputs.documents
    left, right = _window_size(inputs, unlimited=None)
    return {
        "query": inputs.q,
        "key": inputs.k,
        "value": inputs.v,
        "cum_seq_q": documents.cu_seqlens,
        "cum_seq_k": documents.cu_seqlens,
        "max_q": _max_seqlen(inputs),
        "max_k": _max_seqlen(inputs),
        "dropout_p": 0.0,
        "is_causal": True,
        "window_size_left": left,
        "window_size_right": right,
    }


def _torch_forward(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, without sinks, from torch's own kernel."""
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        **_torch_arguments(inputs),
        return_debug_mask=False,
    )
    return out, lse


def _torch_backward(
    inputs: AttentionInputs,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
) -> tuple[Tensor, ...]:
    """Return dq, dk and dv from torch's own kernel."""
    no_dropout_state = torch.empty(2, dtype=torch.uint64, device=out.device)
    return torch.ops.aten._flash_attention_backward(
        **_torch_arguments(inputs),
        grad_out=grad,
        out=out,
        logsumexp=lse,
        rng_state=no_dropout_state,
        unused=no_dropout_state,
    )


FLASH4 = Flash4()
FLASH2 = WithSinks(_flash2_forward, _flash2_backward)
TORCH_CUDA = WithSinks(_torch_forward, _torch_backward)
