"""Chooses the one tokenizer of a run from its weights, its prepared folders and its settings, which must agree.

The first of these that applies gives the tokenizer:

1. The weights of a checkpoint or of init_from bring their own.
2. A prepared folder brings its own, unless the settings name another.
3. The settings name one, or have a BPE trained.

Every prepared folder must then have been made with that tokenizer, or its ids would mean other text.
"""

from gptoss_train.config.data import MAIN_SOURCE, TokenizerConfig, source_key
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.store.prepared_folder import PreparedFolder
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config, match_prepared_tokenizer, with_chat_support
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

_VOCAB_SIZE_MULTIPLE = 128  # A suggested size is rounded up to this, which suits matmul kernels.


def prepare_run_tokenizer(
    preparer: DataPreparer,
    given: TokenizerConfig | Tokenizer,
    vocab_size: int,
    names: list[str],
) -> Tokenizer:
    """Return the tokenizer for the named sources, training or downloading it if that is needed.

    Args:
        preparer: Has the sources and the cache.
        given: The tokenizer that came with the weights, or else the `tokenizer` section of the settings.
        vocab_size: The rows of the model's embedding. Only added tokens may lie beyond it.
        names: All sources of the run. If any has conversations, the tokenizer gets a chat template and its markers.

    Raises:
        UserError: If a prepared folder has another tokenizer, or the tokenizer does not fit `vocab_size`.
    """
    sources = preparer.sources
    is_from_weights = isinstance(given, Tokenizer)
    folders = {}
    for name in names:
        prepared = sources.find_prepared(name)
        if prepared:
            folders[name] = prepared.folder
    has_chat = any(sources.kind(name) == "chat" for name in names)

    if isinstance(given, Tokenizer):
        tokenizer = given
    else:
        first_folder = next(iter(folders.values()), None)
        base = _make_base_tokenizer(
            preparer=preparer,
            config=given,
            vocab_size=vocab_size,
            names=names,
            folder=first_folder,
            has_chat=has_chat,
        )
        tokenizer = apply_tokenizer_config(base, given)

    for folder in folders.values():
        if folder.tokenizer.fingerprint != tokenizer.fingerprint:
            raise _mismatch_error(folder, "tokenizer", is_from_weights)
        tokenizer = match_prepared_tokenizer(tokenizer, folder.tokenizer)
    if has_chat:
        tokenizer = with_chat_support(tokenizer)

    for name, folder in folders.items():
        _check_additions_match(folder, sources.kind(name), tokenizer, is_from_weights)
    check_vocab_size(tokenizer.base_size, vocab_size, with_weights=is_from_weights)
    return tokenizer


def find_run_tokenizer(
    preparer: DataPreparer,
    given: TokenizerConfig | Tokenizer,
    vocab_size: int,
    names: list[str],
) -> Tokenizer | None:
    """Return the tokenizer that `prepare_run_tokenizer` would, or None if that would have to train a BPE."""
    if isinstance(given, TokenizerConfig) and given.kind == "bpe":
        # With a prepared folder or with ids, a BPE is never trained.
        has_prepared_source = any(map(preparer.sources.find_prepared, names))
        may_train = not has_prepared_source and not _list_id_sources(preparer, names)
        if may_train and preparer.tokenizers.find_bpe(given, vocab_size, names) is None:
            return None
    return prepare_run_tokenizer(preparer, given, vocab_size, names)


def check_vocab_size(tokens: int, vocab_size: int, with_weights: bool = False) -> None:
    """Refuse a tokenizer that has more `tokens` than the embedding has rows.

    Args:
        tokens: The size of the tokenizer, without added tokens.
        vocab_size: The rows of the model's embedding.
        with_weights: Whether the tokenizer came with trained weights, whose vocab_size the user cannot set.
    """
    if tokens <= vocab_size:
        return
    if with_weights:
        raise UserError(
            f"The tokenizer has {tokens} tokens, and the embedding of the weights that it came with has only "
            f"{vocab_size}. Put back the tokenizer that they were trained with, and name the new tokens in "
            "tokenizer.add_tokens."
        )

    padded_size = tokens + -tokens % _VOCAB_SIZE_MULTIPLE
    raise UserError(
        f"The tokenizer has {tokens} tokens, more than model.vocab_size={vocab_size}. "
        f"Set model.vocab_size={padded_size}."
    )


def _make_base_tokenizer(
    preparer: DataPreparer,
    config: TokenizerConfig,
    vocab_size: int,
    names: list[str],
    folder: PreparedFolder | None,
    has_chat: bool,
) -> Tokenizer:
    """Return the tokenizer without what the settings add to it. A prepared folder's is used unless they name another.

    Args:
        preparer: Has the sources and the cache.
        config: The `tokenizer` section of the settings.
        vocab_size: The size up to which a BPE is trained.
        names: All sources of the run.
        folder: The prepared folder of the first source that has one.
        has_chat: Whether any source has conversations.
    """
    if folder and (config.kind == "bpe" or config.base == TokenizerConfig(**folder.tokenizer_settings).base):
        return folder.tokenizer

    if config.kind == "bpe":
        for name in _list_id_sources(preparer, names):
            source = preparer.data.by_name[name]
            paths = source.paths or source.val_paths or [source_key(name)]
            raise UserError(
                f"{paths[0]} holds ids, and only the tokenizer that made them tells what they mean. Name it: "
                "tokenizer=hf tokenizer.name=ID_OR_FOLDER, or tokenizer=o200k_harmony."
            )
    return preparer.make_tokenizer(config, vocab_size, names, for_chat=has_chat)


def _list_id_sources(preparer: DataPreparer, names: list[str]) -> list[str]:
    """List the raw sources of token ids among the named ones and the main one."""
    configs = preparer.data.by_name
    return [name for name in sorted({*names, MAIN_SOURCE}) if configs[name].kind == "tokens"]


def _check_additions_match(
    folder: PreparedFolder,
    kind: str,
    tokenizer: Tokenizer,
    is_from_weights: bool,
) -> None:
    """Refuse a prepared source whose ids depend on a chat template or on added tokens that `tokenizer` lacks."""
    if kind == "chat" and folder.tokenizer.fingerprint_for("chat") != tokenizer.fingerprint_for("chat"):
        raise _mismatch_error(folder, "chat template, or other ids for its markers,", is_from_weights)
    added_tokens = folder.tokenizer.metadata.added
    if kind == "tokens" and tokenizer.metadata.added[: len(added_tokens)] != added_tokens:
        raise _mismatch_error(folder, "list of added tokens", is_from_weights)


def _mismatch_error(folder: PreparedFolder, difference: str, is_from_weights: bool) -> UserError:
    """Return the error for a prepared folder whose tokenizer differs from the run's in `difference`."""
    other = "that of the weights" if is_from_weights else "the one in use"
    return UserError(
        f"{folder.name} was prepared with another {difference} than {other}. Prepare it again with that one: "
        "`gptoss prepare` takes init_from=, and tokenizer=hf tokenizer.name= takes a checkpoint's folder."
    )
