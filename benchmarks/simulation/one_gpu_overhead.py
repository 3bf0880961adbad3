"""What do decoding, offloading and running in pieces add to a step on one GPU? An estimate, by timeline.py's replay.

    python -m benchmarks.simulation.one_gpu_overhead experiment=adapt_20b_1gpu [OVERRIDE ...]

The control is the same step of one sequence with its frozen experts in bf16, whole layers, and nothing offloaded. It
trains the same parameters, and needs far more memory. The GPU is an H100 unless `cluster.gpu` names another.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.simulation import timeline
from gptoss_train.formatting import GIB, format_table

TARGET = 0.15
# The replay has no host for the optimizer. On one GPU, ZeRO-1 runs the same kernels as ZeRO-3 but for a few copies.
COMMON = ["memory.offload_optimizer=false", "parallel.zero_stage=1", "stages.extend.batch_tokens=131072"]
WHOLE_LAYERS = "memory.attention_head_groups=null"
NO_OFFLOAD = "memory.offload_activations=false"
# Whether each variant packs the experts, and its overrides. The first is the control.
VARIANTS = {
    "plain experts": (False, [WHOLE_LAYERS, NO_OFFLOAD]),
    "packed and offloaded": (True, [WHOLE_LAYERS]),
    "and in pieces": (True, []),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="+", help="as for `gptoss plan`")
    overrides = parser.parse_args().overrides

    rows = [["", "seconds", "added", "decoding", "waiting for offload", "plan", "peak GiB", "planned"]]
    control = None
    # A process for each variant, because each has a process group and an engine of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (may_pack, changes) in VARIANTS.items():
            config = timeline.compose([*COMMON, *overrides, *changes])
            result = pool.submit(timeline.estimate, config, "extend", may_pack).result()
            step = sum(result.seconds.values())
            control = control or step
            added = step / control - 1
            rows.append(
                [
                    name,
                    f"{step:.2f}",
                    f"{added:+.1%}" + (" MISSED" if added > TARGET else ""),
                    f"{result.seconds.get('decoding', 0):.2f}",
                    f"{result.seconds.get('waiting for offload', 0):.2f}",
                    f"{result.planned_seconds / step - 1:+.1%}",
                    f"{result.peak / GIB:.1f}",
                    f"{result.planned_peak / GIB:.1f}",
                ]
            )
    print(format_table(rows))


if __name__ == "__main__":
    main()
