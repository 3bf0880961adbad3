"""Settings that were changed from Python, brought to the plain types that the command line would give."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from gptoss_train.errors import UserError

_EXPECTED = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a dict",
}


def conformed(value: Any, kind: Any, key: str = "config") -> Any:
    """A deep copy of type `kind`. Paths, tuples and NumPy's values are converted, and anything else is refused."""
    if isinstance(kind, UnionType):
        (inner,) = set(get_args(kind)) - {NoneType}
        return None if value is None else conformed(value, inner, key)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, kind):
        kinds = get_type_hints(kind)
        for name in vars(value).keys() - kinds.keys():
            close = difflib.get_close_matches(name, kinds, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(kinds)}."
            raise UserError(f"There is no setting {key}.{name}. {hint}")
        return kind(**{name: conformed(getattr(value, name), each, f"{key}.{name}") for name, each in kinds.items()})

    value = value.tolist() if hasattr(value, "tolist") else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    wanted, item = get_origin(kind) or kind, (Any, *get_args(kind))[-1]
    if wanted in (list, Any) and isinstance(value, list | tuple):
        return [conformed(each, item, f"{key}[{index}]") for index, each in enumerate(value)]
    if wanted in (dict, Any) and isinstance(value, Mapping):
        return {str(name): conformed(each, item, f"{key}[{name!r}]") for name, each in value.items()}
    if wanted in (str, Any) and isinstance(value, str):
        return str(value)
    if (wanted is Any and isinstance(value, int | float | None)) or (wanted is bool and isinstance(value, bool)):
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and (wanted is float or (wanted is int and value % 1 == 0)):
        return wanted(value)
    expected = "text, a number, a list or a dict" if wanted is Any else _EXPECTED.get(wanted, f"a {wanted.__name__}")
    raise UserError(f"{key} is {value!r}, and must be {expected}.")


def restored(value: Any, kind: Any, key: str = "config") -> Any:
    """Settings as a run's config.yaml has them. Those that are newer than the run get their defaults."""
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, Mapping):
        kinds = get_type_hints(kind)
        for name in value.keys() - kinds.keys():
            raise UserError(f"this release has no setting {key}.{name}. Upgrade gptoss_train.")
        return kind(**{name: restored(each, kinds[name], f"{key}.{name}") for name, each in value.items()})
    if get_origin(kind) is dict and isinstance(value, Mapping):
        return {name: restored(each, get_args(kind)[1], f"{key}.{name}") for name, each in value.items()}
    return conformed(value, kind, key)
