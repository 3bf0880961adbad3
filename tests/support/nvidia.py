"""A stand-in for nvidia-smi."""

import os
import sys

_SCRIPT = """#!{python} -S
import sys

gpus = {gpus!r}
fields = sys.argv[1].removeprefix("--query-gpu=").split(",")
if not gpus:
    print("No devices were found")
    sys.exit(6)
if unknown := set(fields) - set(gpus[0]):
    print(f'Field "{{unknown.pop()}}" is not a valid field to query.')
    sys.exit(2)
for gpu in gpus:
    print(", ".join(gpu[field] for field in fields))
"""


def path_with_gpus(folder, driver, *capabilities):
    """A PATH on which nvidia-smi lists one GPU of each compute capability. None is one that the driver cannot tell."""
    gpus = [
        {"name": "NVIDIA Stand-in", "driver_version": driver} | ({"compute_cap": capability} if capability else {})
        for capability in capabilities
    ]
    script = folder / "nvidia-smi"
    script.write_text(_SCRIPT.format(python=sys.executable, gpus=gpus))
    script.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"
