"""The three kinds of request that a task of lm-evaluation-harness makes of a model, after tokenization.

The harness calls them `loglikelihood`, `loglikelihood_rolling` and `generate_until`. Each request knows the sequence
length below which it cannot be answered at all, and the length below which it is truncated (*cut*).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]


@dataclass(frozen=True)
class LikelihoodRequest:
    """Asks for the log-probability of a continuation, and whether greedy decoding would give it."""

    context: TokenIds  # never empty
    continuation: TokenIds  # never empty

    @property
    def min_seq_len(self) -> int:
        """The shortest sequence length at which it can be answered. The context is cut from the left to fit."""
        return len(self.continuation)

    @property
    def uncut_seq_len(self) -> int:
        """The shortest sequence length at which nothing is cut. The last token is only a label."""
        return len(self.context) + len(self.continuation) - 1


@dataclass(frozen=True)
class PerplexityRequest:
    """Asks for the log-probability of all tokens of a text but the first."""

    tokens: TokenIds

    @property
    def min_seq_len(self) -> int:
        """The shortest sequence length at which it can be answered. A longer text is scored in windows."""
        return 1

    @property
    def uncut_seq_len(self) -> int:
        """The shortest sequence length at which the text is one window."""
        return len(self.tokens) - 1


@dataclass(frozen=True)
class GenerationRequest:
    """Asks for the text that follows a prompt, up to the first of the stop strings in `until`."""

    prompt: TokenIds
    until: tuple[str, ...]
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit.

    @property
    def min_seq_len(self) -> int:
        """The shortest sequence length at which it can be answered, with only the prompt's last token."""
        return self.max_tokens + 1

    @property
    def uncut_seq_len(self) -> int:
        """The shortest sequence length at which the whole prompt fits beside the longest answer."""
        return len(self.prompt) + self.max_tokens


Request = LikelihoodRequest | PerplexityRequest | GenerationRequest

# The answer to a `LikelihoodRequest` is its log-probability and whether it is the greedy continuation. The answer to a
# `PerplexityRequest` is its log-probability, and the answer to a `GenerationRequest` is the text.
Answer = tuple[float, bool] | float | str
