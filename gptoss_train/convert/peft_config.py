"""The adapter_config.json of a LoRA adapter that peft saved, read as peft reads it.

A field is either read, or known to be harmless, or refused if it is set. So a variant of LoRA that peft adds later is
refused by name. The settings alone say which of the model's matrices have an adapter, and of which rank and scale.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptoss_train.config.lora import Adapters
from gptoss_train.config.model import ModelConfig
from gptoss_train.convert import huggingface
from gptoss_train.convert.model_files import ADAPTER_CONFIG_FILE, CONFIG_FILE, MERGE_ADVICE, read_field, read_json
from gptoss_train.convert.tensor_mapping import TensorMapping, map_tensors
from gptoss_train.errors import UserError
from gptoss_train.model.weights import parameter_declarations

# peft puts this before transformers' name of each tensor, and keeps a module that it has wrapped under the second name.
KEY_PREFIX = "base_model.model."
WRAPPED_MODULE = ".base_layer"

# The types that each field which we read may have, besides null.
_READ_FIELDS: dict[str, tuple[type, ...]] = {
    "peft_type": (str,),
    "task_type": (str,),
    "base_model_name_or_path": (str,),
    "revision": (str,),
    "peft_version": (str,),
    # peft does not write this. The user adds it where it decides how the experts' factors are read.
    "transformers_version": (str, int, float),
    "r": (int,),
    "lora_alpha": (int, float),
    "use_rslora": (bool,),
    "rank_pattern": (dict,),
    "alpha_pattern": (dict,),
    "init_lora_weights": (bool, str),
    "target_modules": (str, list),
    "exclude_modules": (str, list),
    "target_parameters": (list,),
    "modules_to_save": (list,),
    "layers_to_transform": (int, list),
}

# These fields say how an adapter was trained or which tensors were saved, and not what those tensors compute.
_HARMLESS_FIELDS = frozenset({
    "auto_mapping", "bias", "ensure_weight_tying", "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "lora_dropout", "megatron_core", "modules_to_tie", "qalora_group_size", "runtime_config",
})  # fmt: skip

# These initializations leave the base as it is. The others, such as PiSSA, take the adapter's start out of it.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal")

# Up to this version, peft never swaps the factors of an expert's adapter. The next swaps them under transformers 5.
_LAST_NEVER_SWAPPING = (0, 18, 1)
# From this version on, it swaps them under transformers 4 instead.
_FIRST_SWAPPING_UNDER_4 = (0, 19, 1)

_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8.0


@dataclass(frozen=True)
class Target:
    """A tensor of the model that has an adapter, which adds `scale` times the product of its two factors."""

    mapping: TensorMapping
    rank: int
    scale: float


class PeftConfig:
    """The checked settings of an adapter.

    Attributes:
        base_name: The base that it names, or an empty string.
        revision: The revision of that base on the Hub, or an empty string.
    """

    def __init__(self, folder: Path, name: str | Path | None = None) -> None:
        """Read the settings in a folder. `name` stands for the folder in messages."""
        self._file = f"{name or folder}/{ADAPTER_CONFIG_FILE}"
        self._folder = folder
        content = read_json(folder / ADAPTER_CONFIG_FILE)
        self._settings = {key: value for key, value in content.items() if value is not None}
        try:
            _check_settings(self._settings)
        except UserError as error:
            raise UserError(f"{self._file}: {error}") from None
        self.base_name: str = self._settings.get("base_model_name_or_path", "")
        self.revision: str = self._settings.get("revision", "")

    def list_base_names(self) -> list[str]:
        """Return the names that the base goes by: the adapter's own, and the one in a config.json beside it."""
        names = [self.base_name]
        if (self._folder / CONFIG_FILE).is_file():
            names.append(read_json(self._folder / CONFIG_FILE).get("_name_or_path", ""))
        return [name for name in names if name and isinstance(name, str)]

    def list_targets(self, config: ModelConfig) -> list[Target]:
        """List the tensors of an untied model that have an adapter."""
        targets = []
        for mapping in map_tensors(config, huggingface.TENSOR_NAMES):
            key = self._find_target_key(mapping)
            if key is None:
                continue
            rank = _look_up(self._settings.get("rank_pattern", {}), key, self._settings.get("r", _DEFAULT_RANK))
            default_alpha = self._settings.get("lora_alpha", _DEFAULT_ALPHA)
            alpha = _look_up(self._settings.get("alpha_pattern", {}), key, default_alpha)
            divisor = math.sqrt(rank) if self._settings.get("use_rslora") else rank
            targets.append(Target(mapping, int(rank), alpha / divisor))
        return targets

    def describe_adapters(self, config: ModelConfig) -> Adapters | None:
        """Return adapters of ours that can hold those of attention and of the experts. None if there are none."""
        declarations = parameter_declarations(config)
        targets = self.list_targets(config)
        targets = [target for target in targets if declarations[target.mapping.parameter].is_hidden_matrix]
        if not targets:
            return None
        widest = max(targets, key=lambda target: target.rank)
        roles = {str(declarations[target.mapping.parameter].role) for target in targets}
        # The rounding gives back the alpha that the scale was computed from.
        return Adapters(widest.rank, float(f"{widest.scale * widest.rank:.15g}"), tuple(sorted(roles)))

    def was_saved_swapped(self) -> bool:
        """Return whether the libraries that saved the adapter swap the experts' factors. Refuse if that is unknown."""
        peft_version = self._settings.get("peft_version", "")
        # Versions before 0.18 do not record themselves, and so give an empty tuple.
        release = _parse_release(peft_version)
        if release <= _LAST_NEVER_SWAPPING:
            return False

        problem = f"{self._file} adapts only a square matrix of the experts, whose two factors fit either way round."
        if "dev" in peft_version and release <= _FIRST_SWAPPING_UNDER_4:
            raise UserError(f"{problem} Builds of peft {peft_version} differ in how they save them. {MERGE_ADVICE}")

        transformers_release = _parse_release(str(self._settings.get("transformers_version", "")))
        if transformers_release < (4,):
            raise UserError(
                f"{problem} peft {peft_version} saves them one way under transformers 4 and the other way under 5. Add "
                'the version of transformers that trained it to that file, as in "transformers_version": "5.0.0".'
            )
        is_transformers_4 = transformers_release[0] == 4
        return is_transformers_4 if release >= _FIRST_SWAPPING_UNDER_4 else not is_transformers_4

    def is_saved_whole(self, mapping: TensorMapping) -> bool:
        """Return whether a tensor lies within one of the `modules_to_save`."""
        path = f".{module_of(mapping)}."
        return any(f".{name}." in path for name in self._settings.get("modules_to_save", []))

    def _find_target_key(self, mapping: TensorMapping) -> str | None:
        """Return the name by which peft knows a tensor's adapter: its module's or its own. None if it has none."""
        if len(mapping.shape) < 2:
            return None
        if _ends_with_any(mapping.name, self._settings.get("target_parameters", [])):
            return mapping.name
        module = module_of(mapping)
        # The router and the experts are no linear layers, so only `target_parameters` reaches them.
        if ".mlp." in module or self.is_saved_whole(mapping):
            return None
        return module if self._is_target_module(module) else None

    def _is_target_module(self, module: str) -> bool:
        excluded = self._settings.get("exclude_modules", [])
        is_excluded = re.fullmatch(excluded, module) if isinstance(excluded, str) else _ends_with_any(module, excluded)
        if is_excluded:
            return False

        targets = self._settings.get("target_modules", [])
        if isinstance(targets, str):
            if targets.lower() == "all-linear":
                return ".self_attn." in module
            return re.fullmatch(targets, module) is not None
        if module in targets:
            return True

        layers = self._settings.get("layers_to_transform", [])
        layers = [layers] if isinstance(layers, int) else layers
        is_in_layers = not layers or any(f".layers.{layer}." in module for layer in layers)
        return is_in_layers and _ends_with_any(module, targets)


def module_of(mapping: TensorMapping) -> str:
    """Return transformers' name for the module that holds a tensor."""
    return mapping.name.rpartition(".")[0]


def _parse_release(version: str) -> tuple[int, ...]:
    """Return the numbers that a version begins with, such as (0, 18, 0) for "0.18.0.rc0"."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(int(number) for number in numbers[0].split(".")) if numbers else ()


def _ends_with_any(name: str, suffixes: Collection[str]) -> bool:
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _look_up(patterns: Mapping[str, float], key: str, default: float) -> float:
    """Return the value of the first regular expression that matches the end of `key`."""
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", key):
            return value
    return default


def _check_settings(settings: dict[str, Any]) -> None:
    """Refuse anything but plain LoRA on a language model, and values that peft could not have saved."""

    def unsupported(key: str, reason: str) -> UserError:
        return UserError(f"{key}={json.dumps(settings.get(key))} is not supported: {reason}. {MERGE_ADVICE}")

    if settings.get("peft_type") != "LORA":
        raise unsupported("peft_type", "only peft's LORA is read")
    for key, value in settings.items():
        if key in _READ_FIELDS:
            if type(value) not in _READ_FIELDS[key]:
                raise UserError(f"{key}={json.dumps(value)} has the wrong type. Save the adapter again.")
        elif value and key not in _HARMLESS_FIELDS:
            raise unsupported(key, "only plain LoRA is read")
    if settings.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise unsupported("task_type", "the model must predict the next token")
    if settings.get("init_lora_weights") not in _PLAIN_INITS:
        raise unsupported("init_lora_weights", "such an adapter may belong to a base that peft has changed")

    read_field(settings, "r", _DEFAULT_RANK)
    read_field(settings, "lora_alpha", _DEFAULT_ALPHA)
    expressions = [settings.get("target_modules"), settings.get("exclude_modules")]
    for field, default in (("rank_pattern", _DEFAULT_RANK), ("alpha_pattern", _DEFAULT_ALPHA)):
        for pattern, value in settings.get(field, {}).items():
            read_field({f"{field}.{pattern}": value}, f"{field}.{pattern}", default)
            expressions.append(pattern)
    for expression in expressions:
        try:
            re.compile(expression if isinstance(expression, str) else "")
        except re.error as error:
            raise UserError(f"{json.dumps(expression)} is not a regular expression ({error}).") from None
