"""Building the user's classes from `_target_`, with Hydra's keys and meanings.

`hydra.utils.instantiate` would expand ${...} in the arguments a second time, and wrap the user's exceptions in its own.
"""

import functools
import inspect
import traceback
from collections.abc import Mapping
from typing import Any

from hydra._internal.utils import _locate

from gptoss_train.errors import UserError
from gptoss_train.secrets import describe_missing_secrets

_HYDRAS_KEYS = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")


def build_all(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Build the entries that are not null, and return them by name."""
    if advice := describe_missing_secrets({prefix: dict(entries)}):
        raise UserError(f"A run does not store secrets, so this launch lacks one. {' '.join(advice)}")
    return {name: _build(f"{prefix}.{name}", entry) for name, entry in entries.items() if entry is not None}


def _build(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_build(f"{key}.{index}", each) for index, each in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _build(f"{key}.{name}", each) for name, each in value.items()}
    setting = f"{key}._target_={value['_target_']}"
    target = _import(setting, str(value["_target_"]))
    args, kwargs = value.get("_args_", []), {name: each for name, each in value.items() if name not in _HYDRAS_KEYS}
    if value.get("_recursive_", True):
        args, kwargs = _build(f"{key}._args_", args), _build(key, kwargs)
    _check_arguments(setting, key, target, args, kwargs, bool(value.get("_partial_")))
    return functools.partial(target, *args, **kwargs) if value.get("_partial_") else target(*args, **kwargs)


def _import(setting: str, path: str) -> Any:
    try:
        target = _locate(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        frames = traceback.extract_tb(cause.__traceback__)
        if isinstance(cause, SyntaxError) or any(frame.name == "<module>" for frame in frames):
            raise cause from None  # the module's own code failed
        holder, _, missing = (cause.name or "" if isinstance(cause, ModuleNotFoundError) else "").rpartition(".")
        if holder:
            raise UserError(f"{setting}: {holder} has no {missing}.") from None
        raise UserError(
            f"{setting} cannot be imported ({str(cause).splitlines()[0]}). Write module.Class, with the module "
            "installed, in the current folder or on PYTHONPATH."
        ) from None
    if not callable(target):
        raise UserError(f"{setting} is a {type(target).__name__}. Name a class, as in my_module.MyClass.")
    return target


def _check_arguments(
    setting: str, key: str, target: Any, args: list[Any], kwargs: dict[str, Any], partial: bool
) -> None:
    try:
        signature = inspect.signature(target)
    except ValueError:  # some built-ins have none
        return
    try:
        (signature.bind_partial if partial else signature.bind)(*args, **kwargs)
    except TypeError as error:
        hint = f" To use a function as it is, add {key}._partial_=true." if inspect.isfunction(target) else ""
        raise UserError(
            f"{setting} does not take these arguments: {error}. It takes {signature}.{hint * (not partial)}"
        ) from None
