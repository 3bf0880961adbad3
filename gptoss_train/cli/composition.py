"""What we change in the way Hydra composes settings, for lack of an option."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, IntegerNode, OmegaConf

from gptoss_train.config.stated import enclosing_entries


@contextlib.contextmanager
def lenient_composition(may_resume: bool) -> Iterator[None]:
    """Accept 1e3 for a whole number, and `---` above a file's header.

    If the command `may_resume`, also accept an override of an entry that only the run's own settings may have.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_whole_floats_accepted())
        stack.enter_context(_headers_found())
        if may_resume:
            stack.enter_context(_entries_assumed())
        yield


def _whole_floats_accepted() -> contextlib.AbstractContextManager[object]:
    convert = IntegerNode._validate_and_convert_impl

    def lenient(node: IntegerNode, value: Any) -> int:
        return convert(node, int(value) if isinstance(value, float) and value.is_integer() else value)

    return mock.patch.object(IntegerNode, "_validate_and_convert_impl", lenient)


def _headers_found() -> contextlib.AbstractContextManager[object]:
    """Hydra looks for `# @package` only above a file's first other line, even if that is `---` or a comment."""
    read_header = ConfigSource._get_header_dict

    def lenient(text: str) -> dict[str, str | None]:
        lines = (line.strip().removeprefix("---").strip() for line in text.removeprefix("\ufeff").splitlines())
        preamble = itertools.takewhile(lambda line: line[:1] in ("", "#", "%"), lines)
        return read_header("\n".join(line for line in preamble if re.fullmatch(r"#\s*@package +\S+", line)))

    return mock.patch.object(ConfigSource, "_get_header_dict", staticmethod(lenient))


def _entries_assumed() -> contextlib.AbstractContextManager[object]:
    """`check_entries_exist` refuses such an entry later, if the run lacks it too."""
    apply = ConfigLoaderImpl._apply_overrides_to_config

    def lenient(overrides: list[Override], composed: DictConfig) -> None:
        for override in overrides:
            entries = enclosing_entries(override.key_or_group)
            missing = [entry for entry in entries if OmegaConf.select(composed, entry) is None]
            if missing and override.is_delete():
                continue
            if not override.is_add() and not override.is_force_add():
                for section, _, name in (entry.rpartition(".") for entry in missing):
                    OmegaConf.update(composed, section, {name: {}}, force_add=True)
            apply([override], composed)

    return mock.patch.object(ConfigLoaderImpl, "_apply_overrides_to_config", staticmethod(lenient))
