"""Answering the tokenized requests of lm-evaluation-harness on all ranks, through the engine's key-value cache.

Rank 0 sorts the requests by length, forms batches, and sends one batch to each rank at a time. A rank works through its
batch with a *pass generator*, which yields each forward pass that it needs and is sent the pass's output. The engine's
`Decoder` drives those generators, so that ranks with different work still run the same collectives.

A context that several likelihood requests share, such as the question of a multiple-choice task, goes through the
model once. Its continuations are then scored as *branches*: they are packed into one pass, in which each attends only
to the cached context and to itself.

A *pass* is one forward pass, of at most `decoder.pass_tokens` tokens. Its *picks* are the positions whose outputs are
wanted.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.engine.forward import CachedPass
from gptoss_train.engine.inference import Decoder, PassGenerator
from gptoss_train.evaluation.generation import sample_token
from gptoss_train.evaluation.tasks.requests import (
    Answer,
    GenerationRequest,
    LikelihoodRequest,
    PerplexityRequest,
    Request,
    TokenIds,
)
from gptoss_train.model.kv_cache import KvCache

_MAX_PROMPTS_PER_BATCH = 256  # This bounds the logits, which are [prompts, vocab_size].
_CACHE_SIZE_IN_PASSES = 8  # A batch's cache holds the tokens of so many passes, or one prompt if that is more.

BatchProgressFn = Callable[[int, int], None]  # It is given the number of finished batches, and the total.
JsonBatch = list[dict[str, Any]]  # a batch in the form in which it is sent to a rank


@dataclass
class SharedPrefix:
    """A context, and the continuations of it that are to be scored.

    Attributes:
        context: At least one token.
        continuations: Each has at least one token.
        request_indices: The request that each continuation belongs to.
    """

    context: TokenIds
    continuations: list[TokenIds] = field(default_factory=list)
    request_indices: list[int] = field(default_factory=list)

    @property
    def continuation_tokens(self) -> int:
        """The number of input tokens of all continuations. The last token of each is only a label."""
        return sum(len(continuation) - 1 for continuation in self.continuations)

    @property
    def input_tokens(self) -> int:
        """The number of tokens that go through the model."""
        return len(self.context) + self.continuation_tokens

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
        """The one request's index, in a list, so that `_run_batches` can treat a prompt like a `SharedPrefix`."""
        return [self.request_index]

    def to_json(self) -> dict[str, Any]:
        """Return the arguments of a `_Completion`. The request's index seeds it, so batching changes no sample."""
        return {
            **vars(self.request),
            "prompt": self.request.prompt.tolist(),
            "seed": self.request_index,
        }


def answer_requests(
    requests: Sequence[Request],
    decoder: Decoder,
    tokenizer: Tokenizer,
    seq_len: int,
    progress: BatchProgressFn = lambda done, total: None,
) -> list[Answer]:
    """Answer each request with at most `seq_len` tokens of context. Collective.

    Args:
        requests: The requests on rank 0. The other ranks pass an empty list.
        decoder: Runs the model's forward passes on all ranks.
        tokenizer: Decodes generated text, and knows the stop tokens.
        seq_len: The most tokens that the model sees at once.
        progress: It is called after each round of batches.

    Returns:
        On rank 0, the answer to each request. The other ranks get an empty list.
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
    completions = _run_batches(prompt_batches, partial(_complete_prompts, decoder, tokenizer), decoder, progress)
    texts = dict(completions)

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
    """Run rank 0's batches, one on each rank at a time. Collective.

    The batches are sorted by length, so those of one round cost about the same, and no rank waits long.

    Args:
        batches: The batches on rank 0. The other ranks pass an empty list.
        make_passes: Makes the pass generator for one batch. The generator returns a result for each of the batch's
            `request_indices`.
        decoder: Runs the model's forward passes on all ranks.
        progress: It is called after each round of batches.

    Returns:
        On rank 0, pairs of a request's index and a result. A request that has several windows has several pairs.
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
    """Batch the scoring requests, the longest first.

    A batch fits in one pass of `pass_tokens`, except that a longer prefix is a batch by itself.
    """
    prefixes = _group_by_context(requests, seq_len, pass_tokens)
    prefixes.sort(key=lambda prefix: prefix.input_tokens, reverse=True)

    batches: list[list[SharedPrefix]] = []
    longest_context = 0
    longest_continuations = 0
    for prefix in prefixes:
        # The cache and attention are padded, so each prefix costs the batch's longest context and continuations.
        longest_context = max(longest_context, len(prefix.context))
        longest_continuations = max(longest_continuations, prefix.continuation_tokens)
        tokens_per_prefix = longest_context + longest_continuations
        if batches and (len(batches[-1]) + 1) * tokens_per_prefix <= pass_tokens:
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
            key = context.tobytes()
            # A context of one token is not worth sharing.
            prefix = latest_by_context.get(key) if len(context) > 1 else None
            if prefix is None or prefix.continuation_tokens + len(continuation) > pass_tokens:
                prefix = SharedPrefix(context)
                prefixes.append(prefix)
                latest_by_context[key] = prefix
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

    # Each token is predicted once. A full window has one token of context. The last window may be shorter, and then
    # its context is extended backwards to fill `seq_len`.
    tokens = request.tokens
    for start in range(1, len(tokens), seq_len):
        stop = min(start + seq_len, len(tokens))
        context_start = max(stop - seq_len - 1, 0)
        context = tokens[context_start:start]
        yield context, tokens[start:stop]


class _Target(NamedTuple):
    """One prediction to score in a prefilled text."""

    position: int
    label: int
    continuation_index: int  # among all continuations of the batch


@dataclass
class _PrefixPlan:
    """How one `SharedPrefix` goes through the model.

    Attributes:
        text: The tokens to prefill.
        targets: The predictions that the prefill scores.
        branches: The continuations that have more tokens to score after the prefill, by their index in the batch.
    """

    text: list[int]
    targets: list[_Target] = field(default_factory=list)
    branches: dict[int, list[int]] = field(default_factory=dict)


def _plan_prefix(
    context: list[int],
    continuations: list[list[int]],
    first_index: int,
) -> _PrefixPlan:
    """Divide a prefix between the prefill and the branches. Its continuations are numbered from `first_index`."""
    last_position = len(context) - 1
    if len(continuations) == 1:
        # With nothing to share, the continuation is prefilled with its context, and so may be of any length.
        (continuation,) = continuations
        plan = _PrefixPlan(text=context + continuation[:-1])
        for position, label in enumerate(continuation, start=last_position):
            plan.targets.append(_Target(position, label, first_index))
        return plan

    plan = _PrefixPlan(text=context)
    for index, continuation in enumerate(continuations, start=first_index):
        plan.targets.append(_Target(last_position, continuation[0], index))
        if len(continuation) > 1:
            plan.branches[index] = continuation
    return plan


def _score_continuations(decoder: Decoder, prefixes: JsonBatch) -> PassGenerator[list[tuple[float, bool]]]:
    """Score a batch of `SharedPrefix`es: for each continuation, its log-probability and whether it is the greedy one.

    The contexts are prefilled first, which scores each continuation's first token. One more pass then takes the rest
    of all continuations, each as a branch that sees only itself and its context.
    """
    plans = []
    num_continuations = 0
    for prefix in prefixes:
        plans.append(_plan_prefix(prefix["context"], prefix["continuations"], num_continuations))
        num_continuations += len(prefix["continuations"])

    loss_sums = np.zeros(num_continuations)
    miss_counts = np.zeros(num_continuations)

    def accumulate(output: tuple[Tensor, Tensor], continuation_indices: list[int]) -> None:
        """Add a pass's losses and hits, both [scored tokens], to the continuations that they belong to."""
        losses, hits = output
        token_losses = losses.cpu().double().numpy()
        token_misses = ~hits.cpu().numpy()
        np.add.at(loss_sums, continuation_indices, token_losses)
        np.add.at(miss_counts, continuation_indices, token_misses)

    texts = [plan.text for plan in plans]
    capacity = max(len(text) for text in texts)
    cache = decoder.cache(capacity, len(texts))
    positions_to_score = []
    for plan in plans:
        positions_to_score.append([target.position for target in plan.targets])

    for prefill_pass, picks in decoder.prefill(cache, texts, positions_to_score):
        labels = []
        continuation_indices = []
        for text_index, target_index in picks:
            target = plans[text_index].targets[target_index]
            labels.append(target.label)
            continuation_indices.append(target.continuation_index)
        output = yield replace(prefill_pass, labels=labels)
        accumulate(output, continuation_indices)

    if any(plan.branches for plan in plans):
        branch_pass, continuation_indices = _make_branch_pass(cache, plans)
        output = yield branch_pass
        accumulate(output, continuation_indices)

    log_probabilities = (-loss_sums).tolist()
    is_greedy = (miss_counts == 0).tolist()
    return list(zip(log_probabilities, is_greedy, strict=True))


def _make_branch_pass(cache: KvCache, plans: list[_PrefixPlan]) -> tuple[CachedPass, list[int]]:
    """Return the pass over the branches of all prefilled contexts, and the continuation of each of its tokens."""
    inputs = []
    labels = []
    continuation_indices = []
    lengths_by_text = []
    for plan in plans:
        lengths = []
        for index, continuation in plan.branches.items():
            length = len(continuation) - 1
            inputs += continuation[:-1]
            labels += continuation[1:]
            continuation_indices += [index] * length
            lengths.append(length)
        lengths_by_text.append(lengths)

    branch_pass = CachedPass(
        cache=cache,
        tokens=inputs,
        positions=cache.branch(lengths_by_text),
        picks=range(len(inputs)),
        labels=labels,
    )
    return branch_pass, continuation_indices


def _batch_prompts(
    requests: dict[int, GenerationRequest],
    seq_len: int,
    pass_tokens: int,
) -> list[list[_Prompt]]:
    """Batch the generation requests, the longest first. A prompt is truncated from the left to fit its answer."""
    prompts = []
    for index, request in requests.items():
        max_prompt_tokens = seq_len - request.max_tokens
        cut_request = replace(request, prompt=request.prompt[-max_prompt_tokens:])
        prompts.append(_Prompt(index, cut_request))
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


def _complete_prompts(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: JsonBatch,
) -> PassGenerator[list[str]]:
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
        unfinished = []
        for index, completion in enumerate(active):
            completion.append_token(greedy_tokens[index], logits[index])
            if not completion.is_finished():
                unfinished.append(index)
        if not unfinished:
            return [completion.decode() for completion in completions]
        if len(unfinished) < len(active):
            cache.keep(unfinished)
            active = [active[index] for index in unfinished]

        newest_tokens = [completion.tokens[-1] for completion in active]
        logits = yield CachedPass(
            cache=cache,
            tokens=newest_tokens,
            positions=cache.extend([1] * len(active)),
            picks=range(len(active)),
        )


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
        # A token has at least one byte, so the last `_tail_tokens` tokens hold any stop string that has just ended.
        stop_bytes = [len(stop.encode()) for stop in self._stop_strings]
        self._tail_tokens = 1 + max(stop_bytes, default=0)

    def append_token(self, greedy_token: int, logits: Tensor) -> None:
        """Append the greedy token, or at a temperature above 0 one that is sampled from `logits`: [vocab_size]."""
        if not self._temperature:
            self.tokens.append(greedy_token)
            return
        num_candidates = len(logits)
        if self._top_k:
            num_candidates = min(self._top_k, num_candidates)
        top_logits, top_tokens = logits.topk(num_candidates)
        choice = sample_token(top_logits, self._temperature, self._top_p, self._generator)
        self.tokens.append(int(top_tokens[choice]))

    def is_finished(self) -> bool:
        """Return whether the newest token is a stop token, reaches the limit, or completes a stop string."""
        if self.tokens[-1] in self._tokenizer.stop_ids:
            return True
        if len(self.tokens) == self.max_tokens:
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
