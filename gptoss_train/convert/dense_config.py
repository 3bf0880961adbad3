"""The config.json of a dense model of the Llama family, read as that of a gpt-oss with one expert.

A field is either read, or known to be harmless, or refused if it could change what the model computes.
"""

import json
from collections.abc import Mapping
from typing import Any

from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, RopeScaling
from gptoss_train.convert import huggingface
from gptoss_train.convert.model_files import read_field
from gptoss_train.errors import UserError

# No activation reaches this clamp, and fp16 can still hold it.
WIDE_SWIGLU_LIMIT = 60_000.0

# What transformers takes for a field that a file leaves out, by `model_type`.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096},
}
_DEFAULT_ROPE_THETA = 10_000.0
_DEFAULT_NORM_EPS = 1e-6
_DEFAULT_FULL_LAYERS = 28  # of qwen2, before its sliding-window layers begin

# These look like the family, and each has a part that gpt-oss lacks.
_NEAR_RELATIVES = {
    "gemma": "a GELU and scaled embeddings",
    "gemma2": "a GELU, soft-capped logits and further norms",
    "gemma3_text": "a GELU, norms of q and k, and further norms",
    "olmo2": "norms of q and k, and its other norms after the layers",
    "qwen3": "norms of q and k",
    "smollm3": "layers without RoPE",
}

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_READ_FIELDS = frozenset({
    *_SIZES, "num_key_value_heads", "head_dim", "rms_norm_eps", "tie_word_embeddings", "attention_bias", "mlp_bias",
    "max_position_embeddings", "original_max_position_embeddings", "rope_scaling", "rope_parameters", "rope_theta",
    "partial_rotary_factor",
})  # fmt: skip
_WINDOW_FIELDS = {
    "llama": (),
    "mistral": ("sliding_window",),
    "qwen2": ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}
_SILU_NAMES = ("silu", "swish")


def is_dense_config(settings: Mapping[str, Any]) -> bool:
    """Return whether a config.json names another architecture than gpt-oss, which may be one that can be converted."""
    return settings.get("model_type", "gpt_oss") != "gpt_oss"


def read_dense_config(settings: dict[str, Any]) -> tuple[ModelConfig, RopeScaling]:
    """Return the architecture and the RoPE scaling of the gpt-oss that computes the same function."""
    model_type = str(settings["model_type"])
    _check_family(model_type)
    _check_unread_fields(settings, model_type)
    settings = huggingface.without_nulls(_DEFAULTS[model_type] | settings)

    missing = [key for key in _SIZES if key not in settings]
    if missing:
        raise UserError(f"{missing[0]} is missing.")
    sizes = {key: read_field(settings, key, 1) for key in _SIZES}
    heads = sizes["num_attention_heads"]
    config = ModelConfig(
        **sizes,
        num_key_value_heads=read_field(settings, "num_key_value_heads", heads),
        head_dim=read_field(settings, "head_dim", sizes["hidden_size"] // heads),
        num_local_experts=1,
        num_experts_per_tok=1,
        rms_norm_eps=read_field(settings, "rms_norm_eps", _DEFAULT_NORM_EPS),
        swiglu_limit=WIDE_SWIGLU_LIMIT,
        tie_word_embeddings=read_field(settings, "tie_word_embeddings", False),
    )

    length = read_field(settings, "max_position_embeddings", 1)
    config.layer_types = _read_layer_types(settings, model_type, config.num_hidden_layers)
    if SLIDING_ATTENTION in config.layer_types:
        config.sliding_window = read_field(settings, "sliding_window", 1)

    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope_settings = huggingface.gather_rope_settings({"rope_parameters": {}} | settings, section)
    config.rope_theta = read_field(rope_settings, "rope_theta", _DEFAULT_ROPE_THETA)
    is_yarn = "yarn" in (rope_settings.get("rope_type"), rope_settings.get("type"))
    if is_yarn and rope_settings.get("truncate", True) and rope_settings.get("factor") != 1:
        raise UserError(
            f"{section} has YaRN with rounded bounds, which cannot be carried over. Remove it and convert the model at "
            "its pretrained length, and then extend that."
        )
    return config, huggingface.read_rope(section, rope_settings, length)


def list_biased_projections(settings: Mapping[str, Any]) -> list[str]:
    """Return the projections of a layer that have a bias, such as "q" and "down"."""
    model_type = settings["model_type"]
    if model_type == "qwen2":
        return ["q", "k", "v"]
    projections = []
    if model_type == "llama" and settings.get("attention_bias"):
        projections += ["q", "k", "v", "o"]
    if model_type == "llama" and settings.get("mlp_bias"):
        projections += ["gate", "up", "down"]
    return projections


def _check_family(model_type: str) -> None:
    """Refuse an architecture that is not known to be a gpt-oss in other words."""
    if model_type in _DEFAULTS:
        return
    problem = f"has {_NEAR_RELATIVES[model_type]}, which gpt-oss lacks" if model_type in _NEAR_RELATIVES else ""
    raise UserError(
        f"model_type={model_type} {problem or 'is another architecture'}. "
        f"Only gpt_oss, {', '.join(_DEFAULTS)} can be reshaped."
    )


def _check_unread_fields(settings: Mapping[str, Any], model_type: str) -> None:
    """Refuse a field that could change what the model computes, and for which gpt-oss has no place."""
    for key, value in settings.items():
        is_known = key in _READ_FIELDS or key in _WINDOW_FIELDS[model_type] or key in huggingface.HARMLESS_FIELDS
        if is_known or key.startswith("_") or value is None:
            continue
        setting = f"{key}={json.dumps(value)}"
        if key == "hidden_act":
            if value not in _SILU_NAMES:
                raise UserError(f"{setting} cannot be carried over: only SiLU is a form of gpt-oss's activation.")
        elif key == "quantization_config":
            raise UserError(f"{key} says that the weights are quantized. Use a copy in bf16, fp16 or fp32.")
        elif huggingface.may_change_model(key, value) or (key == "is_causal" and not value):
            raise UserError(
                f"{setting} could change what the model computes, and cannot be carried over. If the weights compute "
                f"what transformers' own {model_type} does, remove that field."
            )


def _read_layer_types(settings: Mapping[str, Any], model_type: str, layers: int) -> list[str]:
    """Return each layer's kind of attention. Mistral has its window on all layers, and Qwen2 on its last ones."""
    has_window = model_type != "llama" and "sliding_window" in settings
    if model_type == "qwen2":
        has_window = has_window and read_field(settings, "use_sliding_window", False)
    if not has_window:
        return [FULL_ATTENTION] * layers
    if model_type == "mistral":
        return [SLIDING_ATTENTION] * layers

    full_layers = settings.get("max_window_layers", _DEFAULT_FULL_LAYERS)
    if type(full_layers) is not int:
        raise UserError(f"max_window_layers={json.dumps(full_layers)} must be a whole number.")
    by_position = [FULL_ATTENTION if layer < full_layers else SLIDING_ATTENTION for layer in range(layers)]
    return read_field(settings, "layer_types", by_position)
