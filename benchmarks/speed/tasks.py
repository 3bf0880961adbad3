"""How much faster are the harness's tasks on our own model than on its `hf` model, and do the two agree?

    python -m benchmarks.speed.tasks RUN [--batch-sizes 1 8 32] [--rounds 3] [--only TASK...]

RUN is a finished default run. The tasks are made from the default corpus's held-out packages, in the shapes of
well-known ones. Each side is timed from the task's name to its figures, with the model already loaded. The `hf` model
reads RUN's export, with the batch size that was best in the first round. Each time is the least of all rounds.
"""

import argparse
import contextlib
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks.experiments.trials import print_header, print_row, quoted
from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.data.sources.stdlib_source import StdlibSource
from gptoss_train.engine.forward import ModelWithLoss
from gptoss_train.engine.inference import INFERENCE_TOKENS, Decoder
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.evaluation.tasks.task_suite import TaskSuite, load_task_registry
from gptoss_train.loading.sources import open_source
from gptoss_train.model.spec import ModelSpec, build_model

CHOICE = {"output_type": "multiple_choice", "doc_to_text": "context", "doc_to_target": "label"}
GENERATION = {
    "output_type": "generate_until", "doc_to_text": "context", "doc_to_target": "{{endings[label]}}",
    "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 64},
}  # fmt: skip
# The documents, the task's settings, and its metrics.
TASKS = {
    "endings": (300, CHOICE | {"doc_to_choice": "endings"}, ["acc", "acc_norm"]),
    "letters_5_shot": (
        100, CHOICE | {"doc_to_choice": ["A", "B", "C", "D"], "num_fewshot": 5, "fewshot_split": "test"}, ["acc"]
    ),
    "last_word": (
        500, {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": " {{word}}"}, ["acc"]
    ),
    "perplexity": (
        20, {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "page"}, ["bits_per_byte"]
    ),
    "generation": (100, GENERATION, ["exact_match"]),
    "generation_chrf": (100, GENERATION, ["chrf"]),
}  # fmt: skip


def write_tasks(folder: Path) -> None:
    """Write each task's documents and its YAML file into `folder`."""
    held_out_packages = StdlibSource().inputs()[1]
    text = b"".join(b"".join(package.texts()) for package in held_out_packages).decode()
    rng = random.Random(0)

    def document() -> dict[str, object]:
        start = rng.randrange(len(text) - 20_000)
        label = rng.randrange(4)
        cut = text.index(" ", start + rng.randrange(100, 400))
        starts = [cut + 1 if at == label else rng.randrange(len(text) - 200) for at in range(4)]
        return {
            "context": text[start:cut],
            "endings": [text[first : first + rng.randrange(20, 120)] for first in starts],
            "label": label,
            "word": text[cut:].split()[0],
            "page": text[start : start + rng.randrange(2000, 20_000)],
        }

    for name, (count, settings, metrics) in TASKS.items():
        data = folder / f"{name}.jsonl"
        data.write_text("".join(json.dumps(document()) + "\n" for _ in range(count)))
        files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        task["metric_list"] = [{"metric": metric} for metric in metrics]
        (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


@dataclass(frozen=True)
class Timing:
    """One run of a task: how long it took, and the harness's figures."""

    seconds: float
    figures: dict[str, float]


def timed(work: Callable[[], dict[str, float]]) -> Timing:
    """Time a task, with its output hidden."""
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        began = time.perf_counter()
        figures = work()
    return Timing(time.perf_counter() - began, figures)


def compare(run: Path, folder: Path, names: list[str], batch_sizes: list[int], rounds: int) -> None:
    """Time each task on our model and on the harness's, and print the table."""
    export = [sys.executable, "-m", "gptoss_train", "export", f"source={quoted(run)}", f"out={quoted(folder / 'hf')}"]
    subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
    write_tasks(folder)
    source = open_source(run)
    machine = set_up_machine(MachineConfig(precision="fp32"))
    peers = machine.mesh.peers
    length = source.rope.length
    forward = ModelWithLoss(build_model(source, machine.device, machine.dtype), machine)
    decoder = Decoder(forward, ModelSpec(source), machine, INFERENCE_TOKENS)
    load = partial(HFLM, str(folder / "hf"), dtype="float32", device=str(machine.device))
    models = {size: load(batch_size=size) for size in batch_sizes}

    def run_ours(name: str) -> dict[str, float]:
        config = EvalSuiteConfig(tasks=[name], task_dir=str(folder))
        tasks = TaskSuite(config, load_task_registry(config, peers), source.tokenizer, [length], peers, print)
        return tasks.run(decoder, length)["tasks"][name]

    def run_theirs(name: str, size: int) -> dict[str, float]:
        manager = TaskManager(include_path=folder, include_defaults=False)
        output = simple_evaluate(
            models[size], tasks=[name], task_manager=manager, bootstrap_iters=1000, log_samples=False
        )
        return output["results"][name]

    print_header("Task", "Ours, seconds", "`hf`, seconds", "Its batch size", "Ratio", "Largest difference")
    for name in names:
        ours = [timed(partial(run_ours, name))]
        by_batch_size = {size: timed(partial(run_theirs, name, size)) for size in batch_sizes}
        best_size = min(batch_sizes, key=lambda size: by_batch_size[size].seconds)
        theirs = [by_batch_size[best_size]]
        for _ in range(rounds - 1):
            ours.append(timed(partial(run_ours, name)))
            theirs.append(timed(partial(run_theirs, name, best_size)))

        our_seconds = min(timing.seconds for timing in ours)
        their_seconds = min(timing.seconds for timing in theirs)
        keys = [f"{metric},none" for metric in TASKS[name][-1]]
        gap = max(abs(ours[0].figures[key] - theirs[0].figures[key]) for key in keys)
        ratio = their_seconds / our_seconds
        print_row(name, f"{our_seconds:.2f}", f"{their_seconds:.2f}", best_size, f"{ratio:.1f}x", f"{gap:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--only", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.run, Path(folder), arguments.only, arguments.batch_sizes, arguments.rounds)


if __name__ == "__main__":
    main()
