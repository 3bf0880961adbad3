"""Answering requests on all ranks, through the engine's key-value cache.

Rank 0 sorts the requests by length, forms batches, and sends one batch to each rank at a time. A rank works through its
batch with a *pass generator*, which yields each forward pass that it needs and is sent the pass's output. The engine's
`Decoder` drives those generators, so that ranks with different work still run the same collectives.

A context that several likelihood requests share, such as the question of a multiple-choice task, goes through the
model once.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.engine.decoding import Decoder, PassGenerator
from gptoss_train.engine.forward import CachedPass
from gptoss_train.evaluation.generation import sample_token
from gptoss_train.evaluation.tasks.requests import (
    Answer,
    GenerationRequest,
    LikelihoodRequest,
    PerplexityRequest,
    Request,
    TokenIds,
)

_MAX_PROMPTS_PER_BATCH = 256  # Each prompt has a vector of logits.
_CACHE_SIZE_IN_PASSES = 8  # A batch's cache holds the tokens of so many passes, or one prompt if that is more.

BatchProgressFn = Callable[[int, int], None]  # It is given the number of batches done, and the number of all.
JsonBatch = list[dict[str, Any]]  # a batch on its way to a rank


@dataclass
class SharedPrefix:
    """A context, and the continuations of it that are to be scored."""

    context: TokenIds  # never empty
    continuations: list[TokenIds] = field(default_factory=list)  # nor is any of these
    request_indices: list[int] = field(default_factory=list)  # for each continuation

    @property
    def continuation_tokens(self) -> int:
        """The number of input tokens of all continuations. The last token of each is only a label."""
        return sum(len(continuation) - 1 for continuation in self.continuations)

    def to_json(self) -> dict[str, Any]:
        """Return what another rank needs in order to score the continuations."""
        return {
            "context": self.context.tolist(),
            "continuations": [continuation.tolist() for continuation in self.continuations],
        }


@dataclass(frozen=True)
class _Prompt:
    """A generation request, with its place among all requests."""

    request_index: int
    request: GenerationRequest

    @property
    def request_indices(self) -> list[int]:
        return [self.request_index]

    def to_json(self) -> dict[str, Any]:
        """Return the arguments of a `_Completion`. The index is the seed, so the batching changes no sample."""
        return vars(self.request) | {"prompt": self.request.prompt.tolist(), "seed": self.request_index}


def answer_requests(
    requests: Sequence[Request],
    decoder: Decoder,
    tokenizer: Tokenizer,
    seq_len: int,
    progress: BatchProgressFn = lambda done, total: None,
) -> list[Answer]:
    """Answer each request with at most `seq_len` tokens of context. Collective.

    Only rank 0 has requests, and only it gets answers.
    """
    scoring_requests = {}
    generation_requests = {}
    for index, request in enumerate(requests):
        if isinstance(request, GenerationRequest):
            generation_requests[index] = request
        else:
            scoring_requests[index] = request

    # A long text is scored in several windows, whose results are combined.
    log_probabilities = [0.0] * len(requests)
    all_greedy = [True] * len(requests)
    prefix_batches = _batch_shared_prefixes(scoring_requests, seq_len, decoder.pass_tokens)
    scores = _run_batches(prefix_batches, partial(_score_continuations, decoder), decoder, progress)
    for index, (log_probability, is_greedy) in scores:
        log_probabilities[index] += log_probability
        all_greedy[index] = all_greedy[index] and is_greedy

    prompt_batches = _batch_prompts(generation_requests, seq_len, decoder.pass_tokens)
    texts = dict(_run_batches(prompt_batches, partial(_complete_prompts, decoder, tokenizer), decoder, progress))

    answers: list[Answer] = []
    for index, request in enumerate(requests):
        if isinstance(request, GenerationRequest):
            answers.append(texts[index])
        elif isinstance(request, PerplexityRequest):
            answers.append(log_probabilities[index])
        else:
            answers.append((log_probabilities[index], all_greedy[index]))
    return answers


def _run_batches(
    batches: Sequence[Sequence[SharedPrefix | _Prompt]],
    make_passes: Callable[[JsonBatch], PassGenerator[list[Any]]],
    decoder: Decoder,
    progress: BatchProgressFn,
) -> list[tuple[int, Any]]:
    """Run rank 0's batches, one on each rank at a time. Collective. Rank 0 gets each result with its request's index.

    Neighbouring batches cost about the same, so the ranks wait little for each other.
    """
    peers = decoder.machine.mesh.peers
    num_batches = peers.broadcast(len(batches))
    results: list[tuple[int, Any]] = []
    for start in range(0, num_batches, peers.size):
        current_batches = batches[start : start + peers.size]
        batch_by_rank: list[JsonBatch] = [[] for _ in range(peers.size)]
        for rank, batch in enumerate(current_batches):
            batch_by_rank[rank] = [item.to_json() for item in batch]

        local_batch = peers.scatter(batch_by_rank)
        local_results = decoder.run(make_passes(local_batch) if local_batch else None)
        results_by_rank = peers.gather(local_results)

        for batch, batch_results in zip(current_batches, results_by_rank, strict=False):
            request_indices = [index for item in batch for index in item.request_indices]
            results += zip(request_indices, batch_results, strict=True)
        progress(min(start + peers.size, num_batches), num_batches)
    return results


def _batch_shared_prefixes(
    requests: dict[int, LikelihoodRequest | PerplexityRequest],
    seq_len: int,
    pass_tokens: int,
) -> list[list[SharedPrefix]]:
    """Form batches, the longest first. A batch fits in one pass of `pass_tokens`, unless it is a single prefix."""
    prefixes = _group_by_context(requests, seq_len, pass_tokens)
    prefixes.sort(key=lambda prefix: len(prefix.context) + prefix.continuation_tokens, reverse=True)

    batches: list[list[SharedPrefix]] = []
    longest_context = 0
    longest_continuations = 0
    for prefix in prefixes:
        # The cache and the attention to it are as large as if every prefix of a batch had the longest of both parts.
        longest_context = max(longest_context, len(prefix.context))
        longest_continuations = max(longest_continuations, prefix.continuation_tokens)
        if batches and (len(batches[-1]) + 1) * (longest_context + longest_continuations) <= pass_tokens:
            batches[-1].append(prefix)
        else:
            batches.append([prefix])
            longest_context = len(prefix.context)
            longest_continuations = prefix.continuation_tokens
    return batches


def _group_by_context(
    requests: dict[int, LikelihoodRequest | PerplexityRequest],
    seq_len: int,
    pass_tokens: int,
) -> list[SharedPrefix]:
    """Gather the continuations of equal contexts, as many together as fit in one pass."""
    prefixes: list[SharedPrefix] = []
    latest_by_context: dict[bytes, SharedPrefix] = {}
    for index, request in requests.items():
        for context, continuation in _split_into_windows(request, seq_len):
            prefix = latest_by_context.get(context.tobytes())
            # A context of one token is not worth sharing.
            if prefix is None or len(context) == 1 or prefix.continuation_tokens + len(continuation) > pass_tokens:
                prefix = SharedPrefix(context)
                prefixes.append(prefix)
                latest_by_context[context.tobytes()] = prefix
            prefix.continuations.append(continuation)
            prefix.request_indices.append(index)
    return prefixes


def _split_into_windows(
    request: LikelihoodRequest | PerplexityRequest,
    seq_len: int,
) -> Iterator[tuple[TokenIds, TokenIds]]:
    """Yield pairs of a context and a continuation with at most `seq_len` input tokens, cut as the harness cuts them."""
    if isinstance(request, LikelihoodRequest):
        max_context = seq_len + 1 - len(request.continuation)
        yield request.context[-max_context:], request.continuation
        return

    tokens = request.tokens
    for start in range(1, len(tokens), seq_len):
        stop = min(start + seq_len, len(tokens))
        context_start = max(stop - seq_len - 1, 0)
        yield tokens[context_start:start], tokens[start:stop]


class _Target(NamedTuple):
    """One prediction to score in a text."""

    position: int
    label: int
    continuation_index: int  # among all continuations of the batch


def _score_continuations(decoder: Decoder, prefixes: JsonBatch) -> PassGenerator[list[tuple[float, bool]]]:
    """Score a batch of `SharedPrefix`es: for each continuation, its log-probability and whether it is the greedy one.

    The contexts are prefilled first, which scores each continuation's first token. One more pass then takes the rest
    of all continuations, each as a branch that sees only itself and its context.
    """
    continuations: list[list[int]] = []
    # These three have an entry for each prefix.
    texts: list[list[int]] = []
    targets: list[list[_Target]] = []
    branches: list[list[int]] = []  # the indices of the continuations that need the second pass
    for prefix in prefixes:
        first_index = len(continuations)
        continuations += prefix["continuations"]
        indices = range(first_index, len(continuations))
        last_position = len(prefix["context"]) - 1
        if len(indices) == 1:
            # With nothing to share, the continuation is prefilled with its context, and so may be of any length.
            tokens = continuations[first_index]
            texts.append(prefix["context"] + tokens[:-1])
            targets.append([_Target(last_position + offset, label, first_index) for offset, label in enumerate(tokens)])
            branches.append([])
        else:
            texts.append(prefix["context"])
            targets.append([_Target(last_position, continuations[index][0], index) for index in indices])
            branches.append([index for index in indices if len(continuations[index]) > 1])

    loss_sums = np.zeros(len(continuations))
    miss_counts = np.zeros(len(continuations))

    def accumulate(output: tuple[Tensor, Tensor], continuation_indices: list[int]) -> None:
        losses, hits = output
        np.add.at(loss_sums, continuation_indices, losses.cpu().double().numpy())
        np.add.at(miss_counts, continuation_indices, ~hits.cpu().numpy())

    cache = decoder.cache(max(len(text) for text in texts), len(texts))
    positions_to_score = [[target.position for target in text_targets] for text_targets in targets]
    for prefill_pass, picks in decoder.prefill(cache, texts, positions_to_score):
        pass_targets = [targets[text_index][target_index] for text_index, target_index in picks]
        output = yield replace(prefill_pass, labels=[target.label for target in pass_targets])
        accumulate(output, [target.continuation_index for target in pass_targets])

    if any(branches):
        branch_lengths = [[len(continuations[index]) - 1 for index in text_branches] for text_branches in branches]
        positions = cache.branch(branch_lengths)
        inputs = []
        labels = []
        index_by_token = []
        for index in itertools.chain.from_iterable(branches):
            tokens = continuations[index]
            inputs += tokens[:-1]
            labels += tokens[1:]
            index_by_token += [index] * (len(tokens) - 1)
        output = yield CachedPass(cache, inputs, positions, range(len(inputs)), labels)
        accumulate(output, index_by_token)

    return list(zip((-loss_sums).tolist(), (miss_counts == 0).tolist(), strict=True))


def _batch_prompts(requests: dict[int, GenerationRequest], seq_len: int, pass_tokens: int) -> list[list[_Prompt]]:
    """Form batches, the longest first. A prompt loses its start if it leaves no room for its answer."""
    prompts = []
    for index, request in requests.items():
        max_prompt_tokens = seq_len - request.max_tokens
        prompts.append(_Prompt(index, replace(request, prompt=request.prompt[-max_prompt_tokens:])))
    prompts.sort(key=lambda prompt: prompt.request.uncut_seq_len, reverse=True)

    batches = []
    start = 0
    while start < len(prompts):
        # The cache has room for the batch's longest text, which is its first, once for each prompt.
        fitting_in_cache = _CACHE_SIZE_IN_PASSES * pass_tokens // prompts[start].request.uncut_seq_len
        batch_size = max(1, min(fitting_in_cache, _MAX_PROMPTS_PER_BATCH, pass_tokens))
        batches.append(prompts[start : start + batch_size])
        start += batch_size
    return batches


def _complete_prompts(decoder: Decoder, tokenizer: Tokenizer, prompts: JsonBatch) -> PassGenerator[list[str]]:
    """Generate the text that follows each prompt of a batch. A text leaves the cache as soon as it is finished."""
    completions = [_Completion(tokenizer, **prompt) for prompt in prompts]
    capacity = max(len(completion.prompt) + completion.max_tokens for completion in completions)
    cache = decoder.cache(capacity, len(completions))

    texts = [completion.prompt for completion in completions]
    last_positions = [[len(text) - 1] for text in texts]
    logits_by_pass = []
    for prefill_pass, _ in decoder.prefill(cache, texts, last_positions):
        pass_logits = yield prefill_pass
        logits_by_pass.append(pass_logits)
    logits = torch.cat(logits_by_pass)  # [active completions, vocab_size]

    active = completions
    while True:
        # One transfer from the device serves all greedy completions.
        greedy_tokens = logits.argmax(-1).tolist()
        for index, completion in enumerate(active):
            completion.append_token(greedy_tokens[index], logits[index])

        unfinished = [index for index, completion in enumerate(active) if not completion.is_finished()]
        if not unfinished:
            return [completion.decode() for completion in completions]
        if len(unfinished) < len(active):
            cache.keep(unfinished)
            active = [active[index] for index in unfinished]

        newest_tokens = [completion.tokens[-1] for completion in active]
        positions = cache.extend([1] * len(active))
        logits = yield CachedPass(cache, newest_tokens, positions, range(len(active)))


class _Completion:
    """The tokens that have been generated for one prompt, with the rules for sampling and for stopping."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        until: list[str],
        max_tokens: int,
        temperature: float,
        top_p: float,
        top_k: int,
        seed: int,
    ) -> None:
        self.prompt = prompt
        self.max_tokens = max_tokens
        self.tokens: list[int] = []
        self._tokenizer = tokenizer
        self._temperature = temperature
        self._top_p = top_p
        self._top_k = top_k
        self._generator = torch.Generator().manual_seed(seed)
        self._stop_strings = [stop for stop in until if stop]
        # A token has at least one byte, so this many tokens cover any stop string that ends in the newest.
        self._tail_tokens = 1 + max((len(stop.encode()) for stop in self._stop_strings), default=0)

    def append_token(self, greedy_token: int, logits: Tensor) -> None:
        """Append the greedy token, or at a temperature above 0 one that is sampled from `logits`: [vocab_size]."""
        if not self._temperature:
            self.tokens.append(greedy_token)
            return
        num_candidates = min(self._top_k, len(logits)) if self._top_k else len(logits)
        top_logits, top_tokens = logits.topk(num_candidates)
        choice = sample_token(top_logits, self._temperature, self._top_p, self._generator)
        self.tokens.append(int(top_tokens[choice]))

    def is_finished(self) -> bool:
        """Return whether the newest token is a stop token, reaches the limit, or completes a stop string."""
        if self.tokens[-1] in self._tokenizer.stop_ids or len(self.tokens) == self.max_tokens:
            return True
        if not self._stop_strings:
            return False
        tail = self._tokenizer.decode(self.tokens[-self._tail_tokens :])
        return any(stop in tail for stop in self._stop_strings)

    def decode(self) -> str:
        """Return the generated text up to the first stop string, without special tokens."""
        text = self._tokenizer.backend.decode(self.tokens, skip_special_tokens=True)
        for stop in self._stop_strings:
            text = text.partition(stop)[0]
        return text
