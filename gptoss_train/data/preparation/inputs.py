"""Reading any kind of input with a given tokenizer."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.chat.encoder import ChatEncoder
from gptoss_train.data.preparation.batches import Batches, Job, batched, is_blank
from gptoss_train.data.preparation.conversations import encode_conversations
from gptoss_train.data.preparation.scan import Span, scan
from gptoss_train.data.sources.arrays import TokenArray, check_ids
from gptoss_train.data.sources.source import ArrayInput, ChatInput, Input, RowsInput, TextInput
from gptoss_train.data.tokenizer import Tokenizer


class InputReader:
    def __init__(self, key: str, config: SourceConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.batches = tokenizer, Batches(tokenizer)
        self.fingerprint = tokenizer.fingerprint_for(config.kind)
        self._key, self._limit = key, int(config.max_document_mb * 1e6)  # a token is at least a byte

    def array(self, item: ArrayInput) -> TokenArray:
        return item.array(self.tokenizer.size)

    def spans(self, array: TokenArray, position: int = 0, rows: int = 0) -> Iterator[Span]:
        return scan(array, self.tokenizer.separator, self._limit, self._key, position, rows)

    def rows(self, item: Input) -> Iterator[bytes] | Iterator[NDArray[np.integer]]:
        assert isinstance(item, TextInput | RowsInput)
        return item.texts() if isinstance(item, TextInput) else item.rows(self.tokenizer.size)

    def jobs(self, item: Input, rows: Iterable[Any]) -> Iterator[Job]:
        """For the rows of inputs like `item`."""
        if isinstance(item, ChatInput):
            return ((partial(encode_conversations, self._chat, batch), size) for batch, size in batched(rows))
        return self.batches.of_texts(rows) if isinstance(item, TextInput) else self.batches.of_rows(rows)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)

    def as_text(self, item: Input) -> TextInput:
        """Ids are spelt out, so that the same documents are held out whichever way they come."""
        if isinstance(item, TextInput):
            return item
        return TextInput(item.label, item.size, item.stamp, item.content, partial(self._spelt, item))

    def _spelt(self, item: Input) -> Iterator[bytes]:
        for ids, ends in self._runs(item):
            yield from (b"" if is_blank(text) else bytes(text) for text in self.batches.spell(ids, ends)[0])

    def _runs(self, item: Input) -> Iterator[tuple[NDArray[np.integer], NDArray[np.int64]]]:
        if isinstance(item, RowsInput):
            yield from ((ids, np.array([len(ids)])) for ids in item.rows(self.tokenizer.size))
            return
        assert isinstance(item, ArrayInput)
        for span in self.spans(array := self.array(item)):
            check_ids(span.ids, self.tokenizer.size, array.label, array.hint)
            yield span.ids, span.ends
