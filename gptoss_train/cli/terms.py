"""Describing a loss term that a program gave, so that a resume can tell whether it has changed."""

import dis
import functools
import hashlib
import inspect
import numbers
import os
from collections.abc import Mapping
from typing import Any

from gptoss_train.config.resume import IN_PYTHON_KEY


def describe_term(term: object) -> dict[str, Any]:
    """Return a term's name and the values that it was made with, in the form of an entry of `loss.terms`."""
    return {**_describe(term), IN_PYTHON_KEY: True}


def _describe(term: Any) -> dict[str, Any]:
    if isinstance(term, functools.partial):
        positional = {"_args_": _plain(term.args)} if term.args else {}
        return _describe(term.func) | positional | {name: _plain(value) for name, value in term.keywords.items()}
    name = f"{getattr(term, '__module__', None)}.{getattr(term, '__qualname__', type(term).__qualname__)}"
    # Only single values count here: a list or a tensor may be where the term keeps its own notes.
    values = {key: _plain(value) for key, value in _made_with(term).items() if _is_single(value)}
    return {"_target_": name} | values


def _made_with(term: Any) -> dict[str, Any]:
    """Return a function's defaults and enclosed variables, or the attributes that an object's constructor took."""
    if inspect.isfunction(term):
        parameters = inspect.signature(term, follow_wrapped=False).parameters
        return {name: each.default for name, each in parameters.items()} | _enclosed(term)
    holder = term.__self__ if inspect.ismethod(term) else term
    try:
        names = inspect.signature(type(holder)).parameters
    except ValueError:  # some built-ins have no signature
        return {}
    return {name: getattr(holder, name) for name in names if hasattr(holder, name)}


def _enclosed(function: Any) -> dict[str, Any]:
    """Leave out the variables that the function assigns, such as a count of its calls."""
    assigned = {each.argval for each in dis.get_instructions(function) if each.opname == "STORE_DEREF"}
    try:
        enclosed = inspect.getclosurevars(function).nonlocals
    except ValueError:  # one has no value yet
        return {}
    return {name: value for name, value in enclosed.items() if name not in assigned}


def _is_single(value: object) -> bool:
    return isinstance(value, numbers.Real | str)


def _plain(value: Any) -> Any:
    """Return a value as YAML can hold it, and as it will be in the next process too."""
    if hasattr(value, "tolist"):  # a tensor or an array, which may be large
        listed = value.tolist()
        return listed if _is_single(listed) else f"sha256:{hashlib.sha256(repr(listed).encode()).hexdigest()[:16]}"
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(each) for each in value), key=repr)
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    return _describe(value)
