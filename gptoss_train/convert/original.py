"""The tensor names and the config.json of OpenAI's original format, which its reference code loads."""

from typing import Any

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.convert.model_files import read_field
from gptoss_train.convert.tensor_mapping import TensorNames
from gptoss_train.errors import UserError

TENSOR_NAMES = TensorNames(
    top={
        "embedding.weight": "embedding.weight",
        "norm.weight": "norm.scale",
        "head.weight": "unembedding.weight",
    },
    layer_prefix="block.",
    layer={
        "attention_norm.weight": "attn.norm.scale",
        "attention.sinks": "attn.sinks",
        "attention.qkv.weight": "attn.qkv.weight",
        "attention.qkv.bias": "attn.qkv.bias",
        "attention.out.weight": "attn.out.weight",
        "attention.out.bias": "attn.out.bias",
        "moe_norm.weight": "mlp.norm.scale",
        "moe.router.weight": "mlp.gate.weight",
        "moe.router.bias": "mlp.gate.bias",
        "moe.gate_up": "mlp.mlp1_weight",
        "moe.gate_up_bias": "mlp.mlp1_bias",
        "moe.down": "mlp.mlp2_weight",
        "moe.down_bias": "mlp.mlp2_bias",
    },
    packed_separator=".",
    transposes_experts=True,
)

# These two tables map the format's keys to the fields of ModelConfig and of RopeScaling.
# OpenAI's loader fails on any other key.
_MODEL_KEYS = {
    "num_hidden_layers": "num_hidden_layers",
    "num_experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "swiglu_limit": "swiglu_limit",
    "head_dim": "head_dim",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "sliding_window": "sliding_window",
    "rope_theta": "rope_theta",
}
_ROPE_KEYS = {
    "initial_context_length": "original_length",
    "rope_scaling_factor": "yarn_factor",
    "rope_ntk_alpha": "beta_slow",
    "rope_ntk_beta": "beta_fast",
}

# OpenAI's loader takes whatever a file leaves out from gpt-oss-120b.
_DEFAULT_MODEL = ModelConfig(num_hidden_layers=36, num_local_experts=128)
_DEFAULT_ROPE = RopeScaling(original_length=4096, length=131_072, yarn_factor=32.0)

# These fields of ModelConfig may differ from gpt-oss's. Trained weights do not depend on `initializer_range`.
SUPPORTED_FIELDS = frozenset({*_MODEL_KEYS.values(), "initializer_range"})


def read_config(settings: dict[str, Any]) -> tuple[ModelConfig, RopeScaling]:
    """Read the architecture and the RoPE scaling from the content of config.json."""
    unknown_keys = sorted(settings.keys() - _MODEL_KEYS.keys() - _ROPE_KEYS.keys())
    if unknown_keys:
        raise UserError(
            f"OpenAI's original format has no setting {', '.join(unknown_keys)}. "
            'If this is a Hugging Face model, add "model_type": "gpt_oss".'
        )

    config = ModelConfig(**_read_fields(settings, _MODEL_KEYS, _DEFAULT_MODEL))
    rope_fields = _read_fields(settings, _ROPE_KEYS, _DEFAULT_ROPE)
    original_length = rope_fields["original_length"]
    yarn_factor = rope_fields["yarn_factor"]
    if yarn_factor <= 1:
        return config, RopeScaling(original_length, length=original_length)
    return config, RopeScaling(length=round(original_length * yarn_factor), **rope_fields)


def _read_fields(settings: dict[str, Any], field_of_key: dict[str, str], defaults: object) -> dict[str, Any]:
    """Read the given keys, and return their values under our fields' names."""
    values = {}
    for key, field in field_of_key.items():
        values[field] = read_field(settings, key, getattr(defaults, field))
    return values


def write_config(config: ModelConfig, rope: RopeScaling) -> dict[str, Any]:
    """Build the content of config.json."""
    model_settings = {key: getattr(config, field) for key, field in _MODEL_KEYS.items()}
    rope_settings = {key: getattr(rope, field) for key, field in _ROPE_KEYS.items()}
    return model_settings | rope_settings
