"""Scoring continuations. A context that several requests share goes through the model once.

Generating from many prompts at once.

Answering requests on all ranks: rank 0 deals batches, and collects what they give.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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
    Ids,
    LikelihoodRequest,
    PerplexityRequest,
    Request,
)

Score = tuple[float, bool]  # an ending's log-probability, and whether each of its tokens was the likeliest


@dataclass
class SharedPrefix:
    """A context, and the ways to end it that are to be scored."""

    trunk: Ids  # never empty
    endings: list[Ids] = field(default_factory=list)  # nor are these
    numbers: list[int] = field(default_factory=list)  # of each ending's request

    @property
    def branch_tokens(self) -> int:
        """An ending's last token is only ever a label."""
        return sum(len(ending) - 1 for ending in self.endings)

    def to_json(self) -> dict[str, Any]:
        return {"trunk": self.trunk.tolist(), "endings": [ending.tolist() for ending in self.endings]}


def tree_batches(
    requests: Sequence[tuple[int, LikelihoodRequest | PerplexityRequest]], seq_len: int, pass_tokens: int
) -> list[list[SharedPrefix]]:
    """The longest first. A batch fits one pass, unless it is a single tree."""
    trees: list[SharedPrefix] = []
    growing: dict[bytes, SharedPrefix] = {}
    for number, request in requests:
        for context, ending in _windows(request, seq_len):
            tree = growing.get(context.tobytes())
            if tree is None or len(context) == 1 or tree.branch_tokens + len(ending) > pass_tokens:
                trees.append(tree := SharedPrefix(context))
                growing[context.tobytes()] = tree
            tree.endings.append(ending)
            tree.numbers.append(number)
    batches: list[list[SharedPrefix]] = []
    longest = (0, 0)
    for tree in sorted(trees, key=lambda tree: -len(tree.trunk) - tree.branch_tokens):
        own = len(tree.trunk), tree.branch_tokens
        longest = max(longest[0], own[0]), max(longest[1], own[1])
        # The cache and the attention to it are as large as if every tree had the longest of both parts.
        if not batches or (len(batches[-1]) + 1) * sum(longest) > pass_tokens:
            batches.append([])
            longest = own
        batches[-1].append(tree)
    return batches


def _windows(request: LikelihoodRequest | PerplexityRequest, seq_len: int) -> Iterator[tuple[Ids, Ids]]:
    """Contexts and endings, cut as the harness cuts them: the model takes at most `seq_len` tokens of each pair."""
    if isinstance(request, LikelihoodRequest):
        yield request.context[len(request.continuation) - seq_len - 1 :], request.continuation
        return
    for start in range(1, len(request.tokens), seq_len):
        stop = min(start + seq_len, len(request.tokens))
        yield request.tokens[max(stop - seq_len - 1, 0) : start], request.tokens[start:stop]


def score_trees(decoder: Decoder, trees: list[dict[str, Any]]) -> PassGenerator[list[Score]]:
    """A score for each ending of one of `tree_batches`, given as JSON."""
    endings = [(text, ending) for text, tree in enumerate(trees) for ending in tree["endings"]]
    losses, misses = np.zeros(len(endings)), np.zeros(len(endings))
    # For each text, what is scored in it: a position, the label there, and the ending that it counts for.
    texts = [list(tree["trunk"]) for tree in trees]
    wanted: list[list[tuple[int, int, int]]] = [[] for _ in trees]
    branches: list[list[int]] = [[] for _ in trees]
    for number, (text, ending) in enumerate(endings):
        last = len(texts[text]) - 1
        if len(trees[text]["endings"]) == 1:  # nothing to share, so it may be of any length
            texts[text] += ending[:-1]
            wanted[text] += [(last + offset, label, number) for offset, label in enumerate(ending)]
        else:
            wanted[text].append((last, ending[0], number))
            branches[text] += [number] * (len(ending) > 1)

    def scored(work: CachedPass, numbers: list[int]) -> PassGenerator[None]:
        loss, hit = yield work
        np.add.at(losses, numbers, loss.cpu().double().numpy())
        np.add.at(misses, numbers, ~hit.cpu().numpy())

    cache = decoder.cache(max(map(len, texts)), len(texts))
    for work, picked in decoder.prefill(cache, texts, [[each[0] for each in own] for own in wanted]):
        chosen = [wanted[text][index] for text, index in picked]
        yield from scored(replace(work, labels=[each[1] for each in chosen]), [each[2] for each in chosen])
    if order := list(itertools.chain(*branches)):
        positions = cache.branch([[len(endings[number][1]) - 1 for number in own] for own in branches])
        tokens = [token for number in order for token in endings[number][1][:-1]]
        labels = [token for number in order for token in endings[number][1][1:]]
        numbers = [number for number in order for _ in endings[number][1][1:]]
        yield from scored(CachedPass(cache, tokens, positions, range(len(tokens)), labels), numbers)
    return list(zip((-losses).tolist(), (misses == 0).tolist(), strict=True))


MOST_PROMPTS = 256  # in a batch: each has a row of logits
CACHED_PASSES = 8  # a batch's cache holds the tokens of so many passes, or one prompt if that is more


@dataclass(frozen=True)
class Prompt:
    number: int  # of the request, which also seeds its sampling
    request: GenerationRequest

    @property
    def numbers(self) -> list[int]:
        return [self.number]

    def to_json(self) -> dict[str, Any]:
        return vars(self.request) | {"prompt": self.request.prompt.tolist(), "seed": self.number}


def prompt_batches(
    requests: Sequence[tuple[int, GenerationRequest]], seq_len: int, pass_tokens: int
) -> list[list[Prompt]]:
    """The longest first. A prompt loses its start if it leaves no room for its answer."""
    cut = [Prompt(number, replace(each, prompt=each.prompt[each.max_tokens - seq_len :])) for number, each in requests]
    batches: list[list[Prompt]] = []
    room = 0
    for prompt in sorted(cut, key=lambda prompt: -len(prompt.request.prompt) - prompt.request.max_tokens):
        if room <= 0:
            batches.append([])
            length = len(prompt.request.prompt) + prompt.request.max_tokens
            room = min(CACHED_PASSES * pass_tokens // length, MOST_PROMPTS, pass_tokens)
        batches[-1].append(prompt)
        room -= 1
    return batches


def complete(decoder: Decoder, tokenizer: Tokenizer, prompts: list[dict[str, Any]]) -> PassGenerator[list[str]]:
    """The text that follows each prompt of one of `prompt_batches`, given as JSON."""
    texts = [_Completion(tokenizer, **prompt) for prompt in prompts]
    cache = decoder.cache(max(len(text.prompt) + text.max_tokens for text in texts), len(texts))
    parts = []
    for work, _ in decoder.prefill(cache, [text.prompt for text in texts], [[len(text.prompt) - 1] for text in texts]):
        parts.append((yield work))
    logits, active = torch.cat(parts), texts
    while True:
        likeliest = logits.argmax(-1).tolist()
        going = [at for at, text in enumerate(active) if text.add(likeliest[at], logits[at])]
        if not going:
            return [text.text() for text in texts]
        if len(going) < len(active):
            cache.keep(going)
            active = [active[at] for at in going]
        tokens = [text.tokens[-1] for text in active]
        logits = yield CachedPass(cache, tokens, cache.extend([1] * len(active)), range(len(active)))


class _Completion:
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
        self.prompt, self.max_tokens = prompt, max_tokens
        self.tokens: list[int] = []
        self._tokenizer, self._until = tokenizer, [stop for stop in until if stop]
        self._temperature, self._top_p, self._top_k = temperature, top_p, top_k
        self._generator = torch.Generator().manual_seed(seed)
        self._look_back = 1 + max((len(stop.encode()) for stop in self._until), default=0)  # a token has a byte or more

    def add(self, likeliest: int, logits: Tensor) -> bool:
        """Choose the next token, and say whether the text goes on."""
        token = likeliest
        if self._temperature:
            best, tokens = logits.topk(min(self._top_k or len(logits), len(logits)))
            token = int(tokens[sample_token(best, self._temperature, self._top_p, self._generator)])
        self.tokens.append(token)
        if token in self._tokenizer.stop_ids or len(self.tokens) == self.max_tokens:
            return False
        tail = self._tokenizer.decode(self.tokens[-self._look_back :]) if self._until else ""
        return not any(stop in tail for stop in self._until)

    def text(self) -> str:
        text = self._tokenizer.backend.decode(self.tokens, skip_special_tokens=True)
        for stop in self._until:
            text = text.partition(stop)[0]
        return text


Progress = Callable[[int, int], None]  # the batches done, and all


def answer_requests(
    requests: Sequence[Request],
    decoder: Decoder,
    tokenizer: Tokenizer,
    seq_len: int,
    progress: Progress = lambda done, total: None,
) -> list[Answer]:
    """All ranks must call. Only rank 0 has requests, and only it gets answers."""
    generations = [(number, each) for number, each in enumerate(requests) if isinstance(each, GenerationRequest)]
    others = [(number, each) for number, each in enumerate(requests) if not isinstance(each, GenerationRequest)]
    found: list[Any] = [(0.0, True)] * len(requests)
    trees = tree_batches(others, seq_len, decoder.pass_tokens)
    for number, (total, greedy) in _dealt(trees, lambda batch: score_trees(decoder, batch), decoder, progress):
        found[number] = found[number][0] + total, found[number][1] and greedy
    prompts = prompt_batches(generations, seq_len, decoder.pass_tokens)
    for number, text in _dealt(prompts, lambda batch: complete(decoder, tokenizer, batch), decoder, progress):
        found[number] = text
    return [
        each[0] if isinstance(asked, PerplexityRequest) else each for asked, each in zip(requests, found, strict=True)
    ]


def _dealt(
    batches: Sequence[Sequence[Any]],
    work: Callable[[Any], PassGenerator[list[Any]]],
    decoder: Decoder,
    progress: Progress,
) -> list[tuple[int, Any]]:
    """Each result under its request's number. Neighbouring batches cost about the same, and run side by side."""
    peers = decoder.machine.mesh.peers
    results: list[tuple[int, Any]] = []
    for start in range(0, total := peers.broadcast(len(batches)), peers.size):
        turn = batches[start : start + peers.size]
        own = peers.scatter([[each.to_json() for each in batch] for batch in turn] + [[]] * (peers.size - len(turn)))
        gathered = peers.gather(decoder.run(work(own) if own else None))
        for batch, values in zip(turn, gathered, strict=False):
            results += zip((number for each in batch for number in each.numbers), values, strict=True)
        progress(min(start + peers.size, total), total)
    return results
