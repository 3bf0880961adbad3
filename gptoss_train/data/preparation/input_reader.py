"""One interface to every kind of input, for the shard builder and for the choice of held-out text.

| Input | Its rows | Encoded by |
| --- | --- | --- |
| `TextInput` | UTF-8 text | `TextBatchEncoder` |
| `ChatInput` | Conversations as JSON | `ChatBatchEncoder` |
| `TokenRowsInput` | Masked ids | `IdBatchEncoder`, which copies them |
| `ArrayInput` with mask files | Masked ids | `IdBatchEncoder`, which copies them |
| `ArrayInput` without | None, as it is read in spans | `IdBatchEncoder`, which leaves it in place |

In *masked ids*, a token that takes no loss is given as `~id`. A *span* is a stretch of whole documents of a binary file
(pretokenized.py).
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.preparation.pretokenized import ArrayScanner, IdBatchEncoder, TokenSpan
from gptoss_train.data.preparation.tokenizing import ChatBatchEncoder, EncodeJob, TextBatchEncoder
from gptoss_train.data.sources.input_types import ArrayInput, ChatInput, SourceInput, TextInput, TokenRowsInput
from gptoss_train.data.sources.mask_files import DATATROVE_MASK
from gptoss_train.data.sources.token_arrays import TokenArray, check_ids_in_vocabulary
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

_MASK_PROBE_ROWS = 256  # The rows of a table that are read to tell whether it has loss masks.


class InputReader:
    """Reads and encodes the inputs of one source with one tokenizer.

    Args:
        key: The source's key in the settings, such as data.sources.books, for errors.
        config: The source's settings.
        tokenizer: The tokenizer that makes the ids, or that made them.

    Attributes:
        fingerprint: A digest of what in the tokenizer affects this kind of source. It is part of each shard's key.
    """

    def __init__(self, key: str, config: SourceConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.is_first_reader = config.is_first_reader
        self.fingerprint = tokenizer.fingerprint_for(config.kind)
        self._key = key
        self._config = config
        self._chat_encoder = ChatBatchEncoder(tokenizer)

    # These two encoders build tables over the vocabulary, so each is made only if the source needs it.
    @cached_property
    def _text_encoder(self) -> TextBatchEncoder:
        return TextBatchEncoder(self.tokenizer)

    @cached_property
    def _id_encoder(self) -> IdBatchEncoder:
        return IdBatchEncoder(self._key, self._config, self.tokenizer)

    def open_array(self, source_input: ArrayInput) -> TokenArray:
        """Read the header and the index of a binary file of ids."""
        return source_input.array(self.tokenizer.size)

    def rows(self, source_input: SourceInput) -> Iterator[bytes] | Iterator[NDArray[np.integer]]:
        """Yield the rows of an input: bytes for text and conversations, and masked ids otherwise."""
        if isinstance(source_input, TextInput):
            return source_input.texts()
        if isinstance(source_input, ArrayInput):
            return self._masked_documents(self.open_array(source_input))
        assert isinstance(source_input, TokenRowsInput)
        return source_input.rows(self.tokenizer.size)

    def jobs_for_rows(self, example: SourceInput, rows: Iterable[Any]) -> Iterator[EncodeJob]:
        """Yield the jobs that encode `rows`, which come from inputs of the same kind as `example`."""
        if isinstance(example, ChatInput):
            return self._chat_encoder.jobs(rows)
        if isinstance(example, TextInput):
            return self._text_encoder.jobs(rows)
        return self._id_encoder.jobs_for_rows(rows)

    def jobs_for_array(self, array: TokenArray, position: int, documents_before: int) -> Iterator[EncodeJob]:
        """Yield the jobs for a binary file that stays in place.

        Args:
            array: The file.
            position: The offset, in ids, up to which earlier work has read it.
            documents_before: The documents before that offset, including the blank ones.
        """
        return self._id_encoder.jobs_for_spans(array, self._scan(array, position, documents_before))

    def may_have_mask(self, source_input: SourceInput) -> bool:
        """Return whether an input of ids may have tokens that take no loss."""
        if isinstance(source_input, ArrayInput):
            return bool(self.open_array(source_input).masks)
        return isinstance(source_input, TokenRowsInput) and source_input.may_mask()

    def has_prompt_masks(self, source_input: SourceInput) -> bool:
        """Return whether an input's masked documents are prompts with answers, which packing must not split.

        The masked documents of datatrove are ordinary text, which may be split.
        """
        if not isinstance(source_input, ArrayInput):
            return True
        masks = self.open_array(source_input).masks
        return not any(mask.label.endswith(DATATROVE_MASK) for mask in masks)

    def as_text(self, source_input: SourceInput) -> TextInput:
        """View any input as text. Ids are decoded, so that a corpus holds out the same documents as text or as ids.

        A blank document of ids gives an empty text, as an empty row of a text file does.
        """
        if isinstance(source_input, TextInput):
            return source_input

        return TextInput(
            label=source_input.label,
            size=source_input.size,
            stamp=source_input.stamp,
            content_digest=source_input.content_digest,
            texts=partial(self._decode, source_input),
            has_masks=partial(self._has_masks, source_input),
        )

    def _scan(self, array: TokenArray, position: int = 0, documents_before: int = 0) -> Iterator[TokenSpan]:
        """Yield the spans of a binary file, and refuse a document beyond the source's max_document_mb."""
        # A token is at least a byte, so the limit on bytes also bounds the tokens.
        max_document_tokens = int(self._config.max_document_mb * 1e6)
        scanner = ArrayScanner(
            array=array,
            separator=self.tokenizer.separator,
            max_document_tokens=max_document_tokens,
            key=self._key,
        )
        return scanner.spans(position, documents_before)

    def _scan_checked(self, array: TokenArray) -> Iterator[TokenSpan]:
        """Yield the spans of a whole binary file, and refuse ids outside the vocabulary."""
        for span in self._scan(array):
            check_ids_in_vocabulary(span.ids, self.tokenizer.size, array.label, array.dtype_hint)
            yield span

    def _masked_documents(self, array: TokenArray) -> Iterator[NDArray[np.integer]]:
        """Yield the documents of a binary file, with the complement of each id that its mask files leave out."""
        documents_before = 0
        for span in self._scan_checked(array):
            for error in self._id_encoder.find_span_errors(array, span).values():
                document_number = documents_before + error.row + 1
                raise UserError(f"Document {document_number:,} of {array.label} {error.text}")

            ids = span.ids.astype(np.int32)
            loss_masks = [mask.read_loss_mask(span.position, ids) for mask in array.masks]
            takes_loss = np.logical_and.reduce(loss_masks)
            masked_ids = np.where(takes_loss, ids, ~ids)
            yield from np.split(masked_ids, span.ends[:-1])
            documents_before += len(span.ends)

    def _has_masks(self, source_input: SourceInput) -> bool:
        """Return whether an input of ids really masks tokens. For a table, only the first rows are looked at."""
        if not isinstance(source_input, TokenRowsInput):
            return self.may_have_mask(source_input)
        first_rows = islice(source_input.rows(self.tokenizer.size), _MASK_PROBE_ROWS)
        return any(ids[1:].min(initial=0) < 0 for ids in first_rows)

    def _decode(self, source_input: SourceInput) -> Iterator[bytes]:
        """Yield the text of each document of an input of ids."""
        if isinstance(source_input, TokenRowsInput):
            for masked_ids in source_input.rows(self.tokenizer.size):
                ids = np.where(masked_ids < 0, ~masked_ids, masked_ids)
                yield from self._id_encoder.decode_documents(ids, ends=np.array([len(ids)]))
        else:
            assert isinstance(source_input, ArrayInput)
            for span in self._scan_checked(self.open_array(source_input)):
                yield from self._id_encoder.decode_documents(span.ids, span.ends)
