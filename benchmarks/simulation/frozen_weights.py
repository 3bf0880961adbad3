"""What do frozen experts cost on the device, on the host and on the disk, beside an earlier release?

    python -m benchmarks.simulation.frozen_weights EARLIER_CHECKOUT

Each checkout trains the same stand-in for OpenAI's release with `freeze=[experts]`, in bf16 on one simulated GPU, and
saves after each of three steps. Two vocabularies give the experts about the shares that they have in the releases.

The host's figure is the growth of the process's peak resident memory from after its imports until the first
forward pass. The simulated device's tensors lie in host memory too, and are taken off.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

TARGETS = {"Device's peak": 0.65, "Run folder": 0.2}
CHECKOUT = Path(__file__).parents[2]
MIB = 2**20

SETTINGS = [
    "freeze=[experts]",
    "precision=bf16",
    "compile=false",
    "~stages.extend",
    "stages.pretrain.seq_len=64",
    "stages.pretrain.batch_tokens=64",
    "stages.pretrain.steps=10",
    "stages.pretrain.lr=1e-5",
    "run.stop_at_step=3",
    "checkpoint.every_steps=1",
    "checkpoint.keep=3",
    "guard.divergence_margin=null",
    "eval.tokens=0",
    "wandb.mode=disabled",
]


def save_stand_in(folder: Path, vocab_size: int) -> None:
    """Write a model in the release's format, with the proportions of its layers, and say how much of it is experts."""
    from gptoss_train.config.model import ModelConfig, Role
    from gptoss_train.model.weights import parameter_declarations
    from tests.convert.published import save_hf_mxfp4, small_tokenizer
    from tests.support.models import PLAIN

    model = ModelConfig(
        vocab_size=vocab_size,
        hidden_size=384,
        intermediate_size=384,
        num_hidden_layers=12,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=64,
        num_local_experts=32,
        num_experts_per_tok=4,
    )
    small_tokenizer().save(save_hf_mxfp4(folder, model, PLAIN))
    declarations = parameter_declarations(model).values()
    total = sum(declared.size for declared in declarations)
    experts = sum(declared.size for declared in declarations if declared.role is Role.EXPERTS)
    print(f"{total / 1e6:.0f}M parameters, of which {experts / total:.1%} are experts")


def read_resident_bytes(field: str) -> int:
    """Return a figure of /proc/self/status, such as VmHWM."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def train(checkout: Path, root: Path, run: Path) -> None:
    """Train in this process with the code of `checkout`, and write the host's figure beside the run."""
    sys.path.insert(0, str(checkout))
    import deepspeed
    import torch

    import gptoss_train

    assert Path(gptoss_train.__file__).is_relative_to(checkout)
    data = ["data=files", f"data.paths=[{root}/texts.jsonl]", f"data.cache_dir={run}-cache"]
    config = gptoss_train.compose([f"init_from={root}/release", f"run.dir={run}", *data, *SETTINGS])
    train_run = gptoss_train.train  # Looking it up imports it.
    after_imports = read_resident_bytes("VmRSS")

    def measure_at_first_pass(module, _):
        if isinstance(module, deepspeed.DeepSpeedEngine):
            hook.remove()
            host_bytes = read_resident_bytes("VmHWM") - after_imports - torch.cuda.memory_allocated()
            run.with_suffix(".json").write_text(json.dumps(host_bytes))

    hook = torch.nn.modules.module.register_module_forward_pre_hook(measure_at_first_pass)
    train_run(config)


def measure(checkout: Path, root: Path, name: str) -> dict[str, float]:
    """Train with one checkout on the simulated GPU, and return its figures in bytes."""
    run = root / name
    child = [sys.executable, "-m", __spec__.name, str(checkout), "--train", str(run)]
    # A race that the simulator finds in the earlier release does not change its memory.
    command = [sys.executable, "-m", "tests.simulated_gpu", "1", *child]
    subprocess.run(command, check=checkout == CHECKOUT, stdout=subprocess.DEVNULL)
    assert len(list(run.glob("checkpoints/step-*"))) == 3, f"{checkout} did not take its three steps"
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    print(f"{name}: losses {', '.join(format(step['loss'], '.4f') for step in steps)}")
    return {
        "Device's peak": max(step["peak_memory_gib"] for step in steps) * 2**30,
        "Run folder": sum(path.stat().st_size for path in run.rglob("*") if path.is_file()),
        "Host's peak while loading": json.loads(run.with_suffix(".json").read_text()),
    }


def compare(earlier: Path, vocab_size: int) -> None:
    """Measure both checkouts on one stand-in, and print the ratios."""
    from tests.support.runs import write_corpus

    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        save_stand_in(root / "release", vocab_size)
        write_corpus(root / "texts.jsonl")
        before = measure(earlier, root, "earlier")
        after = measure(CHECKOUT, root, "now")
    for name, size in after.items():
        target = f" (target: at most {TARGETS[name]})" if name in TARGETS else ""
        print(f"{name}: {before[name] / MIB:,.0f} MiB, now {size / MIB:,.0f} MiB: {size / before[name]:.2f}{target}")


def main() -> None:
    """Compare the checkouts at each size, or be the process that trains with one of them."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("earlier", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--vocab-sizes", type=int, nargs="+", default=[512, 18432])
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    checkout = arguments.earlier.resolve()
    if arguments.train:
        train(checkout, arguments.train.parent, arguments.train)
        return
    for vocab_size in arguments.vocab_sizes:
        compare(checkout, vocab_size)


if __name__ == "__main__":
    main()
