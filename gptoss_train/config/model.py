"""The model's architecture, under Hugging Face's field names, and the RoPE scaling that a set of weights has.

YaRN interpolates RoPE's slow frequencies, keeps its fast ones, and ramps linearly in between. Two betas place the ramp.
A beta is a number of rotations within the pretrained length. Its *bound* is the index of the frequency that makes that
many rotations.

gpt-oss, transformers and vLLM use the bounds unrounded. llama.cpp rounds them outwards, and takes 32 and 1 for the
betas whatever a gpt-oss file says. So a new context extension gets betas whose bounds are the integers that llama.cpp
arrives at, and every server then computes the same model.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

from annotated_types import Ge, Gt, Le

from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    FINITE,
    MAX_EXPERTS,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCAB_SIZE,
    MAX_WIDTH,
    Fraction,
    OneOf,
    PositiveFloat,
    PositiveInt,
    check_fields,
    divisors,
)
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

SLIDING_ATTENTION = "sliding_attention"
FULL_ATTENTION = "full_attention"

MXFP4 = "mxfp4"
MXFP4_BLOCK = 32
"""The number of values that share one scale."""

YARN_BETAS = (32.0, 1.0)
"""The fast and the slow beta, as in YaRN's paper and in OpenAI's weights."""

# The relative error of eight fp32 roundings, which is more than computing a bound in fp32 can accumulate.
_FP32_ERROR = 2**-21


class Role(StrEnum):
    """What a parameter is for. A bias has the role of its matrix."""

    EMBEDDING = "embedding"
    ATTENTION = "attention"
    SINKS = "sinks"
    ROUTER = "router"
    EXPERTS = "experts"
    NORMS = "norms"
    HEAD = "head"


@dataclass(kw_only=True)
class ModelConfig(Section):
    """The model's architecture. The fields carry Hugging Face's names, and with `init_from` come from the weights."""

    # The defaults are those of gpt-oss-20b.
    vocab_size: Annotated[int, Gt(0), Le(MAX_VOCAB_SIZE)] = 201_088
    """The rows of the embedding and of the head. The tokenizer may have fewer tokens, but not more."""
    hidden_size: Annotated[int, Gt(0), Le(MAX_WIDTH)] = 2880
    """The width of the residual stream. It must be a multiple of 8."""
    intermediate_size: Annotated[int, Gt(0), Le(MAX_WIDTH)] = 2880
    """The width of one expert. It must be a multiple of 8."""
    num_hidden_layers: Annotated[int, Gt(0), Le(MAX_LAYERS)] = 24
    """The number of transformer blocks."""
    num_attention_heads: Annotated[int, Gt(0), Le(MAX_HEADS)] = 64
    """The number of query heads."""
    num_key_value_heads: PositiveInt = 8
    """The number of key and value heads. It must divide the number of query heads."""
    head_dim: Annotated[int, Gt(0), Le(MAX_HEADS)] = 64
    """The width of one head. It must be a multiple of 8."""
    num_local_experts: Annotated[int, Gt(0), Le(MAX_EXPERTS)] = 32
    """The number of routed experts in each layer."""
    num_experts_per_tok: PositiveInt = 4
    """The number of experts that each token is routed to. With 1, the language loss gives the router no gradient."""
    sliding_window: PositiveInt = 128
    """The number of keys that a query sees on a sliding-window layer, its own included."""
    layer_types: list[Annotated[str, OneOf(SLIDING_ATTENTION, FULL_ATTENTION)]] | None = None
    """The kind of attention of each layer. If unset, even layers have a sliding window and odd layers are full."""
    rope_theta: Annotated[float, Ge(2), FINITE] = 150_000.0
    """The base of RoPE's frequencies."""
    rms_norm_eps: PositiveFloat = 1e-5
    """The epsilon of every RMSNorm."""
    initializer_range: PositiveFloat = 0.02
    """The standard deviation of the initial matrices. For the projections that add to the residual stream, it is
    divided by sqrt(2 x layers). Biases and sinks start at 0."""
    swiglu_limit: PositiveFloat | None = 7.0
    """The value at which an expert's gate and linear inputs are clamped. `null` turns the clamp off."""

    # gpt-oss itself leaves all of the following at their defaults.
    swiglu_alpha: PositiveFloat = 1.702
    """The alpha in an expert's activation, which is gate x sigmoid(alpha x gate) x (linear + offset)."""
    swiglu_offset: float = 1.0
    """The offset in an expert's activation, which is gate x sigmoid(alpha x gate) x (linear + offset)."""
    tie_word_embeddings: bool = False
    """Whether the head uses the embedding's matrix."""
    attention_bias: bool = True
    """Whether the projections of attention have biases."""
    mlp_bias: bool = True
    """Whether the router and the experts have biases."""
    num_shared_experts: Annotated[int, Ge(0), Le(MAX_EXPERTS)] = 0
    """The number of experts that every token goes through, besides those that it is routed to."""
    sink_range: list[float] | None = None
    """The range `[low, high]` to which the attention sinks are clamped. If unset, they are not clamped."""
    unrotated_fraction: Fraction = 0.0
    """The share of RoPE's frequencies, taken from the fastest, that full-attention layers leave unrotated."""
    qk_norm: bool = False
    """Whether each head of q and k has an RMSNorm before RoPE. gpt-oss has none, so such a model cannot be exported."""

    @property
    def windows(self) -> list[int | None]:
        """For each layer, the number of keys that a query sees, its own included. It is None for a full layer."""
        layer_types = self.layer_types
        if not layer_types:
            layers = range(self.num_hidden_layers)
            layer_types = [SLIDING_ATTENTION if layer % 2 == 0 else FULL_ATTENTION for layer in layers]
        return [self.sliding_window if kind == SLIDING_ATTENTION else None for kind in layer_types]

    def check(self) -> None:
        """Refuse values that are out of range, or that do not fit together."""
        check_fields(self, "model")
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError(
                f"model.num_key_value_heads={self.num_key_value_heads} does not divide the "
                f"{self.num_attention_heads} query heads. Use {format_choices(divisors(self.num_attention_heads))}."
            )
        for name in ("hidden_size", "intermediate_size", "head_dim"):
            size = getattr(self, name)
            if size % 8:
                rounded_up = math.ceil(size / 8) * 8
                raise UserError(
                    f"model.{name}={size} is not a multiple of 8, which the kernels need. Use {rounded_up}."
                )
        if self.num_experts_per_tok > self.num_local_experts:
            raise UserError(
                f"model.num_experts_per_tok={self.num_experts_per_tok} is more than "
                f"model.num_local_experts={self.num_local_experts}. Use {self.num_local_experts} or fewer."
            )
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise UserError(
                f"model.layer_types has {len(self.layer_types)} entries for model.num_hidden_layers="
                f"{self.num_hidden_layers}. Give one for each layer, or null to alternate."
            )
        bounds = self.sink_range
        if bounds is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise UserError(f"model.sink_range={bounds} must be [low, high].")


@dataclass(frozen=True)
class RopeScaling:
    """The sequence lengths that a set of weights was trained on, and the RoPE scaling that goes with them."""

    original_length: int
    """The length that was pretrained with plain RoPE."""
    length: int
    """The longest length that has been trained, including any context extension."""
    yarn_factor: float = 1.0
    """YaRN's scale. 1 is plain RoPE."""
    beta_fast: float = YARN_BETAS[0]
    beta_slow: float = YARN_BETAS[1]

    @property
    def betas(self) -> tuple[float, float]:
        """YaRN's fast and slow beta."""
        return self.beta_fast, self.beta_slow


def yarn_bounds(head_dim: int, theta: float, rope: RopeScaling) -> tuple[float, float]:
    """Return the frequency indices between which YaRN's ramp rises. They are not rounded."""

    def bound(turns: float) -> float:
        # Frequency i is theta ** (-2 * i / head_dim) radians for each position. This solves for i.
        positions_per_radian = rope.original_length / (2 * math.pi * turns)
        return head_dim / 2 * math.log(positions_per_radian) / math.log(theta)

    low = max(bound(rope.beta_fast), 0)
    high = min(bound(rope.beta_slow), head_dim - 1)
    return low, high


def llama_cpp_bounds(model: ModelConfig, original_length: int, betas: tuple[float, float]) -> tuple[int, int]:
    """Return the bounds of YaRN's ramp that llama.cpp gets from these betas. Each step is in fp32, as it is there."""

    def bound(turns: float) -> float:
        angle = _round_to_fp32(2 * _round_to_fp32(turns) * _round_to_fp32(math.pi))
        ratio = _round_to_fp32(original_length / angle)
        log_ratio = _round_to_fp32(math.log(ratio))
        log_theta = _round_to_fp32(math.log(_round_to_fp32(model.rope_theta)))
        return _round_to_fp32(_round_to_fp32(model.head_dim * log_ratio) / (2 * log_theta))

    fast, slow = betas
    low = max(math.floor(bound(fast)), 0)
    high = min(math.ceil(bound(slow)), model.head_dim - 1)
    return low, high


def with_integer_bounds(model: ModelConfig, rope: RopeScaling) -> RopeScaling:
    """Return `rope` with its betas moved from 32 and 1 so that their bounds are the integers that llama.cpp uses.

    Each bound lies a few millionths inside its integer, so that rounding it outwards gives that integer even in fp32.
    A beta stays 32 or 1 if its bound is that integer already, as when it is clamped.
    """
    low, high = llama_cpp_bounds(model, rope.original_length, YARN_BETAS)
    # Where clamping leaves no room between the bounds, each library has its own rule. This is llama.cpp's ramp.
    low = min(low, model.head_dim - 2)
    high = max(high, low + 1)
    indices_per_log = model.head_dim / (2 * math.log(model.rope_theta))

    def beta_at(index: int, inwards: int) -> float:
        """Invert `yarn_bounds`, for a bound just above `index` if `inwards` is 1, and just below it if -1."""
        margin = _FP32_ERROR * (index + indices_per_log)
        bound = index + inwards * margin
        frequency = math.exp(-bound / indices_per_log)
        turns = rope.original_length / (2 * math.pi) * frequency
        # A resume compares the beta, perhaps on a machine whose exp has another last bit.
        return float(f"{turns:.8g}")

    fast, slow = YARN_BETAS
    standard = replace(rope, beta_fast=fast, beta_slow=slow)
    standard_low, standard_high = yarn_bounds(model.head_dim, model.rope_theta, standard)
    if standard_low != low:
        fast = beta_at(low, inwards=1)
    if standard_high != high:
        slow = beta_at(high, inwards=-1)
    return replace(rope, beta_fast=fast, beta_slow=slow)


def _round_to_fp32(value: float) -> float:
    return ctypes.c_float(value).value
