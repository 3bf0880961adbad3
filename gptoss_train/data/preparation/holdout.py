"""Chooses the documents of a source that are held out, and samples the text from which a tokenizer learns.

The choice rests on a hash of each text: the documents with the lowest hashes are held out. Copies of a document
are therefore all held out or all trained on, whatever files they are in.

The choice is made before the source is tokenized, from a *survey*, which hashes a sample of `SURVEY_BYTES` of its text.
That is all of a small source, so `val_fraction` is then met closely. A large source holds out that fraction of the
range of hashes, so each document can be tested by itself.
"""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.cache import DataCache
from gptoss_train.data.sources.chat_reader import ConversationJson
from gptoss_train.data.sources.input_types import ChatInput, SourceInput, TextInput

SURVEY_BYTES = 32_000_000  # The text that is read in order to choose what a source holds out.

# With no val_fraction, a small source holds out more than the default fraction, to reach this much text.
_DEFAULT_FRACTION = 0.01
_MAX_DEFAULT_FRACTION = 0.05
_TARGET_HELD_OUT_BYTES = 256_000

_MIN_INPUT_QUOTA = 1 / 16  # Even a small input may fill this fraction of a sample, so that few inputs need opening.
_ORDERING_BYTES = 4096  # A digest of so many leading bytes decides the order in which inputs are sampled.


def text_hash(text: bytes) -> int:
    """Return the 64-bit hash by which a document is known."""
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little")


def normalize_text(text: bytes) -> bytes:
    """Return a text without what depends on its file format: a BOM, the white space around it, and CR line ends."""
    decoded = text.decode(errors="surrogateescape").lstrip("\ufeff").strip()
    decoded = decoded.replace("\r\n", "\n").replace("\r", "\n")
    return decoded.encode(errors="surrogateescape")


def text_inputs(inputs: Sequence[SourceInput]) -> list[TextInput]:
    """Return the inputs that hold text or conversations, and not token ids."""
    return [source_input for source_input in inputs if isinstance(source_input, TextInput)]


@dataclass(frozen=True)
class HoldoutRule:
    """Says which documents of a source are held out. By default none is.

    The rule is cached as JSON, so no field may be renamed.

    Attributes:
        below: Documents with a lower hash are held out whole.
        cut_hash: The hash of one further document, which is *cut* in two so that only its end is held out. It is too
            large to hold out whole, as when the corpus is a single book.
        cut_at: The byte from which that document is held out.
    """

    below: int = 0
    cut_hash: int | None = None
    cut_at: int = 0

    def training_part(self, text: bytes) -> bytes:
        """Return the part of a document that is not held out."""
        document_hash = text_hash(text)
        if document_hash < self.below:
            return b""
        if document_hash == self.cut_hash:
            return text[: self.cut_at]
        return text


class TextSample:
    """Iterates over about `budget` bytes of text, from inputs that are ordered by their content and not their names.

    Args:
        inputs: The inputs. Each gives its first documents, up to a share of the budget that follows its size.
        budget: The bytes of text to take. The last document may go beyond it.
        max_tokens: If it is set, the sample is the source's beginning instead, since a run uses only that many of its
            tokens. A token is at least a byte, so no more than so many bytes are taken.
    """

    def __init__(self, inputs: list[TextInput], budget: int, max_tokens: float | None) -> None:
        self._inputs = inputs
        self._budget = min(budget, max_tokens or budget)
        self._takes_beginning = bool(max_tokens)
        self.is_complete = True  # Whether the sample was all the text. It is known only after the iteration.

    def __iter__(self) -> Iterator[bytes]:
        inputs = self._inputs
        if not self._takes_beginning:
            inputs = sorted(inputs, key=lambda entry: (entry.content_digest(_ORDERING_BYTES), entry.size))
        total_size = sum(text_input.size for text_input in inputs) or 1

        remaining = self._budget
        for text_input in inputs:
            allowance = remaining
            if not self._takes_beginning:
                allowance = self._budget * max(text_input.size / total_size, _MIN_INPUT_QUOTA)
            for text in filter(None, text_input.texts()):
                if min(allowance, remaining) <= 0:
                    self.is_complete = False
                    break
                yield text
                allowance -= len(text)
                remaining -= len(text)
            if remaining <= 0 and not self.is_complete:
                return


class HeldOutFilter:
    """Recognizes the text that several sources hold out, as far as that can be known before they are tokenized.

    It keeps held-out text out of the sample from which a BPE learns. overlap.py does the same for training, on tokens.
    """

    def __init__(self) -> None:
        self._below = 0  # Every document with a lower hash counts as held out.
        self._normalized_hashes: set[int] = set()  # The documents that are held out whole.
        self._cut_at: dict[int, int] = {}  # For the hash of a cut document, the byte from which it is held out.
        # The hashes of the answers of held-out conversations. duplicates.py explains how they show copies.
        self._answers: set[int] = set()
        self._last_answers: set[int] = set()

    def add_inputs(self, inputs: list[TextInput]) -> None:
        """Hold out all the text of these inputs."""
        for text_input in inputs:
            self._add_texts(text_input.texts())

    def add_share(self, rule: HoldoutRule, inputs: list[TextInput], max_tokens: float | None) -> None:
        """Hold out the share that `rule` takes of a source's training inputs.

        Args:
            rule: The source's rule.
            inputs: The source's training inputs, of which a sample is read to learn the held-out texts themselves.
            max_tokens: The source's setting of that name.
        """
        if rule.cut_hash is not None:
            earlier_cut = self._cut_at.get(rule.cut_hash, rule.cut_at)
            self._cut_at[rule.cut_hash] = min(earlier_cut, rule.cut_at)
        if not rule.below:
            return

        sample = TextSample(inputs, SURVEY_BYTES, max_tokens)
        self._add_texts(text for text in sample if text_hash(text) < rule.below)
        if not sample.is_complete:
            # A large source is not read to its end, so every document that it might hold out counts.
            self._below = max(self._below, rule.below)

    def trainable_bytes(self, text: bytes) -> int:
        """Return how many bytes of a document come before any that is held out."""
        document_hash = text_hash(text)
        if document_hash < self._below or text_hash(normalize_text(text)) in self._normalized_hashes:
            return 0
        if isinstance(text, ConversationJson) and self._answers and self._is_copy(text.answer_hashes):
            return 0
        return self._cut_at.get(document_hash, len(text))

    def _add_texts(self, texts: Iterable[bytes]) -> None:
        for text in texts:
            self._normalized_hashes.add(text_hash(normalize_text(text)))
            if isinstance(text, ConversationJson):
                self._answers.update(text.answer_hashes)
                self._last_answers.update(text.answer_hashes[-1:])

    def _is_copy(self, answers: list[int]) -> bool:
        """Return whether a conversation, given as its answers' hashes, is a prefix or extension of a held-out one."""
        is_shorter_copy = not self._answers.isdisjoint(answers[-1:])
        is_longer_copy = not self._last_answers.isdisjoint(answers)
        return is_shorter_copy or is_longer_copy


@dataclass(frozen=True)
class _Survey:
    """The distinct documents in a sample of a source, by rising hash.

    Attributes:
        hashes: The hash of each document.
        sizes: The bytes of each.
        counts: How often each occurs.
        is_complete: Whether the sample was the whole source.
    """

    hashes: list[int]
    sizes: NDArray[np.int64]
    counts: NDArray[np.intp]
    is_complete: bool


def make_holdout_rule(
    cache: DataCache,
    key: str,
    inputs: list[TextInput],
    config: SourceConfig,
) -> HoldoutRule:
    """Return the `HoldoutRule` that the cache has under `key`. If there is none, choose one and store it.

    Args:
        cache: The rule is stored there, so every job and every later launch holds out the same text.
        key: A digest of the inputs and of the settings that affect the choice.
        inputs: The source's training inputs, as text.
        config: The source's settings, which give `val_fraction`, `max_tokens` and its kind.
    """
    path = cache.record_path("holdout", key)
    record = cache.read_or_compute(path, lambda: asdict(_choose_rule(inputs, config)))
    return HoldoutRule(**record)


def _choose_rule(inputs: list[TextInput], config: SourceConfig) -> HoldoutRule:
    """Hold out the documents with the lowest hashes, up to about `val_fraction` of the text.

    Unless `val_fraction` is 0, the rule holds out some text and leaves some for training. The exception is a source of
    one conversation, which cannot be cut in two and so holds nothing out.
    """
    share = config.val_fraction
    if share == 0:
        return HoldoutRule()

    survey = _survey(inputs, config)
    if survey is None:
        return HoldoutRule()

    total_bytes = int(survey.sizes @ survey.counts)
    if share is None:
        share = min(max(_TARGET_HELD_OUT_BYTES / total_bytes, _DEFAULT_FRACTION), _MAX_DEFAULT_FRACTION)
    target_bytes = share * total_bytes
    may_cut = not isinstance(inputs[0], ChatInput) and not inputs[0].has_masks()
    if survey.is_complete:
        return _rule_for_small_source(survey, target_bytes, may_cut)
    return _rule_for_large_source(survey, share, target_bytes, may_cut)


def _survey(inputs: list[TextInput], config: SourceConfig) -> _Survey | None:
    """Hash a sample of a source's documents. Returns None if it has none."""
    samples = [TextSample(inputs, SURVEY_BYTES, config.max_tokens)]
    if config.kind == "tokens" and not config.max_tokens:
        # Files of token ids arrive here decoded to text, and their sizes say little about how much text each has. So
        # first try to read them all from the start, which `max_tokens` brings about. That succeeds for a small source.
        samples.insert(0, TextSample(inputs, SURVEY_BYTES, max_tokens=SURVEY_BYTES))

    for sample in samples:
        hashes = array("Q")
        sizes = array("q")
        for text in sample:
            hashes.append(text_hash(text))
            sizes.append(len(text))
        if sample.is_complete:
            break

    if not hashes:
        return None

    distinct, first_occurrences, counts = np.unique(
        np.array(hashes, np.uint64),
        return_index=True,
        return_counts=True,
    )
    return _Survey(
        hashes=distinct.tolist(),
        sizes=np.array(sizes, np.int64)[first_occurrences],
        counts=counts,
        is_complete=sample.is_complete,
    )


def _rule_for_large_source(
    survey: _Survey,
    share: float,
    target_bytes: float,
    may_cut: bool,
) -> HoldoutRule:
    """Hold out the lowest `share` of the range of hashes. The sample only ensures that neither split is empty.

    Args:
        survey: A sample of the source.
        share: The fraction of the text to hold out.
        target_bytes: That fraction of the sample, in bytes.
        may_cut: Whether a document may be cut in two. Conversations and documents with loss masks may not.
    """
    below = int(share * 2**64)
    lowest_hash = survey.hashes[0]
    if not may_cut:
        return HoldoutRule(below=max(below, lowest_hash + 1))
    if lowest_hash < below <= survey.hashes[-1]:
        return HoldoutRule(below=below)

    # One of the two splits has none of the sampled documents, so a document is cut to give it some text.
    size = survey.sizes[0]
    return HoldoutRule(
        below=min(below, lowest_hash),
        cut_hash=lowest_hash,
        cut_at=int(size - min(target_bytes, size / 2)),
    )


def _rule_for_small_source(survey: _Survey, target_bytes: float, may_cut: bool) -> HoldoutRule:
    """Hold out documents by rising hash until they reach `target_bytes`. Cut the last if it overshoots by much."""
    cumulative_bytes = np.cumsum(survey.sizes * survey.counts)
    last = int(np.searchsorted(cumulative_bytes, target_bytes))
    last_hash = survey.hashes[last]
    if not may_cut:
        return HoldoutRule(below=min(last_hash + 1, survey.hashes[-1]))

    excess_bytes = int(cumulative_bytes[last]) - target_bytes
    leaves_training_text = last + 1 < len(survey.hashes)
    if excess_bytes <= target_bytes / 2 and leaves_training_text:
        return HoldoutRule(below=last_hash + 1)
    return HoldoutRule(below=last_hash, cut_hash=last_hash, cut_at=int(excess_bytes / survey.counts[last]))
