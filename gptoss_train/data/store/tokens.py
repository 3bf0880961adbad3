"""Reading documents out of shards."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.store.checksums import CheckedFile
from gptoss_train.data.store.shards import NO_SEPARATOR_FLAG, TOKENS_FILE, Shard
from gptoss_train.data.tokenizer.core import Tokenizer

MOST_OPEN_SHARDS = 64


class TokenStore:
    """The ids of several shards, addressed as if they lay end to end."""

    def __init__(self, shards: list[Shard], tokenizer: Tokenizer) -> None:
        self.shards, self._separator, self._vocabulary = shards, tokenizer.separator, tokenizer.size
        self.has_conversations = any(shard.state.conversations for shard in shards)
        self.starts = [0, *accumulate(shard.span for shard in shards)]
        self._dtypes = [np.dtype(shard.state.dtype) for shard in shards]
        self._open = lru_cache(MOST_OPEN_SHARDS)(lambda number: CheckedFile(shards[number].file(TOKENS_FILE)))

    def shard_at(self, start: int) -> int:
        return bisect_right(self.starts, start % NO_SEPARATOR_FLAG, hi=len(self.shards)) - 1

    def shards_at(self, starts: NDArray[np.int64]) -> NDArray[np.intp]:
        return np.searchsorted(self.starts[:-1], starts % NO_SEPARATOR_FLAG, "right") - 1

    def read(self, start: int, count: int, to_the_end: bool = True) -> NDArray[np.integer]:
        """`count` tokens from within one document. `to_the_end` says whether they reach its last."""
        closes = to_the_end and start >= NO_SEPARATOR_FLAG
        number = self.shard_at(start)
        dtype, shard = self._dtypes[number], self.shards[number]
        offset = (start % NO_SEPARATOR_FLAG - self.starts[number]) * dtype.itemsize
        ids = np.frombuffer(
            self._open(number).read(offset, (count - closes) * dtype.itemsize) if count > closes else b"", dtype
        )
        if not shard.state.seals and ids.max() >= self._vocabulary:
            raise shard.file(TOKENS_FILE).damaged(f"is damaged: it has the id {ids.max()}, which no text gives")
        return np.append(ids.astype(np.int64), self._separator) if closes else ids
