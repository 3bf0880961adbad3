"""What the programs that load an export cannot run, and where they would compute something else.

A format keeps each option of a model, writes it another way that gives the same logits, or refuses it.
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
from gptoss_train.convert import gguf_writer as gguf_file
from gptoss_train.convert import huggingface, original
from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.chat.template import TEMPLATE_DATE
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.model.weights import Weights, parameter_declarations

_MOST_EXPERTS = 512  # LLAMA_MAX_EXPERTS
_SAME_RAMP = 1e-3  # the largest difference between two ramps that count as one

# A conversation, and the prompt that vLLM's chat endpoints make of it for any model whose model_type is gpt_oss.
_MESSAGES = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Two."},
    {"role": "user", "content": "Three?"},
]
_VLLM_PROMPT = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    f"Knowledge cutoff: 2024-06\nCurrent date: {TEMPLATE_DATE:%Y-%m-%d}\n\nReasoning: medium\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "<|start|>user<|message|>One?<|end|><|start|>assistant<|channel|>final<|message|>Two.<|end|>"
    "<|start|>user<|message|>Three?<|end|><|start|>assistant"
)


def vllm_notes(departures: list[str], tokenizer: Tokenizer | None) -> Iterator[str]:
    """`departures` are the settings in which the model differs from what vLLM has built in."""
    if departures:
        yield (
            f"vLLM cannot serve this model faithfully: it would load it and ignore {', '.join(departures)}. "
            "transformers does not ignore that."
        )
    if tokenizer is None or not tokenizer.metadata.templates:
        return
    way_out = "Apply the chat template yourself, and use its completions endpoint."
    if tokenizer.backend.token_to_id(harmony.START) != harmony.START_ID:
        yield (
            "vLLM's chat endpoints ignore the chat template, and give every gpt-oss model the ids of o200k_harmony, "
            f"which is not this tokenizer. {way_out}"
        )
    elif not _prompts_as_vllm(tokenizer):
        yield (
            "vLLM's chat endpoints ignore the chat template, and give every gpt-oss model the prompt of OpenAI's "
            f"release. This model's template writes another prompt. {way_out}"
        )


def _prompts_as_vllm(tokenizer: Tokenizer) -> bool:
    try:
        return tokenizer.decode(ChatEncoder(tokenizer).encode_prompt({"messages": _MESSAGES})) == _VLLM_PROMPT
    except UserError:  # A template that fails on this conversation is not the release's.
        return False


def require_runnable(format: str, config: ModelConfig, rope: RopeScaling) -> None:
    """Refuse a format if the program that it exists for cannot run the model."""
    if format.startswith("gguf") and config.num_hidden_layers == 1:
        raise UserError(
            "llama.cpp cannot run a model with model.num_hidden_layers=1: it needs a windowed layer and a full one. "
            "Use format=hf."
        )
    if format.startswith("gguf") and config.num_local_experts > _MOST_EXPERTS:
        raise UserError(
            f"llama.cpp cannot run a model with model.num_local_experts={config.num_local_experts}: it takes "
            f"{_MOST_EXPERTS} experts in a layer at most. Use format=hf."
        )
    if format == "original" and rope.yarn_factor != 1:
        low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
        if not 0 < low < high < config.head_dim / 2 - 1:
            raise UserError(
                "OpenAI's reference code cannot run this model: it stops at an assertion on YaRN's bounds for a "
                f"pretrained length of {rope.original_length} with model.rope_theta={config.rope_theta:g}. "
                "Use format=hf_mxfp4, which has the same weights."
            )


def llama_cpp_notes(config: ModelConfig, rope: RopeScaling) -> Iterator[str]:
    if rope.yarn_factor == 1:
        return
    low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
    ours = _ramp(config, low, high - low or 0.001)
    unasked, asked = (_llama_cpp_ramp(config, rope, betas) for betas in (YARN_BETAS, rope.betas))
    if _same(ours, unasked):
        return
    if not _same(ours, asked):
        yield (
            f"llama.cpp rounds YaRN's bounds, here {low:.2f} and {high:.2f}, outwards. gpt-oss does not, so it "
            "computes a slightly different model. docs/serving.md has the cost."
        )
    if not _same(asked, unasked):
        yield (
            f"llama.cpp does not read YaRN's betas from the file. Give it --yarn-beta-fast {rope.beta_fast} "
            f"--yarn-beta-slow {rope.beta_slow}."
        )


def _llama_cpp_ramp(config: ModelConfig, rope: RopeScaling, betas: tuple[float, float]) -> list[float]:
    low, high = llama_cpp_bounds(config, rope.original_length, betas)
    return _ramp(config, low, max(high - low, 0.001))


def _ramp(config: ModelConfig, low: float, width: float) -> list[float]:
    return [min(max((index - low) / width, 0), 1) for index in range(config.head_dim // 2)]


def _same(first: list[float], second: list[float]) -> bool:
    return all(abs(one - other) < _SAME_RAMP for one, other in zip(first, second, strict=True))


_EXPRESSIBLE = {
    "hf": huggingface.EXPRESSIBLE,
    "hf_mxfp4": huggingface.EXPRESSIBLE - {"swiglu_alpha"},  # transformers' MXFP4 experts ignore it
    "original": original.EXPRESSIBLE,
    "gguf": gguf_file.EXPRESSIBLE,
    "gguf_mxfp4": gguf_file.EXPRESSIBLE,
}
_READ_BY_VLLM = original.EXPRESSIBLE - {"swiglu_limit"}
_REWRITES = {
    "tie_word_embeddings": "the head is a copy of the embedding",
    "attention_bias": "attention has biases of zero",
    "mlp_bias": "the router and the experts have biases of zero",
    "sink_range": "the sinks are stored already clamped",
}


class ExportableWeights:
    """The same function as `weights`, with only the options that `format` has. `notes` are for the user."""

    def __init__(self, weights: Weights, format: str) -> None:
        config, self.rope = weights.config, weights.rope
        if refused := _refused(config, format):
            hint = "Use format=hf." if not _refused(config, "hf") else "No format can: use gptoss_train.load_model."
            raise UserError(f"format={format} cannot express {', '.join(refused)}. {hint}")
        require_runnable(format, config, self.rope)
        rewritten = _departures(config, _EXPRESSIBLE[format])
        self.config = replace(config, **{name: getattr(ModelConfig(), name) for name in rewritten})
        self.notes = [f"format={format} has no {_spell(config, name)}, so {_REWRITES[name]}." for name in rewritten]
        self._weights, self._held, self._format = weights, parameter_declarations(config), format

    def serving_notes(self, tokenizer: Tokenizer | None) -> list[str]:
        if self._format.startswith("gguf"):
            return list(llama_cpp_notes(self.config, self.rope))
        departures = [_spell(self.config, name) for name in _departures(self.config, _READ_BY_VLLM)]
        return [] if self._format == "original" else list(vllm_notes(departures, tokenizer))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._held:
            tied = name == "head.weight"
            return self._weights.read("embedding.weight", start, stop) if tied else torch.zeros(stop - start)
        values, limits = self._weights.read(name, start, stop), self._weights.config.sink_range
        return values.clamp(*limits) if limits and self._held[name].role is Role.SINKS else values


def _refused(config: ModelConfig, format: str) -> list[str]:
    refused = [_spell(config, name) for name in _departures(config, {*_EXPRESSIBLE[format], *_REWRITES})]
    if config.swiglu_limit is None:
        refused.append(_spell(config, "swiglu_limit"))
    if format not in ("hf", "gguf"):
        sizes = [name for name in ("hidden_size", "intermediate_size") if getattr(config, name) % MXFP4_BLOCK]
        refused += [f"{_spell(config, name)} (MXFP4 needs a multiple of {MXFP4_BLOCK})" for name in sizes]
    return refused


def _departures(config: ModelConfig, allowed: Collection[str]) -> list[str]:
    """The fields outside `allowed` in which the model differs from gpt-oss."""
    if config.windows == replace(config, layer_types=None).windows:
        config = replace(config, layer_types=None)
    names = [option.name for option in fields(config) if option.name not in allowed]
    return [name for name in names if getattr(config, name) != getattr(ModelConfig(), name)]


def _spell(config: ModelConfig, name: str) -> str:
    return f"model.{name}={json.dumps(getattr(config, name))}"
