"""Finding the copies of held-out conversations that their rows' hashes do not show.

Two conversations are copies if the last answer of one is also learnt in the other, after the same messages. That covers
another spelling, further turns and fewer turns. Conversations that only open alike, as with a greeting, are not copies.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from gptoss_train.data.preparation.sorting import equal_pairs
from gptoss_train.data.store.shards import MAX_ANSWER_HASHES
from gptoss_train.data.store.tokens import TokenStore

Hashes = NDArray[np.uint64]
Rows = tuple[Hashes, Hashes]  # the hash of each row, and those of its answers, with the last in the last column

_NONE = np.empty(0, np.uint64)


def conversations_in(store: TokenStore) -> Iterator[Rows]:
    """Yield the conversations of a store, a bounded number at a time."""
    for shard in store.shards:
        for records, _ in shard.documents() if shard.state.has_answers else ():
            first_of_row = records[records["skipped"] >= 0]
            yield first_of_row["hash"], first_of_row["answers"]


def conversations_among(store: TokenStore, hashes: Iterable[Hashes], below: int = 0) -> Iterator[Rows]:
    """Yield the conversations of a store that have one of these hashes, or a hash under `below`."""
    if not any(shard.state.has_answers for shard in store.shards):
        return
    wanted = np.concatenate([_NONE, *hashes])
    for rows, answers in conversations_in(store):
        is_wanted = np.isin(rows, wanted) | (rows < np.uint64(below))
        yield rows[is_wanted], answers[is_wanted]


class HeldOutConversations:
    def __init__(self, held_out: Iterable[Rows]) -> None:
        chunks = [(_NONE, np.empty((0, MAX_ANSWER_HASHES), np.uint64)), *held_out]
        rows = np.concatenate([rows for rows, _ in chunks])
        answers = np.concatenate([answers for _, answers in chunks])
        self._is_empty = not len(rows)
        self._by_last = _ByAnswer(rows, answers[:, -1])
        self._by_any = _ByAnswer(*_each_answer(rows, answers))

    def copies_in(self, store: TokenStore) -> tuple[Hashes, Hashes]:
        """Return the hashes of a store's copies, and beside each that of a held-out conversation that it copies."""
        pairs = [(_NONE, _NONE)]
        for rows, answers in () if self._is_empty else conversations_in(store):
            pairs.append(self._by_any.join(rows, answers[:, -1]))
            pairs.append(self._by_last.join(*_each_answer(rows, answers)))
        copies, originals = zip(*pairs, strict=True)
        return np.concatenate(copies), np.concatenate(originals)


def _each_answer(rows: Hashes, answers: Hashes) -> tuple[Hashes, Hashes]:
    """Return a row's hash for each of its answers, and those answers."""
    is_new = np.ones(answers.shape, bool)
    is_new[:, 1:] = answers[:, 1:] != answers[:, :-1]
    return rows.repeat(is_new.sum(axis=1)), answers[is_new]


class _ByAnswer:
    """Rows, sorted by the hash of an answer."""

    def __init__(self, rows: Hashes, answers: Hashes) -> None:
        distinct = np.unique(np.stack([answers, rows], axis=1), axis=0)
        self._answers = distinct[:, 0].copy()
        self._rows = distinct[:, 1]

    def join(self, rows: Hashes, answers: Hashes) -> tuple[Hashes, Hashes]:
        """Pair each of `rows` with every known row that has the same answer."""
        places, known = equal_pairs(answers, self._answers)
        return rows[places], self._rows[known]
