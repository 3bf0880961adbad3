"""The architecture, under Hugging Face's field names, and the lengths that a set of weights was trained for.

Where YaRN's ramp begins and ends, and the betas with which every server agrees on that.

A beta is a number of turns within the pretrained length, and its bound is the index of the frequency that makes so
many. gpt-oss, transformers and vLLM use the bounds as they are. llama.cpp rounds them outwards, and takes 32 and 1 for
the betas whatever a gpt-oss file says. So it computes the same model only if the bounds are the ones it arrives at.
"""

import ctypes
import math
from dataclasses import dataclass, replace
from enum import StrEnum

from gptoss_train.config import limits
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import check_choice, divisors, require_at_most, require_positive, require_range
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices

SLIDING_ATTENTION, FULL_ATTENTION = "sliding_attention", "full_attention"
MXFP4, MXFP4_BLOCK = "mxfp4", 32
YARN_BETAS = (32.0, 1.0)  # fast and slow, as in YaRN's paper and OpenAI's release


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
    """The defaults are gpt-oss-20b's."""

    vocab_size: int = 201_088
    hidden_size: int = 2880
    intermediate_size: int = 2880
    num_hidden_layers: int = 24
    num_attention_heads: int = 64
    num_key_value_heads: int = 8
    head_dim: int = 64
    num_local_experts: int = 32
    num_experts_per_tok: int = 4
    sliding_window: int = 128
    layer_types: list[str] | None = None  # unset: even layers slide
    rope_theta: float = 150_000.0
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    swiglu_limit: float | None = 7.0

    # gpt-oss itself leaves all of these at their defaults.
    swiglu_alpha: float = 1.702
    swiglu_offset: float = 1.0
    tie_word_embeddings: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True  # of the router and the experts
    num_shared_experts: int = 0
    sink_range: list[float] | None = None  # [low, high] to which sinks are clamped
    unrotated_fraction: float = 0.0  # share of RoPE's fastest frequencies that full layers leave unrotated
    qk_norm: bool = False  # an RMSNorm on each head of q and of k, before RoPE

    @property
    def windows(self) -> list[int | None]:
        """For each layer, the keys that a query sees, itself included; None on a full layer."""
        kinds = self.layer_types or [
            FULL_ATTENTION if index % 2 else SLIDING_ATTENTION for index in range(self.num_hidden_layers)
        ]
        return [self.sliding_window if kind == SLIDING_ATTENTION else None for kind in kinds]

    def check(self) -> None:
        require_positive(
            "model", self, "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
            "num_attention_heads", "num_key_value_heads", "head_dim", "num_local_experts", "num_experts_per_tok",
            "sliding_window", "rms_norm_eps", "initializer_range", "swiglu_limit", "swiglu_alpha",
        )  # fmt: skip
        require_at_most("model", self, limits.LAYERS, "num_hidden_layers")
        require_at_most("model", self, limits.WIDTH, "hidden_size", "intermediate_size")
        require_at_most("model", self, limits.HEADS, "num_attention_heads", "head_dim")
        require_at_most("model", self, limits.EXPERTS, "num_local_experts", "num_shared_experts")
        require_at_most("model", self, limits.VOCABULARY, "vocab_size")
        require_range("model", self, 2, math.inf, "rope_theta")
        require_range("model", self, 0, math.inf, "num_shared_experts")
        require_range("model", self, 0, 1, "unrotated_fraction")
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError(
                f"model.num_key_value_heads={self.num_key_value_heads} does not divide the "
                f"{self.num_attention_heads} query heads. Use {format_choices(divisors(self.num_attention_heads))}."
            )
        for name in ("hidden_size", "intermediate_size", "head_dim"):
            if (size := getattr(self, name)) % 8:
                raise UserError(
                    f"model.{name}={size} is not a multiple of 8, which the kernels need. Use {size + -size % 8}."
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
        for kind in self.layer_types or ():
            check_choice("model.layer_types", kind, (SLIDING_ATTENTION, FULL_ATTENTION))
        if self.sink_range is not None and (len(self.sink_range) != 2 or self.sink_range[0] >= self.sink_range[1]):
            raise UserError(f"model.sink_range={self.sink_range} must be [low, high].")


@dataclass(frozen=True)
class RopeScaling:
    """The lengths that weights were trained for, and the RoPE scaling that goes with them."""

    original_length: int  # the length pretrained with plain RoPE
    length: int  # the longest length trained since
    yarn_factor: float = 1.0  # 1 is plain RoPE
    beta_fast: float = YARN_BETAS[0]
    beta_slow: float = YARN_BETAS[1]

    @property
    def betas(self) -> tuple[float, float]:
        return self.beta_fast, self.beta_slow


_FP32_ERROR = 2**-21  # eight roundings, which is more than a bound in fp32 can gather


def yarn_bounds(head_dim: int, theta: float, rope: RopeScaling) -> tuple[float, float]:
    """Return the frequency indices between which YaRN's ramp rises. They are not rounded."""

    def bound(turns: float) -> float:
        return head_dim / 2 * math.log(rope.original_length / (2 * math.pi * turns)) / math.log(theta)

    return max(bound(rope.beta_fast), 0), min(bound(rope.beta_slow), head_dim - 1)


def llama_cpp_bounds(model: ModelConfig, original_length: int, betas: tuple[float, float]) -> tuple[int, int]:
    """Return the bounds that llama.cpp gets from these betas. Each step is in fp32, as it is there."""

    def bound(turns: float) -> float:
        angle = _fp32(2 * _fp32(turns) * _fp32(math.pi))
        log_ratio = _fp32(math.log(_fp32(original_length / angle)))
        log_theta = _fp32(math.log(_fp32(model.rope_theta)))
        return _fp32(_fp32(model.head_dim * log_ratio) / (2 * log_theta))

    fast, slow = betas
    return max(math.floor(bound(fast)), 0), min(math.ceil(bound(slow)), model.head_dim - 1)


def with_integer_bounds(model: ModelConfig, rope: RopeScaling) -> RopeScaling:
    """Give `rope` the betas nearest to 32 and 1, outwards, whose bounds are whole numbers.

    Each bound lies a few millionths inside its whole number, so that rounding it outwards gives that number even in
    fp32. A beta whose bound is clamped to the same place stays as it is.
    """
    low, high = llama_cpp_bounds(model, rope.original_length, YARN_BETAS)
    # Where clamping leaves no room between the bounds, each library has a rule of its own. This is llama.cpp's ramp.
    low = min(low, model.head_dim - 2)
    high = max(high, low + 1)
    indices_per_log = model.head_dim / (2 * math.log(model.rope_theta))

    def beta(index: int, inwards: int) -> float:
        margin = _FP32_ERROR * (index + indices_per_log)
        turns = rope.original_length / (2 * math.pi) * math.exp(-(index + inwards * margin) / indices_per_log)
        return float(f"{turns:.8g}")  # A resume compares it, perhaps on a machine whose exp has another last bit.

    fast, slow = YARN_BETAS
    usual = replace(rope, beta_fast=fast, beta_slow=slow)
    usual_low, usual_high = yarn_bounds(model.head_dim, model.rope_theta, usual)
    return replace(
        rope,
        beta_fast=fast if usual_low == low else beta(low, inwards=1),
        beta_slow=slow if usual_high == high else beta(high, inwards=-1),
    )


def _fp32(value: float) -> float:
    return ctypes.c_float(value).value
