"""Runs a command on simulated GPUs, and fails if any of its processes has a race or mixes up devices.

docs/design/simulated-gpu.md says what that shows, and what it cannot. For example:

    python -m tests.simulated_gpu 1 gptoss train
    python -m tests.simulated_gpu 2 launch/torchrun.sh parallel.zero_stage=3
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_gpu.launch import Unavailable, variables
from tests.simulated_gpu.settings import MODELS, Settings


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.simulated_gpu", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--model", choices=MODELS, default=Settings.model, help="the GPU that it stands in for")
    parser.add_argument("--memory-gib", type=float, help="of each device, in place of that GPU's")
    parser.add_argument("count", type=int, help="how many devices torch sees")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if arguments.count < 1 or not arguments.command:
        parser.error("give a count of 1 or more, and then a command")
    return arguments


def run(command, environment):
    """Runs the command to its end, and returns its exit status as a shell would."""
    with subprocess.Popen(command, env=environment) as process:
        # The terminal sends Ctrl-C to the command too.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, lambda received, _: process.send_signal(received))
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def main():
    arguments = parse_arguments()
    with tempfile.NamedTemporaryFile(prefix="simulated-gpu-faults-") as file:
        settings = Settings(file.name, arguments.count, arguments.model, arguments.memory_gib)
        try:
            status = run(arguments.command, variables(settings, os.environ))
        except (Unavailable, OSError) as error:
            sys.exit(f"error: {error}")
        faults = sorted(set(Path(file.name).read_text().splitlines()))
    if faults:
        print(f"error: the simulated GPU found {len(faults)} fault(s):", *faults, sep="\n  ", file=sys.stderr)
        sys.exit(status or 1)
    sys.exit(status)


if __name__ == "__main__":
    main()
