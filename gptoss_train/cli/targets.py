"""Converts between the user's callbacks and loss terms and the settings that name them with `_target_`.

`instantiate_all` builds objects from settings, with Hydra's special keys and their meanings. We do not call
`hydra.utils.instantiate`, which would expand ${...} in the arguments a second time, and would wrap the user's
exceptions in its own.

`describe_loss_term` goes the other way, for a term that a program passes as an object. A term changes the maths, so the
run stores its description, and a resume can tell whether it has changed.
"""

import dis
import functools
import hashlib
import inspect
import numbers
import os
import traceback
from collections.abc import Mapping
from typing import Any

from hydra._internal.utils import _locate

from gptoss_train.config.resume import IN_PYTHON_KEY
from gptoss_train.errors import UserError
from gptoss_train.secrets import describe_missing_secrets

_HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_convert_", "_recursive_")


def instantiate_all(key: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Build the entries of the section at the dotted `key` that are not null, and return them by name."""
    advice = describe_missing_secrets({key: dict(entries)})
    if advice:
        raise UserError(f"A run does not store secrets, so this launch lacks one. {' '.join(advice)}")
    instances = {}
    for name, entry in entries.items():
        if entry is not None:
            instances[name] = _instantiate(f"{key}.{name}", entry)
    return instances


def describe_loss_term(term: object) -> dict[str, Any]:
    """Return a term's name and the values that it was made with, in the form of an entry of `loss.terms`.

    For example, `my_module.Penalty(scale=0.5)` gives
    `{"_target_": "my_module.Penalty", "scale": 0.5, "_in_python_": True}`.
    """
    return {**_describe_object(term), IN_PYTHON_KEY: True}


def _instantiate(key: str, value: Any) -> Any:
    """Return the setting at `key` with each dict in it that has a `_target_` replaced by the object that it names.

    As in Hydra, `_args_` holds positional arguments, `_partial_: true` binds the arguments without calling the target,
    and `_recursive_: false` passes nested dicts on as they are. `_convert_` is ignored, since the values are plain
    Python already.
    """
    if isinstance(value, list):
        return [_instantiate(f"{key}.{index}", item) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _instantiate(f"{key}.{name}", item) for name, item in value.items()}

    setting = f"{key}._target_={value['_target_']}"
    target = _import_target(setting, str(value["_target_"]))
    args = value.get("_args_", [])
    kwargs = {name: item for name, item in value.items() if name not in _HYDRA_KEYS}
    if value.get("_recursive_", True):
        args = _instantiate(f"{key}._args_", args)
        kwargs = _instantiate(key, kwargs)

    is_partial = bool(value.get("_partial_"))
    _check_arguments(setting, key, target, args, kwargs, is_partial)
    if is_partial:
        return functools.partial(target, *args, **kwargs)
    return target(*args, **kwargs)


def _import_target(setting: str, path: str) -> Any:
    """Import the class or function at a dotted path. `setting` is the override that errors quote."""
    try:
        target = _locate(path)
    except (ImportError, ValueError) as error:
        raise _explain_import_failure(setting, error.__cause__ or error) from None
    if not callable(target):
        raise UserError(f"{setting} is a {type(target).__name__}. Name a class, as in my_module.MyClass.")
    return target


def _explain_import_failure(setting: str, cause: BaseException) -> BaseException:
    """Return the error to raise for a failed import. That is `cause` itself if the module's own code has failed."""
    frames = traceback.extract_tb(cause.__traceback__)
    if isinstance(cause, SyntaxError) or any(frame.name == "<module>" for frame in frames):
        return cause

    # Hydra tries a missing attribute of a module as a submodule.
    if isinstance(cause, ModuleNotFoundError) and cause.name:
        module, _, missing = cause.name.rpartition(".")
        if module:
            return UserError(f"{setting}: {module} has no {missing}.")
    return UserError(
        f"{setting} cannot be imported ({str(cause).splitlines()[0]}). Write module.Class, with the module "
        "installed, in the current folder or on PYTHONPATH."
    )


def _check_arguments(
    setting: str, key: str, target: Any, args: list[Any], kwargs: dict[str, Any], is_partial: bool
) -> None:
    """Refuse arguments that do not fit the target's signature, so that a typo gives no traceback.

    The error quotes `setting`, the override that names the target, and `key`, the dotted key of its section. With
    `is_partial`, arguments may be missing.
    """
    try:
        signature = inspect.signature(target)
    except ValueError:
        # Some built-ins have no signature.
        return
    bind = signature.bind_partial if is_partial else signature.bind
    try:
        bind(*args, **kwargs)
    except TypeError as error:
        message = f"{setting} does not take these arguments: {error}. It takes {signature}."
        if inspect.isfunction(target) and not is_partial:
            message += f" To use a function as it is, add {key}._partial_=true."
        raise UserError(message) from None


def _describe_object(value: Any) -> dict[str, Any]:
    """Return the `_target_` of a function or an object, and the arguments that can be recovered from it."""
    if isinstance(value, functools.partial):
        description = _describe_object(value.func)
        if value.args:
            description["_args_"] = _to_storable(value.args)
        for keyword, argument in value.keywords.items():
            description[keyword] = _to_storable(argument)
        return description

    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    description = {"_target_": f"{module}.{name}"}
    for argument_name, argument in _recover_arguments(value).items():
        # Only scalars count, since a list or a tensor may be where the term keeps its own running state.
        if _is_scalar(argument):
            description[argument_name] = _to_storable(argument)
    return description


def _recover_arguments(value: Any) -> dict[str, Any]:
    """Return a function's defaults and closure variables, or the attributes that an object's constructor took."""
    if inspect.isfunction(value):
        parameters = inspect.signature(value, follow_wrapped=False).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        return defaults | _constant_closure_variables(value)

    instance = value.__self__ if inspect.ismethod(value) else value
    try:
        names = inspect.signature(type(instance)).parameters
    except ValueError:
        # Some built-ins have no signature.
        return {}
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def _constant_closure_variables(function: Any) -> dict[str, Any]:
    """Return a function's closure variables, apart from those that it assigns, such as a count of its calls."""
    assigned = set()
    for instruction in dis.get_instructions(function):
        # This is the bytecode of an assignment to a `nonlocal` name.
        if instruction.opname == "STORE_DEREF":
            assigned.add(instruction.argval)
    try:
        variables = inspect.getclosurevars(function).nonlocals
    except ValueError:
        # One of the variables has no value yet.
        return {}
    return {name: value for name, value in variables.items() if name not in assigned}


def _is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Real | str)


def _to_storable(value: Any) -> Any:
    """Return a value in a form that YAML can hold, and that will be the same in the next process."""
    if hasattr(value, "tolist"):
        # A tensor or an array may be large, so only its digest is kept.
        items = value.tolist()
        if _is_scalar(items):
            return items
        digest = hashlib.sha256(repr(items).encode()).hexdigest()
        return f"sha256:{digest[:16]}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, list | tuple):
        return [_to_storable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_to_storable, value), key=repr)
    if isinstance(value, Mapping):
        return {str(name): _to_storable(item) for name, item in value.items()}
    return _describe_object(value)
