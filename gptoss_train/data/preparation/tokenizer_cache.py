"""Trains or downloads a tokenizer once, and keeps it in the cache.

A trained BPE is stored under a digest of its sample of text. A small JSON file, keyed by the sizes and dates of the
inputs, points to that folder, so that a later launch finds it without reading any input.
"""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from gptoss_train.config.data import MAIN_SOURCE, DataConfig, TokenizerConfig
from gptoss_train.data import migrate
from gptoss_train.data.cache import DataCache, ReportTimer, digest, read_record, write_record
from gptoss_train.data.chat.messages import plain_text
from gptoss_train.data.preparation.holdout import (
    HeldOutFilter,
    HoldoutRule,
    TextSample,
    make_holdout_rule,
    text_hash,
    text_inputs,
)
from gptoss_train.data.preparation.source_resolver import SourceResolver
from gptoss_train.data.store.prepared_folder import tokenizer_checksums
from gptoss_train.data.tokenizer.core import Tokenizer, download_tokenizer, train_bpe
from gptoss_train.data.tokenizer.hf_files import TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.files import atomic_directory

_CHECKSUMS_FILE = "checksums.json"


class TokenizerCache:
    """The tokenizers of a cache. The `find_` methods only read it, and the `make_` methods fill it.

    For a BPE, `names` are the sources of the run. It learns from the main source, but from nothing that any of them
    holds out.
    """

    def __init__(self, data: DataConfig, cache: DataCache, sources: SourceResolver) -> None:
        self._data = data
        self._cache = cache
        self._sources = sources

    def find_named(self, config: TokenizerConfig, for_chat: bool) -> Tokenizer | None:
        """Load the tokenizer `config.name` from a local path or from the cache. Returns None if it needs a download.

        Args:
            config: The `tokenizer` section of the settings.
            for_chat: Whether the chat template is needed, which some older downloads in the cache lack.
        """
        path = Path(str(config.name)).expanduser()
        if path.exists():
            return Tokenizer.load(path, config.separator)

        for key in migrate.downloaded_tokenizer_keys(config, needs_chat_template=for_chat):
            tokenizer = _load_cached(self._cache.tokenizer_folder(key))
            if tokenizer:
                return tokenizer
        return None

    def make_named(self, config: TokenizerConfig, for_chat: bool) -> Tokenizer:
        """Load the tokenizer `config.name`, and first download it if that is needed."""
        tokenizer = self.find_named(config, for_chat)
        if tokenizer:
            return tokenizer
        downloaded = download_tokenizer(str(config.name), config.separator, self._cache.report)
        key = migrate.downloaded_tokenizer_keys(config, needs_chat_template=True)[0]
        return _save_cached(downloaded, self._cache.tokenizer_folder(key))

    def find_bpe(self, config: TokenizerConfig, vocab_size: int, names: Sequence[str]) -> Tokenizer | None:
        """Load the BPE that was trained on these inputs. Returns None if there is none."""
        key = self._bpe_key(config, vocab_size, names)
        pointer = migrate.upgrade_pointer(read_record(self._cache.record_path("tokenizer", key)), key)
        return _load_cached(self._cache.tokenizer_folder(pointer["name"]))

    def make_bpe(self, config: TokenizerConfig, vocab_size: int, names: Sequence[str]) -> Tokenizer:
        """Load the BPE of at most `vocab_size` tokens for these inputs, and first train it if no job has."""
        tokenizer = self.find_bpe(config, vocab_size, names)
        if tokenizer:
            return tokenizer

        texts = self._sample_training_text(config, names)
        sample_hashes = sorted(map(text_hash, texts))
        folder = self._cache.tokenizer_folder(digest(sample_hashes, vocab_size))
        with self._cache.lock(folder, remove_stale=True):
            tokenizer = _load_cached(folder)
            if tokenizer is None:
                self._cache.report(f"Training a tokenizer of up to {vocab_size:,} tokens")
                # Cutting a document may have split a character.
                decoded = (text.decode(errors="ignore") for text in texts)
                tokenizer = _save_cached(train_bpe(decoded, vocab_size), folder)

        pointer_path = self._cache.record_path("tokenizer", self._bpe_key(config, vocab_size, names))
        write_record(pointer_path, {"name": folder.name})
        return tokenizer

    def _bpe_key(self, config: TokenizerConfig, vocab_size: int, names: Sequence[str]) -> str:
        """Return a key for all that a BPE depends on, as far as that is known without reading any input."""
        other_keys = sorted(self._sources.split_key(name) for name in names if name != MAIN_SOURCE)
        return digest(self._sources.split_key(MAIN_SOURCE), vocab_size, config.sample_mb, *other_keys)

    def _sample_training_text(self, config: TokenizerConfig, names: Sequence[str]) -> list[bytes]:
        """Return about `sample_mb` of the main source, without the text that any of the sources holds out."""
        main_rule = self._holdout_rule(MAIN_SOURCE)
        train_inputs, _ = self._sources.open_raw(MAIN_SOURCE).inputs()
        if not train_inputs:
            raise UserError(
                "data.paths is empty, and tokenizer=bpe learns from that text. Give one of the training sources "
                "there, or name a tokenizer: tokenizer=hf tokenizer.name=ID_OR_FOLDER."
            )

        held_out = self._read_held_out_text(names)
        sample = TextSample(
            inputs=text_inputs(train_inputs),
            budget=int(config.sample_mb * 1e6),
            max_tokens=self._data.max_tokens,
        )
        texts = []
        for text in sample:
            trainable_bytes = held_out.trainable_bytes(text)
            if trainable_bytes > 0:
                texts.append(main_rule.training_part(text)[:trainable_bytes])
        if self._data.kind == "chat":
            return [plain_text(json.loads(text)).encode() for text in texts if text]
        return texts

    def _read_held_out_text(self, names: Sequence[str]) -> HeldOutFilter:
        """Read what the named sources hold out, except for the text that is split off the main source.

        The caller leaves that text out by the main source's `HoldoutRule`, which needs no reading.
        """
        held_out = HeldOutFilter()
        timer = ReportTimer()
        for number, name in enumerate(sorted({MAIN_SOURCE, *names}), 1):
            if timer.is_due():
                self._cache.report(
                    f"Keeping the held-out text of {name}, source {number:,}, out of the tokenizer's sample"
                )
                timer.restart()
            train_inputs, held_out_inputs = self._sources.open_raw(name).inputs()
            if held_out_inputs:
                held_out.add_inputs(text_inputs(held_out_inputs))
            elif name != MAIN_SOURCE or self._data.kind == "chat":
                # The main source's share is needed for conversations, which have copies under other hashes.
                max_tokens = self._data.by_name[name].max_tokens
                held_out.add_share(self._holdout_rule(name), text_inputs(train_inputs), max_tokens)
        return held_out

    def _holdout_rule(self, name: str) -> HoldoutRule:
        """Return the rule for a source of text, which does not depend on any tokenizer."""
        train_inputs, held_out_inputs = self._sources.open_raw(name).inputs()
        if held_out_inputs:
            return HoldoutRule()

        return make_holdout_rule(
            self._cache,
            key=self._sources.split_key(name),
            inputs=text_inputs(train_inputs),
            config=self._data.by_name[name],
        )


def _load_cached(folder: Path) -> Tokenizer | None:
    """Load a tokenizer of the cache. Returns None if it is missing or does not match its checksums."""
    actual = tokenizer_checksums(folder)
    expected = migrate.upgrade_tokenizer_checksums(read_record(folder / _CHECKSUMS_FILE), actual)
    if TOKENIZER_FILE not in actual or actual != expected:
        return None
    return Tokenizer.load(folder, for_a_new_run=True)


def _save_cached(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Store a tokenizer with its checksums, and return it as later launches will load it."""
    if _load_cached(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
    with atomic_directory(folder) as temporary:
        tokenizer.save(temporary)
        write_record(temporary / _CHECKSUMS_FILE, tokenizer_checksums(temporary))
    return Tokenizer.load(folder, for_a_new_run=True)
