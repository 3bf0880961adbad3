"""Which fields of a Hugging Face config.json may go unread. One that could change the model's function is refused.

Hugging Face's tensor names and config.json, read as transformers reads them.
"""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, RopeScaling
from gptoss_train.convert.model_files import read_field
from gptoss_train.convert.tensor_mapping import TensorNames
from gptoss_train.errors import UserError
from gptoss_train.model.rope import yarn_multiplier

# They say how a model is trained, stored or run, and not what it computes.
_HARMLESS = frozenset({
    "architectures", "attention_dropout", "attn_implementation", "chunk_size_feed_forward", "experts_implementation",
    "initial_context_length", "output_attentions", "output_hidden_states", "output_router_logits",
    "router_aux_loss_coef", "router_jitter_noise", "router_z_loss_coef",
})  # fmt: skip

# What gpt-oss always does, and the values that say so.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish", "swiglu"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "mlp_bias": (True,),
    "norm_topk_prob": (True,),
    "use_sliding_window": (True,),
}

# Other programs read these names in place of transformers' own.
_SYNONYMS = {"experts_per_token": "num_experts_per_tok", "hidden_act_alpha": "swiglu_alpha"}

# Tools add notes of their own to a config, without end. A field is taken for one unless it names a part of the model.
_PARTS = re.compile(
    r"(^|_)(act|activation|adapter|alibi|attention|attn|bias|clamp|clip|embed|embedding|expert|ffn|gate|head|hidden|"
    r"intermediate|kv|layer|layernorm|logit|lora|mlp|moe|mtp|multiplier|norm|peft|position|qk|qkv|quant|quantization|"
    r"compression|residual|rope|rotary|routed|router|routing|scalar|scale|scaling|sink|softcap|softcapping|softmax|"
    r"swiglu|topk|window|yarn)s?(_|$)"
)

_ROPE_FIELDS = frozenset({
    "rope_type", "type", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate",
    "attention_factor", "mscale", "mscale_all_dim", "rope_theta", "partial_rotary_factor",
})  # fmt: skip
_HARMLESS_ROPE_FIELDS = frozenset({"finetuned", "max_position_embeddings"})

_WAY_OUT = "If the weights compute what transformers' own gpt-oss does, remove that field."


def check_unread_fields(settings: Mapping[str, Any], heeded: Collection[str], values: Mapping[str, Any]) -> None:
    """Refuse a field outside `heeded` that could change the function. `values` are the model's, as they were read."""
    for key, value in settings.items():
        if key in heeded or key in _HARMLESS or key.startswith("_") or value is None:
            continue
        stated = f"{key}={json.dumps(value)}"
        if key in _SYNONYMS:
            if value != values[_SYNONYMS[key]]:
                raise UserError(
                    f"{stated} and {_SYNONYMS[key]}={values[_SYNONYMS[key]]} are two names for one setting. "
                    "Give both the value with which the weights were trained."
                )
        elif key in _FIXED:
            if value not in _FIXED[key]:
                raise UserError(f"{stated} is not supported: gpt-oss has {json.dumps(_FIXED[key][0])}. {_WAY_OUT}")
        elif key == "auto_map":
            if any("Tokenizer" not in str(loader) for loader in (value if isinstance(value, dict) else [value])):
                raise UserError(f"{stated} names the model's own code, which is never run. {_WAY_OUT}")
        elif value and _PARTS.search(key.lower()):
            raise UserError(f"{stated} could change what the model computes, and gpt-oss has no such part. {_WAY_OUT}")


def check_rope_fields(key: str, scaling: Mapping[str, Any]) -> None:
    """Refuse an unknown field among the RoPE settings, which are under `key`."""
    if unknown := sorted(scaling.keys() - _ROPE_FIELDS - _HARMLESS_ROPE_FIELDS):
        stated = f"{key}.{unknown[0]}={json.dumps(scaling[unknown[0]])}"
        raise UserError(f"{stated} is not among gpt-oss's RoPE settings. {_WAY_OUT}")


NAMING = TensorNames(
    top={
        "embedding.weight": "model.embed_tokens.weight",
        "norm.weight": "model.norm.weight",
        "head.weight": "lm_head.weight",
    },
    layer_prefix="model.layers.",
    layer={
        "attention_norm.weight": "input_layernorm.weight",
        "attention.sinks": "self_attn.sinks",
        "attention.qkv.weight": "self_attn.{}_proj.weight",
        "attention.qkv.bias": "self_attn.{}_proj.bias",
        "attention.out.weight": "self_attn.o_proj.weight",
        "attention.out.bias": "self_attn.o_proj.bias",
        "moe_norm.weight": "post_attention_layernorm.weight",
        "moe.router.weight": "mlp.router.weight",
        "moe.router.bias": "mlp.router.bias",
        "moe.gate_up": "mlp.experts.gate_up_proj",
        "moe.gate_up_bias": "mlp.experts.gate_up_proj_bias",
        "moe.down": "mlp.experts.down_proj",
        "moe.down_bias": "mlp.experts.down_proj_bias",
    },
    packed_separator="_",
    transposes_experts=False,
)

# The fields that have the same name and meaning on both sides.
_SHARED = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "num_local_experts", "num_experts_per_tok", "sliding_window", "rms_norm_eps",
    "initializer_range", "swiglu_limit", "swiglu_alpha", "tie_word_embeddings", "attention_bias",
)  # fmt: skip
_HEEDED = frozenset({
    *_SHARED, "model_type", "quantization_config", "num_experts", "layer_types", "max_position_embeddings",
    "original_max_position_embeddings", "rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor",
    "transformers_weights",
})  # fmt: skip
# vLLM and SGLang load only a head of its own and attention with biases.
EXPRESSIBLE = frozenset({*_SHARED, "layer_types", "rope_theta"}) - {"tie_word_embeddings", "attention_bias"}

# transformers fills in whatever a file leaves out from gpt-oss-120b.
_DEFAULTS = ModelConfig(num_hidden_layers=36, num_local_experts=128)
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_DEFAULT_LENGTH = 131_072


def read_config(settings: dict[str, Any]) -> tuple[ModelConfig, RopeScaling]:
    if settings["model_type"] != "gpt_oss":
        raise UserError(f"model_type={settings['model_type']} is another architecture. Only gpt_oss can be read.")
    method = read_field(_without_nulls(settings), "quantization_config", {}).get("quant_method", "mxfp4")
    if method != "mxfp4":
        raise UserError(f"quant_method={method} cannot be read. Use a copy of the model in bf16 or MXFP4.")
    if "num_experts" in settings:
        settings = settings | {"num_local_experts": settings["num_experts"]}
    config = ModelConfig(**{key: read_field(settings, key, getattr(_DEFAULTS, key)) for key in _SHARED})
    check_unread_fields(settings, _HEEDED, vars(config))

    settings = _without_nulls(settings)
    kinds = read_field(settings, "layer_types", [])
    if kinds and kinds != _layer_types(config):
        config.layer_types = kinds
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    scaling = {name: value for name, value in settings.items() if name in ("rope_theta", "partial_rotary_factor")}
    scaling |= _without_nulls(read_field(settings, key, _DEFAULT_ROPE))
    if "original_max_position_embeddings" in settings:
        scaling["original_max_position_embeddings"] = settings["original_max_position_embeddings"]
    config.rope_theta = read_field(scaling, "rope_theta", _DEFAULTS.rope_theta)
    return config, _read_rope(key, scaling, read_field(settings, "max_position_embeddings", _DEFAULT_LENGTH))


def _read_rope(key: str, scaling: dict[str, Any], length: int) -> RopeScaling:
    def refusal(name: str, reason: str) -> UserError:
        return UserError(f"{key}.{name}={json.dumps(scaling.get(name))} is not supported: {reason}.")

    for name in (SLIDING_ATTENTION, FULL_ATTENTION):
        if name in scaling:
            raise refusal(name, "both kinds of layer share one set of RoPE settings")
    if scaling.get("partial_rotary_factor", 1) != 1:
        raise refusal("partial_rotary_factor", "gpt-oss rotates the whole head")
    kind_key = "rope_type" if "rope_type" in scaling else "type"
    if kind_key not in scaling and "factor" in scaling:
        raise UserError(f'{key} has a factor but no rope_type. Set "rope_type" to "yarn", or "default" to ignore it.')
    if scaling.get(kind_key, "default") == "default":
        return RopeScaling(length, length)
    if scaling[kind_key] != "yarn":
        raise refusal(kind_key, "only default and yarn are")
    check_rope_fields(key, scaling)

    original = read_field(scaling, "original_max_position_embeddings", length)
    factor = read_field(scaling, "factor", length / original)
    rope = RopeScaling(
        original, length, factor, read_field(scaling, "beta_fast", 32.0), read_field(scaling, "beta_slow", 1.0)
    )
    multiplier = yarn_multiplier(rope)
    if factor < 1:
        raise refusal("factor", "it must be 1 or more")
    if not math.isclose(read_field(scaling, "attention_factor", multiplier), multiplier, rel_tol=1e-5):
        raise refusal("attention_factor", f"gpt-oss uses 0.1 ln(factor) + 1, here {multiplier:.6f}")
    if factor == 1:
        return RopeScaling(length, length)
    if "attention_factor" not in scaling and scaling.get("mscale") and scaling.get("mscale_all_dim"):
        raise refusal("mscale_all_dim", "gpt-oss scales attention by 0.1 ln(factor) + 1")
    if read_field(scaling, "truncate", True):
        raise UserError(
            f"{key}.truncate is {'true' if 'truncate' in scaling else 'missing, which means true'}. That rounds YaRN's "
            'bounds, and gpt-oss does not. If the weights were trained as gpt-oss was, set "truncate": false.'
        )
    return rope


def write_config(config: ModelConfig, rope: RopeScaling, packed: bool) -> dict[str, Any]:
    """RoPE is spelt as in the release, which both old and new readers know.

    vLLM loads only YaRN, and with a factor of 1 that is plain RoPE.
    """
    scaling = {
        "rope_type": "yarn",
        "factor": float(rope.yarn_factor),
        "original_max_position_embeddings": rope.length if rope.yarn_factor == 1 else rope.original_length,
        "beta_fast": float(rope.beta_fast),
        "beta_slow": float(rope.beta_slow),
        "truncate": False,
    }
    settings = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        **{key: type(getattr(_DEFAULTS, key))(getattr(config, key)) for key in _SHARED},
        "layer_types": _layer_types(config),
        "max_position_embeddings": rope.length,
        "rope_theta": float(config.rope_theta),
        "rope_scaling": scaling,
        "hidden_act": "silu",
        "hidden_act_alpha": float(config.swiglu_alpha),  # SGLang's name for it
        # The release repeats these two under the original format's names.
        "experts_per_token": config.num_experts_per_tok,
        "initial_context_length": rope.original_length,
    }
    if packed:
        plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        settings["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    return settings


def _layer_types(config: ModelConfig) -> list[str]:
    return [SLIDING_ATTENTION if window else FULL_ATTENTION for window in config.windows]


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
