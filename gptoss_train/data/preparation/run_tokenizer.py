"""The one tokenizer of a run, from its weights, its prepared folders or its settings."""

from gptoss_train.config.data import MAIN_SOURCE, TokenizerConfig, source_key
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.store.prepared_folder import PreparedFolder
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config, match_prepared_tokenizer, with_chat_support
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError


def prepare_run_tokenizer(
    preparer: DataPreparer, given: TokenizerConfig | Tokenizer, vocab_size: int, names: list[str]
) -> Tokenizer:
    """For the named sources. Only added tokens may lie beyond `vocab_size`."""
    sources, of_weights = preparer.sources, isinstance(given, Tokenizer)
    folders = {name: part[0] for name in names if (part := sources.find_prepared(name))}
    chats = [name for name in names if sources.kind(name) == "chat"]
    if isinstance(given, Tokenizer):
        tokenizer = given
    else:
        first = next(iter(folders.values()), None)
        tokenizer = apply_tokenizer_config(_base(preparer, given, vocab_size, names, first, bool(chats)), given)
    for folder in folders.values():
        if folder.tokenizer.fingerprint != tokenizer.fingerprint:
            raise _mismatch(folder, "tokenizer", of_weights)
        tokenizer = match_prepared_tokenizer(tokenizer, folder.tokenizer)
    tokenizer = with_chat_support(tokenizer) if chats else tokenizer
    for name, folder in folders.items():
        added = folder.tokenizer.metadata.added
        if name in chats and folder.tokenizer.fingerprint_for("chat") != tokenizer.fingerprint_for("chat"):
            raise _mismatch(folder, "chat template, or other ids for its markers,", of_weights)
        if sources.kind(name) == "tokens" and tokenizer.metadata.added[: len(added)] != added:
            raise _mismatch(folder, "list of added tokens", of_weights)
    check_vocab_size(tokenizer.base_size, vocab_size, with_weights=of_weights)
    return tokenizer


def find_settled_tokenizer(
    preparer: DataPreparer, given: TokenizerConfig | Tokenizer, vocab_size: int, names: list[str]
) -> Tokenizer | None:
    """Do as `settle_tokenizer` does, but return None in place of training a BPE."""
    sources = preparer.sources
    if isinstance(given, TokenizerConfig) and given.kind == "bpe" and not any(map(sources.find_prepared, names)):
        has_ids = any(preparer.data.by_name[name].kind == "tokens" for name in {*names, MAIN_SOURCE})
        if not has_ids and preparer.find_bpe(given, vocab_size, names) is None:
            return None
    return prepare_run_tokenizer(preparer, given, vocab_size, names)


def _base(
    preparer: DataPreparer,
    config: TokenizerConfig,
    vocab_size: int,
    names: list[str],
    folder: PreparedFolder | None,
    has_chat: bool,
) -> Tokenizer:
    if folder and (config.kind == "bpe" or config.base == TokenizerConfig(**folder.tokenizer_settings).base):
        return folder.tokenizer
    for name in {*names, MAIN_SOURCE} if config.kind == "bpe" else ():
        if (source := preparer.data.by_name[name]).kind == "tokens":
            raise UserError(
                f"{(source.paths or source.val_paths or [source_key(name)])[0]} holds ids, and only the tokenizer "
                "that made them tells what they mean. Name it: tokenizer=hf tokenizer.name=ID_OR_FOLDER, or "
                "tokenizer=o200k_harmony."
            )
    return preparer.make_tokenizer(config, vocab_size, names, has_chat)


def _mismatch(folder: PreparedFolder, what: str, of_weights: bool) -> UserError:
    whose = "that of the weights" if of_weights else "the one in use"
    return UserError(
        f"{folder.name} was prepared with another {what} than {whose}. Prepare it again with that one: "
        "`gptoss prepare` takes init_from=, and tokenizer=hf tokenizer.name= takes a checkpoint's folder."
    )


def check_vocab_size(tokens: int, vocab_size: int, with_weights: bool = False) -> None:
    if tokens <= vocab_size:
        return
    advice = f"more than model.vocab_size={vocab_size}. Set model.vocab_size={tokens + -tokens % 128}."
    if with_weights:
        advice = (
            f"and the embedding of the weights that it came with has only {vocab_size}. Put back the tokenizer "
            "that they were trained with, and name the new tokens in tokenizer.add_tokens."
        )
    raise UserError(f"The tokenizer has {tokens} tokens, {advice}")
