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
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import DEFAULT_TEMPLATE, TokenizerMetadata, read_template
from gptoss_train.errors import UserError

_MARKER = re.compile(r"<\|\w+\|>")


def apply_tokenizer_config(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """With `add_tokens` and `chat_template`."""
    conventions = tokenizer.metadata
    if config.chat_template:
        conventions = replace(
            conventions, templates={DEFAULT_TEMPLATE: read_template(Path(config.chat_template).expanduser())}
        )
    tokenizer = _with(tokenizer, config.add_tokens, conventions)
    return with_chat_support(tokenizer) if config.chat_template else tokenizer


def match_prepared_tokenizer(tokenizer: Tokenizer, prepared: Tokenizer) -> Tokenizer:
    """With what it lacks of the same tokenizer in a prepared folder."""
    own, other = tokenizer.metadata, prepared.metadata
    if other.templates and not own.templates:
        own = replace(own, templates=other.templates, stops=[*other.stops, *own.stops])
    return _with(tokenizer, other.added, own)


def with_chat_support(tokenizer: Tokenizer) -> Tokenizer:
    """With a template, and stopping wherever that ends an answer."""
    if not (conventions := tokenizer.metadata).templates:
        tokenizer = _with(
            tokenizer, harmony.TOKENS, replace(conventions, templates={DEFAULT_TEMPLATE: harmony.template()})
        )
    known, endings = tokenizer.ids_to_tokens(tokenizer.stop_ids), ChatEncoder(tokenizer).endings
    markers = dict.fromkeys(_MARKER.findall(tokenizer.metadata.templates[DEFAULT_TEMPLATE]))
    if not endings and (missing := [each for each in markers if tokenizer.backend.token_to_id(each) is None]):
        raise UserError(
            "The chat template has markers that the tokenizer lacks, so no token would end an answer. Add "
            f"'tokenizer.add_tokens={json.dumps(missing, separators=(',', ':'))}'."
        )
    new = [token for token in dict.fromkeys(endings) if token not in known]
    return _with(tokenizer, [], replace(tokenizer.metadata, stops=[*new, *tokenizer.metadata.stops]))


def _with(tokenizer: Tokenizer, tokens: Sequence[str], conventions: TokenizerMetadata) -> Tokenizer:
    there = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    if not (new := [token for token in dict.fromkeys(tokens) if token not in there]) and (
        conventions == tokenizer.metadata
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
    return Tokenizer(backend, tokenizer.ids_to_tokens([tokenizer.separator])[0], tokenizer.spells_out, conventions)
