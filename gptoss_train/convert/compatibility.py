"""Whether an export format can hold a model, and whether the programs that load it would compute the same function.

Our models have options that gpt-oss does not. A format either keeps such an option, or gets weights rewritten to give
the same logits without it, or is refused. What vLLM and llama.cpp would do differently becomes a note for the user.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import fields, replace

import torch
from torch import Tensor

from gptoss_train.config.model import (
    MXFP4_BLOCK,
    YARN_BETAS,
    ModelConfig,
    Role,
    RopeScaling,
    llama_cpp_bounds,
    yarn_bounds,
)
from gptoss_train.convert import gguf_writer, huggingface, original
from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.chat.template import TEMPLATE_DATE
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec

# For each export format, these are the fields of ModelConfig in which a model may differ from gpt-oss.
_SUPPORTED_FIELDS = {
    "hf": huggingface.SUPPORTED_FIELDS,
    "peft": huggingface.SUPPORTED_FIELDS,
    # transformers' MXFP4 experts ignore `swiglu_alpha`.
    "hf_mxfp4": huggingface.SUPPORTED_FIELDS - {"swiglu_alpha"},
    "original": original.SUPPORTED_FIELDS,
    "gguf": gguf_writer.SUPPORTED_FIELDS,
    "gguf_mxfp4": gguf_writer.SUPPORTED_FIELDS,
}
_FIELDS_READ_BY_VLLM = original.SUPPORTED_FIELDS - {"swiglu_limit"}

# These options can be removed by rewriting the weights. Each maps to a description of its rewrite.
_REWRITES = {
    "tie_word_embeddings": "the head is a copy of the embedding",
    "attention_bias": "attention has biases of zero",
    "mlp_bias": "the router and the experts have biases of zero",
    "sink_range": "the sinks are stored already clamped",
}

_MAX_LAYERS_SHOWN = 4

# llama.cpp calls this LLAMA_MAX_EXPERTS.
_LLAMA_CPP_MAX_EXPERTS = 512

# Two of YaRN's ramps count as the same if they differ by less than this at every frequency.
_RAMP_TOLERANCE = 1e-3

# This is a conversation, and the prompt that vLLM's chat endpoints make of it for any model of the type gpt_oss.
_PROBE_MESSAGES = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Two."},
    {"role": "user", "content": "Three?"},
]
_VLLM_PROBE_PROMPT = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    f"Knowledge cutoff: 2024-06\nCurrent date: {TEMPLATE_DATE:%Y-%m-%d}\n\nReasoning: medium\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "<|start|>user<|message|>One?<|end|><|start|>assistant<|channel|>final<|message|>Two.<|end|>"
    "<|start|>user<|message|>Three?<|end|><|start|>assistant"
)


class ExportableWeights:
    """Weights that compute the same function as `spec`, but use only the options that `format` supports.

    Attributes:
        config: The architecture, without the options that were rewritten.
        notes: A sentence for the user on each rewrite.
        packed: The experts' matrices that the source stores in MXFP4, and that are still as it stores them.

    Raises:
        UserError: If the format cannot hold the model, or the program that loads the format cannot run it.
    """

    def __init__(self, spec: ModelSpec, format: str) -> None:
        config = spec.config
        _check_format_supports(format, config)
        _check_runnable(format, config, spec.rope)
        assert format == "peft" or not spec.adapters, "every other format merges them first"
        for name, declared in spec.declarations.items():
            # This refuses a parameter that gpt-oss lacks, which the export would otherwise leave out.
            if not declared.is_adapter:
                huggingface.TENSOR_NAMES.translate(name)

        gpt_oss = ModelConfig()
        defaults = {}
        self.notes = []
        for field in _nonstandard_fields(config, _SUPPORTED_FIELDS[format]):
            defaults[field] = getattr(gpt_oss, field)
            self.notes.append(f"format={format} has no {_format_setting(config, field)}, so {_REWRITES[field]}.")

        self.config = replace(config, **defaults)
        self.rope = spec.rope
        self.packed = frozenset(name for name, declared in spec.declarations.items() if declared.is_on_grid)
        self._spec = spec
        self._format = format

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return the elements from `start` to `stop` of a parameter of the rewritten model, flattened and in fp32."""
        if name not in self._spec.declarations:
            # The model lacks this parameter, so it is either the head that was tied or a bias.
            if name == "head.weight":
                return self._spec.read("embedding.weight", start, stop)
            return torch.zeros(stop - start)

        values = self._spec.read(name, start, stop)
        sink_range = self._spec.config.sink_range
        if sink_range and self._spec.declarations[name].role is Role.SINKS:
            return values.clamp(*sink_range)
        return values

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of one of the `packed` matrices."""
        return self._spec.read(name, start, stop, PACKED)

    def serving_notes(self, tokenizer: Tokenizer | None) -> list[str]:
        """Return notes on where the server for this format, llama.cpp or vLLM, would behave differently from us."""
        if self._format.startswith("gguf"):
            return list(llama_cpp_notes(self.config, self.rope))
        if self._format in ("original", "peft"):
            return []
        ignored_fields = _nonstandard_fields(self.config, _FIELDS_READ_BY_VLLM)
        ignored_settings = [_format_setting(self.config, field) for field in ignored_fields]
        return list(vllm_notes(ignored_settings, tokenizer))


def _check_format_supports(format: str, config: ModelConfig) -> None:
    """Refuse a model with a setting that the format neither keeps nor can rewrite."""
    unsupported = _unsupported_settings(format, config)
    if not unsupported:
        return
    hint = "No format can: use gptoss_train.load_model." if _unsupported_settings("hf", config) else "Use format=hf."
    raise UserError(f"format={format} cannot express {', '.join(unsupported)}. {hint}")


def _unsupported_settings(format: str, config: ModelConfig) -> list[str]:
    """List the model's settings that rule a format out, as the user would type them."""
    allowed_fields = {*_SUPPORTED_FIELDS[format], *_REWRITES}
    settings = [_format_setting(config, field) for field in _nonstandard_fields(config, allowed_fields)]
    if config.swiglu_limit is None:
        settings.append(_format_setting(config, "swiglu_limit"))

    packs_experts = format not in ("hf", "gguf", "peft")
    for field in ("hidden_size", "intermediate_size"):
        if packs_experts and getattr(config, field) % MXFP4_BLOCK:
            settings.append(f"{_format_setting(config, field)} (MXFP4 needs a multiple of {MXFP4_BLOCK})")
    return settings


def _nonstandard_fields(config: ModelConfig, ignored_fields: Collection[str]) -> list[str]:
    """List the fields outside `ignored_fields` in which a model differs from gpt-oss."""
    # A list of layer types that only spells out the usual alternation is no difference.
    with_default_layers = replace(config, layer_types=None)
    if config.windows == with_default_layers.windows:
        config = with_default_layers

    gpt_oss = ModelConfig()
    names = [field.name for field in fields(config) if field.name not in ignored_fields]
    return [name for name in names if getattr(config, name) != getattr(gpt_oss, name)]


def _format_setting(config: ModelConfig, field: str) -> str:
    """Return a setting as the user would type it. A long list of layers is cut short."""
    if field == "layer_types" and config.layer_types and len(config.layer_types) > _MAX_LAYERS_SHOWN:
        return f"model.layer_types=[{', '.join(config.layer_types[:_MAX_LAYERS_SHOWN])}, ...]"
    return f"model.{field}={json.dumps(getattr(config, field))}"


def _check_runnable(format: str, config: ModelConfig, rope: RopeScaling) -> None:
    """Refuse a format if the program that it exists for cannot run the model."""
    is_gguf = format.startswith("gguf")
    if is_gguf and config.num_hidden_layers == 1:
        raise UserError(
            "llama.cpp cannot run a model with model.num_hidden_layers=1: it needs a windowed layer and a full one. "
            "Use format=hf."
        )
    if is_gguf and config.num_local_experts > _LLAMA_CPP_MAX_EXPERTS:
        raise UserError(
            f"llama.cpp cannot run a model with model.num_local_experts={config.num_local_experts}: it takes "
            f"{_LLAMA_CPP_MAX_EXPERTS} experts in a layer at most. Use format=hf."
        )
    if format == "original" and rope.yarn_factor != 1:
        low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
        if not 0 < low < high < config.head_dim / 2 - 1:
            raise UserError(
                "OpenAI's reference code cannot run this model: it stops at an assertion on YaRN's bounds for a "
                f"pretrained length of {rope.original_length} with model.rope_theta={config.rope_theta:g}. "
                "Use format=hf_mxfp4, which has the same weights."
            )


def vllm_notes(ignored_settings: list[str], tokenizer: Tokenizer | None) -> Iterator[str]:
    """Yield notes on where vLLM would differ from us: in the settings that it ignores, and in its chat prompts."""
    if ignored_settings:
        yield (
            f"vLLM cannot serve this model faithfully: it would load it and ignore {', '.join(ignored_settings)}. "
            "transformers does not ignore that."
        )
    if tokenizer is None or not tokenizer.metadata.templates:
        return

    remedy = "Apply the chat template yourself, and use its completions endpoint."
    if tokenizer.backend.token_to_id(harmony.START) != harmony.START_ID:
        yield (
            "vLLM's chat endpoints ignore the chat template, and give every gpt-oss model the ids of o200k_harmony, "
            f"which is not this tokenizer. {remedy}"
        )
    elif not _writes_vllm_prompt(tokenizer):
        yield (
            "vLLM's chat endpoints ignore the chat template, and give every gpt-oss model the prompt of OpenAI's "
            f"release. This model's template writes another prompt. {remedy}"
        )


def _writes_vllm_prompt(tokenizer: Tokenizer) -> bool:
    """Return whether the tokenizer's chat template writes the prompt that vLLM has built in."""
    try:
        prompt_ids = ChatEncoder(tokenizer).encode_prompt({"messages": _PROBE_MESSAGES})
    except UserError:
        # The template of OpenAI's release accepts this conversation, so this is another template.
        return False
    return tokenizer.decode(prompt_ids) == _VLLM_PROBE_PROMPT


def llama_cpp_notes(config: ModelConfig, rope: RopeScaling) -> Iterator[str]:
    """Yield notes on where llama.cpp's YaRN would differ from the model's.

    YaRN blends each RoPE frequency between its original and its interpolated value, along a ramp between two bounds.
    llama.cpp rounds those bounds, and derives them from its own default betas unless its command line gives others.
    """
    if rope.yarn_factor == 1:
        return
    low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
    our_ramp = _yarn_ramp(config, low, width=(high - low) or 0.001)  # Equal bounds would divide by zero.
    ramp_by_default = _llama_cpp_ramp(config, rope, YARN_BETAS)
    ramp_with_our_betas = _llama_cpp_ramp(config, rope, rope.betas)

    if _is_same_ramp(our_ramp, ramp_by_default):
        return
    if not _is_same_ramp(our_ramp, ramp_with_our_betas):
        yield (
            f"llama.cpp rounds YaRN's bounds, here {low:.2f} and {high:.2f}, outwards. gpt-oss does not, so it "
            "computes a slightly different model. docs/evidence/quantization.md has the cost."
        )
    if not _is_same_ramp(ramp_with_our_betas, ramp_by_default):
        yield (
            f"llama.cpp does not read YaRN's betas from the file. Give it --yarn-beta-fast {rope.beta_fast} "
            f"--yarn-beta-slow {rope.beta_slow}."
        )


def _llama_cpp_ramp(config: ModelConfig, rope: RopeScaling, betas: tuple[float, float]) -> list[float]:
    low, high = llama_cpp_bounds(config, rope.original_length, betas)
    return _yarn_ramp(config, low, width=max(high - low, 0.001))


def _yarn_ramp(config: ModelConfig, low: float, width: float) -> list[float]:
    """Return the share of interpolation, from 0 to 1, at each of a head's frequencies."""
    unclamped = [(index - low) / width for index in range(config.head_dim // 2)]
    return [min(max(share, 0), 1) for share in unclamped]


def _is_same_ramp(first: list[float], second: list[float]) -> bool:
    return all(abs(a - b) < _RAMP_TOLERANCE for a, b in zip(first, second, strict=True))
