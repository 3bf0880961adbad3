"""Describing weights without loading them: their architecture, their adapters, and which matrices would be packed.

`plan` and `bench` need all three, since each changes what a run holds. The matrices that hold a merged adapter are
listed too, so that `plan` refuses the quantized stages that `train` does. A description is a `NoWeights`.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import MXFP4, ModelConfig
from gptoss_train.convert.merge_record import read_merged
from gptoss_train.convert.model_files import (
    ADAPTER_WEIGHTS_FILE,
    CONFIG_FILE,
    is_huggingface_config,
    read_json,
)
from gptoss_train.convert.peft_config import PeftConfig
from gptoss_train.convert.reader import PublishedModel, read_architecture
from gptoss_train.errors import UserError
from gptoss_train.loading.merged import list_merged_before, list_merged_in_checkpoint
from gptoss_train.loading.sources import locate_base, open_source
from gptoss_train.model.packing import is_on_grid
from gptoss_train.model.spec import ModelSpec, NoWeights
from gptoss_train.model.weights import Weights, parameter_declarations
from gptoss_train.run.selection import SavedManifest


def list_packable(config: ModelConfig) -> frozenset[str]:
    """Return the names of the matrices that a model in MXFP4 stores packed."""
    return frozenset(name for name, declared in parameter_declarations(config).items() if declared.is_packable)


def describe_manifest(manifest: Manifest) -> NoWeights:
    """Describe a checkpoint of which only the manifest is at hand."""
    return NoWeights(
        config=manifest.model,
        rope=manifest.rope,
        packed=manifest.packed,
        adapters=manifest.adapters,
        merged=list_merged_in_checkpoint(manifest),
    )


def describe_checkpoint(saved: SavedManifest, samples_values: bool) -> NoWeights:
    """Describe a checkpoint without verifying it. With `samples_values`, its weights are sampled if they are here."""
    if samples_values:
        with contextlib.suppress(UserError, OSError):
            return describe_opened(Checkpoint(saved.folder), samples_values)
    return describe_manifest(saved.manifest)


def describe_published(folder: Path, samples_values: bool) -> NoWeights:
    """Describe a folder that has a config.json, and perhaps no weights.

    With `samples_values`, any weights that are there decide what is packed, as they do in training. Otherwise the
    config does: OpenAI's original format has its experts in MXFP4, and Hugging Face's says whether it has.
    """
    config, rope, _tensor_names = read_architecture(folder)
    described = NoWeights(config, rope)
    if samples_values:
        # Weights that are absent or incomplete are no reason to refuse a plan.
        with contextlib.suppress(UserError):
            return describe_opened(PublishedModel(folder), samples_values)

    settings = read_json(folder / CONFIG_FILE)
    quantization = settings.get("quantization_config") or {}
    if is_huggingface_config(settings) and quantization.get("quant_method") != MXFP4:
        return described
    return replace(described, packed=list_packable(config))


def describe_adapter(
    folder: Path,
    name: str,
    find_hub_config: Callable[[str], Path | None],
    samples_values: bool,
) -> NoWeights | None:
    """Describe a folder that has an adapter_config.json, and perhaps no weights. None if its base is out of reach.

    `name` stands for the adapter in messages. `find_hub_config` gives the folder with a Hub model's config.json.
    """
    settings = PeftConfig(folder, name)
    has_config = (folder / CONFIG_FILE).is_file()
    # Only the settings of a remote adapter are here, so its base may be beside it without being seen.
    may_hold_base = has_config and not (folder / ADAPTER_WEIGHTS_FILE).exists()
    location = folder if may_hold_base else locate_base(folder, name)
    base_folder = location if isinstance(location, Path) else find_hub_config(location)
    if base_folder is None:
        return None
    if not (base_folder / CONFIG_FILE).is_file():
        return describe_opened(open_source(name), samples_values)

    base = describe_published(base_folder, samples_values)
    config, rope = read_architecture(folder)[:2] if has_config else (base.config, base.rope)
    merged = base.merged
    if samples_values and (folder / ADAPTER_WEIGHTS_FILE).is_file():
        # As for a published model, damaged weights are no reason to refuse a plan.
        with contextlib.suppress(SafetensorError):
            merged |= read_merged(folder / ADAPTER_WEIGHTS_FILE)
    return NoWeights(config, rope, base.packed, settings.describe_adapters(config), merged)


def describe_opened(weights: Weights, samples_values: bool) -> NoWeights:
    """Describe weights that have been opened.

    With `samples_values`, a matrix that is stored unpacked counts as packed if its first band lies on MXFP4's grid.
    """
    spec = ModelSpec.of(weights)
    packed = set()
    for name, declared in spec.declarations.items():
        is_sampled = samples_values and declared.is_packable
        if declared.is_on_grid or (is_sampled and is_on_grid(spec, name, bands=1)):
            packed.add(name)
    return NoWeights(spec.config, spec.rope, frozenset(packed), spec.adapters, list_merged_before(weights))
