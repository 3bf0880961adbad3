"""The tensor names and the config.json of a Hugging Face model, read as transformers reads them.

A field of config.json is either read, or known to be harmless, or refused if it could change what the model computes.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, RopeScaling
from gptoss_train.convert.model_files import read_field
from gptoss_train.convert.tensor_mapping import TensorNames
from gptoss_train.errors import UserError
from gptoss_train.model.rope import yarn_multiplier

TENSOR_NAMES = TensorNames(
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

# These fields have the same name and meaning in config.json and in ModelConfig.
_SHARED_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "num_local_experts", "num_experts_per_tok", "sliding_window", "rms_norm_eps",
    "initializer_range", "swiglu_limit", "swiglu_alpha", "tie_word_embeddings", "attention_bias",
)  # fmt: skip

# These are all the fields of config.json that we read when loading a model.
_READ_FIELDS = frozenset({
    *_SHARED_FIELDS, "model_type", "quantization_config", "num_experts", "layer_types", "max_position_embeddings",
    "original_max_position_embeddings", "rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor",
    "transformers_weights",
})  # fmt: skip

# These fields say how a model is trained, stored or run, and not what it computes.
HARMLESS_FIELDS = frozenset({
    "architectures", "attention_dropout", "attn_implementation", "chunk_size_feed_forward", "experts_implementation",
    "initial_context_length", "output_attentions", "output_hidden_states", "output_router_logits",
    "router_aux_loss_coef", "router_jitter_noise", "router_z_loss_coef",
})  # fmt: skip

# gpt-oss has no choice in these fields. Each maps to the values that describe what gpt-oss does.
_FIXED_FIELDS: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish", "swiglu"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "mlp_bias": (True,),
    "norm_topk_prob": (True,),
    "use_sliding_window": (True,),
}

# Other programs read these names in place of the ones that transformers reads.
_SYNONYMS = {
    "experts_per_token": "num_experts_per_tok",
    "hidden_act_alpha": "swiglu_alpha",
}

# Tools add metadata of their own to a config, and nobody can list it all. An unknown field is therefore ignored, unless
# its name mentions a part of the model.
_NAMES_A_MODEL_PART = re.compile(
    r"(^|_)(act|activation|adapter|alibi|attention|attn|bias|clamp|clip|embed|embedding|expert|ffn|gate|head|hidden|"
    r"intermediate|kv|layer|layernorm|logit|lora|mlp|moe|mtp|multiplier|norm|peft|position|qk|qkv|quant|quantization|"
    r"compression|residual|rope|rotary|routed|router|routing|scalar|scale|scaling|sink|softcap|softcapping|softmax|"
    r"swiglu|topk|window|yarn)s?(_|$)"
)

_READ_ROPE_FIELDS = frozenset({
    "rope_type", "type", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate",
    "attention_factor", "mscale", "mscale_all_dim", "rope_theta", "partial_rotary_factor",
})  # fmt: skip
_HARMLESS_ROPE_FIELDS = frozenset({"finetuned", "max_position_embeddings"})

_REMOVE_FIELD_HINT = "If the weights compute what transformers' own gpt-oss does, remove that field."

# These fields of ModelConfig may differ from gpt-oss's in an export. The two that are left out would work in
# transformers, but vLLM and SGLang load only an untied head and attention with biases.
SUPPORTED_FIELDS = frozenset({*_SHARED_FIELDS, "layer_types", "rope_theta"}) - {"tie_word_embeddings", "attention_bias"}

# transformers takes whatever a file leaves out from gpt-oss-120b.
_DEFAULT_MODEL = ModelConfig(num_hidden_layers=36, num_local_experts=128)
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_DEFAULT_LENGTH = 131_072


def read_config(settings: dict[str, Any]) -> tuple[ModelConfig, RopeScaling]:
    """Read the architecture and the RoPE scaling from the content of config.json."""
    if settings["model_type"] != "gpt_oss":
        raise UserError(
            f"model_type={settings['model_type']} is another architecture. Only gpt_oss can be read. "
            "`gptoss reshape` converts a dense model of the Llama family."
        )
    quantization = read_field(without_nulls(settings), "quantization_config", {})
    quant_method = quantization.get("quant_method", "mxfp4")
    if quant_method != "mxfp4":
        raise UserError(f"quant_method={quant_method} cannot be read. Use a copy of the model in bf16 or MXFP4.")

    if "num_experts" in settings:
        settings = settings | {"num_local_experts": settings["num_experts"]}
    shared = {key: read_field(settings, key, getattr(_DEFAULT_MODEL, key)) for key in _SHARED_FIELDS}
    config = ModelConfig(**shared)
    _check_unread_fields(settings, config)

    # In the remaining fields, transformers takes a null for a field that is left out.
    settings = without_nulls(settings)
    layer_types = read_field(settings, "layer_types", [])
    if layer_types and layer_types != _layer_types(config):
        config.layer_types = layer_types

    section = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope_settings = gather_rope_settings(settings, section)
    config.rope_theta = read_field(rope_settings, "rope_theta", _DEFAULT_MODEL.rope_theta)
    length = read_field(settings, "max_position_embeddings", _DEFAULT_LENGTH)
    return config, read_rope(section, rope_settings, length)


def _check_unread_fields(settings: Mapping[str, Any], config: ModelConfig) -> None:
    """Refuse a field of config.json that we do not read, if it could change what the model computes."""
    for key, value in settings.items():
        if key in _READ_FIELDS or key in HARMLESS_FIELDS:
            continue
        if key.startswith("_") or value is None:
            continue

        setting = f"{key}={json.dumps(value)}"
        if key in _SYNONYMS:
            synonym = _SYNONYMS[key]
            if value != getattr(config, synonym):
                raise UserError(
                    f"{setting} and {synonym}={getattr(config, synonym)} are two names for one setting. "
                    "Give both the value with which the weights were trained."
                )
        elif key in _FIXED_FIELDS:
            if value not in _FIXED_FIELDS[key]:
                expected = json.dumps(_FIXED_FIELDS[key][0])
                raise UserError(f"{setting} is not supported: gpt-oss has {expected}. {_REMOVE_FIELD_HINT}")
        elif may_change_model(key, value):
            problem = "could change what the model computes, and gpt-oss has no such part"
            if key == "auto_map":
                problem = "names the model's own code, which is never run"
            raise UserError(f"{setting} {problem}. {_REMOVE_FIELD_HINT}")


def may_change_model(key: str, value: Any) -> bool:
    """Return whether an unknown field of config.json names the model's own code, or turns on a part of a model."""
    if key == "auto_map":
        auto_classes = value if isinstance(value, dict) else [value]
        return any("Tokenizer" not in str(auto_class) for auto_class in auto_classes)
    return bool(value and _NAMES_A_MODEL_PART.search(key.lower()))


def gather_rope_settings(settings: dict[str, Any], section: str) -> dict[str, Any]:
    """Merge the RoPE settings under `section` with those at the top level, in transformers' order of precedence."""
    rope_settings = {key: value for key, value in settings.items() if key in ("rope_theta", "partial_rotary_factor")}
    rope_settings |= without_nulls(read_field(settings, section, _DEFAULT_ROPE))
    if "original_max_position_embeddings" in settings:
        rope_settings["original_max_position_embeddings"] = settings["original_max_position_embeddings"]
    return rope_settings


def read_rope(section: str, rope_settings: dict[str, Any], length: int) -> RopeScaling:
    """Read plain RoPE or YaRN for a context of `length` tokens, and refuse any variant that gpt-oss does not have.

    `section` is the name under which config.json has these settings, for the messages.
    """

    def unsupported(key: str, reason: str) -> UserError:
        value = json.dumps(rope_settings.get(key))
        return UserError(f"{section}.{key}={value} is not supported: {reason}.")

    for layer_type in (SLIDING_ATTENTION, FULL_ATTENTION):
        if layer_type in rope_settings:
            raise unsupported(layer_type, "both kinds of layer share one set of RoPE settings")
    if rope_settings.get("partial_rotary_factor", 1) != 1:
        raise unsupported("partial_rotary_factor", "gpt-oss rotates the whole head")

    type_key = "rope_type" if "rope_type" in rope_settings else "type"
    if type_key not in rope_settings and "factor" in rope_settings:
        raise UserError(
            f'{section} has a factor but no rope_type. Set "rope_type" to "yarn", or "default" to ignore it.'
        )
    rope_type = rope_settings.get(type_key, "default")
    if rope_type == "default":
        return RopeScaling(length, length)
    if rope_type != "yarn":
        raise unsupported(type_key, "only default and yarn are")

    unknown_keys = rope_settings.keys() - _READ_ROPE_FIELDS - _HARMLESS_ROPE_FIELDS
    if unknown_keys:
        key = min(unknown_keys)
        setting = f"{section}.{key}={json.dumps(rope_settings[key])}"
        raise UserError(f"{setting} is not among gpt-oss's RoPE settings. {_REMOVE_FIELD_HINT}")

    original_length = read_field(rope_settings, "original_max_position_embeddings", length)
    rope = RopeScaling(
        original_length=original_length,
        length=length,
        yarn_factor=read_field(rope_settings, "factor", length / original_length),
        beta_fast=read_field(rope_settings, "beta_fast", 32.0),
        beta_slow=read_field(rope_settings, "beta_slow", 1.0),
    )
    if rope.yarn_factor < 1:
        raise unsupported("factor", "it must be 1 or more")
    multiplier = yarn_multiplier(rope)
    attention_factor = read_field(rope_settings, "attention_factor", multiplier)
    if not math.isclose(attention_factor, multiplier, rel_tol=1e-5):
        raise unsupported("attention_factor", f"gpt-oss uses 0.1 ln(factor) + 1, here {multiplier:.6f}")
    if rope.yarn_factor == 1:
        return RopeScaling(length, length)

    has_mscale = rope_settings.get("mscale") and rope_settings.get("mscale_all_dim")
    if has_mscale and "attention_factor" not in rope_settings:
        raise unsupported("mscale_all_dim", "gpt-oss scales attention by 0.1 ln(factor) + 1")
    if read_field(rope_settings, "truncate", True):
        state = "true" if "truncate" in rope_settings else "missing, which means true"
        raise UserError(
            f"{section}.truncate is {state}. That rounds YaRN's bounds, and gpt-oss does not. "
            'If the weights were trained as gpt-oss was, set "truncate": false.'
        )
    return rope


def write_config(config: ModelConfig, rope: RopeScaling, packed: bool) -> dict[str, Any]:
    """Build the content of config.json. With `packed`, it says that the experts are in MXFP4.

    RoPE is written as in OpenAI's release, which both old and new versions of transformers read. It is always YaRN,
    because vLLM loads nothing else, and YaRN with a factor of 1 is plain RoPE.
    """
    rope_settings = {
        "rope_type": "yarn",
        "factor": float(rope.yarn_factor),
        "original_max_position_embeddings": rope.length if rope.yarn_factor == 1 else rope.original_length,
        "beta_fast": float(rope.beta_fast),
        "beta_slow": float(rope.beta_slow),
        "truncate": False,
    }
    shared = {}
    for key in _SHARED_FIELDS:
        expected_type = type(getattr(_DEFAULT_MODEL, key))
        shared[key] = expected_type(getattr(config, key))

    settings = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        **shared,
        "layer_types": _layer_types(config),
        "max_position_embeddings": rope.length,
        "rope_theta": float(config.rope_theta),
        "rope_scaling": rope_settings,
        "hidden_act": "silu",
        # SGLang reads `swiglu_alpha` under this name.
        "hidden_act_alpha": float(config.swiglu_alpha),
        # OpenAI's release repeats these two under the original format's names.
        "experts_per_token": config.num_experts_per_tok,
        "initial_context_length": rope.original_length,
    }
    if packed:
        settings["quantization_config"] = {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        }
    return settings


def _layer_types(config: ModelConfig) -> list[str]:
    return [SLIDING_ATTENTION if window else FULL_ATTENTION for window in config.windows]


def without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are not null."""
    return {key: value for key, value in settings.items() if value is not None}
