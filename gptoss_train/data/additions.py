"""Giving a tokenizer further special tokens, and a chat template. The ids of any text stay as they were."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tokenizers

from gptoss_train.config.data import TokenizerConfig
from gptoss_train.data.chat import harmony
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.conventions import DEFAULT, Conventions
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.data.tokenizer_files import read_template
from gptoss_train.errors import UserError

_MARKER = re.compile(r"<\|\w+\|>")


def as_configured(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """With `add_tokens` and `chat_template`."""
    conventions = tokenizer.conventions
    if config.chat_template:
        conventions = replace(conventions, templates={DEFAULT: read_template(Path(config.chat_template).expanduser())})
    tokenizer = _with(tokenizer, config.add_tokens, conventions)
    return for_chat(tokenizer) if config.chat_template else tokenizer


def like(tokenizer: Tokenizer, prepared: Tokenizer) -> Tokenizer:
    """With what it lacks of the same tokenizer in a prepared folder."""
    own, other = tokenizer.conventions, prepared.conventions
    if other.templates and not own.templates:
        own = replace(own, templates=other.templates, stops=[*other.stops, *own.stops])
    return _with(tokenizer, other.added, own)


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """With a template, and stopping wherever that ends an answer."""
    if not (conventions := tokenizer.conventions).templates:
        tokenizer = _with(tokenizer, harmony.TOKENS, replace(conventions, templates={DEFAULT: harmony.template()}))
    known, endings = tokenizer.spellings(tokenizer.stops), ChatEncoder(tokenizer).endings
    markers = dict.fromkeys(_MARKER.findall(tokenizer.conventions.templates[DEFAULT]))
    if not endings and (missing := [each for each in markers if tokenizer.backend.token_to_id(each) is None]):
        raise UserError(
            "The chat template has markers that the tokenizer lacks, so no token would end an answer. Add "
            f"'tokenizer.add_tokens={json.dumps(missing, separators=(',', ':'))}'."
        )
    new = [token for token in dict.fromkeys(endings) if token not in known]
    return _with(tokenizer, [], replace(tokenizer.conventions, stops=[*new, *tokenizer.conventions.stops]))


def _with(tokenizer: Tokenizer, tokens: Sequence[str], conventions: Conventions) -> Tokenizer:
    there = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    if not (new := [token for token in dict.fromkeys(tokens) if token not in there]) and (
        conventions == tokenizer.conventions
    ):
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    for number, token in enumerate(new, tokenizer.size):
        backend.add_special_tokens([token])
        if (found := backend.token_to_id(token)) != number:
            raise UserError(
                f"{token!r} cannot be added to the tokenizer as a special token: it would get the id {found}, which "
                "ordinary text uses. Spell it another way in tokenizer.add_tokens."
            )
    conventions = replace(conventions, added=[*conventions.added, *new])
    return Tokenizer(backend, tokenizer.spellings([tokenizer.separator])[0], tokenizer.spells_out, conventions)
