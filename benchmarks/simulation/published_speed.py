"""How close is `gptoss plan` to the speeds that others have measured for gpt-oss on GPUs?

    python -m benchmarks.simulation.published_speed [OVERRIDE ...]

Each published run is planned twice with even routing: as our experiment ships, and with that run's own settings as far
as we have them. The figures are tokens a second for each GPU, in bf16. docs/evidence/planner.md has the sources.
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gptoss_train.cli.main import run_command


@dataclass(frozen=True)
class Published:
    """A run that others have measured, with the overrides that plan it."""

    name: str
    tokens_per_second: int  # for each GPU
    gpus: int
    shipped: str  # the overrides that give our experiment on that hardware
    own_settings: str  # and those that add the run's batch and layout
    stage: str = "pretrain"


def _batch(sequences: int, micro_batch_size: int) -> str:
    """Return the overrides for a batch and a micro-batch of so many sequences of 4,096 tokens."""
    return (
        f"stages.pretrain.batch_tokens={sequences * 4096} stages.pretrain.micro_batch_tokens={micro_batch_size * 4096}"
    )


_20B = "experiment=gpt_oss_20b_8xh100"
_120B = "experiment=gpt_oss_120b_64xh100"
_NO_RECOMPUTATION = "memory.recompute=false memory.offload_activations=false"
# Megatron shards only the optimizer's state. We have no pipeline, which its H100 run needs to fit.
_MEGATRON = f"parallel.zero_stage=1 memory.recompute=false {_batch(1280, 4)}"

PUBLISHED = [
    Published("Automodel, 20b, 8 H100", 13_058, 8, _20B, f"parallel.expert=8 {_NO_RECOMPUTATION} {_batch(256, 2)}"),
    Published("Automodel, 120b, 64 H100", 7626, 64, _120B, f"parallel.expert=64 {_NO_RECOMPUTATION} {_batch(512, 2)}"),
    Published("Megatron-Bridge, 120b, 64 H100", 5993, 64, _120B, f"{_MEGATRON} {_batch(1280, 1)}"),
    Published("Megatron-Bridge, 120b, 64 B200", 13_722, 64, f"{_120B} cluster.gpu=b200", _MEGATRON),
    Published(
        "Megatron-Bridge, 120b, 64 GB200",
        16_640,
        64,
        f"{_120B} cluster.gpu=gb200 cluster.gpus_per_node=64",  # a rack is one NVLink domain
        f"{_MEGATRON} parallel.expert=64",
    ),
    Published(
        "Megatron-Bridge, 120b, 64 B300", 15_232, 64, f"{_120B} cluster.gpu=b300 cluster.network_gbps=800", _MEGATRON
    ),
    Published("Halo, 20b, 8 B300", 28_700, 8, f"{_20B} cluster.gpu=b300", f"{_NO_RECOMPUTATION} {_batch(32, 4)}"),
    Published(
        "Halo, 20b, 8 B300, at 131,072",
        9566,
        8,
        f"{_20B} cluster.gpu=b300",
        "parallel.sequence=1 stages.extend.batch_tokens=1048576",
        stage="extend",
    ),
]


def planned(run: Published, overrides: Sequence[str] = ()) -> tuple[float, bool]:
    """Return the plan's tokens a second for each GPU, and whether the stage fits."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        out = Path(folder) / "plan.json"
        run_command("plan", [*run.shipped.split(), "cluster.expert_imbalance=1", *overrides, f"out={out}"])
        stage = json.loads(out.read_text())["stages"][run.stage]
    return stage["tokens_per_second"] / run.gpus, stage["fits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", help="added to every plan, as in parallel.overlap=false")
    extra = parser.parse_args().overrides
    print(f"{'Run':<34}{'published':>10}{'as shipped':>16}{'with its own settings':>31}")
    for run in PUBLISHED:
        cells = []
        for overrides in (extra, [*run.own_settings.split(), *extra]):
            speed, fits = planned(run, overrides)
            cells.append(f"{speed:>10,.0f}  {speed / run.tokens_per_second:.2f}{'' if fits else ' (does not fit)':<15}")
        print(f"{run.name:<34}{run.tokens_per_second:>10,}{''.join(cells)}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
