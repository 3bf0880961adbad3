"""A model's answer to a message, with its reasoning told apart."""

import itertools
from collections.abc import Iterable, Iterator

from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.evaluation.generation import spell


def chat_prompt(tokenizer: Tokenizer, message: str, system: str) -> list[int]:
    if not tokenizer.conventions.templates:
        raise UserError(
            "message needs a chat template, and these weights have none. Use prompt= for a text that they go on from, "
            "or train a stage on data of kind chat."
        )
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": message}]
    return ChatEncoder(tokenizer).prompt({"messages": messages})


def answer(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[tuple[bool, str]]:
    """Pieces of text, each with whether it belongs to the answer. Only harmony has other pieces."""
    if not tokenizer.decode(prompt[-len(harmony.OPENING) :]).endswith(harmony.OPENING):
        yield from ((True, piece) for piece in spell(tokenizer, prompt, tokens))
        return
    begin, end = map(tokenizer.backend.token_to_id, (harmony.MESSAGE, harmony.END))
    tokens, header = iter(tokens), list[int]()
    for token in tokens:
        if token != begin:
            header.append(token)
            continue
        is_final = f"{harmony.CHANNEL}final" in (text := tokenizer.decode(header)) or harmony.CHANNEL not in text
        body = itertools.takewhile(lambda each: each != end, tokens)
        yield from ((is_final, piece) for piece in spell(tokenizer, [token], body))
        if is_final:
            return
        yield False, "\n"
        header = []
    yield True, tokenizer.decode(header)  # a model that has not learned the format still shows what it wrote
