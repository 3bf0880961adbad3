"""Deciding a run's architecture, starting weights, tokenizer and frozen parameters from its config.

Training, `plan`, `bench` and `prepare` all call `resolve_model`, so they agree on the model. They differ only in how
much of `init_from` they are willing to download.

Weights bring their own architecture, RoPE and tokenizer. A `model.*` setting that the user has "stated", which means
given explicitly and not through a default or a preset (see `config.stated`), overrides that architecture if it changes
no parameter's shape. Otherwise it is refused.
"""

import enum
import itertools
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.data import TokenizerConfig
from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.config.optimization import StepConfig
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.convert.download import download_model, fetch_source, is_hub_id
from gptoss_train.convert.model_files import ADAPTER_CONFIG_FILE, CONFIG_FILE
from gptoss_train.convert.reader import read_architecture
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError
from gptoss_train.loading.adapter_base import has_expert_adapters
from gptoss_train.loading.description import (
    describe_adapter,
    describe_manifest,
    describe_opened,
    describe_published,
    list_packable,
)
from gptoss_train.loading.merged import includes_experts, list_merged_in_spec
from gptoss_train.loading.sources import (
    ModelSource,
    open_source,
    open_source_collective,
)
from gptoss_train.model.lora import adapt_and_freeze
from gptoss_train.model.packing import is_on_grid, list_unchecked, pack, pack_stored
from gptoss_train.model.spec import ModelSpec, NoWeights, Quantize, Reconfigure
from gptoss_train.model.weights import CPU, RandomWeights, Weights
from gptoss_train.remote.urls import is_url
from gptoss_train.run.directory import list_checkpoints
from gptoss_train.run.selection import SavedManifest, find_newest_manifest

R = TypeVar("R")

# The settings that change what a model computes, and the shape of none of its parameters.
_OVERRIDABLE_SETTINGS = (
    "num_experts_per_tok",
    "sliding_window",
    "layer_types",
    "rope_theta",
    "rms_norm_eps",
    "initializer_range",
    "swiglu_limit",
    "swiglu_alpha",
    "swiglu_offset",
    "sink_range",
    "unrotated_fraction",
)
_PRESETS_OF_RELEASES = {
    "openai/gpt-oss-20b": "gpt_oss_20b",
    "openai/gpt-oss-120b": "gpt_oss_120b",
}
ROPE_OF_RELEASES = RopeScaling(original_length=4096, length=131_072, yarn_factor=32.0)
_HUB_TIMEOUT_SECONDS = 3


class Fetch(enum.Enum):
    """How much of `init_from` is downloaded and opened."""

    # The architecture, the RoPE settings, the adapters and what is packed, for `plan`, `bench` and the checks before
    # training's download. If the Hub cannot be reached, the architecture is that of a `model=` preset which the user
    # chose.
    SETTINGS = enum.auto()
    # The tokenizer too, for preparing data. If the source has no tokenizer, this behaves as `WEIGHTS`.
    TOKENIZER = enum.auto()
    # Everything, for training. The tensors' names and shapes are checked.
    WEIGHTS = enum.auto()


@dataclass(frozen=True)
class ResolvedModel:
    """The model that a config describes, and what is known of the weights that it starts from."""

    # The model, with the RoPE and quantization that its weights were last trained with, or else its first stage's.
    spec: ModelSpec
    tokenizer_config: TokenizerConfig
    # The RoPE of the starting weights. None for a new model, and for unknown weights on a Hub that is out of reach.
    start_rope: RopeScaling | None = None
    # The starting weights, if they were opened.
    source: ModelSource | None = None
    # Their folder and manifest, if they are a checkpoint of ours. `Fetch.SETTINGS` leaves this out.
    checkpoint: SavedManifest | None = None
    # The folder with their tokenizer, if only that was fetched.
    tokenizer_folder: Path | None = None
    # A sentence on where the architecture comes from. Only `Fetch.SETTINGS` gives one, and only for `init_from`.
    note: str = ""

    def choose_tokenizer(self) -> Tokenizer | TokenizerConfig:
        """Return the weights' own tokenizer, or else the config from which the caller is to build one.

        The weights' tokenizer gets the tokens and the chat template that the config adds. The config is returned for a
        new model, for weights that came without a tokenizer, and after `Fetch.SETTINGS`, which does not look for one.
        """
        if self.tokenizer_folder is not None:
            return apply_tokenizer_config(Tokenizer.load(self.tokenizer_folder), self.tokenizer_config)
        if self.source is None:
            return self.tokenizer_config
        if self.source.tokenizer is not None:
            return apply_tokenizer_config(self.source.tokenizer, self.tokenizer_config)
        if self.tokenizer_config.kind == "bpe":
            raise UserError(
                "The weights of init_from have no tokenizer, and a newly trained one would not match them. "
                "Name theirs, with tokenizer=o200k_harmony or tokenizer=hf tokenizer.name=..."
            )
        return self.tokenizer_config


def resolve_model(
    config: TrainConfig,
    stated: StatedKeys | None,
    *,
    fetch: Fetch = Fetch.WEIGHTS,
    resumed: Checkpoint | None = None,
    peers: Peers | None = None,
    device: torch.device = CPU,
) -> ResolvedModel:
    """Find the weights that a config starts from, and apply its settings to them.

    Args:
        config: The settings.
        stated: The keys that the user gave explicitly. With None, no `model.*` setting is applied or refused.
        fetch: How much of `init_from` to download and open.
        resumed: The checkpoint that the run resumes. It replaces `init_from`, and no `model.*` setting overrides it.
        peers: Makes `Fetch.WEIGHTS` collective: all ranks open the same weights, and raise the same error.
        device: Where experts in MXFP4 will be decoded.
    """
    if resumed is not None:
        resolved = _from_source(config, resumed)
    elif config.init_from is None:
        resolved = _from_scratch(config)
    else:
        resolved = _from_init_from(config, config.init_from, stated, fetch, peers, device)
        resolved = _override_architecture(resolved, config, stated, peers)

    spec = build_spec(replace(resolved.spec, seed=config.seed), config)
    _run_check(lambda: check_quantized_stages(config, spec), peers)
    if fetch is Fetch.WEIGHTS and resolved.source is not None:
        spec = _pack_if_on_grid(spec, peers, device)
    if resumed is not None:
        # The checkpoint's own adapters count, so that a changed `lora` is refused as a changed setting.
        declared = spec.declarations | resolved.spec.declarations
        _run_check(lambda: resumed.check_all_declared(declared), peers)
    return replace(resolved, spec=spec)


def build_spec(base: Weights | ModelConfig, config: StepConfig) -> ModelSpec:
    """Return the spec of some weights or of a bare architecture, with `freeze` and `lora` applied. It reads no file.

    Frozen experts that the weights store packed stay packed.
    """
    spec = ModelSpec.from_config(base) if isinstance(base, ModelConfig) else ModelSpec.of(base)
    return pack_stored(adapt_and_freeze(spec, config.lora.adapters, config.freeze))


def check_quantized_stages(config: TrainConfig, spec: ModelSpec) -> None:
    """Refuse a quantized stage for frozen experts that came with adapters, whether those are merged or apart."""
    has_frozen_merge = Role.EXPERTS in spec.frozen_roles and includes_experts(spec, list_merged_in_spec(spec))
    if not has_frozen_merge and not has_expert_adapters(spec):
        return
    for stage in config.resolved_stages():
        if stage.quantize:
            raise UserError(
                f"stages.{stage.name}.quantize={stage.quantize} trains for experts that are rounded, which may undo "
                f"the adapters that they came with. Set stages.{stage.name}.quantize=none, or start a run that trains "
                "the experts again in full, with neither lora nor freeze on them."
            )


def _pack_if_on_grid(spec: ModelSpec, peers: Peers | None, device: torch.device) -> ModelSpec:
    """Pack the frozen experts that are stored unpacked, but whose values lie on MXFP4's grid. Collective."""
    names = list_unchecked(spec)
    if not names:
        return spec
    share = names if peers is None else names[peers.rank :: peers.size]
    on_grid = _run_check(lambda: {name for name in share if is_on_grid(spec, name, device)}, peers)
    if peers is not None:
        flags = peers.max([name in on_grid for name in names])
        on_grid = set(itertools.compress(names, flags))
    return pack(spec, on_grid)


def _run_check(check: Callable[[], R], peers: Peers | None) -> R:
    """Call a function that may raise `UserError`. With `peers`, all ranks call it, and all raise if any does."""
    return check() if peers is None else peers.run_on_all_ranks(check)


def _from_scratch(config: TrainConfig) -> ResolvedModel:
    """Describe a new model, with random weights."""
    first_stage = config.resolved_stages(None, config.model)[0]
    weights = RandomWeights(
        config=config.model,
        rope=first_stage.rope,
        seed=config.seed,
        width_mult=config.optimizer.width_mult(config.model),
    )
    return ResolvedModel(ModelSpec(weights).for_stage(first_stage), config.tokenizer)


def _from_source(config: TrainConfig, source: ModelSource) -> ResolvedModel:
    """Describe weights that have been opened, as they were last trained."""
    spec = ModelSpec(source)
    checkpoint = None
    if isinstance(source, Checkpoint):
        checkpoint = SavedManifest(source.folder, source.manifest)
        spec = replace(spec, stored_parameters=frozenset(source.manifest.pieces().keys() - spec.declarations.keys()))
        if source.manifest.quantize:
            spec = spec.with_transforms(Quantize(source.manifest.quantize))
    return ResolvedModel(
        spec=spec,
        tokenizer_config=config.tokenizer,
        start_rope=source.rope,
        source=source,
        checkpoint=checkpoint,
    )


def _from_init_from(
    config: TrainConfig,
    name: str,
    stated: StatedKeys | None,
    fetch: Fetch,
    peers: Peers | None,
    device: torch.device,
) -> ResolvedModel:
    """Describe the weights of `init_from` as they are stored, with no more of a download than `fetch` allows."""
    if fetch is Fetch.SETTINGS:
        return _from_settings(config, name, stated)
    if fetch is Fetch.TOKENIZER:
        resolved = _from_settings_and_tokenizer(config, name)
        if resolved is not None:
            return resolved
    if peers is None:
        return _from_source(config, open_source(name, config.data.cache, device))
    return _from_source(config, open_source_collective(name, config.data.cache, peers, device))


def _from_settings(config: TrainConfig, name: str, stated: StatedKeys | None) -> ResolvedModel:
    """Describe `init_from` by its settings alone. If the Hub cannot be reached, use the user's `model=` preset."""
    is_local = not is_url(name) and not is_hub_id(name)
    is_from_preset = stated is not None and "init_from" not in stated
    if is_local and is_from_preset and not Path(name).expanduser().exists():
        # A shipped experiment names weights that the user is to make, and has their architecture.
        note = f"init_from={name} does not exist yet. This assumes the architecture of model.*."
        return ResolvedModel(ModelSpec.from_config(config.model), config.tokenizer, note=note)

    described = describe_source(name, samples_values=freezes_experts(config))
    if described is not None:
        return ResolvedModel(
            spec=ModelSpec(described),
            tokenizer_config=config.tokenizer,
            start_rope=described.rope,
            note=f"The architecture and context are those of init_from={name}.",
        )

    problem = f"init_from={name} is not a folder here, and the Hub did not give its settings."
    release_preset = _PRESETS_OF_RELEASES.get(name.lower())
    if stated is None or not _can_preset_stand_in(stated, release_preset):
        raise UserError(
            f"{problem} Check the name, give a folder that has its {CONFIG_FILE}, or name its architecture, as in "
            f"model={release_preset or 'gpt_oss_20b'}."
        )
    note = f"{problem} This assumes the architecture of model.*, from model={stated.provenance.choices.get('model')}"
    if release_preset is None:
        note += ", and that the weights were pretrained at the first stage's length."
        return ResolvedModel(ModelSpec.from_config(config.model), config.tokenizer, note=note)
    return ResolvedModel(
        spec=ModelSpec(NoWeights(config.model, ROPE_OF_RELEASES, list_packable(config.model))),
        tokenizer_config=config.tokenizer,
        start_rope=ROPE_OF_RELEASES,
        note=f"{note}, with the context and the MXFP4 experts of OpenAI's release.",
    )


def freezes_experts(config: StepConfig) -> bool:
    """Return whether the settings freeze the experts, which are then packed if they lie on MXFP4's grid."""
    return Role.EXPERTS in (*config.freeze, *config.lora.adapted_roles)


def _can_preset_stand_in(stated: StatedKeys, release_preset: str | None) -> bool:
    """Return whether the config's `model` preset can be taken as the architecture of an unreachable Hub id.

    It can if the user gave `model=` explicitly. A preset that an experiment file selected must also match
    `release_preset`, which is the preset for that Hub id if the id is one of OpenAI's releases.
    """
    if "model" in stated:
        return True
    if not stated.is_chosen("model"):
        return False
    return release_preset is None or release_preset == stated.provenance.choices.get("model")


def describe_source(name: str, samples_values: bool = False) -> NoWeights | None:
    """Read a source's architecture, RoPE and adapters, and what it stores packed, without downloading its weights.

    With `samples_values`, experts that are stored unpacked on this machine count as packed if a sample of them lies on
    MXFP4's grid.

    Returns None for a Hub id that can be neither fetched nor found in the Hub's cache.
    """
    folder = Path(fetch_source(name, settings_only=True)).expanduser()
    if is_url(name) and (folder / MANIFEST_FILE).is_file():
        return describe_manifest(Manifest.read(folder))

    if not folder.exists() and is_hub_id(name):
        hub_folder = _fetch_hub_config(name)
        if hub_folder is None:
            return None
        folder = hub_folder
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        return describe_adapter(folder, name, _fetch_hub_config, samples_values)
    if (folder / CONFIG_FILE).is_file():
        return describe_published(folder, samples_values)
    return describe_opened(open_source(folder), samples_values)


def _fetch_hub_config(hub_id: str) -> Path | None:
    """Return the folder in the Hub's cache that has a model's or an adapter's settings. None if the Hub gives none."""
    import huggingface_hub as hub

    file_names = (CONFIG_FILE, ADAPTER_CONFIG_FILE)
    for file_name in file_names:
        cached = hub.try_to_load_from_cache(hub_id, file_name)
        if isinstance(cached, str):
            return Path(cached).parent

    folder = None
    for file_name in file_names:
        try:
            # This asks once. A download would keep trying for half a minute on a machine with no network.
            hub.get_hf_file_metadata(hub.hf_hub_url(hub_id, file_name), timeout=_HUB_TIMEOUT_SECONDS)
            folder = Path(hub.hf_hub_download(hub_id, file_name)).parent
        except hub.errors.EntryNotFoundError:
            continue
        except Exception:  # The client's errors share no base class.
            break
    return folder


def _from_settings_and_tokenizer(config: TrainConfig, name: str) -> ResolvedModel | None:
    """Describe `init_from` without downloading or checking its weights. None if it lacks settings or a tokenizer."""
    if not Path(name).expanduser().exists() and is_hub_id(name):
        folder = download_model(name, with_weights=False)
    else:
        local = fetch_source(name, config.data.cache, settings_only=True, with_tokenizer=True)
        folder = Path(local).expanduser()
    # An adapter's tensors may change the vocabulary, so it is opened whole.
    if not folder.is_dir() or (folder / ADAPTER_CONFIG_FILE).is_file():
        return None

    checkpoint = find_newest_manifest(list_checkpoints(folder))
    if checkpoint is not None:
        folder, manifest = checkpoint
        base = NoWeights(manifest.model, manifest.rope)
    elif (folder / CONFIG_FILE).is_file() and (folder / TOKENIZER_FILE).is_file():
        model, rope, _tensor_names = read_architecture(folder)
        base = NoWeights(model, rope)
    else:
        return None
    return ResolvedModel(
        spec=ModelSpec(base),
        tokenizer_config=config.tokenizer,
        start_rope=base.rope,
        checkpoint=checkpoint,
        tokenizer_folder=folder,
    )


def _override_architecture(
    resolved: ResolvedModel, config: TrainConfig, stated: StatedKeys | None, peers: Peers | None
) -> ResolvedModel:
    """Override the architecture of the weights of `init_from` with the `model.*` settings that the user stated."""
    # Weights always have RoPE settings, so these are missing only if the Hub could not be reached.
    is_hub_unreachable = resolved.start_rope is None
    if stated is None or is_hub_unreachable:
        return resolved

    name = str(config.init_from)
    model = _run_check(lambda: _apply_stated_settings(resolved.spec.config, config.model, stated, name), peers)
    if model == resolved.spec.config:
        return resolved
    return replace(resolved, spec=resolved.spec.with_transforms(Reconfigure(model)))


def _apply_stated_settings(
    stored: ModelConfig,
    configured: ModelConfig,
    stated: Set[str],
    source: str,
) -> ModelConfig:
    """Return the architecture of the weights at `source`, with the stated settings that change no shape.

    Any other stated setting that differs is refused. A preset that the user gave with `model=` describes the weights,
    so it has to agree with them, except in `initializer_range`, on which trained weights do not depend.
    """
    is_preset_stated = "model" in stated
    applied = {}
    refused = []
    for name in _list_differences(stored, configured):
        is_stated = f"model.{name}" in stated
        if is_stated and name in _OVERRIDABLE_SETTINGS:
            applied[name] = getattr(configured, name)
        elif is_stated or (is_preset_stated and name != "initializer_range"):
            refused.append(f"model.{name}={getattr(configured, name)} (they have {getattr(stored, name)})")

    if refused:
        way_out = "Drop model=, since" if is_preset_stated else "Drop these settings, since"
        raise UserError(
            f"The weights of init_from={source} do not have {', '.join(refused)}. {way_out} the weights bring their "
            "own architecture, or drop init_from."
        )
    model = replace(stored, **applied)
    model.check()
    return model


def _list_differences(stored: ModelConfig, configured: ModelConfig) -> list[str]:
    """Return the names of the settings in which two architectures differ."""
    names = [name for name, value in vars(configured).items() if value != getattr(stored, name)]
    # The default pattern of sliding-window layers may be written out or left unset, which is no difference.
    if "layer_types" in names and replace(stored, layer_types=configured.layer_types).windows == stored.windows:
        names.remove("layer_types")
    return names
