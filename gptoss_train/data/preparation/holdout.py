"""Which text is held out, and the sample from which a tokenizer learns.

The choice rests on a digest of each text, so copies of a document fall on the same side, whatever their files.
"""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gptoss_train.data.sources.chat_reader import ConversationJson
from gptoss_train.data.sources.input_types import ChatInput, TextInput

SURVEY_BYTES = 32_000_000
FEWEST_SAMPLED_INPUTS = 16
USUAL_SHARE, SMALL_SOURCE_SHARE, WANTED_BYTES = 0.01, 0.05, 256_000


def text_hash(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def bare_text(text: bytes) -> bytes:
    """Return a text without what depends on its format: the white space around it, and the kind of its line ends."""
    bare = text.decode(errors="surrogateescape").lstrip("\ufeff").strip()
    return bare.replace("\r\n", "\n").replace("\r", "\n").encode(errors="surrogateescape")


@dataclass(frozen=True)
class Holdout:
    below: int = 0  # documents whose hash is lower are held out whole
    cut_hash: int | None = None  # a document too large for that, such as a corpus's only book,
    cut_at: int = 0  # is held out from this byte on

    def training_part(self, text: bytes) -> bytes:
        hashed = text_hash(text)
        return b"" if hashed < self.below else text[: self.cut_at] if hashed == self.cut_hash else text


class Sample:
    """About `budget` bytes of text, from inputs picked by their content and not by their names.

    Under a token cap it is the source's beginning instead, as the rest is never read. A token is at least a byte.
    """

    def __init__(self, inputs: list[TextInput], budget: int, max_tokens: float | None) -> None:
        self._inputs, self._budget, self._capped = inputs, min(budget, max_tokens or budget), bool(max_tokens)
        self.complete = True  # known after the iteration: whether that was all the text

    def __iter__(self) -> Iterator[bytes]:
        inputs, left = self._inputs, self._budget
        stored = sum(item.size for item in inputs) or 1
        for item in inputs if self._capped else sorted(inputs, key=lambda item: (item.content_digest(4096), item.size)):
            allowance = left if self._capped else self._budget * max(item.size / stored, 1 / FEWEST_SAMPLED_INPUTS)
            for text in filter(None, item.texts()):
                if min(allowance, left) <= 0:
                    self.complete = False
                    break
                yield text
                allowance, left = allowance - len(text), left - len(text)
            if left <= 0 and not self.complete:
                return


class HeldOutHashes:
    """The text that several sources hold out, as far as that is known before they are tokenized."""

    def __init__(self) -> None:
        self._first_bytes: dict[int, int] = {}  # for a cut document's hash, the byte from which it is held out
        self._bare: set[int] = set()  # the hashes of the bare texts that are held out whole
        self._answers: set[int] = set()  # the hashes of conversations' answers, which copies.py explains
        self._last_answers: set[int] = set()
        self._below = 0

    def _add(self, texts: Iterable[bytes]) -> None:
        for text in texts:
            self._bare.add(text_hash(bare_text(text)))
            if isinstance(text, ConversationJson):
                self._answers.update(text.answer_hashes)
                self._last_answers.update(text.answer_hashes[-1:])

    def _is_copy(self, answers: list[int]) -> bool:
        return not (self._answers.isdisjoint(answers[-1:]) and self._last_answers.isdisjoint(answers))

    def add_inputs(self, inputs: list[TextInput]) -> None:
        """Hold out all the text of these inputs."""
        self._add(text for item in inputs for text in item.texts())

    def add_share(self, holdout: Holdout, inputs: list[TextInput], max_tokens: float | None) -> None:
        """Hold out a source's share. A large source is not read to its end: any document that it might hold out is."""
        if holdout.cut_hash is not None:
            before = self._first_bytes.get(holdout.cut_hash, holdout.cut_at)
            self._first_bytes[holdout.cut_hash] = min(before, holdout.cut_at)
        if holdout.below:
            sample = Sample(inputs, SURVEY_BYTES, max_tokens)
            self._add(text for text in sample if text_hash(text) < holdout.below)
            if not sample.complete:
                self._below = max(self._below, holdout.below)

    def trainable_bytes(self, text: bytes) -> int:
        """Return how many bytes of a document come before any that is held out."""
        hashed = text_hash(text)
        if hashed < self._below or text_hash(bare_text(text)) in self._bare:
            return 0
        if isinstance(text, ConversationJson) and self._answers and self._is_copy(text.answer_hashes):
            return 0
        return self._first_bytes.get(hashed, len(text))


def choose_holdout(inputs: list[TextInput], share: float | None, max_tokens: float | None, spelt: bool) -> Holdout:
    """The documents with the lowest hashes, to about `share` of the text: never nothing, and never everything.

    The sizes of `spelt` inputs are those of ids, and say little of their shares of the text. A conversation is never
    cut in two, so nothing is held out of a single one.
    """
    if share == 0:
        return Holdout()
    samples = [Sample(inputs, SURVEY_BYTES, max_tokens)]
    if spelt and not max_tokens:
        samples.insert(0, Sample(inputs, SURVEY_BYTES, SURVEY_BYTES))  # all of it, if it is small
    for sample in samples:
        pairs = array("Q", (number for text in sample for number in (text_hash(text), len(text))))
        if sample.complete:
            break
    if not pairs:
        return Holdout()
    surveyed = np.array(pairs, np.uint64).reshape(-1, 2)
    distinct, first, copies = np.unique(surveyed[:, 0], return_index=True, return_counts=True)
    hashes, sizes = distinct.tolist(), surveyed[first, 1].astype(np.int64)
    ends = np.cumsum(sizes * copies)
    if share is None:
        share = min(max(WANTED_BYTES / int(ends[-1]), USUAL_SHARE), SMALL_SOURCE_SHARE)
    wanted = share * int(ends[-1])
    uncut = isinstance(inputs[0], ChatInput) or inputs[0].has_masks()
    if not sample.complete:
        below = int(share * 2**64)
        if uncut:
            return Holdout(max(below, hashes[0] + 1))
        if hashes[0] < below <= hashes[-1]:
            return Holdout(below)
        return Holdout(min(below, hashes[0]), hashes[0], int(sizes[0] - min(wanted, sizes[0] / 2)))
    last = int(np.searchsorted(ends, wanted))  # the document that reaches the share
    if uncut:
        return Holdout(min(hashes[last] + 1, hashes[-1]))
    excess = int(ends[last]) - wanted
    if excess <= wanted / 2 and last + 1 < len(hashes):
        return Holdout(hashes[last] + 1)
    return Holdout(hashes[last], hashes[last], int(excess / copies[last]))
