"""How long does the default run take, in how much memory, and what does it reach?

    python -m benchmarks.speed.default_run [overrides]

It runs `gptoss train` in an empty folder, so tokenizing is counted. Memory is the peak of the resident sizes summed
over the process and its children, W&B's among them.
"""

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time

import psutil

GPTOSS = [sys.executable, "-m", "gptoss_train"]


def resident_bytes(process: psutil.Process) -> int:
    """Return the resident size of a process and its descendants, or 0 if one of them has just ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        return sum(member.memory_info().rss for member in family)
    return 0


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([*GPTOSS, "--help"], check=True, stdout=subprocess.DEVNULL)
        help_seconds = time.perf_counter() - began

        peak = 0
        began = time.perf_counter()
        process = psutil.Popen([*GPTOSS, "train", *sys.argv[1:]], cwd=folder)
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.2)
        seconds = time.perf_counter() - began
    print(f"\n{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"gptoss --help  {help_seconds:7.2f} s")
    print(f"gptoss train   {seconds:7.0f} s  {peak / 2**30:.2f} GiB")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
