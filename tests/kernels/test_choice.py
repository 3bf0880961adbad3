import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.kernels.attention import cpu, cuda, operation
from gptoss_train.kernels.attention.backend import WithSinks
from gptoss_train.kernels.attention.selection import BackendChoice, choose_backend, verify_backend
from tests.simulated_gpu.flash_attention import MODULES, stand_in_modules
from tests.support.models import SMALL

CPU, GPU, BF16 = torch.device("cpu"), torch.device("cuda"), torch.bfloat16
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, BF16])


@pytest.fixture
def gpu(monkeypatch):
    """Pretends to a GPU of one generation, with some of the flash-attn packages installed."""

    def pretend(generation, *installed):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
        for backend, name in MODULES.items():
            monkeypatch.setitem(sys.modules, name, stand_in_modules()[name] if backend in installed else None)

    return pretend


def test_auto_takes_torch_on_a_cpu_without_a_warning():
    assert choose_backend("auto", CPU, torch.float32) == BackendChoice("torch")


@pytest.mark.parametrize(
    ("generation", "installed", "chosen"),
    [(9, ["flash4", "flash2"], "flash4"), (10, ["flash4"], "flash4"), (9, ["flash2"], "flash2"),
     (8, ["flash4", "flash2"], "flash2"), (12, ["flash4", "flash2"], "flash2")],
)  # fmt: skip
def test_auto_takes_the_newest_flash_attn_that_can_train_on_the_gpu(gpu, generation, installed, chosen):
    gpu(generation, *installed)
    assert choose_backend("auto", GPU, BF16) == BackendChoice(chosen)


@pytest.mark.parametrize(("generation", "package"), [(9, "flash-attn-4==4.0.0b43"), (8, "flash-attn==2.8.3")])
def test_auto_without_flash_attn_warns_with_the_install_command(gpu, generation, package):
    gpu(generation)
    choice = choose_backend("auto", GPU, BF16)
    assert choice.backend == "torch"
    assert "pip install" in choice.warning and package in choice.warning


@pytest.mark.parametrize(("installed", "chosen"), [(["flash4", "flash2"], "flash2"), (["flash4"], "torch")])
def test_an_amd_gpu_is_neither_given_nor_advised_flash_attn_4(gpu, monkeypatch, installed, chosen):
    gpu(9, *installed)  # as ROCm reports an MI300X
    monkeypatch.setattr(torch.version, "hip", "7.1.0")
    choice = choose_backend("auto", GPU, BF16)
    assert choice.backend == chosen and "flash-attn-4" not in (choice.warning or "")
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        choose_backend("flash4", GPU, BF16)


@pytest.mark.parametrize(("generation", "dtype", "why"), [(9, torch.float32, "precision=bf16"), (7, BF16, "Ampere")])
def test_auto_warns_of_quadratic_memory_where_no_flash_kernel_runs(gpu, generation, dtype, why):
    gpu(generation, "flash4", "flash2")
    choice = choose_backend("auto", GPU, dtype)
    assert choice.backend == "reference"
    assert "quadratic" in choice.warning and why in choice.warning


@pytest.mark.parametrize(
    ("name", "device", "generation", "dtype", "why"),
    [
        ("flash2", CPU, 9, BF16, "needs a CUDA GPU"),
        ("flash4", GPU, 8, BF16, "Hopper"),
        ("flash4", GPU, 9, BF16, "pip install flash-attn-4"),
        ("torch", GPU, 9, torch.float32, "precision=bf16"),
    ],
)
def test_a_named_back_end_never_falls_back(gpu, name, device, generation, dtype, why):
    gpu(generation, "flash2")
    with pytest.raises(UserError, match=f"attention.backend={name} .*{why}.*attention.backend=auto"):
        choose_backend(name, device, dtype)


def test_the_draft_of_flash4_inside_flash_attn_2_is_not_taken_for_it(gpu, monkeypatch):
    gpu(9, "flash2")
    draft = SimpleNamespace(_flash_attn_bwd=lambda q, k, v, out, dout, lse: None)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", draft)
    assert choose_backend("auto", GPU, BF16) == BackendChoice("flash2")
    with pytest.raises(UserError, match="too old to train sinks"):
        choose_backend("flash4", GPU, BF16)


@both_precisions
@pytest.mark.parametrize(
    "model",
    [SMALL, ModelConfig(), replace(SMALL, num_attention_heads=1, num_key_value_heads=1, head_dim=8),
     replace(SMALL, head_dim=96, sliding_window=4096), replace(SMALL, sliding_window=1)],
    ids=["small", "20b", "one head", "wide window", "narrow window"],
)  # fmt: skip
def test_start_up_check_passes_a_right_kernel(model, dtype):
    assert verify_backend("torch", model, CPU, dtype) is None


@both_precisions
@pytest.mark.parametrize("name", ["flash2", "flash4"])
@pytest.mark.parametrize("left", [126, 128])
def test_start_up_check_passes_flash_attn_and_catches_a_window_off_by_one(name, left, dtype, monkeypatch):
    monkeypatch.setitem(sys.modules, MODULES[name], stand_in_modules()[MODULES[name]])
    verify_backend(name, SMALL, CPU, dtype)
    monkeypatch.setattr(cuda, "flash_window", lambda window: (left, 0))
    with pytest.raises(UserError, match=f"{name} .* start-up check .* windowed layer"):
        verify_backend(name, SMALL, CPU, dtype)


class DroppedSink(WithSinks):
    def forward(self, inputs):
        return self.plain_forward(inputs)


class RescaledOnly(WithSinks):
    """What autograd makes of out * sigmoid(lse - sink), when the kernel drops the gradient of its lse."""

    def backward(self, inputs, out, lse, grad):
        plain_out, plain_lse = self.plain_forward(inputs)
        scaled = grad * (plain_lse - lse).exp().T[..., None]
        sink_gradient = super().backward(inputs, out, lse, grad)[3]
        return *self.plain_backward(inputs, plain_out, plain_lse, scaled.to(grad.dtype)), sink_gradient


@both_precisions
@pytest.mark.parametrize(("fault", "symptom"), [(DroppedSink, "output"), (RescaledOnly, "dq")])
def test_start_up_check_catches_wrong_sinks(fault, symptom, dtype, monkeypatch):
    monkeypatch.setattr(operation, "TORCH_CPU", fault(cpu.TORCH_CPU.plain_forward, cpu.TORCH_CPU.plain_backward))
    with pytest.raises(UserError, match=f"its {symptom} is off"):
        verify_backend("torch", SMALL, CPU, dtype)


def test_a_kernel_that_refuses_the_head_size_gets_a_message(monkeypatch):
    def refuse(inputs):
        raise RuntimeError("head dimension at most 8")

    monkeypatch.setattr(operation, "TORCH_CPU", WithSinks(refuse, None))
    with pytest.raises(UserError, match=r"model.head_dim=16 .* at most 8.* attention.backend"):
        verify_backend("torch", SMALL, CPU, torch.float32)
