"""Does launch/slurm.sh behave as docs/reference/launch.md says, under a real Slurm?

    python -m benchmarks.faults.slurm_trial FOLDER [--partition low] [--urgent high] [--only NAME ...]

It needs `sbatch` on the PATH, two nodes, and a new FOLDER that they share. Each job trains a tiny model on the CPU,
with one rank on each node. A job of the partition `--urgent` must pre-empt one of `--partition`, which must have a
GraceTime. `node_down` marks a node as down for a moment, which takes an administrator and ends any other job there.
It runs only if `--only` names it, or with `--administrator`. SBATCH_ACCOUNT and the like are passed on.

A job that is requeued must end with the weights and the optimizer's state of one that was left alone, bit for bit.
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STEPS = 200
TIMEOUT_SECONDS = 900
SETTINGS = [
    "model.vocab_size=320", "model.hidden_size=32", "model.intermediate_size=32", "model.num_hidden_layers=2",
    "stages.pretrain.seq_len=32", "stages.pretrain.batch_tokens=128", f"stages.pretrain.steps={STEPS}",
    "~stages.extend", "device=cpu", "eval.tokens=0", "run.sample_tokens=0", "wandb.mode=disabled", "data=files",
]  # fmt: skip
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED")


class Trouble:
    """A callback that makes a job's first launch slow enough to be interrupted, or has its last rank fail."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def on_step(self, run, metrics) -> None:
        is_first_launch = "SLURM_RESTART_COUNT" not in os.environ
        fails = run.rank == 1 and run.step >= 8
        if self.kind == "error" and fails:
            raise ZeroDivisionError("a real error")
        if self.kind == "kill" and fails and is_first_launch:
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        if is_first_launch:
            time.sleep(8 if run.step == 7 else 1)  # An interruption then finds a long step.


def slurm(*command: object, **variables: str) -> str:
    """Run a Slurm command in the checkout's root, with further environment variables, and return its output."""
    variables = os.environ | variables
    return subprocess.check_output(list(map(str, command)), env=variables, cwd=ROOT, text=True)


def wait_until(condition, what: str) -> None:
    """Poll until `condition()` holds, and fail if that takes too long."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        expect(time.monotonic() < deadline, f"{what} within {TIMEOUT_SECONDS} s")
        time.sleep(1)


def expect(holds: object, what: str) -> None:
    """Fail the present case unless `holds` is true."""
    if not holds:
        raise AssertionError(f"expected {what}")


class Trial:
    """Submits and checks the jobs of the cases. `name` is the present case's."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.folder = options.folder.resolve()
        self.jobs: list[str] = []
        self.folder.mkdir(parents=True)
        library = Path(sysconfig.get_path("stdlib"))
        self.text = [f"data.paths=['{library / 'argparse.py'}']", "data.extensions=[.py]"]
        self.name = ""

    @property
    def run(self) -> Path:
        """The folder of the present case's run."""
        return self.folder / self.name

    @property
    def output(self) -> str:
        """All that the present case's jobs have printed."""
        return self.run.with_suffix(".out").read_text()

    def overrides(self) -> list[str]:
        """Return the overrides of the present case's run."""
        return [*SETTINGS, *self.text, f"run.dir='{self.run}'", f"data.cache_dir='{self.folder / 'cache'}'"]

    def submit(self, *arguments: object, **variables: str) -> str:
        """Call `sbatch`, and return the job's id."""
        flags = [f"--output={self.run}.out", "--open-mode=append", f"--partition={self.options.partition}"]
        shared = {"PYTHON": sys.executable, "NPROC_PER_NODE": "1", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        reply = slurm("sbatch", "--parsable", *flags, *arguments, **shared | variables)
        self.jobs.append(reply.split(";")[0].strip())
        return self.jobs[-1]

    def train(self, trouble: str | None, minutes: int = 30, **variables: str) -> str:
        """Submit launch/slurm.sh on two nodes, with that kind of `Trouble` if any, and return the job's id."""
        callback = ["callbacks.t._target_=benchmarks.faults.slurm_trial.Trouble", f"callbacks.t.kind={trouble}"]
        overrides = [*self.overrides(), "checkpoint.every_steps=5", *(callback if trouble else ())]
        return self.submit("--nodes=2", f"--time={minutes}", "launch/slurm.sh", *overrides, **variables)

    def training(self) -> str:
        """Submit a slow job, and return its id once it has a checkpoint."""
        job = self.train("slow")
        wait_until((self.run / "checkpoints/step-00000005").exists, "a first checkpoint")
        time.sleep(2)
        return job

    def field(self, job: str, name: str) -> str:
        """Return a field of `scontrol show job`."""
        return re.search(rf"\b{name}=(\S*)", slurm("scontrol", "show", "job", job))[1]

    def ends(self, job: str, state: str, restarts: int) -> None:
        """Wait for a job, and check its final state and how often it was requeued."""

        def is_over() -> bool:
            return self.field(job, "JobState") in ENDED or int(self.field(job, "Restarts")) > restarts

        wait_until(is_over, "the job to end")
        time.sleep(5)  # a requeue could still follow
        ending = self.field(job, "JobState"), int(self.field(job, "Restarts"))
        expect(ending == (state, restarts), f"{state} after {restarts} requeue(s), and got {ending}")

    def finishes(self, job: str, restarts: int) -> None:
        """Check that a job completes, with the same checkpoint as the undisturbed run."""
        self.ends(job, "COMPLETED", restarts)
        state, reference = (
            [path.read_bytes() for path in sorted(run.glob(f"checkpoints/step-{STEPS:08d}/rank-*"))]
            for run in (self.run, self.folder / "undisturbed")
        )
        expect(len(state) == 2 and state == reference, "the state of the undisturbed run")

    def stopped_cleanly(self) -> None:
        """Check that the job saved when it was stopped, and printed no traceback."""
        expect("Stopped after step" in self.output and "Traceback" not in self.output, "a save, and no traceback")


def undisturbed(trial: Trial) -> None:
    """Train the run that the others must equal."""
    trial.finishes(trial.train(None), restarts=0)


def time_limit(trial: Trial) -> None:
    """Check that a job saves before its time limit, and is requeued."""
    trial.finishes(trial.train("slow", minutes=2), restarts=1)
    trial.stopped_cleanly()


def no_progress(trial: Trial) -> None:
    """Check that a job whose time is up before it has saved a step is not requeued."""
    trial.ends(trial.train("slow", minutes=2, MARGIN_SECONDS="118"), "FAILED", restarts=0)
    expect("is not requeued" in trial.output, "the reason")


def preemption(trial: Trial) -> None:
    """Check that a pre-empted job saves, and goes on later."""
    job = trial.training()
    nodes = f"--nodelist={trial.field(job, 'NodeList')}"
    trial.submit(f"--partition={trial.options.urgent}", "--nodes=2", nodes, "--exclusive", "--wrap=true")
    trial.finishes(job, restarts=1)
    trial.stopped_cleanly()


def cancelled(trial: Trial) -> None:
    """Check that a cancelled job saves, and is not requeued."""
    job = trial.training()
    slurm("scancel", job)
    trial.ends(job, "CANCELLED", restarts=0)
    trial.stopped_cleanly()


def real_error(trial: Trial) -> None:
    """Check that a job fails for good on an exception, and shows it."""
    trial.ends(trial.train("error"), "FAILED", restarts=0)
    expect("a real error" in trial.output, "the error")


def node_killed(trial: Trial) -> None:
    """Check that a job whose launcher is killed on one node names the rank, and is requeued."""
    trial.finishes(trial.train("kill", SLURM_WAIT="20"), restarts=1)
    expect(re.search(r"rank 1 on \S+ is silent", trial.output), "the rank and its host")


def node_down(trial: Trial) -> None:
    """Check that a job is requeued when one of its nodes is marked as down."""
    job = trial.training()
    node = slurm("scontrol", "show", "hostnames", trial.field(job, "NodeList")).split()[-1]
    slurm("scontrol", "update", f"nodename={node}", "state=down", "reason=gptoss_train trial")
    try:
        wait_until(lambda: trial.field(job, "JobState") == "PENDING", "a requeue")
    finally:
        resume = ["scontrol", "update", f"nodename={node}", "state=resume"]
        subprocess.run(resume, capture_output=True)  # it may have returned by itself
    trial.finishes(job, restarts=1)


def bare_srun(trial: Trial) -> None:
    """Check that a job runs under `srun` alone, with no torchrun."""
    first = "$(scontrol show node $SLURMD_NODENAME | sed -nE 's/.*NodeAddr=([^ ]*).*/\\1/p')"
    command = shlex.join([sys.executable, "-m", "gptoss_train", "train", *trial.overrides()])
    trial.finishes(trial.submit("--nodes=2", "--ntasks=2", f"--wrap=MASTER_ADDR={first} srun {command}"), restarts=0)


def prepare_array(trial: Trial) -> None:
    """Check the job array of docs/how-to/prepare-data.md, with one task that fails."""
    texts = trial.folder / "texts"
    texts.mkdir()
    source = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text()
    for number in range(3):  # large enough for a shard each
        rows = ({"text": f"{number} {row} {source[row : row + 2000]}"} for row in range(17 * 2**20 // 2000))
        (texts / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def prepare(cache: str) -> str:
        data = [f"data.paths=['{texts}']", f"data.cache_dir='{trial.folder / cache}'", "tokenizer.sample_mb=1"]
        return shlex.join([sys.executable, "-m", "gptoss_train", "prepare", *SETTINGS, *data])

    task = f"[ $SLURM_ARRAY_TASK_ID != 1 ] && {prepare('by_array')} array.task=$SLURM_ARRAY_TASK_ID array.tasks=3"
    array = trial.submit("--array=0-2", f"--wrap={task}")
    trial.ends(trial.submit(f"--dependency=afterany:{array}", f"--wrap={prepare('by_array')}"), "COMPLETED", 0)
    expect(trial.output.count("of 3 is done") == 2, "two tasks to work")
    trial.ends(trial.submit(f"--wrap={prepare('by_one')}"), "COMPLETED", 0)
    shards = [
        {path.parent.name: path.read_bytes() for path in (trial.folder / cache).glob("shards/*/tokens.bin")}
        for cache in ("by_array", "by_one")
    ]
    expect(len(shards[0]) == 3 and shards[0] == shards[1], "the three shards that one process makes")


def main() -> None:
    cases = [
        time_limit,
        no_progress,
        preemption,
        cancelled,
        real_error,
        node_killed,
        node_down,
        bare_srun,
        prepare_array,
    ]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--partition", default="low")
    parser.add_argument("--urgent", default="high")
    parser.add_argument("--administrator", action="store_true")
    parser.add_argument("--only", nargs="+", choices=[case.__name__ for case in cases])
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists. Name a new folder.")
    chosen = options.only or [case.__name__ for case in cases if case is not node_down or options.administrator]
    trial = Trial(options)
    failed = False
    for case in [undisturbed, *(case for case in cases if case.__name__ in chosen)]:
        trial.name = case.__name__
        began = time.monotonic()
        verdict = "holds"
        try:
            case(trial)
        except AssertionError as error:
            failed = True
            verdict = f"FAILS: {error}. See {trial.run}.out"
        finally:
            subprocess.run(["scancel", "--quiet", *trial.jobs])
        print(f"{trial.name:<14} {time.monotonic() - began:4.0f} s  {verdict}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
