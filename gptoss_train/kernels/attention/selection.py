"""Choosing a back end, and proving it right on the real device before a run depends on it."""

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

_MODULES = {"flash4": "flash_attn.cute.interface", "flash2": "flash_attn.flash_attn_interface"}
_INSTALL = {
    "flash4": (
        "pip install flash-attn-4==4.0.0b43 'nvidia-cutlass-dsl[cu13]==4.9.0' quack-kernels==0.6.5 "
        "apache-tvm-ffi==0.1.16"
    ),
    "flash2": "pip install --no-build-isolation flash-attn==2.8.3",
}
_FLASH4_GENERATIONS = (9, 10)  # elsewhere it has no backward pass with sinks

# Relative error against float64. Rounding stays well below these, and a misplaced sink or window lands far above.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class BackendChoice:
    backend: str
    warning: str | None = None


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> BackendChoice:
    """A named back end never falls back. `auto` takes the fastest that can run."""
    if requested != "auto":
        if obstacle := _obstacle(requested, device, dtype):
            raise UserError(f"attention.backend={requested} {obstacle}. Or use attention.backend=auto.")
        return BackendChoice(requested)
    backend = next(name for name in ATTENTION_BACKENDS if not _obstacle(name, device, dtype))
    if device.type != "cuda" or backend in _MODULES:
        return BackendChoice(backend)
    if backend == "reference":
        why = _obstacle("torch", device, dtype)
        return BackendChoice(backend, f"Attention will take memory quadratic in the length: a flash kernel {why}.")
    best = "flash2" if _flash4_obstacle(device) else "flash4"
    return BackendChoice(
        backend, f"Using torch's own attention kernel, because {best} {_obstacle(best, device, dtype)}"
    )


def _obstacle(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if backend == "reference" or (backend == "torch" and device.type != "cuda"):
        return None
    if device.type != "cuda":
        return "needs a CUDA GPU, and this run is on the CPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return "needs precision=bf16 on a GPU"
    if torch.cuda.get_device_capability(device)[0] < 8:
        return "needs an Ampere GPU or a later one"
    if backend == "flash4" and (obstacle := _flash4_obstacle(device)):
        return obstacle
    return _import_obstacle(backend) if backend in _MODULES else None


def _flash4_obstacle(device: torch.device) -> str | None:
    if torch.version.hip:  # ROCm calls AMD's GPUs `cuda`, and gives them generations like NVIDIA's
        return "needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device)[0] not in _FLASH4_GENERATIONS:
        return "trains on Hopper and data-centre Blackwell GPUs only"
    return None


def _import_obstacle(backend: str) -> str | None:
    try:
        module = importlib.import_module(_MODULES[backend])
    except Exception as error:  # a build for another torch, CUDA or CUTLASS fails in many ways
        return f"cannot be imported ({error}). Install it with: {_INSTALL[backend]}"
    # flash-attn 2.8.3 holds an early draft of flash-attn-4, under the same module name.
    if backend == "flash4" and "learnable_sink" not in inspect.signature(module._flash_attn_bwd).parameters:
        return f"is too old to train sinks. Uninstall flash-attn, then run: {_INSTALL[backend]}"
    return None


def _telling_inputs(model: ModelConfig, tokens: int, window: int) -> tuple[Tensor, ...]:
    """q, k, v, sinks and the output's gradient, such that a fault shows far above bf16's rounding."""
    generator = torch.Generator().manual_seed(0)
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads
    q, k, v, grad = (
        torch.randn(tokens, count, model.head_dim, generator=generator) for count in (heads, kv_heads, kv_heads, heads)
    )
    # Some queries score about 8 on the first key outside their window, and some on the last key inside it.
    aimed = k[:32].repeat_interleave(heads // kv_heads, dim=1) * 8 / model.head_dim**0.5
    q[window : window + 16], q[window + 16 : window + 31] = aimed[:16], aimed[17:]
    return q, k, v, torch.linspace(3, 7, heads), grad


# The compiler tunes a kernel for the first sizes that it sees, and these are far too small.
@fusion(False)
def verify_backend(backend: str, model: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Compare the output and every gradient with the float64 twin, at the model's head shapes."""
    reach = min(model.sliding_window, 256)
    lengths = (reach + 75, 1, 52)
    *inputs, grad = (x.to(dtype) for x in _telling_inputs(model, sum(lengths), reach))

    def run(name: str, window: int | None, where: torch.device, precision: torch.dtype) -> tuple[Tensor, ...]:
        q, k, v, sinks = (x.detach().to(where, precision).requires_grad_() for x in inputs)
        return attention(q, k, v, sinks, Documents(lengths, where), window, name), q, k, v, sinks

    for window in dict.fromkeys(window and reach for window in model.windows):
        exact, *exact_leaves = run("reference", window, torch.device("cpu"), torch.float64)
        # A sink's gradient sums grad . out over tokens. With mixed signs, rounding could be all that is left of it.
        aligned = grad * (grad * exact.detach()).sum(-1, keepdim=True).sign()
        expected = exact.detach(), *torch.autograd.grad(exact, exact_leaves, aligned)
        try:
            out, *leaves = run(backend, window, device, dtype)
            found = out.detach(), *torch.autograd.grad(out, leaves, aligned.to(device, dtype))
        except (RuntimeError, AssertionError, ValueError) as refusal:
            raise UserError(
                f"The {backend} attention back end cannot run {model.num_attention_heads} heads of model.head_dim="
                f"{model.head_dim} on {device} ({refusal}). Choose another attention.backend."
            ) from refusal
        for name, got, want in zip(("output", "dq", "dk", "dv", "dsink"), found, expected, strict=True):
            error = float((got.cpu() - want).norm() / want.norm().clamp(min=1e-30))
            if not error <= _TOLERANCE[dtype]:
                raise UserError(
                    f"The {backend} attention back end failed its start-up check on {device}: on a "
                    f"{'windowed' if window else 'full'} layer its {name} is off by {error:.2g} "
                    f"(limit {_TOLERANCE[dtype]:g}). Reinstall it, or choose another attention.backend."
                )
