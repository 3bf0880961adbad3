"""Parameter and FLOP counts."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gptoss_train.config.model import ModelConfig, Role
from gptoss_train.model.weights import parameter_declarations


@dataclass(frozen=True)
class ModelCounts:
    config: ModelConfig
    total: int
    trained: int
    active: int  # that one token uses, without the input embedding
    active_in_matmuls: int
    trained_in_matmuls: int  # of those
    backpropagates: bool  # whether the backward pass goes on beyond the head

    @staticmethod
    def of(config: ModelConfig, freeze: Collection[str] = ()) -> "ModelCounts":
        total = trained = active = in_matmuls = trained_in_matmuls = 0
        for declared in parameter_declarations(config).values():
            used, trains = declared.size, declared.role not in freeze
            if declared.per_expert:
                used = used // config.num_local_experts * config.num_experts_per_tok
            elif declared.role is Role.EMBEDDING and not config.tie_word_embeddings:
                used = 0
            total, trained, active = total + declared.size, trained + declared.size * trains, active + used
            if declared.matrices:
                in_matmuls, trained_in_matmuls = in_matmuls + used, trained_in_matmuls + used * trains
        backpropagates = any(role not in freeze for role in Role if role is not Role.HEAD)
        return ModelCounts(config, total, trained, active, in_matmuls, trained_in_matmuls, backpropagates)

    def describe(self) -> str:
        trained = f", {self.trained:,} trained" if self.trained < self.total else ""
        return f"{self.total:,} parameters, {self.active:,} active{trained}"

    def flops(self, lengths: Iterable[int]) -> int:
        """Forward and backward over documents of these lengths. Only visible keys count, and no recomputation.

        A matrix costs one product forward, one for its input's gradient, and one for its own unless it is frozen.
        """
        lengths, config = list(lengths), self.config
        pairs = {window: sum(count_attention_pairs(n, window) for n in lengths) for window in set(config.windows)}
        attention = 4 * config.num_attention_heads * config.head_dim * sum(pairs[w] for w in config.windows)
        products = self.active_in_matmuls * (1 + self.backpropagates) + self.trained_in_matmuls
        return 2 * products * sum(lengths) + attention * (1 + 2 * self.backpropagates)


def count_attention_pairs(length: int, window: int | None) -> int:
    """The (query, key) pairs in one document."""
    ramp = min(length, window or length)
    return ramp * (ramp + 1) // 2 + (length - ramp) * ramp
