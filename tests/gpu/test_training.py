import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.gpu.device import DEVICE, REHEARSAL, needs_gpu
from tests.ranks import ROOT, TORCHRUN, environment
from tests.runs import TinyRun, command

pytestmark = needs_gpu
SETTINGS = [
    f"device={DEVICE.type}", "precision=bf16", "model.num_attention_heads=8", "model.num_key_value_heads=1",
    "model.head_dim=64", "model.hidden_size=64", "stages.pretrain.lr=1e-3", "stages.extend.seq_len=256",
    "stages.extend.batch_tokens=512", "stages.extend.recompute=true",
]  # fmt: skip


def train(corpus, folder, optimizer, *layout):
    """Runs on each rank: one whole run, and one that is stopped and resumed under each ZeRO stage and offload."""
    launches = [
        ("whole", "parallel.zero_stage=1"),
        ("resumed", "parallel.zero_stage=1", "run.stop_at_step=2", *layout),
        ("resumed", "parallel.zero_stage=1", "run.stop_at_step=3", "memory.offload_optimizer=true", *layout),
        ("resumed", "parallel.zero_stage=3", "run.stop_at_step=5", *layout),
        ("resumed", "parallel.zero_stage=3", "run.stop_at_step=6", "memory.offload_optimizer=true", *layout),
        ("resumed", "parallel.zero_stage=2", *layout),
    ]
    chosen = [f"optimizer={optimizer}", "diagnostics.every_steps=2", *["optimizer.qk_clip=6"] * (optimizer == "muon")]
    for name, *overrides in launches:
        result = command(
            "train", TinyRun(None, Path(corpus), Path(folder) / name).arguments(*SETTINGS, *chosen, *overrides)
        )
        assert result["error"] is None, result


@pytest.mark.parametrize(("count", "optimizer"), [(1, "adamw"), (2, "adamw"), (1, "muon"), (2, "muon")])
def test_a_deepspeed_run_resumed_under_each_zero_stage_follows_the_whole_run(count, optimizer, corpus_file, tmp_path):
    if not REHEARSAL and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    launcher = (
        [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"] if count > 1 else [sys.executable]
    )
    layout = ["parallel.expert=2", "parallel.sequence=2"] if count > 1 else []
    script = ["-m", "tests.gpu.test_training", corpus_file, tmp_path, optimizer, *layout]
    variables = {name: value for name, value in environment().items() if name != "CUDA_VISIBLE_DEVICES"}
    variables |= {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "PYTHONPATH") if name in os.environ}
    subprocess.run([*launcher, *script], env=variables, cwd=ROOT, check=True, timeout=600)
    whole, resumed = (TinyRun(None, corpus_file, tmp_path / name).records() for name in ("whole", "resumed"))
    assert [row["step"] for row in resumed] == list(range(1, 8))
    assert not any(row["skipped"] for row in whole + resumed)
    assert whole[-1]["loss"] < whole[0]["loss"] - 0.3
    for key, tolerance in (("loss", 5e-3), ("grad_norm", 5e-2)):
        assert [row[key] for row in resumed] == pytest.approx([row[key] for row in whole], rel=tolerance)


if __name__ == "__main__":
    train(*sys.argv[1:])
