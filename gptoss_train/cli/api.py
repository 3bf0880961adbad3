"""`gptoss train`, from Python."""

import copy
import functools
import os
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train.cli.app import composing
from gptoss_train.cli.targets import build_all
from gptoss_train.cli.terms import describe_term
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
    """The settings that `gptoss train` would take from these overrides, as a dataclass that may be changed further.

    `config_dir` is the command's `--config-dir`. Bad settings raise `UserError`.
    """
    if isinstance(overrides, str):
        raise UserError(f"compose takes a list of overrides, as in compose({overrides.split()!r}).")
    with composing("train", TrainConfig, list(overrides), config_dir) as config:
        return config


def train(
    config: TrainConfig,
    callbacks: "Iterable[Callback]" = (),
    loss_terms: "Mapping[str, LossTerm] | None" = None,
) -> "Result":
    """Run or resume the recipe. Under torchrun, every rank calls it.

    `callbacks` and `loss_terms` join those that `config` names. It never exits the process: bad input raises
    `UserError`, and an exception in a callback or a term comes out as it is, once the run has saved.
    """
    if not isinstance(config, TrainConfig):
        raise UserError(f"train takes what gptoss_train.compose returns, not a {type(config).__name__}.")
    if not isinstance(callbacks, Iterable) or not isinstance(loss_terms or {}, Mapping):
        raise UserError("train takes a list and a dict, as in callbacks=[MyCallback()], loss_terms={'mine': my_term}.")
    return run_training(*finalize_config(config), list(callbacks), loss_terms or {}, may_exit=False)


def run_training(
    config: TrainConfig,
    stated: StatedKeys,
    callbacks: "list[Callback]",
    terms: "Mapping[str, LossTerm]",
    may_exit: bool,
) -> "Result":
    """Settle the launch's settings, and train. Only the `gptoss` command `may_exit`."""
    if twice := [name for name in terms if config.loss.terms.get(name)]:
        raise UserError(f"loss_terms and loss.terms both have {twice[0]}. Give one of them another name.")
    given = copy.deepcopy(config)
    given.run.dir = str(Path(config.run.dir).expanduser())
    # A term changes the maths, so the run's settings describe it too.
    given.loss.terms |= {name: describe_term(term) for name, term in terms.items()}
    stated = replace(stated, whole=stated.whole | {f"loss.terms.{name}" for name in terms})
    if os.environ.get("WANDB_SWEEP_ID") and (job := os.environ.get("WANDB_RUN_ID")) and job not in given.run.dir:
        given = in_subfolder(given, job)  # `wandb agent` gives every job the same command
    if not may_exit:
        check_command(given, stated)

    from gptoss_train.distributed.device import choose_device
    from gptoss_train.training.job import run_job

    def launch(settings: LaunchSettings) -> "Result":
        load_code = functools.partial(_load_code, settings, callbacks, terms, from_cwd=may_exit)
        return run_job(settings, load_code, may_exit)

    request = LaunchRequest(given, stated, LaunchHardware(get_rank_info().size, choose_device(given.device).type))
    try:
        settings = resolve_settings(request)
    except UserError as error:
        raise convert_error(error, AllRanksError) from None
    began = time.monotonic()
    try:
        return launch(settings)
    except RestartLaunch as again:
        settings = again.settings
    if budget := settings.config.run.max_minutes:
        settings.config.run.max_minutes = max(budget - (time.monotonic() - began) / 60, sys.float_info.min)
    return launch(settings)


def _load_code(
    settings: LaunchSettings, callbacks: "list[Callback]", terms: "Mapping[str, LossTerm]", from_cwd: bool
) -> "UserCode":
    from gptoss_train.training.user_code import UserCode

    def build(prefix: str, entries: dict[str, Any], but: Iterable[str] = ()) -> dict[str, Any]:
        skipped = {*settings.unnamed_code, *(f"{prefix}.{name}" for name in but)}
        return build_all(prefix, {name: entry for name, entry in entries.items() if f"{prefix}.{name}" not in skipped})

    config = settings.config
    if from_cwd and (config.callbacks or config.loss.terms):
        sys.path.append(str(Path.cwd()))  # as `python -m gptoss_train` has it, but last, so that it hides nothing
    named = {f"callbacks.{name}": each for name, each in build("callbacks", config.callbacks).items()}
    listed = {f"callbacks[{index}]": each for index, each in enumerate(callbacks)}
    return UserCode(named | listed, build("loss.terms", config.loss.terms, but=terms) | dict(terms))
