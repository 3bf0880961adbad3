"""Sampling from a model, a token at a time.

A model's answer to a message, with its reasoning told apart.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gptoss_train.config.model import RopeScaling
from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.kv_cache import KvCache

PREFILL_TOKENS = 512  # of the prompt in one forward pass, which bounds the memory beside the cache


def generate(
    model: GptOss,
    prompt: list[int],
    max_tokens: int,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    vocab_limit: int | None = None,
    stops: Container[int] = (),
    rope: RopeScaling | None = None,
    backend: str | None = None,
) -> Iterator[int]:
    """Yield the tokens that follow the prompt, all below `vocab_limit`. It ends before any of `stops`."""
    if not prompt:
        raise UserError("The prompt has no tokens. Give at least one, such as the tokenizer's separator.")
    weight = model.norm.weight
    cache = KvCache(model.config, len(prompt) + max_tokens, weight.device, weight.dtype, backend=backend)
    generator, new = torch.Generator().manual_seed(seed), prompt
    for _ in range(max_tokens):
        token = sample_token(
            next_token_logits(model, cache, new, rope=rope)[:vocab_limit], temperature, top_p, generator
        )
        if token in stops:
            return
        yield token
        new = [token]


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text of the tokens, as soon as it is known. A character may span several of them."""
    # A token's text can depend on the one before it, as some tokenizers drop the space that opens a text.
    lead, waiting, text = prompt[-4:], [], ""
    for token in tokens:
        waiting.append(token)
        text = tokenizer.decode(lead + waiting)[len(tokenizer.decode(lead)) :]
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            lead, waiting = waiting, []
    if waiting:
        yield text


@torch.no_grad()
def next_token_logits(
    model: GptOss,
    cache: KvCache,
    tokens: Sequence[int],
    chunk_tokens: int = PREFILL_TOKENS,
    rope: RopeScaling | None = None,
) -> Tensor:
    """Add the tokens to the cache, and give the logits of the one that follows: [vocabulary]."""
    for chunk in torch.tensor(tokens, device=model.norm.weight.device).split(chunk_tokens):
        hidden, _ = model.hidden(chunk, cache.extend([len(chunk)]), ExecutionContext(cache, rope))
    return model.head(hidden[-1])


def sample_token(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> int:
    """Temperature 0 is greedy. Top-p keeps the fewest likeliest tokens that together reach that probability."""
    if temperature == 0:
        return int(logits.argmax())
    logits = logits.double()
    probabilities, order = ((logits - logits.max()) / temperature).softmax(-1).sort(descending=True, stable=True)
    totals = probabilities.cumsum(0)
    kept = totals[: int((totals < top_p).sum()) + 1]
    # One draw on the CPU, so that a seed means the same on every device.
    draw = float(torch.rand((), dtype=torch.float64, generator=generator))
    return int(order[(kept < draw * kept[-1]).sum()])


def encode_chat_prompt(tokenizer: Tokenizer, message: str, system: str) -> list[int]:
    if not tokenizer.metadata.templates:
        raise UserError(
            "message needs a chat template, and these weights have none. Use prompt= for a text that they go on from, "
            "or train a stage on data of kind chat."
        )
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": message}]
    return ChatEncoder(tokenizer).encode_prompt({"messages": messages})


def stream_chat_answer(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[tuple[bool, str]]:
    """Pieces of text, each with whether it belongs to the answer. Only harmony has other pieces."""
    if not tokenizer.decode(prompt[-len(harmony.OPENING) :]).endswith(harmony.OPENING):
        yield from ((True, piece) for piece in stream_text(tokenizer, prompt, tokens))
        return
    begin, end = map(tokenizer.backend.token_to_id, (harmony.MESSAGE, harmony.END))
    tokens, header = iter(tokens), list[int]()
    for token in tokens:
        if token != begin:
            header.append(token)
            continue
        is_final = f"{harmony.CHANNEL}final" in (text := tokenizer.decode(header)) or harmony.CHANNEL not in text
        body = itertools.takewhile(lambda each: each != end, tokens)
        yield from ((is_final, piece) for piece in stream_text(tokenizer, [token], body))
        if is_final:
            return
        yield False, "\n"
        header = []
    yield True, tokenizer.decode(header)  # a model that has not learned the format still shows what it wrote
