"""Installed outside the checkout, `gptoss train` runs in an empty folder. Install commands agree with the extras."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gptoss_train.kernels.attention.selection import _INSTALL
from tests.support.ranks import ROOT, environment
from tests.support.runs import TINY, thorough

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def from_a_wheel(source):
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", source / "dist", source], check=True)
    return next(source.glob("dist/*.whl"))


def from_a_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        subprocess.run([*git, *step], check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_a_wheel, thorough(from_a_git_url)])
def test_an_installed_copy_trains_in_an_empty_folder(requirement, corpus_file, tmp_path):
    source, site, empty = (tmp_path / name for name in ("source", "site", "empty"))
    for folder in ("gptoss_train", "conf", "tests/simulated_gpu"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    subprocess.run(
        [*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement(source)], check=True
    )
    assert (site / "gptoss_train/conf/model/tiny.yaml").is_file() and not (site / "conf").exists()
    assert not list(site.rglob("simulated_gpu"))

    empty.mkdir()
    overrides = ["data=files", f"data.paths=['{corpus_file}']", *(f"{key}={value}" for key, value in TINY.items())]
    variables = environment(PYTHONPATH=str(site))
    subprocess.run([site / "bin/gptoss", "train", *overrides], cwd=empty, env=variables, check=True)
    assert (empty / "runs/tiny-quickstart/checkpoints/step-00000007/manifest.json").is_file()
    where = [sys.executable, "-c", "from gptoss_train.cli.provenance import CONF_DIR as CONF; print(CONF)"]
    assert subprocess.check_output(where, cwd=empty, env=variables, text=True).startswith(str(site))


def test_every_dependency_has_a_tried_version_that_its_range_admits():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    tried = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}
    extras = [each for name in EXTRAS if not name.startswith("flash") for each in EXTRAS[name]]  # those are exact
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        assert tried[canonicalize_name(requirement.name)] in requirement.specifier, requirement


@pytest.mark.parametrize(("name", "untried"), [("torch", "2.14.0"), ("torch", "2.10.0"), ("wandb", "0.28.0")])
def test_versions_that_are_untried_or_known_to_fail_are_out_of_range(name, untried):
    (requirement,) = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == name]
    assert untried not in requirement.specifier


def test_flash_attn_4_comes_with_exact_versions_of_what_it_compiles_with():
    pinned = {re.split(r"\[|==", requirement)[0] for requirement in EXTRAS["flash4"] if "==" in requirement}
    assert pinned == {"flash-attn-4", "nvidia-cutlass-dsl", "quack-kernels", "apache-tvm-ffi"}


@pytest.mark.parametrize("extra", ["flash2", "flash4"])
def test_the_install_command_in_an_error_names_what_the_extra_does(extra):
    assert [word for word in shlex.split(_INSTALL[extra]) if "==" in word] == EXTRAS[extra]


@pytest.mark.parametrize("page", ["docs/start/install.md", "docs/evidence/speed.md"])
def test_the_docs_install_flash_attn_4_with_the_extras_pins(page):
    commands = re.findall(r"pip install .*flash-attn-4.*", (ROOT / page).read_text())
    assert commands and all(set(EXTRAS["flash4"]) <= set(shlex.split(command)) for command in commands)
