"""Real torchrun ranks that stay alive between tests, because a launch costs far more than a tiny case."""

import gc
import importlib
import itertools
import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tests.simulated_gpu.settings import VARIABLE as SIMULATED_GPU

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 600


def environment(**extra):
    """For a child process: no GPU, no key to reach W&B with, and nothing left over from a process group of ours."""
    dropped = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "WANDB_API_KEY", "WANDB_MODE", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if name not in (*dropped, SIMULATED_GPU)}
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "NETRC": os.devnull, "CUDA_VISIBLE_DEVICES": ""}
    return kept | own | extra


def environment_with_gpus():
    """For a child process that sees the GPUs that this one does, be they real or simulated."""
    variables = environment()
    del variables["CUDA_VISIBLE_DEVICES"]
    return variables | {
        name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", SIMULATED_GPU) if name in os.environ
    }


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process is None or process.poll() is None or condition(), "the process ended early"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


class Ranks:
    """`ranks(count, function, **arguments)` calls a module-level function on each rank and lists the results."""

    def __init__(self, make_folder, variables):
        self.make_folder = make_folder
        self.variables = variables
        self.pools = {}

    def __call__(self, count, function, **arguments):
        if count not in self.pools:
            self.pools[count] = self.launch(count)
        process, folder, numbers = self.pools[count]
        number = next(numbers)
        publish(folder / f"job-{number}", [function.__module__, function.__name__, arguments])
        results = [folder / f"result-{number}-{rank}" for rank in range(count)]
        try:
            wait_until(lambda: all(path.exists() for path in results), process)
        except AssertionError as error:
            self.end(count)
            raise AssertionError(f"{error}\n{(folder / 'log').read_text()[-6000:]}") from None
        return [json.loads(path.read_text()) for path in results]

    def launch(self, count):
        folder = self.make_folder(f"ranks{count}")
        launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
        with (folder / "log").open("w") as log:
            command = [*(launcher if count > 1 else [sys.executable]), "-m", "tests.support.ranks", str(folder)]
            process = subprocess.Popen(command, env=self.variables, cwd=folder, stdout=log, stderr=log)
        return process, folder, itertools.count()

    def end(self, count):
        process, *_ = self.pools.pop(count)
        process.terminate()
        process.wait()

    def close(self):
        for count in list(self.pools):
            self.end(count)


def publish(path, value):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.rename(path)


def serve(folder):
    rank, parent, imported = os.environ.get("RANK", "0"), os.getppid(), 0
    for number in itertools.count():
        while not (job := folder / f"job-{number}").exists():
            if os.getppid() != parent:
                return
            time.sleep(0.03)
        module, name, arguments = json.loads(job.read_text())
        try:
            publish(folder / f"result-{number}-{rank}", getattr(importlib.import_module(module), name)(**arguments))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        if len(sys.modules) > imported:  # ZeRO-3 collects garbage, and would walk through all of torch each time
            imported = len(sys.modules)
            gc.collect()
            gc.freeze()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
