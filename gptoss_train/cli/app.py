"""Turns a command line into a checked config, by running the command as a Hydra app with a typed schema.

`run_app` serves the shell, where Hydra also handles `--help`, `--cfg` and sweeps. `compose_config` serves Python. In
both, Hydra's own errors become one-line `UserError`s that name the key and the remedy.
"""

import contextlib
import dataclasses
import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import hydra
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import ValueType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from gptoss_train import terminal
from gptoss_train.cli.hydra_patches import (
    argparse_help_as_text,
    lenient_composition,
    output_through_terminal,
    without_multirun_file,
)
from gptoss_train.cli.main import is_completion_request
from gptoss_train.cli.overrides import (
    USER_CODE_PREFIXES,
    hydra_command_lines,
    parse_flags,
    parse_overrides,
    prepare_overrides,
)
from gptoss_train.cli.provenance import CONF_DIR, PRESETS, trace_stated_keys
from gptoss_train.cli.sweep import Sweep, find_run_subfolder
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.stages import StageConfig
from gptoss_train.config.stated import StatedKeys, record_composition
from gptoss_train.config.stated_checks import drop_default_stages
from gptoss_train.config.train import TrainConfig, in_subfolder
from gptoss_train.errors import AllRanksError, UserError, convert_error
from gptoss_train.secrets import redact, register_interpolation, register_secrets
from gptoss_train.training.settings import check_command

C = TypeVar("C")

_HYDRA_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)

# The commands that merge their settings with the stored ones of a run that has begun.
_RESUMING_COMMANDS = ("train", "prepare", "inspect")

_MISSING_HEADER = "The file of this {group} must begin with the line: # @package _global_"


class _JobFailure(BaseException):
    """Carries a job's exception past Hydra, which would catch it, print a line of its own, and go on with a sweep."""


def run_app(name: str, schema: type[C], job: Callable[[C], object], arguments: list[str]) -> None:
    """Compose a command's config and call `job` with it, once or for each job of a sweep.

    Args:
        name: The command. Its config is conf/NAME.yaml, whose defaults list starts with `NAME_schema` and `command`.
        schema: The dataclass of the command's settings.
        job: Gets an instance of `schema` whose `check` method, if it has one, has passed.
        arguments: The command line after the command's name.
    """
    _register_schema(name, schema)
    _register_secrets_in_arguments(arguments)
    sweep = Sweep(arguments)

    def check_and_run(composed: DictConfig) -> None:
        with _errors_as(AllRanksError, name):
            config = _to_checked_config(composed, name, arguments)
        register_secrets(dataclasses.asdict(config))
        # W&B records the command line.
        sys.argv = [redact(argument) for argument in sys.argv]
        job(config)

    def hydra_task(composed: DictConfig) -> None:
        try:
            sweep.run(lambda: check_and_run(composed))
        except Exception as error:
            raise _JobFailure(error) from None

    try:
        _call_hydra(name, hydra_task, arguments)
    except SystemExit:
        # A job was asked to stop, which holds for the rest of the sweep too.
        sweep.finish(stopped=True)
        raise
    except _JobFailure as carrier:
        (failure,) = carrier.args
    except _HYDRA_ERRORS as error:
        failure = AllRanksError(_explain_hydra_error(error, name))
    else:
        sweep.finish()
        return
    # It is raised outside the handlers, so that an exception of the user's code keeps its own cause.
    raise failure


def compose_config(name: str, schema: type[C], arguments: list[str], config_dir: str | Path | None) -> C:
    """Return the config that `run_app` would give its job.

    `hydra.compose` would need Hydra's global state, which the caller's own Hydra app may be using. This loads the
    config directly, and leaves such an app as it was.

    Args:
        name: The command, as in `run_app`.
        schema: The dataclass of the command's settings.
        arguments: The overrides. Flags are refused.
        config_dir: A folder of the user's own config files, if any.
    """
    _register_schema(name, schema)
    for argument in arguments:
        if argument.startswith("-"):
            raise UserError(
                f"{argument} is for the command line. compose takes key=value, and config_dir= as an argument."
            )
    overrides = prepare_overrides(arguments)
    _check_group_options(overrides)
    loader = ConfigLoaderImpl(_make_search_path(config_dir))

    callers_config = HydraConfig.instance().cfg
    try:
        with _errors_as(UserError, name):
            setup_globals()
            with lenient_composition(may_resume=name in _RESUMING_COMMANDS):
                composed = loader.load_configuration(name, overrides, RunMode.RUN, from_shell=False)
            # Both ${hydra:...} and the tracing of provenance read this.
            HydraConfig.instance().set_config(composed)
            with open_dict(composed):
                del composed["hydra"]
            with lenient_composition(may_resume=False):
                return cast(C, _to_checked_config(composed, name))
    finally:
        HydraConfig.instance().cfg = callers_config


def attach_stated_keys(config: TrainConfig) -> StatedKeys:
    """Work out which keys the user set explicitly in the running Hydra job, and attach that record to `config`.

    It also changes `config` in place: it drops the default recipe's stages if the user's files replace them, and unsets
    keys that the user's overrule, such as a recipe's `tokens` beside the user's `steps`.
    """
    stated = drop_default_stages(config, trace_stated_keys())
    record_composition(config, stated)
    return stated


def load_model_preset(name: str) -> ModelConfig:
    """Return the architecture that `model=NAME` chooses."""
    path = CONF_DIR / "model" / f"{name}.yaml"
    return ModelConfig(**yaml.safe_load(path.read_bytes()))


def _default_run_dir(model: str | None, recipe: str | None, experiment: str | None) -> str:
    """Return the default of `run.dir`. conf/ calls this as `${default_folder:...}`."""
    if experiment is None:
        return f"runs/{model}-{recipe}"
    name = "-".join(str(choice) for choice in (model, recipe, experiment) if choice)
    return f"runs/{name.replace('/', '-')}"


def _register_schema(name: str, schema: type) -> None:
    ConfigStore.instance().store(f"{name}_schema", schema)
    OmegaConf.register_new_resolver("default_folder", _default_run_dir, replace=True)


def _make_search_path(config_dir: str | Path | None) -> ConfigSearchPath:
    """Return the places where Hydra looks for files, as it would set them up for `--config-dir`."""
    search_path = create_config_search_path(str(CONF_DIR))
    if config_dir is not None:
        folder = Path(config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"config_dir={folder} is not a folder.")
        search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
    return search_path


def _check_group_options(overrides: list[str]) -> None:
    """Refuse an option of a config group that is not a name, as in `experiment=null`. Hydra would give a traceback."""
    for override in parse_overrides(overrides):
        group = override.key_or_group
        if group not in PRESETS or override.is_delete():
            continue
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            # A glob matches only the names of the group's files.
            continue
        options = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
        for option in options:
            if option is None:
                raise AllRanksError(f"{group}=null is not an option. Name one, or drop the override.")
            if isinstance(option, int | float):
                raise AllRanksError(
                    f"{group}={option} is not a name. If you have such a file, quote it: '{group}=\"{option}\"'"
                )


def _call_hydra(name: str, task: Callable[[DictConfig], None], arguments: list[str]) -> None:
    """Run `task` under `hydra.main`, which takes its command line from `sys.argv`."""
    # With this, Hydra raises its errors and does not print them.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    prepared = prepare_overrides(arguments)
    flags = parse_flags(prepared)
    _check_group_options(flags.overrides)
    # A shell registers completion for a command's first word alone.
    program = "gptoss" if is_completion_request(arguments) else f"gptoss {name}"

    original_argv = sys.argv
    try:
        with (
            lenient_composition(may_resume=name in _RESUMING_COMMANDS),
            argparse_help_as_text(),
            without_multirun_file(),
            output_through_terminal(flags),
        ):
            for index, command_line in enumerate(hydra_command_lines(prepared)):
                if index > 0:
                    # This separates the YAML documents of a sweep's jobs.
                    terminal.write("---")
                sys.argv = [program, *command_line]
                hydra.main(str(CONF_DIR), name, version_base="1.3")(task)()
    finally:
        sys.argv = original_argv


def _to_checked_config(composed: DictConfig, name: str, arguments: list[str] | None = None) -> Any:
    """Turn what Hydra composed into the command's dataclass, and check it.

    Args:
        composed: The config of the running Hydra job.
        name: The command.
        arguments: The whole command line, from which a sweep's job finds its run folder. It is None from Python.
    """
    _register_interpolations(composed)
    config = OmegaConf.to_object(composed)
    if isinstance(config, dict):
        raise UserError(
            f"--config-name needs a file whose defaults list has {name}_schema. To add settings of your own, "
            "use --config-dir: docs/reference/configuration.md has an example."
        )
    unknown_key = next(_find_unknown_keys(config), None)
    if unknown_key:
        raise UserError(f"There is no setting {unknown_key}. `gptoss {name} --help` lists them all.")

    if isinstance(config, TrainConfig):
        stated = attach_stated_keys(config)
        if name in _RESUMING_COMMANDS:
            # Settings that are wrong by themselves may be right together with those of the run that they resume.
            subfolder = find_run_subfolder(arguments, config.run.dir) if arguments else ""
            check_command(in_subfolder(config, subfolder), stated)
            return config
    check = getattr(config, "check", None)
    if check:
        check()
    return config


def _find_unknown_keys(value: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted keys that the schema lacks, and that an override with `+` has added all the same."""
    if dataclasses.is_dataclass(value):
        known = {field.name for field in dataclasses.fields(value)}
        value = vars(value)
        yield from (prefix + name for name in value if name not in known)
    if isinstance(value, dict):
        for name, child in value.items():
            yield from _find_unknown_keys(child, f"{prefix}{name}.")


def _register_secrets_in_arguments(arguments: list[str]) -> None:
    """Register the secrets in the raw command line, before Hydra or one of its parsing errors can show one."""
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        register_secrets({key: value.strip("'\"")})


def _register_interpolations(composed: DictConfig) -> None:
    """Tell `secrets.py` which settings come from `${oc.env:...}`, before the interpolations are resolved."""
    written = dict(_walk_leaves(OmegaConf.to_container(composed, resolve=False)))
    for key, text in written.items():
        if not isinstance(text, str):
            continue
        text = _inline_user_code_references(text, written)
        if "oc.env:" not in text:
            continue
        value = OmegaConf.select(composed, key)
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        register_interpolation(key, value, text)


def _inline_user_code_references(text: str, written: dict[str, Any]) -> str:
    """Replace each `${key}` that points at an argument of a callback or a loss term by that argument's text.

    This shows whether `text` depends on the environment indirectly. `written` has all the settings, flat and with
    their interpolations unresolved.
    """

    def inline(reference: re.Match[str]) -> str:
        key = reference[1]
        if not key.startswith(USER_CODE_PREFIXES):
            return reference[0]
        # A reference to a whole list or dict stands for every text inside it.
        texts_inside = []
        for inner_key, value in written.items():
            if inner_key.startswith(f"{key}."):
                texts_inside.append(str(value))
        if texts_inside:
            return f"{reference[0]} of {', '.join(texts_inside)}"
        return str(written.get(key, reference[0]))

    return re.sub(r"\$\{([\w.]+)\}", inline, text)


def _walk_leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of everything in nested dicts and lists."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield prefix.removesuffix("."), value
        return
    for name, child in value.items():
        yield from _walk_leaves(child, f"{prefix}{name}.")


@contextlib.contextmanager
def _errors_as(kind: type[UserError], command: str) -> Iterator[None]:
    """Raise Hydra's errors and our own refusals from the block as errors of the class `kind`."""
    try:
        yield
    except _HYDRA_ERRORS as error:
        raise kind(_explain_hydra_error(error, command)) from None
    except UserError as error:
        raise convert_error(error, kind) from None


def _explain_hydra_error(error: BaseException, command: str) -> str:
    """Return one line in place of an error of Hydra, OmegaConf or YAML."""
    message = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={option} does not exist. Use one of: {', '.join(error.options)}."

    # Without its header, a file's overrides are looked for under its own group.
    misplaced = re.search(r"Could not override '\w+@(recipe|experiment)\.", message)
    if misplaced:
        return _MISSING_HEADER.format(group=misplaced[1])

    if "No match in the defaults list" in message:
        first_sentence = message.splitlines()[0].split(". ")[0]
        return f"`gptoss {command}` does not take this group. {first_sentence}."

    for cause in (error, error.__cause__, error.__context__):
        if isinstance(cause, OmegaConfBaseException):
            return _explain_bad_value(cause, message, command)
    without_search_path = message.split("\n\nConfig search path")[0]
    return " ".join(without_search_path.split())


def _explain_bad_value(error: OmegaConfBaseException, outer_message: str, command: str) -> str:
    """Return one line for OmegaConf's error about one key.

    `outer_message` is that of Hydra's error around it, which names the override where OmegaConf knows no key.
    """
    key = str(error.full_key)
    problem = str(error).splitlines()[0].rstrip(".")
    error_class = type(error).__name__

    if isinstance(error, MissingMandatoryValue):
        return f"{key} is not set. Add {key}=... to the command."
    if "is not a ListConfig" in problem:
        return f"{key} is a list. Write '{key}=[first,second]', with the brackets even for one item."
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        return _explain_unknown_key(error, command)
    if "Interpolation" in error_class or "Grammar" in error_class:
        return f"{key}: {problem}. For a literal ${{, write \\${{ inside quotes."
    if error.full_key:
        return f"{key}: {problem}."
    return f"{' '.join(outer_message.split())}: {problem}."


def _explain_unknown_key(error: OmegaConfBaseException, command: str) -> str:
    """Return one line for a key that the schema lacks, with the nearest key that it has."""
    key = str(error.full_key)
    if key in ("recipe", "experiment"):
        # Without its header, a file's values land under its group's name.
        return _MISSING_HEADER.format(group=key)
    if key in vars(StageConfig()):
        return f"There is no setting {key}. Each stage has its own, as in stages.pretrain.{key}."

    name = str(error.key)
    siblings = [str(sibling) for sibling in error.parent_node or ()]
    close = difflib.get_close_matches(name, siblings, n=1)
    suggestion = f" Did you mean {key.removesuffix(name)}{close[0]}?" if close else ""

    names_an_entry = re.search(r"(^stages|\.mixture|\.sources)\.[^.]+$", key)
    if names_an_entry:
        return f"There is no {key}.{suggestion} To add it, put + before its first override."
    if suggestion:
        return f"There is no setting {key}.{suggestion}"
    return f"There is no setting {key}. `gptoss {command} --help` lists them all."
