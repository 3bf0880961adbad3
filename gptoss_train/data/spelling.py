"""The text that ids stand for, many times faster than a tokenizer's own decoder gives it."""

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.tokenizer import Tokenizer

_WORD = 8


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = tokenizer.pieces
        self._sizes = np.array([len(piece) for piece in pieces], np.int32)
        self._heads = np.array([piece[:_WORD] for piece in pieces], f"S{_WORD}").view(np.uint64)
        self._rests = np.array([piece[_WORD : 2 * _WORD] for piece in pieces], f"S{_WORD}").view(np.uint64)
        self._pieces, self._firsts = np.frombuffer(b"".join(pieces), np.uint8), np.cumsum(self._sizes) - self._sizes
        self._adds_space = b"".join(pieces[token] for token in tokenizer.encode("a")) == b" a"

    def texts(self, ids: NDArray[np.integer], starts: NDArray[np.int64], stops: NDArray[np.int64]) -> list[memoryview]:
        """The UTF-8 of each `ids[start:stop]`."""
        ids = ids.astype(np.intp)
        sizes, edges = self._sizes.take(ids), np.zeros(len(ids) + 1, np.intp)
        np.cumsum(sizes, out=edges[1:], dtype=np.intp)
        text = np.zeros(edges[-1] + _WORD, np.uint8)
        # A word for every byte's place. What a word writes past its token's end, the next tokens' heads overwrite.
        words: NDArray[np.uint64] = np.ndarray(edges[-1] + 1, np.uint64, text, strides=(1,))
        longer = np.flatnonzero(sizes > _WORD)
        words[edges.take(longer) + _WORD] = self._rests.take(ids.take(longer))
        longest = longer[sizes.take(longer) > 2 * _WORD]  # so few that they go byte by byte
        counts = sizes[longest] - 2 * _WORD
        within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - 2 * _WORD, counts)
        text[np.repeat(edges[longest], counts) + within] = self._pieces[
            np.repeat(self._firsts[ids[longest]], counts) + within
        ]
        words[edges[:-1]] = self._heads.take(ids)
        begins, ends, view = edges[starts], edges[stops], text.data
        if self._adds_space:
            begins = begins + ((text[begins] == ord(" ")) & (begins < ends))
        return [view[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]
