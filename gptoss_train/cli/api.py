"""The Python API for training, `compose` and `train`, and `launch_training`, which `gptoss train` calls too.

A launch is one invocation of a run, which may take several to finish. A setting is *stated* if the user gave it
explicitly: see `config/stated.py`.
"""

import copy
import functools
import os
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train.cli.app import compose_config
from gptoss_train.cli.targets import describe_loss_term, instantiate_all
from gptoss_train.config.resume import LaunchHardware
from gptoss_train.config.stated import StatedKeys, finalize_config
from gptoss_train.config.train import TrainConfig, in_subfolder
from gptoss_train.errors import AllRanksError, UserError, convert_error
from gptoss_train.launcher import get_rank_info
from gptoss_train.training.settings import LaunchRequest, LaunchSettings, RestartLaunch, check_command, resolve_settings

if TYPE_CHECKING:
    from gptoss_train.engine.forward import LossTerm
    from gptoss_train.training.interface import Callback, Result
    from gptoss_train.training.user_code import UserCode


def compose(overrides: Iterable[str] = (), config_dir: str | Path | None = None) -> TrainConfig:
    """Return the settings that `gptoss train` would take from these overrides, as a dataclass that may be changed.

    Args:
        overrides: The words of the command line, such as `["model=lite_502m", "seed=1"]`.
        config_dir: A folder of your own config files, as `--config-dir` takes it.

    Raises:
        UserError: If a setting is bad.
    """
    if isinstance(overrides, str):
        raise UserError(f"compose takes a list of overrides, as in compose({overrides.split()!r}).")
    return compose_config("train", TrainConfig, list(overrides), config_dir)


def train(
    config: TrainConfig,
    callbacks: "Iterable[Callback]" = (),
    loss_terms: "Mapping[str, LossTerm] | None" = None,
) -> "Result":
    """Train the stages of `config`, or resume the run in `run.dir`. Under torchrun, every rank must call it.

    It never exits the process. An exception in a callback or a loss term is raised unchanged, once the run has saved.

    Args:
        config: The settings, as `compose` returns them. They are not changed.
        callbacks: Callbacks to call besides those that `config` names.
        loss_terms: Loss terms, by name, to add besides those that `config` names.

    Raises:
        UserError: Where the command would print an error and fail.
    """
    if not isinstance(config, TrainConfig):
        raise UserError(f"train takes what gptoss_train.compose returns, not a {type(config).__name__}.")
    loss_terms = loss_terms or {}
    if not isinstance(callbacks, Iterable) or not isinstance(loss_terms, Mapping):
        raise UserError("train takes a list and a dict, as in callbacks=[MyCallback()], loss_terms={'mine': my_term}.")
    config, stated = finalize_config(config)
    return launch_training(config, stated, list(callbacks), loss_terms, from_shell=False)


def launch_training(
    config: TrainConfig,
    stated: StatedKeys,
    callbacks: "list[Callback]",
    loss_terms: "Mapping[str, LossTerm]",
    from_shell: bool,
) -> "Result":
    """Merge a command's settings with the stored ones of the run, if it has begun, and train. All ranks must call it.

    Args:
        config: The command's settings. They are not changed.
        stated: The keys that the user set explicitly.
        callbacks: Callbacks that were passed as objects.
        loss_terms: Loss terms that were passed as objects, by name.
        from_shell: Whether this is the `gptoss` command, which has checked `config` already and owns the process.
            Another rank's failure may then end the process, and the user's code is looked for in the current folder.
    """
    config, stated = _with_run_dir_and_terms(config, stated, loss_terms)
    if not from_shell:
        check_command(config, stated)

    from gptoss_train.distributed.mesh import choose_device
    from gptoss_train.tools.plots import draw_run
    from gptoss_train.training.job import run_job

    def launch(settings: LaunchSettings) -> "Result":
        load_code = functools.partial(
            _load_user_code,
            settings=settings,
            callbacks=callbacks,
            loss_terms=loss_terms,
            search_cwd=from_shell,
        )
        return run_job(settings, load_code, may_exit=from_shell, draw_plots=draw_run)

    hardware = LaunchHardware(get_rank_info().size, choose_device(config.device).type)
    try:
        settings = resolve_settings(LaunchRequest(config, stated, hardware))
    except UserError as error:
        raise convert_error(error, AllRanksError) from None

    start_time = time.monotonic()
    try:
        return launch(settings)
    except RestartLaunch as restart:
        # The run turned out to have stored settings, as when it was restored from `checkpoint.upload`.
        settings = restart.settings
    run = settings.config.run
    if run.max_minutes:
        spent_minutes = (time.monotonic() - start_time) / 60
        # A budget of 0 would mean no limit.
        run.max_minutes = max(run.max_minutes - spent_minutes, sys.float_info.min)
    return launch(settings)


def _with_run_dir_and_terms(
    config: TrainConfig, stated: StatedKeys, loss_terms: "Mapping[str, LossTerm]"
) -> tuple[TrainConfig, StatedKeys]:
    """Return a copy of the settings that has the run's actual folder, and the loss terms passed as objects."""
    for name in loss_terms:
        if config.loss.terms.get(name):
            raise UserError(f"loss_terms and loss.terms both have {name}. Give one of them another name.")

    config = copy.deepcopy(config)
    config.run.dir = str(Path(config.run.dir).expanduser())
    # A loss term changes the maths, so its description is stored with the settings, for a resume to compare.
    config.loss.terms |= {name: describe_loss_term(term) for name, term in loss_terms.items()}
    stated = replace(stated, whole=stated.whole | {f"loss.terms.{name}" for name in loss_terms})

    # `wandb agent` gives every job of its sweep the same command, so each needs a subfolder.
    wandb_run_id = os.environ.get("WANDB_RUN_ID")
    if os.environ.get("WANDB_SWEEP_ID") and wandb_run_id and wandb_run_id not in config.run.dir:
        config = in_subfolder(config, wandb_run_id)
    return config, stated


def _load_user_code(
    settings: LaunchSettings, callbacks: "list[Callback]", loss_terms: "Mapping[str, LossTerm]", search_cwd: bool
) -> "UserCode":
    """Build the callbacks and loss terms that the settings name, and join them with those passed as objects."""
    from gptoss_train.training.user_code import UserCode

    config = settings.config
    if search_cwd and (config.callbacks or config.loss.terms):
        # `python -m gptoss_train` has the current folder on its path too. Here it goes last, so that it hides nothing.
        sys.path.append(str(Path.cwd()))

    # Code that only a checkpoint names is never imported, since the checkpoint may be a stranger's.
    skipped = {*settings.unnamed_code, *(f"loss.terms.{name}" for name in loss_terms)}
    named_callbacks = _instantiate_except("callbacks", config.callbacks, skipped)
    named_terms = _instantiate_except("loss.terms", config.loss.terms, skipped)

    # A callback's label is what an error in it is reported under.
    labelled = {f"callbacks.{name}": callback for name, callback in named_callbacks.items()}
    labelled |= {f"callbacks[{index}]": callback for index, callback in enumerate(callbacks)}
    return UserCode(labelled, named_terms | dict(loss_terms))


def _instantiate_except(key: str, entries: dict[str, Any], skipped: Collection[str]) -> dict[str, Any]:
    """Build the entries of the section at `key`, apart from those whose dotted keys are in `skipped`."""
    wanted = {}
    for name, entry in entries.items():
        if f"{key}.{name}" not in skipped:
            wanted[name] = entry
    return instantiate_all(key, wanted)
