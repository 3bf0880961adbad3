"""`gptoss train`."""

import os
import shlex

from gptoss_train.cli.api import run_training
from gptoss_train.cli.app import run_app
from gptoss_train.cli.sweep import run_subfolder
from gptoss_train.config.stated import stated_settings
from gptoss_train.config.train import TrainConfig, in_subfolder
from gptoss_train.errors import UserError


def main(arguments: list[str]) -> None:
    def job(config: TrainConfig) -> None:
        from gptoss_train.data.preparation.workload import PREPARE_COMMAND_PLACEHOLDER

        stated = stated_settings(config)
        if own := run_subfolder(arguments, config.run.dir):
            config = in_subfolder(config, own)
            os.environ.pop("WANDB_RUN_ID", None)  # or all jobs would be one run there
        try:
            result = run_training(config, stated, [], {}, may_exit=True)
        except UserError as error:
            if PREPARE_COMMAND_PLACEHOLDER in str(error):
                error.args = (
                    str(error).replace(PREPARE_COMMAND_PLACEHOLDER, shlex.join(["gptoss", "prepare", *arguments])),
                )
            raise
        if result.interrupted:
            raise SystemExit(0)  # a request to stop is meant for the rest of a sweep too

    run_app("train", TrainConfig, job, arguments)
