"""Prepares a command line for Hydra: it checks the flags, and rewrites the overrides that Hydra would get wrong.

Three things are rewritten, each because a plain command would otherwise fail or silently mean something else:

- A value that can only be text is quoted. Our own sweeps make such paths, as in `run.dir=runs/sweep/seed=1`.
- A name that looks like a number is quoted. Hydra would turn the folder `2026_01_05` into `20260105`.
- A new *entry* (a stage, a part of its mixture, or a data source) is created before its fields are set. Hydra cannot
  apply `+stages.anneal.steps=100` to a typed config by itself.
"""

import argparse
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from gptoss_train.cli.hydra_patches import argparse_help_as_text
from gptoss_train.config.tree import is_under
from gptoss_train.errors import AllRanksError
from gptoss_train.secrets import USER_CODE_SECTIONS

MULTIRUN_FLAGS = ("-m", "--multirun")
USER_CODE_PREFIXES = tuple(f"{section}." for section in USER_CODE_SECTIONS)

# Each pattern matches the key of one typed entry, which is a stage, an entry of its mixture, or a source.
_TYPED_ENTRIES = (r"stages\.[^.=]+", r"stages\.[^.=]+\.mixture\.[^.=]+", r"data\.sources\.[^.=]+")

# The keys whose values are paths and names, even where they look like numbers.
_NAME_KEYS = re.compile(
    r"\+*(out|sources?|init_from|resume_from|average_with|base|prompt_file|run\.dir|wandb\.(name|project|entity)"
    r"|tokenizer\.(name|chat_template)|data\.(.+\.)?(cache_dir|paths|val_paths|text_field|name|revision))"
)
# A whole value, or one item of a list or a sweep, that Hydra might read as a number.
_BARE_ITEM = re.compile(r"(?<![^,[])[-+.0-9A-Za-z_]+(?=[],]|$)")


def parse_overrides(overrides: list[str]) -> list[Override]:
    """Parse overrides with Hydra's grammar."""
    return OverridesParser.create().parse_overrides(overrides)


def prepare_overrides(arguments: list[str]) -> list[str]:
    """Return a command's arguments as Hydra needs them: first the rewritten overrides, and then the checked flags.

    The order matters, because argparse takes the overrides only as one unbroken run.
    """
    overrides = []
    flags = []
    previous = ""
    for argument in arguments:
        is_value_of_flag = previous.startswith("-") and "=" not in argument and not argument.startswith("~")
        if argument.startswith("-") or is_value_of_flag:
            flags.append(argument)
        else:
            overrides.append(_quote_numeric_names(_quote_plain_text(argument)))
        previous = argument
    _check_flags(flags)
    return _with_new_entries(overrides) + flags


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    """Read Hydra's own flags, and refuse any other."""
    with argparse_help_as_text():
        flags, unknown = get_args_parser().parse_known_args(arguments)
    if unknown:
        raise AllRanksError(f"There is no option {unknown[0]}. Settings are written key=value.")
    return flags


def single_job_flags(prepared: list[str]) -> list[str]:
    """Return the flags of a prepared command line, such as `--config-dir DIR`, without the one that makes a sweep."""
    for index, argument in enumerate(prepared):
        if argument.startswith("-"):
            return [flag for flag in prepared[index:] if flag not in MULTIRUN_FLAGS]
    return []


def hydra_command_lines(prepared: list[str]) -> list[list[str]]:
    """Return the command lines to call Hydra with.

    That is just `prepared`, unless it asks to show a sweep's settings. Hydra cannot do that, so it is then called once
    for each of the sweep's jobs.
    """
    flags = parse_flags(prepared)
    shows_sweep = flags.multirun and (flags.cfg or flags.info)
    if not shows_sweep:
        return [prepared]
    (jobs,) = BasicSweeper.split_arguments(parse_overrides(flags.overrides), None)
    return [[*job, *single_job_flags(prepared)] for job in jobs]


def _check_flags(arguments: list[str]) -> None:
    """Refuse the flags, and the combinations of flags, that would make Hydra raise or load a pickle."""
    flags = parse_flags(arguments)
    if flags.experimental_rerun is not None:
        raise AllRanksError("--experimental-rerun would load a pickle. To go on with a run, give its run.dir.")
    if flags.resolve and not (flags.cfg or flags.help):
        raise AllRanksError("--resolve changes what --cfg shows. Add --cfg job, or drop it.")
    modes = [mode for mode in (flags.cfg, flags.info, flags.run) if mode]
    if len(modes) > 1:
        raise AllRanksError("--cfg, --info and --run exclude each other. Give one of them.")
    if flags.run and flags.multirun:
        raise AllRanksError("--run starts one job, and --multirun a sweep. Give one of them.")


def _quote_plain_text(override: str) -> str:
    """Quote an unparsable value that can only be text. Refuse any other unparsable one, and show how to quote it."""
    if _is_parsable(override):
        return override
    key, equals, value = override.partition("=")
    if not equals:
        raise AllRanksError(
            f"'{override}' is not a setting. Write key=value, as in source=runs/tiny-quickstart, "
            "and put quotes around one that holds spaces."
        )

    quoted = f"{key}={_quote(value)}"
    has_hydra_syntax = any(character in value for character in ",[]{}()'\"$\\")
    if not has_hydra_syntax and _is_parsable(quoted):
        return quoted

    if value.startswith("[") and value.endswith("]"):
        items = [_quote(item.strip()) for item in value[1:-1].split(",")]
        quoted = f"{key}=[{','.join(items)}]"
    raise AllRanksError(
        f"Hydra cannot read {override}. If the value is text or a path, quote it: {shlex.quote(quoted)}"
    )


def _quote_numeric_names(override: str) -> str:
    """Quote each path or name in an override that Hydra would read as a number and then spell differently."""
    key, _, value = override.partition("=")
    has_quoting = any(character in value for character in "'\"(){}\\")
    if not _NAME_KEYS.fullmatch(key) or has_quoting:
        return override

    def quote_if_numeric(match: re.Match[str]) -> str:
        name = match[0]
        parsed = parse_overrides([f"name={name}"])[0].value()
        if not isinstance(parsed, int | float) or str(parsed) == name:
            return name
        # An earlier command may have made `20260105` for `2026_01_05`. Quoting now would start a second run beside it.
        if Path(str(parsed)).exists() and not Path(name).exists():
            raise AllRanksError(
                f"{key}={name} looks like the number {parsed}, and a path of that name exists. Quote the one that "
                f"you mean, as in {shlex.quote(f'{key}={_quote(name)}')}."
            )
        return _quote(name)

    return f"{key}={_BARE_ITEM.sub(quote_if_numeric, value)}"


def _is_parsable(override: str) -> bool:
    try:
        parse_overrides([override])
    except HydraException:
        return False
    return True


def _quote(text: str) -> str:
    """Quote a text for Hydra's grammar, so that it is neither parsed nor interpolated."""
    escaped = text.replace('"', '\\"').replace("${", "\\${")
    return f'"{escaped}"'


@dataclass
class _NewEntries:
    """An override that adds empty entries to a mapping, such as `++stages={anneal:{}}`."""

    mapping: str
    names: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        entries = ",".join(name + ":{}" for name in self.names)
        return f"++{self.mapping}={{{entries}}}"


def _with_new_entries(overrides: list[str]) -> list[str]:
    """Put an override that creates each new entry before the overrides that set its fields.

    A sweep keeps only the last override of a key, so all the new entries of one mapping are created by one override.
    An override that deletes from the mapping or sets all of it must keep its place, so a new group begins after it.
    For example, `+stages.a.steps=1 +stages.b.steps=2` becomes:

        ++stages={a:{},b:{}} ++stages.a.steps=1 ++stages.b.steps=2
    """
    result: list[str | _NewEntries] = []
    open_additions: dict[str, _NewEntries] = {}
    for override in overrides:
        for entry in _added_entries(override):
            mapping, _, name = entry.rpartition(".")
            if mapping not in open_additions:
                open_additions[mapping] = _NewEntries(mapping)
                result.append(open_additions[mapping])
            if name not in open_additions[mapping].names:
                open_additions[mapping].names.append(name)
        result.append(_normalize_plus_prefix(override))
        for mapping in list(open_additions):
            if _replaces_or_deletes_from(override, mapping):
                del open_additions[mapping]
    return [str(override) for override in result]


def _added_entries(override: str) -> list[str]:
    """Return the keys of the typed entries that an override with a `+` may have to create, outermost first."""
    if not override.startswith("+"):
        return []
    matches = [re.match(rf"{pattern}(?=[.=])", override.lstrip("+")) for pattern in _TYPED_ENTRIES]
    return [match[0] for match in matches if match]


def _normalize_plus_prefix(override: str) -> str:
    """Return an override with the prefix that Hydra needs, where `++` sets a key whether or not it exists."""
    bare = override.lstrip("+")
    # Accept `+optimizer=my_file` too, though Hydra refuses a + on a group that has a default.
    if re.match(r"optimizer=(?!\{)", bare):
        return bare
    # Callbacks and loss terms have no schema, so all their keys are new, and the user need not write a + there.
    if bare.startswith(USER_CODE_PREFIXES) or _added_entries(override):
        return f"++{bare}"
    return override


def _replaces_or_deletes_from(override: str, mapping: str) -> bool:
    """Return whether an override sets or deletes the whole of a mapping, or deletes one of its entries."""
    key = override.lstrip("+~").partition("=")[0]
    if is_under(mapping, key):
        return True
    return override.startswith("~") and key.rpartition(".")[0] == mapping
