"""What we change in Hydra's behaviour, for lack of an option. Each patch holds only within a `with` block.

The patches use private names, which is why pyproject.toml keeps Hydra within one minor version.
"""

import argparse
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, IntegerNode, OmegaConf

from gptoss_train import terminal
from gptoss_train.config.stated import enclosing_entries

_Patch = contextlib.AbstractContextManager[object]


@contextlib.contextmanager
def lenient_composition(may_resume: bool) -> Iterator[None]:
    """Let composition accept 1e3 for an integer, and `---` or comments above a file's `# @package` header.

    With `may_resume`, also accept an override of a stage, a source or the like that the config lacks, since the stored
    settings of the resumed run may have it.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_accept_whole_floats())
        stack.enter_context(_find_package_header())
        if may_resume:
            stack.enter_context(_assume_missing_entries())
        yield


@contextlib.contextmanager
def output_through_terminal(flags: argparse.Namespace) -> Iterator[None]:
    """Pass the text of `--help`, `--cfg` and `--info`, which Hydra prints by itself, through `terminal`."""
    only_shows = flags.help or flags.hydra_help or flags.cfg or flags.info
    if not only_shows:
        yield
        return
    captured = io.StringIO()
    try:
        with contextlib.redirect_stdout(captured):
            yield
    finally:
        terminal.write_content(captured.getvalue(), sys.stdout)


def without_multirun_file() -> _Patch:
    """Keep a sweep from writing `multirun.yaml`.

    That file would hold the command line with any secret on it, and would replace whatever had its name.
    """
    omegaconf_without_save = mock.Mock(wraps=OmegaConf, save=lambda *_: None)
    return mock.patch("hydra._internal.core_plugins.basic_sweeper.OmegaConf", omegaconf_without_save)


def argparse_help_as_text() -> _Patch:
    """Let Hydra build its parser on Python 3.14, whose argparse refuses a help text that is not a `str`."""
    add_argument = argparse.ArgumentParser.add_argument

    def patched(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if options.get("help") is not None:
            options["help"] = str(options["help"])
        return add_argument(parser, *names, **options)

    return mock.patch.object(argparse.ArgumentParser, "add_argument", patched)


def _accept_whole_floats() -> _Patch:
    """Let an integer setting take a float with no fraction, which is how Hydra reads 1e3."""
    convert = IntegerNode._validate_and_convert_impl

    def patched(node: IntegerNode, value: Any) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return convert(node, value)

    return mock.patch.object(IntegerNode, "_validate_and_convert_impl", patched)


def _find_package_header() -> _Patch:
    """Look for `# @package` anywhere above a file's content. Hydra stops at any other line, even `---` or a comment."""
    read_header = ConfigSource._get_header_dict

    def patched(text: str) -> dict[str, str | None]:
        header = []
        for line in text.removeprefix("\ufeff").splitlines():
            line = line.strip().removeprefix("---").strip()
            is_content = line and not line.startswith(("#", "%"))
            if is_content:
                break
            if re.fullmatch(r"#\s*@package +\S+", line):
                header.append(line)
        return read_header("\n".join(header))

    return mock.patch.object(ConfigSource, "_get_header_dict", staticmethod(patched))


def _assume_missing_entries() -> _Patch:
    """Let an override change or remove an entry that the config lacks, since the run that it resumes may have it.

    An entry is a section whose name the user chooses, such as a stage. `check_entries_exist` refuses it later, if the
    run lacks it too.
    """
    apply_overrides = ConfigLoaderImpl._apply_overrides_to_config

    def patched(overrides: list[Override], composed: DictConfig) -> None:
        for override in overrides:
            entries = enclosing_entries(override.key_or_group)
            missing = [entry for entry in entries if OmegaConf.select(composed, entry) is None]
            if missing and override.is_delete():
                continue
            if not override.is_add() and not override.is_force_add():
                for entry in missing:
                    section, _, name = entry.rpartition(".")
                    OmegaConf.update(composed, section, {name: {}}, force_add=True)
            apply_overrides([override], composed)

    return mock.patch.object(ConfigLoaderImpl, "_apply_overrides_to_config", staticmethod(patched))
