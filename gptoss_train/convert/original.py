"""The tensor names and config.json of OpenAI's original format."""

from typing import Any

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.convert.model_files import read_field
from gptoss_train.convert.tensor_mapping import TensorNames
from gptoss_train.errors import UserError

NAMING = TensorNames(
    top={"embedding.weight": "embedding.weight", "norm.weight": "norm.scale", "head.weight": "unembedding.weight"},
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

# Their names to ours. OpenAI's loader fails on any other key, and fills in gaps from gpt-oss-120b.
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
_SCALING_KEYS = {
    "initial_context_length": "original_length",
    "rope_scaling_factor": "yarn_factor",
    "rope_ntk_alpha": "beta_slow",
    "rope_ntk_beta": "beta_fast",
}
_DEFAULTS, _DEFAULT_SCALING = ModelConfig(num_hidden_layers=36, num_local_experts=128), RopeScaling(4096, 131_072, 32.0)

EXPRESSIBLE = frozenset({*_MODEL_KEYS.values(), "initializer_range"})  # which trained weights do not depend on


def read_config(settings: dict[str, Any]) -> tuple[ModelConfig, RopeScaling]:
    if unknown := sorted(settings.keys() - _MODEL_KEYS.keys() - _SCALING_KEYS.keys()):
        raise UserError(
            f"OpenAI's original format has no setting {', '.join(unknown)}. "
            'If this is a Hugging Face model, add "model_type": "gpt_oss".'
        )
    config = ModelConfig(
        **{ours: read_field(settings, key, getattr(_DEFAULTS, ours)) for key, ours in _MODEL_KEYS.items()}
    )
    scaling = {ours: read_field(settings, key, getattr(_DEFAULT_SCALING, ours)) for key, ours in _SCALING_KEYS.items()}
    if scaling["yarn_factor"] <= 1:
        return config, RopeScaling(scaling["original_length"], scaling["original_length"])
    return config, RopeScaling(length=round(scaling["original_length"] * scaling["yarn_factor"]), **scaling)


def write_config(config: ModelConfig, rope: RopeScaling) -> dict[str, Any]:
    model = {key: getattr(config, ours) for key, ours in _MODEL_KEYS.items()}
    return model | {key: getattr(rope, ours) for key, ours in _SCALING_KEYS.items()}
