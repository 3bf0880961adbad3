"""The tokenizer of a run: a BPE trained on the corpus, or any Hugging Face tokenizer.

`Tokenizer` wraps a `tokenizers.Tokenizer` and makes it fit for pretraining data. It adds no token to a text, it never
pads, truncates or drops merges, and text that looks like a special token stays plain text. The *separator* is the
token that ends each document. A *fingerprint* identifies everything that decides the ids, and is part of the key of
all cached tokens.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from gptoss_train import terminal
from gptoss_train.data.cache import ProgressFn, digest
from gptoss_train.data.tokenizer.hf_files import (
    END_OF_TEXT,
    SEPARATOR_KEY,
    SIDECAR_FILES,
    SPLIT_SPECIAL_TOKENS_KEY,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    TokenizerMetadata,
    read_tokenizer_files,
)
from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically
from gptoss_train.remote.retry import retry_hub_request, retryable_status

# A byte-level BPE needs a token for each of the 256 bytes, and one for the separator.
MIN_BPE_VOCAB_SIZE = 257


class Tokenizer:
    """Converts text to token ids and back.

    Attributes:
        backend: The wrapped tokenizer.
        size: One more than the largest id.
        base_size: The size without the tokens that a run has added.
        separator: The id of the token that ends a document.
        special_ids: The ids of all special tokens.
        role_ids: The id of the special token in each *role* that is defined, such as `eos_token` or `pad_token`.
        stop_ids: The ids at which generation stops.
        metadata: The roles, stop tokens and chat templates, as text.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        separator: str = END_OF_TEXT,
        split_special_tokens: bool = True,
        metadata: TokenizerMetadata | None = None,
    ) -> None:
        """Wrap `backend`, which is reconfigured in place.

        Some algorithms, such as Unigram, hold special tokens in their own vocabulary and so can find one in plain text.
        With `split_special_tokens`, such a token is replaced by the ids of its characters. It is off only for a
        tokenizer that an older release saved without this option, so that its run keeps its ids.
        """
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None
        if any(token.content == separator for token in backend.get_added_tokens_decoder().values()):
            # Some files list the separator as an ordinary added token.
            backend.add_special_tokens([separator])
        backend.encode_special_tokens = True
        self.backend = backend
        self._encoder = _without_dropout(backend)

        vocabulary = backend.get_vocab()
        added_tokens = backend.get_added_tokens_decoder()
        self.separator: int = vocabulary[separator]
        self.size: int = max(vocabulary.values()) + 1
        self.special_ids = [token_id for token_id, token in added_tokens.items() if token.special]
        self.split_special_tokens = split_special_tokens
        self._special_token_splits = _find_special_token_splits(self._encoder) if split_special_tokens else {}

        metadata = metadata or TokenizerMetadata()
        roles = {"eos_token": separator, "pad_token": separator} | metadata.roles
        self.metadata = replace(metadata, roles=roles)
        self.base_size = self.size - len(metadata.added)
        self.role_ids: dict[str, int] = {role: vocabulary[token] for role, token in roles.items()}

        # A chat model ends its turn with another token than the one that ends a document.
        stop_tokens = dict.fromkeys([*metadata.stops, roles["eos_token"], separator])
        self.stop_ids: list[int] = [vocabulary[token] for token in stop_tokens]

    def encode(self, text: str) -> list[int]:
        """Return the ids of one text, without a separator."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Return the ids of each text, without separators."""
        encodings = self._encoder.encode_batch_fast(texts, add_special_tokens=False)
        batch = [encoding.ids for encoding in encodings]
        if self._special_token_splits:
            return [self._split_special_ids(ids) for ids in batch]
        return batch

    def plain_text_ids(self, token_id: int) -> list[int]:
        """Return the ids that stand for a token in plain text: its characters if it is special, or else itself."""
        return self._special_token_splits.get(token_id, [token_id])

    def _split_special_ids(self, ids: list[int]) -> list[int]:
        """Replace each special token that the backend has found in plain text by the ids of its characters."""
        if self._special_token_splits.keys().isdisjoint(ids):
            return ids
        return [plain_id for token_id in ids for plain_id in self.plain_text_ids(token_id)]

    def ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        """Return each id's entry in the vocabulary."""
        return [str(self.backend.id_to_token(token_id)) for token_id in ids]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of some ids. Special tokens are shown, and ids beyond the vocabulary are dropped."""
        return self.backend.decode([int(token_id) for token_id in ids], skip_special_tokens=False)

    def token_byte_lengths(self) -> NDArray[np.int64]:
        """Return how many UTF-8 bytes of text each id stands for, as [size]. Special tokens count 0."""
        lengths = np.array([len(utf8) for utf8 in self.token_utf8], np.int64)
        lengths[self.special_ids] = 0
        return lengths

    @cached_property
    def token_utf8(self) -> list[bytes]:
        """The bytes that each id decodes to in the middle of a text, indexed by id."""
        decoder = self.backend.decoder
        is_byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        byte_of_character = _byte_level_alphabet()

        # Decoders drop the space that opens a text, so each token is decoded behind a prefix.
        prefix_ids = self.encode("a")
        prefix_length = len(self.decode(prefix_ids).encode())

        utf8 = [b""] * self.size
        for token, token_id in self.backend.get_vocab().items():
            if is_byte_level:
                token_bytes = [byte_of_character.get(character, ord("?")) for character in token]
                utf8[token_id] = bytes(token_bytes)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):  # SentencePiece's byte fallback
                utf8[token_id] = bytes.fromhex(token[3:5])
            else:
                utf8[token_id] = self.decode([*prefix_ids, token_id]).encode()[prefix_length:]
        for token_id, added_token in self.backend.get_added_tokens_decoder().items():
            utf8[token_id] = added_token.content.encode()
        return utf8

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what decides a text's ids. It ignores the tokens that a run has added, and the file's origin."""
        spec = json.loads(self.backend.to_str())
        # Options at their empty defaults come and go with the library's versions.
        model = {key: value for key, value in spec["model"].items() if value}
        base_added_tokens = [
            (token["id"], token["content"], token["special"])
            for token in spec["added_tokens"]
            if token["content"] not in self.metadata.added
        ]
        return digest(
            self.separator,
            spec["normalizer"],
            spec["pre_tokenizer"],
            model,
            base_added_tokens,
            *sorted(self._special_token_splits),
        )

    def fingerprint_for(self, kind: str) -> str:
        """Return a digest of what decides the stored ids of a source, given its `kind` such as "chat" or "tokens".

        Conversations also depend on the templates and on the added tokens that those use. Files of ids may hold any
        added token. Plain text depends on neither.
        """
        added = self.metadata.added
        if kind == "chat":
            templates = self.metadata.templates
            template_text = "".join(templates.values())
            markers = {token: self.backend.token_to_id(token) for token in added if token in template_text}
            return digest(self.fingerprint, markers, templates, self.metadata.roles)
        if kind == "tokens" and added:
            return digest(self.fingerprint, added)
        return self.fingerprint

    def save(self, folder: Path | str) -> None:
        """Write tokenizer.json and tokenizer_config.json, which transformers can load too."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.metadata.to_tokenizer_config(),
            SEPARATOR_KEY: self.backend.id_to_token(self.separator),
            SPLIT_SPECIAL_TOKENS_KEY: self.split_special_tokens,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_atomically(folder / TOKENIZER_CONFIG_FILE, json.dumps(config, indent=2) + "\n")
        write_atomically(folder / TOKENIZER_FILE, self.backend.to_str())

    @staticmethod
    def load(
        folder: Path | str,
        separator: str | None = None,
        for_a_new_run: bool = False,
    ) -> "Tokenizer":
        """Load what `save` wrote, the tokenizer of a Hugging Face model folder, or a tokenizer.json by its path.

        Args:
            separator: Overrides the separator that the files name.
            for_a_new_run: Split special tokens even if the tokenizer was saved without that option.
        """
        files = read_tokenizer_files(Path(folder), separator)
        return Tokenizer(
            files.backend,
            separator=files.separator,
            split_special_tokens=files.split_special_tokens or for_a_new_run,
            metadata=files.metadata,
        )

    def to_json(self) -> list[Any]:
        """Serialize the tokenizer, to send it to the other ranks."""
        return [
            self.backend.to_str(),
            self.backend.id_to_token(self.separator),
            self.split_special_tokens,
            asdict(self.metadata),
        ]

    @staticmethod
    def from_json(serialized: list[Any]) -> "Tokenizer":
        """Rebuild a tokenizer from the result of `to_json`."""
        backend, separator, split_special_tokens, metadata = serialized
        return Tokenizer(
            tokenizers.Tokenizer.from_str(backend),
            separator=separator,
            split_special_tokens=split_special_tokens,
            metadata=TokenizerMetadata(**metadata),
        )


def download_tokenizer(
    name: str,
    separator: str | None,
    report: ProgressFn = terminal.write_stderr,
) -> Tokenizer:
    """Download a tokenizer from the Hugging Face Hub, with whichever of SIDECAR_FILES its repository has.

    Args:
        name: The repository, such as openai/gpt-oss-20b.
        separator: Overrides the separator that the files name.
        report: Receives messages about retries while the Hub is busy.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def download() -> str:
        path = hf_hub_download(name, TOKENIZER_FILE)
        for sidecar in SIDECAR_FILES:
            try:
                hf_hub_download(name, sidecar)  # It lands in the same folder.
            except EntryNotFoundError as error:
                # The client also reports a file as missing when the Hub is only busy.
                if retryable_status(error):
                    raise
        return path

    try:
        path = retry_hub_request(download, report)
    except Exception as error:  # The client's errors share no base class.
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"tokenizer.name={name} is not a file or folder, and the Hub gave no {TOKENIZER_FILE} for it "
            f"({cause}). Check the name, the network and `hf auth login`."
        ) from None
    return Tokenizer.load(path, separator)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train a byte-level BPE of at most `vocab_size` tokens. The order of the texts makes no difference."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend)


def _without_dropout(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return the tokenizer, or a copy without BPE dropout, which would give other ids each time."""
    if not getattr(backend.model, "dropout", None):
        return backend
    deterministic = tokenizers.Tokenizer.from_str(backend.to_str())
    deterministic.model.dropout = None
    deterministic.encode_special_tokens = True
    return deterministic


def _byte_level_alphabet() -> dict[str, int]:
    """Map each character of a byte-level vocabulary to the byte that it stands for.

    As in GPT-2, a printable byte stands for itself, and the other bytes take the characters from U+0100 on.
    """
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    unprintable = sorted(set(range(256)) - printable)
    alphabet = {chr(byte): byte for byte in printable}
    for code_point, byte in enumerate(unprintable, start=256):
        alphabet[chr(code_point)] = byte
    return alphabet


def _find_special_token_splits(backend: tokenizers.Tokenizer) -> dict[int, list[int]]:
    """Map each special token that `backend.model` can find in plain text to the ids of its characters."""
    model = backend.model
    unknown_tokens = {getattr(model, "unk_token", None)}
    if isinstance(model, tokenizers.models.Unigram):
        unknown_id = json.loads(model.__getstate__())["unk_id"]
        if unknown_id is not None:
            unknown_tokens.add(model.id_to_token(unknown_id))

    splits = {}
    for token_id, token in backend.get_added_tokens_decoder().items():
        if not token.special or token.content in unknown_tokens:
            continue
        if model.token_to_id(token.content) != token_id:
            continue
        # If one of its characters is unknown, no text gives this token, and tokenizers raises a bare Exception.
        with suppress(Exception):
            probes = [f"{around}{token.content}{around}" for around in ("", "a", " ", "\n")]
            encodings = backend.encode_batch_fast(probes, add_special_tokens=False)
            if any(token_id in encoding.ids for encoding in encodings):
                character_ids = []
                for character in token.content:
                    character_ids += [piece.id for piece in model.tokenize(character)]
                splits[token_id] = character_ids
    return splits
