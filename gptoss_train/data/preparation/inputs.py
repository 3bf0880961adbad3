"""Reading any kind of input with a given tokenizer."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.preparation.batches import Batches, Job, batched, is_blank
from gptoss_train.data.preparation.conversations import encode_conversations
from gptoss_train.data.preparation.token_scan import TokenSpan, scan
from gptoss_train.data.sources.input_types import ArrayInput, ChatInput, SourceInput, TextInput, TokenRowsInput
from gptoss_train.data.sources.mask_files import DATATROVE_MASK
from gptoss_train.data.sources.token_arrays import TokenArray, check_ids_in_vocabulary
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

_PROBED_DOCUMENTS = 256


class InputReader:
    def __init__(self, key: str, config: SourceConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.batches = tokenizer, Batches(key, config, tokenizer)
        self.is_first_reader = config.is_first_reader
        self.fingerprint = tokenizer.fingerprint_for(config.kind)
        self._key, self._limit = key, int(config.max_document_mb * 1e6)  # a token is at least a byte

    def array(self, item: ArrayInput) -> TokenArray:
        return item.array(self.tokenizer.size)

    def spans(self, array: TokenArray, position: int = 0, rows: int = 0) -> Iterator[TokenSpan]:
        return scan(array, self.tokenizer.separator, self._limit, self._key, position, rows)

    def rows(self, item: SourceInput) -> Iterator[bytes] | Iterator[NDArray[np.integer]]:
        if isinstance(item, ArrayInput):
            return self._masked_documents(self.array(item))
        assert isinstance(item, TextInput | TokenRowsInput)
        return item.texts() if isinstance(item, TextInput) else item.rows(self.tokenizer.size)

    def _masked_documents(self, array: TokenArray) -> Iterator[NDArray[np.integer]]:
        """Yield the documents of a binary file, with the complement of each id that its masks leave out."""
        done = 0
        for span in self.spans(array):
            check_ids_in_vocabulary(span.ids, self.tokenizer.size, array.label, array.dtype_hint)
            for row, fault in self.batches.span_faults(array, span).values():
                raise UserError(f"Document {done + row + 1:,} of {array.label} {fault}")
            ids = span.ids.astype(np.int32)
            learnt = np.logical_and.reduce([mask.read_loss_mask(span.position, ids) for mask in array.masks])
            yield from np.split(np.where(learnt, ids, ~ids), span.ends[:-1])
            done += len(span.ends)

    def may_mask(self, item: SourceInput) -> bool:
        """Return whether an input of ids may have tokens that are not predicted."""
        if isinstance(item, ArrayInput):
            return bool(self.array(item).masks)
        return isinstance(item, TokenRowsInput) and item.may_mask()

    def masks_prompts(self, item: SourceInput) -> bool:
        """Return whether its masked documents are prompts and answers. datatrove's are text, which may be cut."""
        masks = self.array(item).masks if isinstance(item, ArrayInput) else ()
        return not any(mask.label.endswith(DATATROVE_MASK) for mask in masks)

    def jobs(self, item: SourceInput, rows: Iterable[Any]) -> Iterator[Job]:
        """For the rows of inputs like `item`."""
        if isinstance(item, ChatInput):
            return ((partial(encode_conversations, self._chat, batch), size) for batch, size in batched(rows))
        return self.batches.of_texts(rows) if isinstance(item, TextInput) else self.batches.of_rows(rows)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def as_text(self, item: SourceInput) -> TextInput:
        """Ids are spelt out, so that the same documents are held out whichever way they come."""
        if isinstance(item, TextInput):
            return item
        return TextInput(
            item.label,
            item.size,
            item.stamp,
            item.content_digest,
            partial(self._spelt, item),
            partial(self._has_masks, item),
        )

    def _has_masks(self, item: SourceInput) -> bool:
        if not isinstance(item, TokenRowsInput):
            return self.may_mask(item)
        return any(ids[1:].min(initial=0) < 0 for ids in islice(item.rows(self.tokenizer.size), _PROBED_DOCUMENTS))

    def _spelt(self, item: SourceInput) -> Iterator[bytes]:
        for ids, ends in self._runs(item):
            yield from (b"" if is_blank(text) else bytes(text) for text in self.batches.spell(ids, ends)[0])

    def _runs(self, item: SourceInput) -> Iterator[tuple[NDArray[np.integer], NDArray[np.int64]]]:
        if isinstance(item, TokenRowsInput):
            for marked in item.rows(self.tokenizer.size):
                yield np.where(marked < 0, ~marked, marked), np.array([len(marked)])
            return
        assert isinstance(item, ArrayInput)
        for span in self.spans(array := self.array(item)):
            check_ids_in_vocabulary(span.ids, self.tokenizer.size, array.label, array.dtype_hint)
            yield span.ids, span.ends
