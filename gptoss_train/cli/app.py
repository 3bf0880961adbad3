"""Running a command as a Hydra app with a typed schema and one-line errors."""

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
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from gptoss_train import terminal
from gptoss_train.cli.completion import program_name
from gptoss_train.cli.composition import lenient_composition
from gptoss_train.cli.experiments import default_folder
from gptoss_train.cli.hydra_output import hydra_output_handled
from gptoss_train.cli.overrides import help_as_text, hydra_command_lines, prepare_overrides
from gptoss_train.cli.provenance import CONF_DIR, job_overrides, trace
from gptoss_train.cli.sweep import Sweep, run_subfolder
from gptoss_train.config.model import ModelConfig
from gptoss_train.config.stages import StageConfig
from gptoss_train.config.stated import record_composition
from gptoss_train.config.stated_checks import drop_default_stages
from gptoss_train.config.train import TrainConfig, in_subfolder
from gptoss_train.errors import AllRanksError, UserError, convert_error
from gptoss_train.secrets import redact, register_interpolation, register_secrets
from gptoss_train.training.settings import check_command

C = TypeVar("C")

_HYDRAS_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
_MAY_RESUME = ("train", "prepare", "inspect")  # the commands that go by the settings of a run that has begun
_NEEDS_HEADER = "The file of this {} must begin with the line: # @package _global_"


class _PastHydra(BaseException):
    """Carries a job's error out. Hydra would catch it, print a line of its own, and go on with a sweep."""


def run_app(name: str, schema: type[C], job: Callable[[C], object], arguments: list[str]) -> None:
    """Compose conf/NAME.yaml, whose defaults list starts with NAME_schema and `command`, and call `job`.

    `job` gets an instance of `schema` whose `check` method, if it has one, has passed.
    """
    _register(name, schema)
    sweep = Sweep(arguments)
    for argument in arguments:  # before Hydra, or an error about its grammar, shows them
        key, _, value = argument.lstrip("+").partition("=")
        register_secrets({key: value.strip("'\"")})

    def checked_job(composed: DictConfig) -> None:
        config = _checked(composed, name, AllRanksError, arguments)
        register_secrets(dataclasses.asdict(config))
        sys.argv = [redact(argument) for argument in sys.argv]  # W&B records the command line
        job(config)

    def task(composed: DictConfig) -> None:
        try:
            sweep.run(lambda: checked_job(composed))
        except Exception as error:
            raise _PastHydra(error) from None

    os.environ["HYDRA_FULL_ERROR"] = "1"  # errors come here, and are not printed by Hydra
    original = sys.argv
    try:
        prepared = prepare_overrides(arguments)
        with lenient_composition(name in _MAY_RESUME), help_as_text(), hydra_output_handled(prepared):
            for number, line in enumerate(hydra_command_lines(prepared)):
                if number:
                    terminal.write("---")  # between the YAML documents of a sweep's jobs
                sys.argv = [program_name(name, arguments), *line]
                hydra.main(str(CONF_DIR), name, version_base="1.3")(task)()
        return sweep.finish()
    except SystemExit:  # a request to stop
        sweep.finish(stopped=True)
        raise
    except _PastHydra as carrier:
        (failure,) = carrier.args
    except _HYDRAS_ERRORS as error:
        failure = AllRanksError(_explain(error, name))
    finally:
        sys.argv = original
    raise failure  # out here, so that a user's exception keeps its own cause


@contextlib.contextmanager
def composing(name: str, schema: type[C], arguments: list[str], config_dir: str | Path | None) -> Iterator[C]:
    """What `run_app` would give its job, with Hydra as that job finds it. The caller's own app is left as it was."""
    _register(name, schema)
    if flag := next((argument for argument in arguments if argument.startswith("-")), None):
        raise UserError(f"{flag} is for the command line. compose takes key=value, and config_dir= as an argument.")
    overrides = prepare_overrides(arguments)
    if config_dir is not None and not (config_dir := Path(config_dir).expanduser().absolute()).is_dir():
        raise UserError(f"config_dir={config_dir} is not a folder.")
    search_path = create_config_search_path(str(CONF_DIR))
    if config_dir is not None:
        search_path.prepend("command-line", f"file://{config_dir}", SearchPathQuery(provider="schema"))
    callers = HydraConfig.instance().cfg
    try:
        setup_globals()
        with lenient_composition(name in _MAY_RESUME):
            composed = ConfigLoaderImpl(search_path).load_configuration(name, overrides, RunMode.RUN, from_shell=False)
        HydraConfig.instance().set_config(composed)  # for ${hydra:...}
        with open_dict(composed):
            del composed["hydra"]
        with lenient_composition(may_resume=False):
            config = _checked(composed, name, UserError)
        yield cast(C, config)
    except _HYDRAS_ERRORS as error:
        raise UserError(_explain(error, name)) from None
    finally:
        HydraConfig.instance().cfg = callers


def _register(name: str, schema: type) -> None:
    ConfigStore.instance().store(f"{name}_schema", schema)
    OmegaConf.register_new_resolver("default_folder", default_folder, replace=True)


def _checked(composed: DictConfig, name: str, refusal: type[UserError], arguments: list[str] | None = None) -> Any:
    try:
        _register_interpolations(composed)
        config = OmegaConf.to_object(composed)
        if isinstance(config, dict):
            raise UserError(
                f"--config-name needs a file whose defaults list has {name}_schema. To add settings of your own, "
                "use --config-dir: docs/configuration.md has an example."
            )
        for key in _unknown_keys(config):
            raise UserError(f"There is no setting {key}. `gptoss {name} --help` lists them all.")
        if isinstance(config, TrainConfig):
            stated = drop_default_stages(config, trace())
            record_composition(config, stated)
        if isinstance(config, TrainConfig) and name in _MAY_RESUME:
            subfolder = run_subfolder(arguments, config.run.dir) if arguments else ""
            check_command(in_subfolder(config, subfolder), stated)
        else:
            getattr(config, "check", lambda: None)()
    except _HYDRAS_ERRORS as error:
        raise refusal(_explain(error, name)) from None
    except UserError as error:
        raise convert_error(error, refusal) from None
    return config


def _register_interpolations(composed: DictConfig) -> None:
    """Tell `secrets` which settings came from the environment, while their references can still be seen."""
    written = dict(_leaves(OmegaConf.to_container(composed, resolve=False)))
    for key, text in written.items():
        if isinstance(text, str) and "oc.env:" in (text := _with_arguments_inlined(text, written)):
            value = OmegaConf.select(composed, key)
            plain = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            register_interpolation(key, plain, text)


def _with_arguments_inlined(text: str, written: dict[str, Any]) -> str:
    """Put in place of each reference to an argument of the user's code the text of that argument."""

    def inlined(match: re.Match[str]) -> str:
        inner = [str(value) for key, value in written.items() if key.startswith(f"{match[1]}.")]
        return f"{match[0]} of {', '.join(inner)}" if inner else str(written.get(match[1], match[0]))

    return re.sub(r"\$\{((?:callbacks|loss\.terms)\.[\w.]+)\}", inlined, text)


def _leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of everything in nested dicts and lists."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(child, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value


def load_model_preset(name: str) -> ModelConfig:
    return ModelConfig(**yaml.safe_load((CONF_DIR / "model" / f"{name}.yaml").read_bytes()))


def typed_keys() -> set[str]:
    """The keys on the command line of the running job."""
    return {each.key_or_group for each in OverridesParser.create().parse_overrides(job_overrides())}


def _unknown_keys(value: Any, prefix: str = "") -> Iterator[str]:
    """Those that a `+` has forced past the schema."""
    if dataclasses.is_dataclass(value):
        yield from (prefix + key for key in vars(value).keys() - {field.name for field in dataclasses.fields(value)})
        value = vars(value)
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _unknown_keys(child, f"{prefix}{key}.")


def _explain(error: BaseException, command: str) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={choice} does not exist. Use one of: {', '.join(error.options)}."
    if misplaced := re.search(r"Could not override '\w+@(recipe|experiment)\.", str(error)):
        return _NEEDS_HEADER.format(misplaced[1])
    if "No match in the defaults list" in str(error):
        return f"`gptoss {command}` does not take this group. {str(error).splitlines()[0].split('. ')[0]}."
    cause = next(
        (e for e in (error, error.__cause__, error.__context__) if isinstance(e, OmegaConfBaseException)), None
    )
    if cause is None:
        return " ".join(str(error).split("\n\nConfig search path")[0].split())
    key, problem = str(cause.full_key), str(cause).splitlines()[0].rstrip(".")
    if isinstance(cause, MissingMandatoryValue):
        return f"{key} is not set. Add {key}=... to the command."
    if "is not a ListConfig" in problem:
        return f"{key} is a list. Write '{key}=[first,second]', with the brackets even for one item."
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        if key in ("recipe", "experiment"):
            return _NEEDS_HEADER.format(key)
        if key in vars(StageConfig()):
            return f"There is no setting {key}. Each stage has its own, as in stages.pretrain.{key}."
        siblings = [str(each) for each in cause.parent_node or ()]
        close = difflib.get_close_matches(str(cause.key), siblings, n=1)
        hint = f"Did you mean {key.removesuffix(str(cause.key))}{close[0]}?" if close else ""
        if re.search(r"(^stages|\.mixture|\.sources)\.[^.]+$", key):
            return f"There is no {key}. {hint} To add it, put + before its first override.".replace("  ", " ")
        return f"There is no setting {key}. {hint or f'`gptoss {command} --help` lists them all.'}"
    if "nterpolation" in type(cause).__name__ or "Grammar" in type(cause).__name__:
        return f"{key}: {problem}. For a literal ${{, write \\${{ inside quotes."
    return f"{key}: {problem}." if cause.full_key else f"{' '.join(str(error).split())}: {problem}."
