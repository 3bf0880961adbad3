"""The architecture and context of `init_from`, found without reading or downloading any weights."""

from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import Path

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, Manifest
from gptoss_train.config.data import TokenizerConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.convert.fetch import fetch_source
from gptoss_train.convert.hub import is_hub_id
from gptoss_train.convert.model_files import CONFIG_FILE
from gptoss_train.convert.reader import read_architecture
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import ModelSource, open_source
from gptoss_train.remote.urls import is_url

# The settings that change what a model computes, and the shape of none of its parameters.
_SHAPELESS = (
    "num_experts_per_tok", "sliding_window", "layer_types", "rope_theta", "rms_norm_eps", "initializer_range",
    "swiglu_limit", "swiglu_alpha", "swiglu_offset", "sink_range", "unrotated_fraction",
)  # fmt: skip


def differences(found: ModelConfig, asked: ModelConfig) -> list[str]:
    """Return the names of the settings in which two models differ."""
    names = [name for name, value in vars(asked).items() if value != getattr(found, name)]
    if "layer_types" in names and replace(found, layer_types=asked.layer_types).windows == found.windows:
        names.remove("layer_types")
    return names


def restated_model(found: ModelConfig, asked: ModelConfig, stated: Set[str], source: str) -> ModelConfig:
    """Return the architecture of the weights at `source`, with the stated settings that change no shape.

    A preset that was chosen with `model=` describes the weights, so it has to agree with them.
    """
    applied, refused = {}, []
    for name in differences(found, asked):
        is_stated = f"model.{name}" in stated
        if is_stated and name in _SHAPELESS:
            applied[name] = getattr(asked, name)
        elif is_stated or ("model" in stated and name != "initializer_range"):
            refused.append(f"model.{name}={getattr(asked, name)} (they have {getattr(found, name)})")
    if refused:
        way_out = "Drop model=, since" if "model" in stated else "Drop these settings, since"
        raise UserError(
            f"The weights of init_from={source} do not have {', '.join(refused)}. {way_out} the weights bring their "
            "own architecture, or drop init_from."
        )
    model = replace(found, **applied)
    model.check()
    return model


def tokenizer_for(source: ModelSource | None, configured: TokenizerConfig) -> Tokenizer | TokenizerConfig:
    """Weights bring their own tokenizer. The configured one serves a new model, and weights that came without."""
    if source is None:
        return configured
    if source.tokenizer is None and configured.kind == "bpe":
        raise UserError(
            "The weights of init_from have no tokenizer, and a newly trained one would not match them. "
            "Name theirs, with tokenizer=o200k_harmony or tokenizer=hf tokenizer.name=..."
        )
    return apply_tokenizer_config(source.tokenizer, configured) if source.tokenizer else configured


_HUB_SECONDS = 3
_PRESETS_OF_RELEASES = {"openai/gpt-oss-20b": "gpt_oss_20b", "openai/gpt-oss-120b": "gpt_oss_120b"}


@dataclass(frozen=True)
class Architecture:
    """The model that `plan` and `bench` work with."""

    model: ModelConfig
    rope: RopeScaling | None  # of the starting weights, where that is known
    origin: str  # says where it comes from, unless that is simply `model.*`


def find_architecture(config: TrainConfig, stated: StatedKeys) -> Architecture:
    """Return the model that `train` would build. Only a chosen `model=` stands in for weights that are out of reach."""
    name = config.init_from
    if name is None:
        return Architecture(config.model, None, "")
    if found := describe_source(name):
        stored, rope = found
        model = restated_model(stored, config.model, stated, name)
        return Architecture(model, rope, f"The architecture and context are those of init_from={name}.")
    unknown = f"init_from={name} is not a folder here, and the Hub did not give its settings."
    of_release = _PRESETS_OF_RELEASES.get(name.lower())
    preset = stated.provenance.choices.get("model")
    suits_experiment = stated.is_chosen("model") and of_release in (None, preset)
    if "model" not in stated and not suits_experiment:
        raise UserError(
            f"{unknown} Check the name, give a folder that has its {CONFIG_FILE}, or name its architecture, as in "
            f"model={of_release or 'gpt_oss_20b'}."
        )
    origin = (
        f"{unknown} This assumes the architecture of model.*, from model={preset}, and that the weights were "
        "pretrained at the first stage's length."
    )
    return Architecture(config.model, None, origin)


def describe_source(name: str) -> tuple[ModelConfig, RopeScaling] | None:
    """Read a source's settings. Returns None for a Hub id that can be neither fetched nor found in the Hub's cache."""
    path = Path(fetch_source(name, settings_only=True)).expanduser()
    if is_url(name) and (path / MANIFEST_FILE).is_file():
        manifest = Manifest.read(path)
        return manifest.model, manifest.rope
    folder = _hub_folder(name) if not path.exists() and is_hub_id(name) else path
    if folder is None:
        return None
    if (folder / CONFIG_FILE).is_file():
        return read_architecture(folder)[:2]
    source = open_source(folder)
    return source.config, source.rope


def _hub_folder(name: str) -> Path | None:
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(name, CONFIG_FILE), str):
        return Path(cached).parent
    try:
        # This asks once. A download would keep trying for half a minute on a machine with no network.
        hub.get_hf_file_metadata(hub.hf_hub_url(name, CONFIG_FILE), timeout=_HUB_SECONDS)
        return Path(hub.hf_hub_download(name, CONFIG_FILE)).parent
    except Exception:  # the client's errors share no base class
        return None
