"""What a task asks of a model, in tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True)
class LikelihoodRequest:
    """Its answer is the continuation's log-probability, and whether greedy decoding would give it."""

    context: Ids  # never empty
    continuation: Ids  # never empty


@dataclass(frozen=True)
class PerplexityRequest:
    """Its answer is the log-probability of all tokens but the first."""

    tokens: Ids


@dataclass(frozen=True)
class GenerationRequest:
    """Its answer is text, which ends before the first of `until`."""

    prompt: Ids
    until: tuple[str, ...]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit


Request = LikelihoodRequest | PerplexityRequest | GenerationRequest
Answer = tuple[float, bool] | float | str


def least_length(request: Request) -> int:
    """The shortest context in which it can be answered. Whatever else does not fit is cut from the left."""
    if isinstance(request, GenerationRequest):
        return request.max_tokens + 1
    return len(request.continuation) if isinstance(request, LikelihoodRequest) else 1


def whole_length(request: Request) -> int:
    """Return the shortest context in which nothing of a request is cut."""
    if isinstance(request, GenerationRequest):
        return len(request.prompt) + request.max_tokens
    if isinstance(request, LikelihoodRequest):
        return len(request.context) + len(request.continuation) - 1
    return len(request.tokens) - 1
