"""What launch/setup.sh asks pip for, in a scratch checkout with stand-ins for Python and nvidia-smi."""

import shutil
import subprocess
import sys

import pytest

from tests.support.nvidia import path_with_gpus
from tests.support.ranks import ROOT, environment

PYTHON = """#!/bin/sh
case $2 in
  venv) mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "$0" .venv/bin/pip ;;
  pip) shift 5 && echo "$@" ;;
  import*) exec "$REAL_PYTHON" -c "import sys; sys.version_info = ($VERSION); $2" ;;
esac
"""
TRIED = "--constraint constraints.txt"
PYPI, PROJECT = f"{TRIED} torch==2.13.0", f"{TRIED} --editable ."
CU126, CU129, CPU = (
    f"torch==2.13.0 --index-url https://download.pytorch.org/whl/{name}" for name in ("cu126", "cu129", "cpu")
)
FLASH4 = [f"{TRIED} --editable .[flash4]"]
FLASH2 = [f"{TRIED} wheel hatchling editables ninja", f"{TRIED} --no-build-isolation --editable .[flash2]"]


@pytest.fixture
def setup(tmp_path):
    """Runs the script, and gives the arguments of each `pip install` and any error."""
    (tmp_path / "launch").mkdir()
    for name in ("launch/setup.sh", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    python = tmp_path / "python"
    python.write_text(PYTHON)
    python.chmod(0o755)

    def run(driver="", *capabilities, **variables):
        path = path_with_gpus(tmp_path, driver, *capabilities)
        settings = {"PATH": path, "PYTHON": str(python), "CUDA_VISIBLE_DEVICES": "0", "TORCH_BUILD": ""}
        settings |= {"REAL_PYTHON": sys.executable, "VERSION": "3, 11, 0"} | variables
        command = [tmp_path / "launch/setup.sh"]
        result = subprocess.run(command, env=environment(**settings), capture_output=True, text=True)
        return result.stdout.splitlines(), result.stderr if result.returncode else None

    return run


def put_torch(checkout, build):
    folder = checkout / ".venv/lib/python3.11/site-packages/torch"
    folder.mkdir(parents=True)
    (folder / "version.py").write_text(f"__all__ = ['__version__']\n__version__ = '2.13.0+{build}'\n")


@pytest.mark.parametrize(
    ("driver", "capabilities", "torch", "flash"),
    [
        ("", [], PYPI, []),
        ("580.65.06", ["9.0", "9.0"], PYPI, FLASH4),
        ("575.57.08", ["9.0"], CU126, FLASH4),
        ("525.60.13", ["8.0"], CU126, FLASH2),
        ("595.45.04", ["10.0"], PYPI, FLASH4),
        ("580.65.06", ["6.1", "12.0", "8.6"], PYPI, FLASH2),
        ("580.65.06", ["7.5"], PYPI, []),
        ("580.65.06", ["7.0"], CU126, []),
    ],
)
def test_the_build_of_torch_suits_the_driver_and_the_gpu(setup, driver, capabilities, torch, flash):
    assert setup(driver, *capabilities) == ([torch, PROJECT, *flash], None)
    assert setup(driver, *capabilities) == ([], None)


@pytest.mark.parametrize(
    ("driver", "capability", "way_out"),
    [("470.256.02", None, "at least 525"), ("570.133.20", "10.0", "driver 580"), ("535.54.03", "3.7", "Maxwell")],
)
def test_a_machine_that_no_build_suits_is_refused_unless_its_gpus_are_hidden(setup, driver, capability, way_out):
    installs, error = setup(driver, capability)
    assert not installs and error.startswith("error: ") and way_out in error and "CUDA_VISIBLE_DEVICES=-1" in error
    assert setup(driver, capability, CUDA_VISIBLE_DEVICES="-1") == ([PYPI, PROJECT], None)
    assert setup(driver, capability, CUDA_VISIBLE_DEVICES="") == ([], None)


@pytest.mark.parametrize(
    ("build", "driver", "capability"),
    [("cu130", "550.54.15", "9.0"), ("cu130", "580.65.06", "7.0"), ("cu126", "580.65.06", "10.0"),
     ("cpu", "580.65.06", "9.0")],
)  # fmt: skip
def test_a_venv_from_a_login_node_is_refused_on_a_gpu_that_it_cannot_use(setup, tmp_path, build, driver, capability):
    setup()
    put_torch(tmp_path, build)
    installs, error = setup(driver, capability)
    assert not installs and f"torch's {build} build" in error and f"Remove {tmp_path}/.venv" in error
    assert setup() == ([], None)


@pytest.mark.parametrize("build", ["cu126", "cu129", "cu132"])
def test_a_venv_that_suits_the_gpu_is_kept(setup, tmp_path, build):
    setup()
    put_torch(tmp_path, build)
    assert setup("580.65.06", "9.0") == (FLASH4, None)


@pytest.mark.parametrize(("build", "installs"), [("cu129", [CU129, PROJECT, *FLASH4]), ("cpu", [CPU, PROJECT])])
def test_a_named_build_is_installed_and_remembered(setup, tmp_path, build, installs):
    assert setup("570.133.20", "10.0", TORCH_BUILD=build) == (installs, None)
    put_torch(tmp_path, build)
    assert setup("570.133.20", "10.0") == ([], None)
    assert "Remove" in setup("570.133.20", "10.0", TORCH_BUILD="cu130")[1]


def test_a_build_that_does_not_exist_is_refused(setup):
    installs, error = setup(TORCH_BUILD="cu128")
    assert not installs and "TORCH_BUILD=cu128 is not one of" in error


@pytest.mark.parametrize("version", ["3, 10, 13", "3, 15, 0"])
def test_a_python_that_has_not_been_tried_is_refused_before_anything_is_installed(setup, tmp_path, version):
    installs, error = setup(VERSION=version)
    assert not installs and not (tmp_path / ".venv").exists() and "Python 3.11 to 3.14" in error
    assert setup(VERSION="3, 14, 8") == ([PYPI, PROJECT], None)


def test_new_constraints_are_installed_into_an_existing_venv(setup, tmp_path):
    setup()
    (tmp_path / "constraints.txt").write_text("numpy==2.4.5\n")
    assert setup() == ([PYPI, PROJECT], None)
