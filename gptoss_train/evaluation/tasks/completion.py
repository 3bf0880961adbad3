"""Generating from many prompts at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.evaluation.generation import sample
from gptoss_train.evaluation.tasks.requests import Generation
from gptoss_train.runtime.decoding import Decoder, Work
from gptoss_train.runtime.forward import CachedPass

MOST_PROMPTS = 256  # in a batch: each has a row of logits
CACHED_PASSES = 8  # a batch's cache holds the tokens of so many passes, or one prompt if that is more


@dataclass(frozen=True)
class Prompt:
    number: int  # of the request, which also seeds its sampling
    request: Generation

    @property
    def numbers(self) -> list[int]:
        return [self.number]

    def to_json(self) -> dict[str, Any]:
        return vars(self.request) | {"prompt": self.request.prompt.tolist(), "seed": self.number}


def prompt_batches(requests: Sequence[tuple[int, Generation]], seq_len: int, pass_tokens: int) -> list[list[Prompt]]:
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


def complete(decoder: Decoder, tokenizer: Tokenizer, prompts: list[dict[str, Any]]) -> Work[list[str]]:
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
            token = int(tokens[sample(best, self._temperature, self._top_p, self._generator)])
        self.tokens.append(token)
        if token in self._tokenizer.stops or len(self.tokens) == self.max_tokens:
            return False
        tail = self._tokenizer.decode(self.tokens[-self._look_back :]) if self._until else ""
        return not any(stop in tail for stop in self._until)

    def text(self) -> str:
        text = self._tokenizer.backend.decode(self.tokens, skip_special_tokens=True)
        for stop in self._until:
            text = text.partition(stop)[0]
        return text
