"""A model's parameter and FLOP counts, which MFU and the balancing of sequences over the ranks both use.

They come from the `Declaration` that each parameter carries (see `parameters`), so no weights are needed.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.model.parameters import Declaration
from gptoss_train.model.spec import ModelSpec


@dataclass(frozen=True)
class ModelCounts:
    """How many parameters a model has, trains and uses for one token."""

    config: ModelConfig
    total: int
    # The parameters that are not frozen.
    trained: int
    # The parameters that one token uses, without an untied input embedding.
    active: int
    # The active parameters that lie in matrices, and the part of those that is not frozen.
    active_in_matmuls: int
    trained_in_matmuls: int
    # Whether the backward pass goes on beyond the head, because something before the head is trained.
    backpropagates: bool
    # The trained parameters that belong to adapters, and the parameters that are held in MXFP4.
    in_adapters: int
    packed: int

    @staticmethod
    def of(model: ModelSpec | ModelConfig) -> "ModelCounts":
        """Count a model's parameters. Given only a `ModelConfig`, none of them counts as frozen."""
        spec = model if isinstance(model, ModelSpec) else ModelSpec.from_config(model)
        config = spec.config
        everything = list(spec.declarations.values())
        trained = [declared for declared in everything if not declared.frozen]
        return ModelCounts(
            config=config,
            total=sum(declared.size for declared in everything),
            trained=sum(declared.size for declared in trained),
            active=sum(_count_active(declared, config) for declared in everything),
            active_in_matmuls=_count_active_in_matmuls(everything, config),
            trained_in_matmuls=_count_active_in_matmuls(trained, config),
            backpropagates=any(declared.role is not Role.HEAD for declared in trained),
            in_adapters=sum(declared.size for declared in trained if declared.is_adapter),
            packed=sum(declared.size for declared in everything if declared.is_packed),
        )

    def describe(self) -> str:
        """Return the counts as a phrase for the console."""
        text = f"{self.total:,} parameters, {self.active:,} active"
        if self.trained < self.total:
            text += f", {self.trained:,} trained"
        if self.in_adapters:
            text += f" ({self.in_adapters:,} in adapters)"
        if self.packed:
            text += f", {self.packed:,} packed in 4 bits"
        return text

    def flops(self, lengths: Iterable[int]) -> int:
        """Return the FLOPs of a forward and a backward pass over documents of these lengths.

        Keys that the mask hides do not count, and neither does activation checkpointing. A matrix costs one matmul
        forward, one for its input's gradient, and one for its own gradient unless it is frozen. Attention's backward
        pass costs twice its forward pass.
        """
        lengths = list(lengths)
        config = self.config
        pairs_by_window = {}
        for window in set(config.windows):
            pairs_by_window[window] = sum(count_attention_pairs(length, window) for length in lengths)
        pairs = sum(pairs_by_window[window] for window in config.windows)

        # Attention has two matmuls, and a multiply-add is two FLOPs.
        attention_flops = 4 * config.num_attention_heads * config.head_dim * pairs
        multiply_adds = self.active_in_matmuls + self.trained_in_matmuls
        if self.backpropagates:
            attention_flops *= 3
            multiply_adds += self.active_in_matmuls
        return 2 * multiply_adds * sum(lengths) + attention_flops


def _count_active(declared: Declaration, config: ModelConfig) -> int:
    """Count the elements of a parameter that one token computes with."""
    if declared.per_expert:
        return declared.size // config.num_local_experts * config.num_experts_per_tok
    if declared.role is Role.EMBEDDING and not config.tie_word_embeddings:
        return 0
    return declared.size


def _count_active_in_matmuls(declarations: list[Declaration], config: ModelConfig) -> int:
    return sum(_count_active(declared, config) for declared in declarations if declared.matrices)


def count_attention_pairs(length: int, window: int | None) -> int:
    """Count the (query, key) pairs of causal attention in one document."""
    # The first queries see one key more each, until the window is full.
    ramp = min(length, window or length)
    return ramp * (ramp + 1) // 2 + (length - ramp) * ramp
