"""Pretrain a gpt-oss model and extend its context. The names in `__all__` are the stable interface."""

import importlib
from typing import TYPE_CHECKING

from gptoss_train.terminal import install_warning_handler

if TYPE_CHECKING:
    from gptoss_train.cli.api import compose, train
    from gptoss_train.config.train import TrainConfig
    from gptoss_train.engine.forward import Tokens
    from gptoss_train.errors import UserError
    from gptoss_train.loading.inference import load_model
    from gptoss_train.training.interface import Callback, Result, RunView

__all__ = ["Callback", "Result", "RunView", "Tokens", "TrainConfig", "UserError", "compose", "load_model", "train"]

# Importing torch takes seconds, and `gptoss --help` should not. So each name is imported from its module on first use.
_MODULES = {
    "Callback": "training.interface",
    "Result": "training.interface",
    "RunView": "training.interface",
    "Tokens": "engine.forward",
    "TrainConfig": "config.train",
    "UserError": "errors",
    "compose": "cli.api",
    "load_model": "loading.inference",
    "train": "cli.api",
}

install_warning_handler()


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
