"""`gptoss bench`. Run as a module, this is one of the child processes that the command measures in."""

import sys
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from gptoss_train.cli.app import run_app
from gptoss_train.cli.overrides import prepare_overrides
from gptoss_train.cli.plan import layout_typed, named_run
from gptoss_train.cli.provenance import job_overrides, trace
from gptoss_train.cli.sweep import file_of_this_job
from gptoss_train.config.commands import BenchConfig
from gptoss_train.config.stated import StatedKeys, record_composition, stated_settings
from gptoss_train.config.stated_checks import drop_default_stages
from gptoss_train.errors import UserError


def main(arguments: list[str]) -> None:
    def job(config: BenchConfig) -> None:
        from gptoss_train.tools.bench.bench_command import run_bench

        stated = stated_settings(config)
        _check_named_run(config, stated)
        own = job_overrides()

        def compose(overrides: list[str]) -> BenchConfig:
            changed = cast(BenchConfig, OmegaConf.to_object(hydra.compose("bench", [*own, *overrides])))
            record_composition(changed, drop_default_stages(changed, trace()))  # as the child's own command does
            return changed

        def child_command(overrides: list[str]) -> list[str]:
            return [sys.executable, "-m", __name__, *own, *overrides, "hydra.mode=RUN", *_flags(arguments)]

        if config.out:
            config.out = file_of_this_job(config.out, arguments)
        run_bench(config, stated, layout_typed(), compose, child_command)

    ConfigStore.instance().store("train_schema", BenchConfig)
    run_app("bench", BenchConfig, job, arguments)


def _check_named_run(config: BenchConfig, stated: StatedKeys) -> None:
    """Refuse to time the command's model in place of that of a run which the command names."""
    found = named_run(config, stated, hardware=None)
    if found and (found[0].model, found[0].init_from) != (config.model, config.init_from):
        key = "resume_from" if config.resume_from else "run.dir"
        raise UserError(
            f"The run at {key} has another model than this command, and bench does not read a run's settings. "
            f"Drop {key}, and give the overrides that the run began with."
        )


def _flags(arguments: list[str]) -> list[str]:
    """Such as --config-dir and its value. A child is one job of a sweep, and not a sweep itself."""
    prepared = prepare_overrides(arguments)
    first = next((index for index, each in enumerate(prepared) if each.startswith("-")), len(prepared))
    return [flag for flag in prepared[first:] if flag not in ("-m", "--multirun")]


if __name__ == "__main__":
    from gptoss_train.tools.bench.child_process import run_child

    ConfigStore.instance().store("train_schema", BenchConfig)
    run_app("bench", BenchConfig, run_child, sys.argv[1:])
