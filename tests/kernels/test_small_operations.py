import platform
import subprocess
import sys

import pytest
import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.kernels.elementwise import rms_norm
from gptoss_train.kernels.matmul import linear_fp32
from gptoss_train.model.layers import Embedding
from tests.kernels.cases import Case


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [0, 1, 77])
@pytest.mark.parametrize("operation", [Case.norm, Case.rotary, Case.router])
def test_output_and_every_gradient_match_float64(operation, tokens, dtype):
    operation(Case(dtype), tokens)


def test_a_router_without_a_bias_matches_float64():
    Case().router(9, bias=False)


def test_router_logits_that_would_tie_in_bf16_differ():
    x, weight = torch.tensor([[256, 1]]).bfloat16(), torch.tensor([[1, 0], [1, 1]]).bfloat16()
    assert linear_fp32(x, weight, None).tolist() == [[256, 257]]


def test_bf16_norm_weight_and_embedding_gradients_are_summed_in_fp32():
    embedding = Embedding(ModelConfig(vocab_size=2, hidden_size=8)).bfloat16()
    weight = torch.ones(8, dtype=torch.bfloat16, requires_grad=True)
    embedding(torch.zeros(4096, dtype=torch.long)).sum().backward()
    rms_norm(torch.ones(4096, 8, dtype=torch.bfloat16), weight, 1e-5).sum().backward()
    assert embedding.weight.grad[0].tolist() == weight.grad.tolist() == [4096] * 8


REALLOCATE = """
import resource
from gptoss_train.engine.machine import keep_freed_memory
keep_freed_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**23 for _ in range(8)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_freed_memory_is_reused_without_page_faults():
    def faults(script):
        return int(subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=600, check=True).stdout)

    assert faults(REALLOCATE) * 10 < faults(REALLOCATE.replace("keep_freed_memory()", ""))
