"""Mending and checking command-line overrides before Hydra applies them."""

import argparse
import contextlib
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from gptoss_train.config.tree import is_under
from gptoss_train.errors import AllRanksError

# Mappings whose entries users name. Each pattern matches the key of one entry.
_ENTRIES = (r"stages\.[^.=]+", r"stages\.[^.=]+\.mixture\.[^.=]+", r"data\.sources\.[^.=]+")
_FREE_FORM = ("callbacks.", "loss.terms.")  # no key under these exists beforehand, so none needs a +
_NAMES = re.compile(
    r"\+*(out|sources?|init_from|resume_from|average_with|prompt_file|run\.dir|wandb\.(name|project|entity)"
    r"|tokenizer\.(name|chat_template)|data\.(.+\.)?(cache_dir|paths|val_paths|text_field|name|revision))"
)


def prepare_overrides(arguments: list[str]) -> list[str]:
    """The overrides, and then the flags: argparse takes the former only as one unbroken run."""
    overrides: list[str] = []
    flags: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or (previous.startswith("-") and "=" not in argument and argument[:1] != "~"):
            flags.append(argument)
        else:
            overrides.append(_as_typed(_readable(argument)))
    return _with_new_entries(overrides) + _checked_flags(flags)


def hydra_command_lines(prepared: list[str]) -> list[list[str]]:
    """Return what Hydra is called with. It cannot show a sweep's settings, so it is then called once for each job."""
    options = parse_flags(prepared)
    if not (options.multirun and (options.cfg or options.info)):
        return [prepared]
    flags = [flag for flag in prepared[len(options.overrides) :] if flag not in ("-m", "--multirun")]
    (jobs,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(options.overrides), None)
    return [[*job, *flags] for job in jobs]


def parse_flags(flags: list[str]) -> argparse.Namespace:
    """Read Hydra's own options, and refuse any other."""
    with help_as_text():
        options, unknown = get_args_parser().parse_known_args(flags)
    if unknown:
        raise AllRanksError(f"There is no option {unknown[0]}. Settings are written key=value.")
    return options


def _checked_flags(flags: list[str]) -> list[str]:
    """Refuse the options over which Hydra would give a traceback."""
    options = parse_flags(flags)
    if options.experimental_rerun is not None:
        raise AllRanksError("--experimental-rerun would load a pickle. To go on with a run, give its run.dir.")
    if options.resolve and not (options.cfg or options.help):
        raise AllRanksError("--resolve changes what --cfg shows. Add --cfg job, or drop it.")
    if sum(map(bool, (options.cfg, options.info, options.run))) > 1:
        raise AllRanksError("--cfg, --info and --run exclude each other. Give one of them.")
    if options.run and options.multirun:
        raise AllRanksError("--run starts one job, and --multirun a sweep. Give one of them.")
    return flags


@contextlib.contextmanager
def help_as_text() -> Iterator[None]:
    """Let Hydra build its parser on Python 3.14, whose argparse refuses the object that is one option's help."""
    add_argument = argparse.ArgumentParser.add_argument

    def with_text(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if options.get("help") is not None:
            options["help"] = str(options["help"])
        return add_argument(parser, *names, **options)

    with mock.patch.object(argparse.ArgumentParser, "add_argument", with_text):
        yield


@dataclass
class _NewEntries:
    """An override that adds empty entries to a mapping."""

    mapping: str
    names: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        entries = ",".join(name + ":{}" for name in self.names)
        return f"++{self.mapping}={{{entries}}}"


def _with_new_entries(overrides: list[str]) -> list[str]:
    """Add each new entry before its fields, since Hydra cannot add a field to a typed entry that does not exist.

    A sweep keeps only the last override of a key, so the entries of one mapping are added together. They stay apart
    only around an override that deletes from the mapping or sets all of it, which has to keep its place.
    """
    result: list[str | _NewEntries] = []
    open_mappings: dict[str, _NewEntries] = {}
    for override in overrides:
        entries, override = _entries_of(override)
        for mapping, name in entries:
            if mapping not in open_mappings:
                open_mappings[mapping] = _NewEntries(mapping)
                result.append(open_mappings[mapping])
            if name not in open_mappings[mapping].names:
                open_mappings[mapping].names.append(name)
        result.append(override)
        for mapping in list(open_mappings):
            if _rearranges(override, mapping):
                del open_mappings[mapping]
    return [str(each) for each in result]


def _entries_of(override: str) -> tuple[list[tuple[str, str]], str]:
    """Return the mapping and the name of each entry that an override may add, and the override as Hydra needs it."""
    bare = override.lstrip("+")
    if re.match(r"optimizer=(?!\{)", bare):  # a user's own group of this name may be chosen with a +
        return [], bare
    if bare.startswith(_FREE_FORM):
        return [], f"++{bare}"
    entries = [match[0].rpartition(".") for pattern in _ENTRIES if (match := re.match(rf"{pattern}(?=[.=])", bare))]
    if not entries or bare == override:
        return [], override
    return [(mapping, name) for mapping, _, name in entries], f"++{bare}"


def _rearranges(override: str, mapping: str) -> bool:
    """Whether the override sets or deletes the whole mapping, or deletes one of its entries."""
    key = override.lstrip("+~").partition("=")[0]
    if is_under(mapping, key):
        return True
    return override.startswith("~") and key.rpartition(".")[0] == mapping


def _as_typed(override: str) -> str:
    """Hydra would read the name 2026_01_05 as a number, and give back 20260105."""
    key, _, value = override.partition("=")
    if not _NAMES.fullmatch(key) or set(value) & set("'\"(){}\\"):
        return override

    def quoted(item: re.Match[str]) -> str:
        read = OverridesParser.create().parse_overrides([f"name={item[0]}"])[0].value()
        if not isinstance(read, int | float) or str(read) == item[0]:
            return item[0]
        if Path(str(read)).exists() and not Path(item[0]).exists():
            raise AllRanksError(
                f"{key}={item[0]} looks like the number {read}, and a path of that name exists. Quote the one that "
                f"you mean, as in {shlex.quote(f'{key}={_quoted(item[0])}')}."
            )
        return _quoted(item[0])

    return f"{key}={re.sub(r'(?<![^,[])[-+.0-9A-Za-z_]+(?=[],]|$)', quoted, value)}"


def _readable(override: str) -> str:
    """Quoted where the value can only be meant as text. Otherwise a refusal shows the quoting."""
    if _parses(override):
        return override
    key, equals, value = override.partition("=")
    if not equals:
        raise AllRanksError(
            f"'{override}' is not a setting. Write key=value, as in source=runs/tiny-quickstart, "
            "and put quotes around one that holds spaces."
        )
    if not set(value) & set(",[]{}()'\"$\\") and _parses(as_text := f"{key}={_quoted(value)}"):
        return as_text
    if value.startswith("[") and value.endswith("]"):
        quoted = f"[{','.join(_quoted(item.strip()) for item in value[1:-1].split(','))}]"
    else:
        quoted = _quoted(value)
    raise AllRanksError(
        f"Hydra cannot read {override}. If the value is text or a path, quote it: {shlex.quote(f'{key}={quoted}')}"
    )


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '\\"').replace("${", "\\${") + '"'
