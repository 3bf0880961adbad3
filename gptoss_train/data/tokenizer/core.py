"""Text to ids and back: a BPE trained on the corpus, or any Hugging Face tokenizer."""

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
    COMPANIONS,
    END_OF_TEXT,
    SPELLS_OUT,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    TokenizerMetadata,
    read_tokenizer,
)
from gptoss_train.errors import UserError
from gptoss_train.files import write_atomically
from gptoss_train.remote.retry import retry_hub_request, retryable_status

MIN_BPE_VOCAB_SIZE = 257  # every byte, and the separator
# A byte-level tokenizer spells each byte as itself where that is printable, and otherwise from U+0100 on.
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}


class Tokenizer:
    """Adds no token of its own to a text, and reads the spelling of a special token as plain text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        separator: str = END_OF_TEXT,
        spells_out: bool = True,
        metadata: TokenizerMetadata | None = None,
    ) -> None:
        """Without `spells_out`, a special token that the model itself finds in a text stays, as older runs need."""
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None
        if any(token.content == separator for token in backend.get_added_tokens_decoder().values()):
            backend.add_special_tokens([separator])  # some files list it as an ordinary added token
        backend.encode_special_tokens = True
        self.backend = backend
        vocabulary = backend.get_vocab()
        self.separator: int = vocabulary[separator]
        self.size: int = max(vocabulary.values()) + 1
        self._encoder = backend
        if getattr(backend.model, "dropout", None):  # it would give other ids each time
            self._encoder = tokenizers.Tokenizer.from_str(backend.to_str())
            self._encoder.model.dropout, self._encoder.encode_special_tokens = None, True
        self.special_ids = [token for token, added in backend.get_added_tokens_decoder().items() if added.special]
        self.spells_out, self._spelt_out = spells_out, _special_pieces(self._encoder) if spells_out else {}
        given = metadata or TokenizerMetadata()
        self.metadata = replace(given, roles={"eos_token": separator, "pad_token": separator} | given.roles)
        self.base_size = self.size - len(given.added)
        self.role_ids: dict[str, int] = {role: vocabulary[token] for role, token in self.metadata.roles.items()}
        # Generation ends at any of these. A chat model ends its turn with another token than a document.
        stops = (*given.stops, self.metadata.roles["eos_token"], separator)
        self.stop_ids: list[int] = [vocabulary[token] for token in dict.fromkeys(stops)]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        batch = [encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]
        special = self._spelt_out
        for ids in batch if special else ():
            if not special.keys().isdisjoint(ids):
                ids[:] = [each for token in ids for each in special.get(token, (token,))]
        return batch

    def as_text(self, token: int) -> list[int]:
        """What stands for it where the model has found it in a text."""
        return self._spelt_out.get(token, [token])

    def ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [str(self.backend.id_to_token(token)) for token in ids]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelt out, and ids beyond the vocabulary give nothing."""
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=False)

    def token_byte_lengths(self) -> NDArray[np.int64]:
        """[size]: the UTF-8 bytes that each id stands for; 0 for special tokens."""
        sizes = np.array([len(piece) for piece in self.token_utf8], np.int64)
        sizes[self.special_ids] = 0
        return sizes

    @cached_property
    def token_utf8(self) -> list[bytes]:
        """The UTF-8 of each id within a text."""
        pieces = [b""] * self.size
        decoder = self.backend.decoder
        byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        # Decoders drop the space that opens a text, so each token is read behind another.
        lead = self.encode("a")
        lead_bytes = len(self.decode(lead).encode())
        for spelling, token in self.backend.get_vocab().items():
            if byte_level:
                pieces[token] = bytes([_BYTE_OF.get(char, ord("?")) for char in spelling])
            elif re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                pieces[token] = bytes.fromhex(spelling[3:5])
            else:
                pieces[token] = self.decode([*lead, token]).encode()[lead_bytes:]
        for token, added in self.backend.get_added_tokens_decoder().items():
            pieces[token] = added.content.encode()
        return pieces

    @cached_property
    def fingerprint(self) -> str:
        """Covers what decides a text's ids: not the tokens that a run has added, nor where the tokenizer came from."""
        spec = json.loads(self.backend.to_str())
        # Options at their empty defaults come and go with the library's versions.
        model = {key: value for key, value in spec["model"].items() if value}
        own = (token for token in spec["added_tokens"] if token["content"] not in self.metadata.added)
        added = [(token["id"], token["content"], token["special"]) for token in own]
        return digest(self.separator, spec["normalizer"], spec["pre_tokenizer"], model, added, *sorted(self._spelt_out))

    def fingerprint_for(self, kind: str) -> str:
        """Covers what decides the stored ids of that kind of source."""
        added, templates = self.metadata.added, self.metadata.templates
        if kind == "chat":
            markers = {
                token: self.backend.token_to_id(token) for token in added if token in "".join(templates.values())
            }
            return digest(self.fingerprint, markers, templates, self.metadata.roles)
        return digest(self.fingerprint, added) if kind == "tokens" and added else self.fingerprint

    def save(self, folder: Path | str) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        separator = self.backend.id_to_token(self.separator)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.metadata.to_settings(),
            "document_separator": separator,
            SPELLS_OUT: self.spells_out,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_atomically(folder / TOKENIZER_CONFIG_FILE, json.dumps(config, indent=2) + "\n")
        write_atomically(folder / TOKENIZER_FILE, self.backend.to_str())

    @staticmethod
    def load(folder: Path | str, separator: str | None = None, for_a_new_run: bool = False) -> "Tokenizer":
        """From what `save` wrote, a Hugging Face model folder, or the path of a tokenizer.json."""
        backend, separator, spells_out, conventions = read_tokenizer(Path(folder), separator)
        return Tokenizer(backend, separator, spells_out or for_a_new_run, conventions)

    def to_json(self) -> list[Any]:
        separator = self.backend.id_to_token(self.separator)
        return [self.backend.to_str(), separator, self.spells_out, asdict(self.metadata)]

    @staticmethod
    def from_json(described: list[Any]) -> "Tokenizer":
        backend, separator, spells_out, conventions = described
        return Tokenizer(
            tokenizers.Tokenizer.from_str(backend), separator, spells_out, TokenizerMetadata(**conventions)
        )


def download_tokenizer(name: str, separator: str | None, report: ProgressFn = terminal.write_stderr) -> Tokenizer:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def download() -> str:
        file = hf_hub_download(name, TOKENIZER_FILE)
        for companion in COMPANIONS:
            try:
                hf_hub_download(name, companion)  # lands beside it
            except EntryNotFoundError as error:
                if retryable_status(error):
                    raise
        return file

    try:
        file = retry_hub_request(download, report)
    except Exception as error:  # the client's errors share no base class
        raise UserError(
            f"tokenizer.name={name} is not a file or folder, and the Hub gave no {TOKENIZER_FILE} for it "
            f"({str(error).strip().splitlines()[0]}). Check the name, the network and `hf auth login`."
        ) from None
    return Tokenizer.load(file, separator)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A byte-level BPE of at most `vocab_size` tokens. The order of the texts makes no difference."""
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


def _special_pieces(backend: tokenizers.Tokenizer) -> dict[int, list[int]]:
    """Special tokens that the model itself may find in a text, as Unigram does, each with the ids of its characters."""
    model, found = backend.model, {}
    unknown = {getattr(model, "unk_token", None)}
    if (
        isinstance(model, tokenizers.models.Unigram)
        and (number := json.loads(model.__getstate__())["unk_id"]) is not None
    ):
        unknown.add(model.id_to_token(number))
    for token, added in backend.get_added_tokens_decoder().items():
        if not added.special or added.content in unknown or model.token_to_id(added.content) != token:
            continue
        with suppress(Exception):  # a character is unknown, so no text has this token; tokenizers raises no narrower
            texts = [f"{around}{added.content}{around}" for around in ("", "a", " ", "\n")]
            if any(token in each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)):
                found[token] = [piece.id for char in added.content for piece in model.tokenize(char)]
    return found
