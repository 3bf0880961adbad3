"""`gptoss train`."""

import sys
from pathlib import Path

from gptoss_train.cli.api import run_training
from gptoss_train.cli.app import run_app, sweep_subfolder
from gptoss_train.config.train import TrainConfig


def main(arguments: list[str]) -> None:
    def job(config: TrainConfig) -> None:
        if config.callbacks or config.loss.terms:
            sys.path.append(str(Path.cwd()))  # as `python -m gptoss_train` has it, but last, so that it hides nothing
        config.run.dir = str(Path(config.run.dir) / sweep_subfolder(arguments))
        if config.checkpoint.upload and (own := sweep_subfolder(arguments)):
            config.checkpoint.upload = f"{config.checkpoint.upload.rstrip('/')}/{own}"
        if run_training(config, [], {}, may_exit=True).interrupted:
            raise SystemExit(0)  # a request to stop is meant for the rest of a sweep too

    run_app("train", TrainConfig, job, arguments)
