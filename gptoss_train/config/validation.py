"""Checks of single settings against their annotations.

A field declares its range or its choices with `Annotated`, as in `steps: Annotated[int, Gt(0)]`. pydantic does the
checking, and `_describe_error` words its errors so that each names the key, the value and the way out.

Types and ranges are checked apart. Hydra has checked the types of what it composes, so `normalize_settings` and
`settings_from_dict` do that only for what comes from a program or a checkpoint. Ranges are checked by `check_fields`,
from each section's `check` method, once the values are final: a resume may still replace a stored value.
"""

import dataclasses
import difflib
import functools
import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from annotated_types import Ge, Gt, Interval, Le, Lt

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

# Larger sizes are taken for typos, and merely planning for one would take minutes or all memory.
MAX_LAYERS = 1024
MAX_WIDTH = 2**18
MAX_HEADS = 4096
MAX_EXPERTS = 2**16
MAX_VOCAB_SIZE = 2**24
MAX_SEQ_LEN = 2**24
MAX_BATCH_TOKENS = 2**32
MAX_BATCH_SIZE = 2**22
MAX_STEPS = 10**12
MAX_EVAL_TOKENS = 10**13
MAX_RANKS = 2**20
MAX_MINUTES = 10**6


class OneOf:
    """Annotates a field with the values that it may have. It stands in for `Literal`, which OmegaConf cannot read."""

    def __init__(self, *choices: object) -> None:
        self.choices = choices

    def __get_pydantic_core_schema__(self, *_: object) -> dict[str, Any]:
        return {"type": "literal", "expected": list(self.choices)}


@dataclasses.dataclass(frozen=True)
class Hint:
    """Annotates a field with a sentence that ends the error for a value out of its range."""

    text: str


# NaN fails every bound, but infinity passes a lower one.
FINITE = Lt(math.inf)

PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
PositiveFloat = Annotated[float, Gt(0), FINITE]
NonNegativeFloat = Annotated[float, Ge(0), FINITE]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Seed = Annotated[int, Ge(0), Le(2**63 - 1)]
RankCount = Annotated[int, Gt(0), Le(MAX_RANKS)]
SequenceLength = Annotated[int, Ge(2), Le(MAX_SEQ_LEN)]
YarnFactor = Annotated[float, Ge(1), FINITE, Hint("1 is plain RoPE.")]

# What a value should have been, for each of pydantic's errors about a type.
_EXPECTED_TYPES = {
    "bool_type": "True or False",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a dict",
}


def check_fields(section: object, key: str = "", only: Iterable[str] | None = None) -> None:
    """Refuse a field of a dataclass that is outside the range or the choices of its annotation.

    Args:
        section: The settings. The sections inside it are left to its `check` method.
        key: The section's dotted key, as users type it. It is empty for a command's top level.
        only: The names of the fields to check, if not all.
    """
    section_type: type = type(section)
    annotations = _constrained_fields(section_type)
    for name in only or annotations:
        field_key = f"{key}.{name}" if key else name
        _validate(field_key, getattr(section, name), annotations[name], strict=False)


def check_choice(key: str, value: object, choices: Sequence[object]) -> None:
    """Refuse a value that is none of `choices`. This is for choices that an annotation cannot know."""
    if value not in choices:
        raise UserError(_describe_bad_choice(key, value, choices))


def check_targets(key: str, entries: Mapping[str, object]) -> None:
    """Refuse a callback or a loss term that has no `_target_`, unless it is null, which turns it off.

    Nothing is imported.
    """
    for name, entry in entries.items():
        has_target = isinstance(entry, Mapping) and isinstance(entry.get("_target_"), str)
        if entry is not None and not has_target:
            raise UserError(f"{key}.{name} names no class. Set {key}.{name}._target_=my_module.MyClass.")


def divisors(number: int) -> list[int]:
    """Return the divisors of a positive number in ascending order, for an error to offer as the way out."""
    result = set()
    for divisor in range(1, math.isqrt(number) + 1):
        if number % divisor == 0:
            result.add(divisor)
            result.add(number // divisor)
    return sorted(result)


def normalize_settings(value: Any, annotation: Any, key: str = "config") -> Any:
    """Return a deep copy of settings that a program made or changed, in the types that the command line would give.

    Paths, tuples, NumPy's values and whole floats are converted. Any other value of the wrong type is refused, and so
    is an attribute that is not a setting.

    Args:
        value: A section, or any value in one.
        annotation: The type that `value` should have.
        key: Where `value` is, as the program would spell it, such as `config.stages['extend'].lr`.
    """
    if _is_dataclass_type(annotation):
        return _normalize_section(value, annotation, key)
    if annotation is Any:
        return _normalize_free_form(value, key)
    if get_origin(annotation) is dict and isinstance(value, Mapping):
        entry_type = get_args(annotation)[1]
        entries = {}
        for name, entry in value.items():
            entries[str(name)] = normalize_settings(entry, entry_type, f"{key}[{name!r}]")
        return entries
    return _validate(key, _to_typed_builtin(value), annotation, strict=True)


def settings_from_dict(value: Any, annotation: Any, key: str = "config") -> Any:
    """Build settings from the nested dicts that a run has stored.

    A setting that was added after the run began gets its default, and one that this release lacks is refused.

    Args:
        value: The stored form of a section, or of any value in one.
        annotation: The type to build, such as `TrainConfig` or `dict[str, StageConfig]`.
        key: Where `value` is, for errors to name.
    """
    if not isinstance(value, Mapping):
        return normalize_settings(value, annotation, key)
    if get_origin(annotation) is dict:
        entry_type = get_args(annotation)[1]
        return {name: settings_from_dict(entry, entry_type, f"{key}.{name}") for name, entry in value.items()}
    if not _is_dataclass_type(annotation):
        return normalize_settings(value, annotation, key)

    field_types = _field_types(annotation)
    fields = {}
    for name in value:
        if name not in field_types:
            raise UserError(f"this release has no setting {key}.{name}. Upgrade gptoss_train.")
        fields[name] = settings_from_dict(value[name], field_types[name], f"{key}.{name}")
    return annotation(**fields)


def get_constraints(annotation: Any) -> list[Any]:
    """Return all the metadata of `Annotated` in a type, also from inside `X | None` and `list[X]`."""
    constraints = list(getattr(annotation, "__metadata__", ()))
    for argument in get_args(annotation):
        constraints += get_constraints(argument)
    return constraints


def describe_interval(interval: Interval) -> str:
    """Word a range with two ends, as in "between 0 and 1"."""
    if interval.gt is not None:
        return f"above {interval.gt:g} and at most {interval.le:,}"
    return f"between {interval.ge:,} and {interval.le:,}"


def _validate(key: str, value: Any, annotation: Any, strict: bool) -> Any:
    """Return `value` as pydantic validates it against `annotation`, or raise its first error as a `UserError`."""
    # Importing pydantic takes a tenth of a second, which `--help` and shell completion need not wait for.
    from pydantic import ValidationError

    try:
        return _type_adapter(annotation).validate_python(value, strict=strict)
    except ValidationError as errors:
        raise UserError(_describe_error(key, errors.errors()[0], annotation)) from None


def _describe_error(key: str, error: Mapping[str, Any], annotation: Any) -> str:
    """Word one of pydantic's errors so that it names the key, the value and the way out.

    For example:

        config.seed is 1.5, and must be a whole number.
        experts.backend=fused is not supported. Use auto, grouped or looped.
        stages.pretrain.warmup=2.0 must be between 0 and 1.

    An error in a list names the offending item as the value.
    """
    value = error["input"]
    if error["type"] in _EXPECTED_TYPES:
        indices = "".join(f"[{index}]" for index in error["loc"])
        return f"{key}{indices} is {value!r}, and must be {_EXPECTED_TYPES[error['type']]}."

    constraints = {type(constraint): constraint for constraint in get_constraints(annotation)}
    if OneOf in constraints:
        return _describe_bad_choice(key, value, constraints[OneOf].choices)

    if Interval in constraints:
        problem = f"must be {describe_interval(constraints[Interval])}."
    elif error["type"] == "less_than_equal":
        problem = f"is beyond any real use. The limit is {constraints[Le].le:,}."
    elif Gt in constraints:
        problem = f"must be greater than {constraints[Gt].gt:g}."
    else:
        problem = f"must be {constraints[Ge].ge:g} or more."
    if value == math.inf and Lt in constraints:
        problem += " It must also be finite."
    if Hint in constraints:
        problem += f" {constraints[Hint].text}"
    return f"{key}={value} {problem}"


def _describe_bad_choice(key: str, value: object, choices: Sequence[object]) -> str:
    return f"{key}={value} is not supported. Use {format_choices(choices)}."


def _normalize_section(section: Any, section_type: type, key: str) -> Any:
    """Copy a dataclass field by field, and refuse an attribute that a program has added, such as a misspelt key."""
    if not isinstance(section, section_type):
        raise UserError(f"{key} is {section!r}, and must be a {section_type.__name__}.")

    field_types = _field_types(section_type)
    for name in vars(section):
        if name not in field_types:
            close = difflib.get_close_matches(name, field_types, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(field_types)}."
            raise UserError(f"There is no setting {key}.{name}. {hint}")

    fields = {}
    for name, field_type in field_types.items():
        fields[name] = normalize_settings(getattr(section, name), field_type, f"{key}.{name}")
    return section_type(**fields)


def _normalize_free_form(value: Any, key: str) -> Any:
    """Copy an argument of a callback or a loss term, which may be anything that YAML can hold."""
    value = _to_builtin(value)
    if isinstance(value, Mapping):
        return normalize_settings(value, dict[str, Any], key)
    if isinstance(value, list):
        return [_normalize_free_form(item, f"{key}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{key} is {value!r}, and must be text, a number, a list or a dict.")
    return value


def _to_builtin(value: Any) -> Any:
    """Convert an array or a NumPy number, a path, a tuple or a string enum to the built-in type that it stands for."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str):
        return str(value)
    return value


def _to_typed_builtin(value: Any) -> Any:
    """Convert a typed field's value for pydantic's strict mode, which takes 1 as a float but not 1e3 as an int."""
    value = _to_builtin(value)
    if isinstance(value, list):
        return [_to_typed_builtin(item) for item in value]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return math.trunc(value) if value % 1 == 0 else float(value)
    return value


def _is_dataclass_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)


@functools.cache
def _field_types(section_type: type) -> dict[str, Any]:
    """Return the type of each field of a dataclass, without its range."""
    return get_type_hints(section_type)


@functools.cache
def _constrained_fields(section_type: type) -> dict[str, Any]:
    """Return the full annotation of each field of a dataclass that has a range or choices."""
    annotations = get_type_hints(section_type, include_extras=True)
    return {name: annotation for name, annotation in annotations.items() if get_constraints(annotation)}


@functools.cache
def _type_adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)
