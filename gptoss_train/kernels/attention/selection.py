"""Choosing an attention back end, and proving it right on the real device before a run depends on it.

A flash kernel that was built for another torch or CUDA, or that counts its window differently, may run and give wrong
gradients. So at start-up the chosen kernel is compared with the float64 reference, at the model's own head shapes.
"""

import importlib
import inspect
from dataclasses import dataclass

import torch
from torch import Tensor

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.parallelism import ATTENTION_BACKENDS
from gptoss_train.errors import UserError
from gptoss_train.kernels.attention.operation import attention
from gptoss_train.kernels.documents import Documents
from gptoss_train.kernels.fusion import fusion

# The back ends that are separate packages.
_MODULES = {
    "flash4": "flash_attn.cute.interface",
    "flash2": "flash_attn.flash_attn_interface",
}
_INSTALL = {
    "flash4": (
        "pip install flash-attn-4==4.0.0b43 'nvidia-cutlass-dsl[cu13]==4.9.0' quack-kernels==0.6.5 "
        "apache-tvm-ffi==0.1.16"
    ),
    "flash2": "pip install --no-build-isolation flash-attn==2.8.3",
}
# The major compute capabilities on which flash-attn-4 has a backward pass with sinks.
_FLASH4_GENERATIONS = (9, 10)

# Relative error against float64. Rounding stays well below these, and a misplaced sink or window lands far above.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
_CHECKED_TENSORS = ("output", "dq", "dk", "dv", "dsink")
_LARGEST_CHECKED_WINDOW = 256


@dataclass(frozen=True)
class BackendChoice:
    """The attention back end that a run uses, with a warning if a faster one could not be used."""

    backend: str
    warning: str | None = None


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    """Resolve `attention.backend`. `auto` takes the fastest that can run, and a named back end never falls back."""
    if requested != "auto":
        reason = _why_unusable(requested, device, dtype)
        if reason:
            raise UserError(f"attention.backend={requested} {reason}. Or use attention.backend=auto.")
        return BackendChoice(requested)

    backend = next(name for name in ATTENTION_BACKENDS if not _why_unusable(name, device, dtype))
    # A GPU that uses neither flash-attn package gets a warning that says why.
    if device.type != "cuda" or backend in _MODULES:
        return BackendChoice(backend)
    if backend == "reference":
        reason = _why_unusable("torch", device, dtype)
        return BackendChoice(backend, f"Attention will take memory quadratic in the length: a flash kernel {reason}.")
    fastest = "flash2" if _why_gpu_lacks_flash4(device) else "flash4"
    reason = _why_unusable(fastest, device, dtype)
    return BackendChoice(backend, f"Using torch's own attention kernel, because {fastest} {reason}")


def _why_unusable(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why a back end cannot run, as words that follow its name. None if it can."""
    if backend == "reference":
        return None
    if device.type != "cuda":
        return None if backend == "torch" else "needs a CUDA GPU, and this run is on the CPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return "needs precision=bf16 on a GPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "needs an Ampere GPU or a later one"
    if backend == "flash4":
        return _why_gpu_lacks_flash4(device) or _why_not_importable(backend)
    if backend == "flash2":
        return _why_not_importable(backend)
    return None


def _why_gpu_lacks_flash4(device: torch.device) -> str | None:
    """Return why flash-attn-4 cannot train on this GPU. None if it can."""
    # ROCm calls AMD's GPUs `cuda`, and gives them generations like NVIDIA's.
    if torch.version.hip:
        return "needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device)[0] not in _FLASH4_GENERATIONS:
        return "trains on Hopper and data-centre Blackwell GPUs only"
    return None


def _why_not_importable(backend: str) -> str | None:
    """Return what is wrong with a back end's package, and how to install it. None if it can be used."""
    try:
        module = importlib.import_module(_MODULES[backend])
    except Exception as error:  # A build for another torch, CUDA or CUTLASS fails in many ways.
        return f"cannot be imported ({error}). Install it with: {_INSTALL[backend]}"
    # flash-attn 2.8.3 holds an early draft of flash-attn-4, under the same module name.
    if backend == "flash4" and "learnable_sink" not in inspect.signature(module._flash_attn_bwd).parameters:
        return f"is too old to train sinks. Uninstall flash-attn, then run: {_INSTALL[backend]}"
    return None


# torch.compile stays off. It tunes a kernel for the first sizes that it sees, and this check's are far too small.
@fusion(False)
def verify_backend(
    backend: str,
    model: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Refuse a back end whose output or gradients differ from the float64 reference, at the model's head shapes."""
    test_window = min(model.sliding_window, _LARGEST_CHECKED_WINDOW)
    # One document is longer than the window, one is a single token, and none is a multiple of a kernel's block.
    lengths = (test_window + 75, 1, 52)
    # Both sides start from the same rounded values, so that only the kernel's own error counts.
    exact_inputs = _make_test_inputs(model, sum(lengths), test_window)
    *inputs, grad = (x.to(dtype) for x in exact_inputs)

    # Each kind of layer that the model has is checked once.
    windows = dict.fromkeys(test_window if layer_window else None for layer_window in model.windows)
    for window in windows:
        exact_leaves = _make_leaves(inputs, torch.device("cpu"), torch.float64)
        exact = _attend(exact_leaves, lengths, window, "reference")
        # A sink's gradient sums <grad, out> over tokens. Terms of mixed signs could cancel and leave only rounding
        # error, so `grad` is flipped wherever a term would be negative.
        grad_dot_out = (grad * exact.detach()).sum(-1, keepdim=True)
        aligned_grad = grad * grad_dot_out.sign()
        expected = (exact.detach(), *torch.autograd.grad(exact, exact_leaves, aligned_grad))

        try:
            leaves = _make_leaves(inputs, device, dtype)
            out = _attend(leaves, lengths, window, backend)
            gradients = torch.autograd.grad(out, leaves, aligned_grad.to(device, dtype))
        except (RuntimeError, AssertionError, ValueError) as failure:
            raise UserError(
                f"The {backend} attention back end cannot run {model.num_attention_heads} heads of model.head_dim="
                f"{model.head_dim} on {device} ({failure}). Choose another attention.backend."
            ) from failure

        actual = (out.detach(), *gradients)
        for name, got, want in zip(_CHECKED_TENSORS, actual, expected, strict=True):
            difference = (got.cpu() - want).norm()
            error = float(difference / want.norm().clamp(min=1e-30))
            if not error <= _TOLERANCE[dtype]:  # This also catches a NaN.
                raise UserError(
                    f"The {backend} attention back end failed its start-up check on {device}: on a "
                    f"{'windowed' if window else 'full'} layer its {name} is off by {error:.2g} "
                    f"(limit {_TOLERANCE[dtype]:g}). Reinstall it, or choose another attention.backend."
                )


def _make_test_inputs(model: ModelConfig, tokens: int, window: int) -> tuple[Tensor, ...]:
    """Return q, k, v, sinks and the output's gradient, such that a fault shows far above bf16's rounding."""
    generator = torch.Generator().manual_seed(0)
    heads = model.num_attention_heads
    kv_heads = model.num_key_value_heads
    q = torch.randn(tokens, heads, model.head_dim, generator=generator)
    k = torch.randn(tokens, kv_heads, model.head_dim, generator=generator)
    v = torch.randn(tokens, kv_heads, model.head_dim, generator=generator)
    grad = torch.randn(tokens, heads, model.head_dim, generator=generator)

    # To expose a window that is off by one, 16 queries score about 8 on the key just outside their window, and 15 more
    # on the oldest key inside it.
    first_keys = k[:32].repeat_interleave(heads // kv_heads, dim=1)
    aimed = first_keys * 8 / model.head_dim**0.5
    q[window : window + 16] = aimed[:16]
    q[window + 16 : window + 31] = aimed[17:]
    return q, k, v, torch.linspace(3, 7, heads), grad


def _make_leaves(inputs: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Copy the inputs to a device and dtype, as tensors that collect gradients."""
    return [x.detach().to(device, dtype).requires_grad_() for x in inputs]


def _attend(
    leaves: list[Tensor],
    lengths: tuple[int, ...],
    window: int | None,
    backend: str,
) -> Tensor:
    """Run a back end on q, k, v and the sinks, as documents of these lengths."""
    q, k, v, sinks = leaves
    return attention(
        q,
        k,
        v,
        sinks,
        documents=Documents(lengths, q.device),
        window=window,
        backend=backend,
    )
