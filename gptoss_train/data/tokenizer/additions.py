"""Adds special tokens and a chat template to a tokenizer.

New tokens are appended to the vocabulary and are special, so the ids of any plain text stay as they were. Each
function returns a new tokenizer, or the same one if there is nothing to add.
"""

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
from gptoss_train.data.tokenizer.hf_files import DEFAULT_TEMPLATE, TokenizerMetadata, read_chat_template
from gptoss_train.errors import UserError

# Text in a template that is meant to be a special token, such as <|im_end|>.
_TEMPLATE_MARKER = re.compile(r"<\|\w+\|>")


def apply_tokenizer_config(tokenizer: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    """Apply the settings `tokenizer.add_tokens` and `tokenizer.chat_template`."""
    if not config.chat_template:
        return _extend(tokenizer, config.add_tokens, tokenizer.metadata)
    template = read_chat_template(Path(config.chat_template).expanduser())
    metadata = replace(tokenizer.metadata, templates={DEFAULT_TEMPLATE: template})
    return with_chat_support(_extend(tokenizer, config.add_tokens, metadata))


def match_prepared_tokenizer(tokenizer: Tokenizer, prepared: Tokenizer) -> Tokenizer:
    """Give a tokenizer the added tokens and chat templates of `prepared`, its copy in `gptoss prepare`'s output."""
    metadata = tokenizer.metadata
    if prepared.metadata.templates and not metadata.templates:
        metadata = replace(
            metadata,
            templates=prepared.metadata.templates,
            stops=[*prepared.metadata.stops, *metadata.stops],
        )
    return _extend(tokenizer, prepared.metadata.added, metadata)


def with_chat_support(tokenizer: Tokenizer) -> Tokenizer:
    """Make sure that the tokenizer has a chat template, and that generation stops where that template ends an answer.

    A tokenizer without a template gets harmony's, with its special tokens.
    """
    if not tokenizer.metadata.templates:
        metadata = replace(tokenizer.metadata, templates={DEFAULT_TEMPLATE: harmony.template()})
        tokenizer = _extend(tokenizer, harmony.TOKENS, metadata)

    end_of_turn_tokens = ChatEncoder(tokenizer).end_of_turn_tokens
    if not end_of_turn_tokens:
        _check_markers_in_vocabulary(tokenizer)

    known_stops = tokenizer.ids_to_tokens(tokenizer.stop_ids)
    new_stops = [token for token in dict.fromkeys(end_of_turn_tokens) if token not in known_stops]
    metadata = replace(tokenizer.metadata, stops=[*new_stops, *tokenizer.metadata.stops])
    return _extend(tokenizer, [], metadata)


def _check_markers_in_vocabulary(tokenizer: Tokenizer) -> None:
    """Refuse a template with markers such as <|im_end|> that the vocabulary lacks, as they would be plain text."""
    markers = dict.fromkeys(_TEMPLATE_MARKER.findall(tokenizer.metadata.templates[DEFAULT_TEMPLATE]))
    missing = [marker for marker in markers if tokenizer.backend.token_to_id(marker) is None]
    if missing:
        raise UserError(
            "The chat template has markers that the tokenizer lacks, so no token would end an answer. Add "
            f"'tokenizer.add_tokens={json.dumps(missing, separators=(',', ':'))}'."
        )


def _extend(
    tokenizer: Tokenizer,
    tokens: Sequence[str],
    metadata: TokenizerMetadata,
) -> Tokenizer:
    """Return a tokenizer with this metadata, and with those of `tokens` that it lacks appended as special tokens."""
    existing = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    new_tokens = [token for token in dict.fromkeys(tokens) if token not in existing]
    if not new_tokens and metadata == tokenizer.metadata:
        return tokenizer

    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    for expected_id, token in enumerate(new_tokens, start=tokenizer.size):
        backend.add_special_tokens([token])
        token_id = backend.token_to_id(token)
        if token_id != expected_id:
            raise UserError(
                f"{token!r} cannot be added to the tokenizer as a special token: it would get the id {token_id}, which "
                "ordinary text uses. Spell it another way in tokenizer.add_tokens."
            )
    return Tokenizer(
        backend,
        separator=tokenizer.ids_to_tokens([tokenizer.separator])[0],
        split_special_tokens=tokenizer.split_special_tokens,
        metadata=replace(metadata, added=[*metadata.added, *new_tokens]),
    )
