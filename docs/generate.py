"""Writes docs/reference/settings.md and docs/reference/commands.md from the code.

    python -m docs.generate

A setting's type, range and default come from its dataclass field, and its meaning from the docstring below that field.
A preset's description is the comment at the top of its YAML file. tests/cli/test_reference.py fails when the pages are
stale.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import math
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from annotated_types import Ge, Gt, Interval, Le

from gptoss_train import compose
from gptoss_train.cli.main import COMMANDS
from gptoss_train.cli.provenance import CONF_DIR, PRESETS
from gptoss_train.config import commands
from gptoss_train.config.reshape import ReshapeConfig
from gptoss_train.config.stated import stated_settings
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, to_flat_dict
from gptoss_train.config.validation import OneOf, describe_interval, get_constraints
from gptoss_train.errors import ExitStatus
from gptoss_train.formatting import format_choices

REFERENCE_DIR = Path(__file__).parent / "reference"

SCHEMAS = {
    "train": TrainConfig,
    "prepare": commands.PrepareConfig,
    "inspect": commands.InspectConfig,
    "plan": commands.PlanConfig,
    "bench": commands.BenchConfig,
    "eval": commands.EvalCommandConfig,
    "generate": commands.GenerateConfig,
    "export": commands.ExportConfig,
    "reshape": ReshapeConfig,
    "plot": commands.PlotConfig,
    "compare": commands.CompareConfig,
}

# The sections of `train` in the order of the page. Any that is not listed goes last.
_SECTION_ORDER = ("stages", "model", "data", "tokenizer", "optimizer", "loss", "parallel", "memory", "attention")
_GROUP_ORDER = ("model", "recipe", "data", "tokenizer", "optimizer", "experiment")

# The pages that say more about a section of the settings or about a command.
_FURTHER_READING = {
    "stages.NAME": "[recipes](recipes.md)",
    "data": "[data formats](data-formats.md) and [the data pipeline](data-pipeline.md)",
    "optimizer": "[optimizers](optimizers.md)",
    "loss": "[the Python API](python-api.md)",
    "distill": "[distillation](reshaping.md#distillation)",
    "checkpoint": "[checkpoints](checkpoints.md) and [object stores](object-stores.md)",
    "guard": "[guards](guards.md)",
    "diagnostics": "[metrics](metrics.md)",
    "eval": "[evaluation](evaluation.md)",
    "gptoss prepare": "[the data pipeline](data-pipeline.md)",
    "gptoss plan": "[plan and bench](plan-and-bench.md)",
    "gptoss bench": "[plan and bench](plan-and-bench.md)",
    "gptoss eval": "[evaluation](evaluation.md)",
    "gptoss export": "[weights](weights.md)",
    "gptoss reshape": "[reshaping](reshaping.md)",
}

_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "`true` or `false`"}

_NOTICE = "<!-- `python -m docs.generate` writes this page from {source}. Do not edit it here. -->"

_SETTINGS_INTRO = """\
This page lists every setting of `gptoss train`. Override one as `key=value`, or choose from a group as `group=option`:

```bash
gptoss train model=lite_502m stages.pretrain.lr=6e-4
```

[Configuration](configuration.md) explains overrides, files of your own, and what a resume does with them.
[Commands](commands.md) has the settings of the other commands. The defaults here are those of `train`:
[`gptoss eval`](commands.md#gptoss-eval) has larger ones for some `eval` keys.

`null` means that a setting is unset, and any setting whose default is `null` may be set back to it. An integer may be
written as `1e3`. The upper limits on sizes only catch typos: within them, `gptoss plan` says what fits. A default
of the form "A in `model=tiny`, else B" gives the value in a group's default option, and then the value that the
key has if no file sets it."""

_COMMANDS_INTRO = """\
Every command takes its settings as `key=value`, and `gptoss COMMAND --help` lists them with their values. All commands
take Hydra's `--cfg job`, `--config-dir DIR` and `--multirun`, which [Configuration](configuration.md) explains."""

_EXIT_STATUS_OUTRO = """\
A sweep exits with 74 if any of its jobs did, else with 75 if any did, and else with 1 if any failed. From Python,
`train` returns where the command exits with 0. Otherwise it raises, and a `UserError` has the number as its `status`.
[Launching](launch.md#exit-status) says what the launch scripts do with each status."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """One dataclass field, under its dotted key."""

    key: str
    annotation: Any
    default: Any
    description: str

    @property
    def section(self) -> str:
        """The key of the section that holds the setting, which is empty at the top level."""
        return self.key.rpartition(".")[0]


def list_settings(schema: type, prefix: str = "") -> Iterator[Setting]:
    """Yield every setting of a dataclass and of the sections inside it. `NAME` stands for a user-chosen name.

    A field that is a section is yielded itself only if it has a docstring.
    """
    annotations = get_type_hints(schema, include_extras=True)
    for name, default in vars(schema()).items():
        key = prefix + name
        annotation = annotations[name]
        description = _field_docstring(schema, name)
        if description or not dataclasses.is_dataclass(annotation):
            yield Setting(key, annotation, default, description)
        if dataclasses.is_dataclass(annotation):
            yield from list_settings(annotation, f"{key}.")
        elif get_origin(annotation) is dict and dataclasses.is_dataclass(get_args(annotation)[1]):
            yield from list_settings(get_args(annotation)[1], f"{key}.NAME.")


def describe_preset(group: str, option: str) -> str:
    """Return the comment at the top of a preset's file, as one line."""
    lines = (CONF_DIR / group / f"{option}.yaml").read_text().splitlines()
    comments = itertools.takewhile(lambda line: line.startswith("#"), lines)
    return " ".join(line.removeprefix("#").strip() for line in comments if "@package" not in line)


def render_pages() -> dict[Path, str]:
    """Return the text of each generated page, by its path."""
    return {
        REFERENCE_DIR / "settings.md": "\n\n".join(_settings_page()) + "\n",
        REFERENCE_DIR / "commands.md": "\n\n".join(_commands_page()) + "\n",
    }


def _settings_page() -> Iterator[str]:
    """Yield the paragraphs of settings.md."""
    yield "# Settings"
    yield _NOTICE.format(source="gptoss_train/config/ and conf/")
    yield _SETTINGS_INTRO

    config = compose()
    provenance = stated_settings(config).provenance
    yield "## Config groups"
    yield "Each option is a YAML file in [conf/](../../conf), which sets several keys at once."
    for group in sorted(PRESETS, key=_GROUP_ORDER.index):
        yield _group_table(group, default=provenance.choices[group])

    train_values = to_flat_dict(config)
    defaults = _describe_composed_defaults(train_values, provenance.writers)
    for key, eval_default in _read_command_defaults("eval").items():
        if key in train_values:
            defaults[key] = f"{_format_value(train_values[key])} in `train`, {eval_default} in `gptoss eval`"

    settings = list(list_settings(TrainConfig))
    for section in sorted(dict.fromkeys(setting.section for setting in settings), key=_section_rank):
        in_section = [setting for setting in settings if setting.section == section]
        if section.startswith("data.sources.NAME"):
            yield from _further_sources_section(section, in_section, settings)
            continue
        yield f"## `{section}`" if section else "## Top level"
        if section:
            yield _wrap(_class_docstring(_section_class(section))) + _further_reading(section)
        yield _settings_table(in_section, defaults)
        if section == "eval":
            yield from _describe_changed_defaults("eval")


def _group_table(group: str, default: str | None) -> str:
    rows = []
    for option in sorted(PRESETS[group]):
        # A file in a subfolder is a part of another option.
        if "/" not in option:
            name = f"`{option}` (default)" if option == default else f"`{option}`"
            rows.append([name, describe_preset(group, option)])
    return _table([f"`{group}=`", "What it is"], rows)


def _describe_composed_defaults(composed: dict[str, Any], writers: dict[str, str]) -> dict[str, str]:
    """Return the text for each default that conf/ changes from the schema's, with the option that changes it."""
    texts = {"stages": "the recipe's"}
    for key, schema_default in to_flat_dict(TrainConfig()).items():
        if composed[key] == schema_default:
            continue
        text = _format_value(composed[key])
        group, _, option = writers[key].partition("/")
        if option.startswith("tuned/"):
            text += f" in the default recipe, else {_format_value(schema_default)}"
        elif option:
            text += f" in `{group}={option}`, else {_format_value(schema_default)}"
        texts[key] = text
    return texts


def _further_sources_section(section: str, in_section: list[Setting], settings: list[Setting]) -> Iterator[str]:
    """Yield the paragraphs for `data.sources.NAME`, without repeating the keys that it shares with `data`."""
    in_main_source = {(setting.key, setting.description) for setting in settings}
    own_settings = [
        setting
        for setting in in_section
        if (setting.key.replace("data.sources.NAME", "data"), setting.description) not in in_main_source
    ]
    if not own_settings:
        return
    shared = [setting.key.rpartition(".")[2] for setting in in_section if setting not in own_settings]
    yield f"## `{section}`"
    yield _wrap(
        f"A further source takes the keys of `data` from `{shared[0]}` to `{shared[-1]}`, and those of "
        "`data.retrieval`. Its `kind` may also be `retrieval`."
    )
    yield _settings_table(own_settings, {})


def _commands_page() -> Iterator[str]:
    """Yield the paragraphs of commands.md."""
    yield "# Commands"
    yield _NOTICE.format(source="the package's docstrings")
    yield _COMMANDS_INTRO
    rows = [[f"[`{name}`](#gptoss-{name})", command.summary] for name, command in COMMANDS.items()]
    yield _table(["Command", "What it does"], rows)

    for name in COMMANDS:
        yield from _command_section(name)

    yield "## Exit statuses"
    meanings = _attribute_docstrings(ExitStatus)
    yield _table(["Status", "Meaning"], [[str(status.value), meanings[status.name]] for status in ExitStatus])
    yield _EXIT_STATUS_OUTRO


def _command_section(name: str) -> Iterator[str]:
    """Yield the paragraphs for one command, whose table has only the keys that differ from those of `train`."""
    schema = SCHEMAS[name]
    yield f"## gptoss {name}"
    yield COMMANDS[name].summary + _further_reading(f"gptoss {name}")
    if schema is TrainConfig:
        yield "[Settings](settings.md) lists its keys."
        return

    defaults = {} if issubclass(schema, TrainConfig) else _read_command_defaults(name)

    in_train = {(setting.key, setting.description) for setting in list_settings(TrainConfig)}
    settings = list(list_settings(schema))
    own_settings = [
        setting for setting in settings if setting.key in defaults or (setting.key, setting.description) not in in_train
    ]
    shared = dict.fromkeys(setting.key.split(".")[0] for setting in settings if setting not in own_settings)
    if issubclass(schema, TrainConfig):
        yield "It takes all the [settings of `train`](settings.md), and these:"
    elif shared:
        names = ", ".join(f"`{section}`" for section in shared)
        not_taken = [key for key, _ in sorted(in_train) if _is_missing_from(key, shared, settings)]
        exception = f" It has no {format_choices(f'`{key}`' for key in not_taken)}." if not_taken else ""
        yield _wrap(f"It takes these [settings of `train`](settings.md): {names}.{exception} Its own are:")
    yield _settings_table(own_settings, defaults)
    if not issubclass(schema, TrainConfig):
        yield from _describe_changed_defaults(name)


def _read_command_defaults(name: str) -> dict[str, str]:
    """Return the values that a command's top-level file, conf/NAME.yaml, sets, formatted and by dotted key."""
    content = yaml.safe_load((CONF_DIR / f"{name}.yaml").read_text())
    return {key: _format_value(value) for key, value in flatten(content)}


def _describe_changed_defaults(name: str) -> Iterator[str]:
    """Yield a sentence and a table on the keys whose defaults in a command differ from those in `train`, if any do."""
    train_values = to_flat_dict(compose())
    rows = []
    for key, default in _read_command_defaults(name).items():
        if key in train_values:
            rows.append([f"`{key}`", _format_value(train_values[key]), default])
    if rows:
        yield f"`gptoss {name}` and `gptoss train` have different defaults for these keys:"
        yield _table(["Key", "Default in `gptoss train`", f"Default in `gptoss {name}`"], rows)


def _is_missing_from(key: str, shared: Iterable[str], settings: list[Setting]) -> bool:
    """Return whether a key of `train` lies in a section that a command shares, and yet is not among its settings."""
    return key.split(".")[0] in shared and all(setting.key != key for setting in settings)


def _settings_table(settings: list[Setting], default_texts: dict[str, str]) -> str:
    """Return a table of settings. `default_texts` has the defaults that differ from those of the dataclasses."""
    rows = []
    for setting in settings:
        default = default_texts.get(setting.key) or _format_value(setting.default)
        rows.append([f"`{setting.key}`", _describe_type(setting.annotation), default, setting.description])
    return _table(["Key", "Type", "Default", "Meaning"], rows)


def _describe_type(annotation: Any) -> str:
    """Word a field's type with its range or its choices, as in "integer, 0 or more"."""
    if dataclasses.is_dataclass(annotation):
        return "section"
    if get_origin(annotation) is dict:
        return "mapping"
    if get_origin(annotation) is list:
        item = _describe_type(get_args(annotation)[0])
        return f"list: {item}"
    if NoneType in get_args(annotation):
        return _describe_type(get_args(annotation)[0])

    words = [_TYPE_NAMES[getattr(annotation, "__origin__", annotation)]]
    for constraint in get_constraints(annotation):
        match constraint:
            case OneOf():
                return format_choices(f"`{choice}`" for choice in constraint.choices)
            case Interval():
                words.append(describe_interval(constraint))
            case Gt():
                words.append(f"above {constraint.gt}")
            case Ge():
                words.append(f"at least {constraint.ge}")
            case Le():
                words.append(f"at most {_format_limit(constraint.le)}")
    return ", ".join(words)


def _format_limit(limit: int) -> str:
    """Write a large limit as a power, if it is one."""
    if limit < 10**5:
        return f"{limit:,}"
    for base in (10, 2):
        exponent = round(math.log(limit, base))
        if base**exponent == limit:
            return f"{base}^{exponent}"
        if base**exponent == limit + 1:
            return f"{base}^{exponent} - 1"
    return f"{limit:,}"


def _format_value(value: Any) -> str:
    """Write a value as an override would give it."""
    if dataclasses.is_dataclass(value):
        return ""
    if isinstance(value, float):
        text = f"{value:g}".replace("e-0", "e-")
    elif isinstance(value, list):
        text = f"[{','.join(map(str, value))}]"
    elif isinstance(value, str) and value:
        text = value
    else:
        text = json.dumps(value)
    return f"`{text}`"


def _section_rank(section: str) -> int:
    """Return where a section goes on the page. The top level comes first."""
    order = ("", *_SECTION_ORDER)
    top = section.split(".")[0]
    return order.index(top) if top in order else len(order)


def _section_class(section: str) -> type:
    """Return the dataclass of the section of `train` with this dotted key."""
    annotation: Any = TrainConfig
    for name in section.split("."):
        annotation = get_args(annotation)[1] if name == "NAME" else get_type_hints(annotation)[name]
    return annotation


def _further_reading(topic: str) -> str:
    return f"\nSee also {_FURTHER_READING[topic]}." if topic in _FURTHER_READING else ""


def _class_docstring(cls: type) -> str:
    return " ".join(inspect.getdoc(cls).split())


def _field_docstring(schema: type, name: str) -> str:
    """Return the docstring of a field, from the class that declares it last. It is empty if there is none."""
    declaring_class = next(cls for cls in schema.__mro__ if name in inspect.get_annotations(cls))
    return _attribute_docstrings(declaring_class).get(name, "")


@functools.cache
def _attribute_docstrings(cls: type) -> dict[str, str]:
    """Return the string below each assignment in a class's body, as one line. Python keeps these only in the source."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    docstrings = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                docstrings[name] = " ".join(text.split())
    return docstrings


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for cells in [header, ["---"] * len(header), *rows]:
        escaped = [cell.replace("|", "\\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def _wrap(paragraph: str) -> str:
    return textwrap.fill(paragraph, 120, break_long_words=False, break_on_hyphens=False)


def main() -> None:
    """Write the pages."""
    REFERENCE_DIR.mkdir(exist_ok=True)
    for path, text in render_pages().items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
