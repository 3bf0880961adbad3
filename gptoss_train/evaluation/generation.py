"""Generating from one prompt with an unsharded model on one device, and streaming the text as it comes.

This serves `gptoss generate` and the sample at the end of a run, which want each token as soon as it exists and have no
process group. Batches of prompts on a sharded model go through `tasks.request_runner`, which samples in the same way.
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

PREFILL_TOKENS = 512  # the most prompt tokens in one forward pass, which bounds the activation memory

# So many of the prompt's last tokens are decoded with the first new one. A character is at most four tokens.
_DECODE_CONTEXT_TOKENS = 4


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
    """Yield up to `max_tokens` tokens that follow the prompt, each before the next is computed.

    Args:
        model: The unsharded model, on one device.
        prompt: The token ids to continue.
        max_tokens: The most tokens to generate.
        temperature: 0 is greedy.
        top_p: The probability mass of the likeliest tokens that are sampled from.
        seed: Seeds the sampling. torch's global generator is not used.
        vocab_limit: Only ids below this are sampled, since a model's vocabulary may be padded beyond its tokenizer's.
        stops: Generation ends at any of these ids, which is not yielded.
        rope: The RoPE scaling to use in place of the model's own.
        backend: The attention back end for the prompt.
    """
    if not prompt:
        raise UserError("The prompt has no tokens. Give at least one, such as the tokenizer's separator.")
    weight = model.norm.weight
    capacity = len(prompt) + max_tokens
    cache = KvCache(model.config, capacity, weight.device, weight.dtype, backend=backend)
    generator = torch.Generator().manual_seed(seed)

    uncached_tokens = prompt
    for _ in range(max_tokens):
        logits = next_token_logits(model, cache, uncached_tokens, rope=rope)
        token = sample_token(logits[:vocab_limit], temperature, top_p, generator)
        if token in stops:
            return
        yield token
        uncached_tokens = [token]


@torch.no_grad()
def next_token_logits(
    model: GptOss,
    cache: KvCache,
    tokens: Sequence[int],
    chunk_tokens: int = PREFILL_TOKENS,
    rope: RopeScaling | None = None,
) -> Tensor:
    """Add the tokens to the cache, and return the logits of the token that follows them: [vocab_size].

    The tokens go through the model `chunk_tokens` at a time, and only the last one goes through the head.
    """
    token_ids = torch.tensor(tokens, device=model.norm.weight.device)
    for chunk in token_ids.split(chunk_tokens):
        positions = cache.extend([len(chunk)])
        hidden, _ = model.hidden(chunk, positions, ExecutionContext(cache, rope))
    return model.head(hidden[-1])


def sample_token(
    logits: Tensor,
    temperature: float,
    top_p: float,
    generator: torch.Generator,
) -> int:
    """Sample an index of `logits`, which is [candidates].

    A temperature of 0 is greedy. Top-p keeps the fewest of the likeliest tokens that together reach that probability.
    """
    if temperature == 0:
        return int(logits.argmax())
    logits = logits.double()
    # The maximum is subtracted first, so that a tiny temperature does not overflow.
    scaled_logits = (logits - logits.max()) / temperature
    probabilities = scaled_logits.softmax(-1)
    sorted_probabilities, order = probabilities.sort(descending=True, stable=True)

    cumulative = sorted_probabilities.cumsum(0)
    nucleus_size = int((cumulative < top_p).sum()) + 1
    cumulative = cumulative[:nucleus_size]

    # There is one draw, on the CPU, so that a seed means the same on every device.
    uniform = float(torch.rand((), dtype=torch.float64, generator=generator))
    sorted_index = (cumulative < uniform * cumulative[-1]).sum()
    return int(order[sorted_index])


def stream_text(
    tokenizer: Tokenizer,
    prompt: list[int],
    tokens: Iterable[int],
) -> Iterator[str]:
    """Yield the text of the tokens that follow `prompt`, in pieces, each as soon as its characters are whole.

    tokenizers' DecodeStream is not used, because it cannot be flushed: it would lose an end that is not valid UTF-8.
    """
    # A token's text can depend on the one before it, as some tokenizers drop the space that opens a text.
    context = prompt[-_DECODE_CONTEXT_TOKENS:]
    pending: list[int] = []
    text = ""
    for token in tokens:
        pending.append(token)
        context_length = len(tokenizer.decode(context))
        text = tokenizer.decode(context + pending)[context_length:]
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            context = pending
            pending = []
    if pending:
        yield text


def encode_chat_prompt(tokenizer: Tokenizer, message: str, system: str) -> list[int]:
    """Encode a user's message with the chat template, after a system message unless that is empty."""
    if not tokenizer.metadata.templates:
        raise UserError(
            "message needs a chat template, and these weights have none. Use prompt= for a text that they go on from, "
            "or train a stage on data of kind chat."
        )
    messages = [{"role": "user", "content": message}]
    if system:
        messages.insert(0, {"role": "system", "content": system})
    return ChatEncoder(tokenizer).encode_prompt({"messages": messages})


def stream_chat_answer(
    tokenizer: Tokenizer,
    prompt: list[int],
    tokens: Iterable[int],
) -> Iterator[tuple[bool, str]]:
    """Yield a reply in pieces, as pairs of whether the piece belongs to the final answer, and its text.

    In gpt-oss's harmony format, a reply is a series of messages. Each has a header that names a channel, and then a
    body. The messages before the one in the channel "final" hold the model's reasoning. In any other chat format, the
    whole reply is the final answer.
    """
    prompt_end = tokenizer.decode(prompt[-len(harmony.OPENING) :])
    if not prompt_end.endswith(harmony.OPENING):
        for piece in stream_text(tokenizer, prompt, tokens):
            yield True, piece
        return

    body_start_id = tokenizer.backend.token_to_id(harmony.MESSAGE)
    body_end_id = tokenizer.backend.token_to_id(harmony.END)
    remaining_tokens = iter(tokens)
    header_tokens: list[int] = []
    for token in remaining_tokens:
        if token != body_start_id:
            header_tokens.append(token)
            continue
        header = tokenizer.decode(header_tokens)
        has_channel = harmony.CHANNEL in header
        is_final = not has_channel or f"{harmony.CHANNEL}final" in header
        body_tokens = itertools.takewhile(lambda body_token: body_token != body_end_id, remaining_tokens)
        for piece in stream_text(tokenizer, [token], body_tokens):
            yield is_final, piece
        if is_final:
            return
        yield False, "\n"
        header_tokens = []
    # A model that has not learned the format still shows what it wrote.
    yield True, tokenizer.decode(header_tokens)
