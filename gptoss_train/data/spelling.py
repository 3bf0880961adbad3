"""The text that ids stand for, many times faster than a tokenizer's own decoder gives it."""

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.tokenizer import Tokenizer

_WORD = 8


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = tokenizer.pieces
        self._sizes = np.array([len(piece) for piece in pieces], np.int32)
        words = -(-self._sizes // _WORD)
        self._first_words = np.cumsum(words + 1) - words - 1  # one to spare, so that an empty piece has one
        padded = (piece.ljust((count + 1) * _WORD, b"\0") for piece, count in zip(pieces, words.tolist(), strict=True))
        self._words = np.frombuffer(b"".join(padded), np.uint64)
        self._heads = self._words[self._first_words]
        self._adds_space = b"".join(pieces[token] for token in tokenizer.encode("a")) == b" a"

    def texts(self, ids: NDArray[np.integer], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[memoryview]:
        """The UTF-8 of each `ids[start:stop]`."""
        ids = ids.astype(np.intp)
        sizes, edges = self._sizes.take(ids), np.zeros(len(ids) + 1, np.intp)
        np.cumsum(sizes, out=edges[1:], dtype=np.intp)
        text = np.zeros(edges[-1] + _WORD, np.uint8)
        # A word for every byte's place. What a word writes past its token's end, the next tokens' heads overwrite.
        words: NDArray[np.uint64] = np.ndarray(edges[-1] + 1, np.uint64, text, strides=(1,))
        longer, done = np.flatnonzero(sizes > _WORD), 1
        while len(longer):
            words[edges[longer] + done * _WORD] = self._words[self._first_words[ids[longer]] + done]
            done += 1
            longer = longer[sizes[longer] > done * _WORD]
        words[edges[:-1]] = self._heads.take(ids)
        begins, ends, view = edges[starts], edges[stops], text.data
        if self._adds_space:
            begins = begins + ((text[begins] == ord(" ")) & (begins < ends))
        return [view[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]
