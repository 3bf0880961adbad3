"""The fields of a row that say which of its tokens are learnt, and where its documents end.

They are those of transformers' collators, TRL, axolotl, LLaMA-Factory, NeMo and verl. Another field that has a number
for each token may mean the same, and so is refused unless it is known to be harmless.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.errors import UserError

IDS = "input_ids"
ATTENTION_MASK = "attention_mask"  # 0 on padding. A packed row may number its documents 1, 2, 3 in it.
LABELS = ("labels", "label", "label_ids", "targets", "target_ids")  # the ids, or the next ids, and -100
SHIFTED_LABELS = "shift_labels"
LOSS_MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "response_mask", "loss_mask",
    "loss_masks", "label_mask", "labels_mask", "target_mask", "loss_weight", "loss_weights", "weights", "weight",
    "sample_weight",
)  # fmt: skip
ROW_WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_mask")
PROMPT_LENGTHS = ("prompt_length", "prompt_len", "answer_start_idx")
POSITIONS = "position_ids"
DOCUMENT_NUMBERS = ("document_ids", "doc_ids", "segment_ids", "sequence_ids", "seq_idx")
DOCUMENT_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens")
DOCUMENT_STARTS = ("cu_seqlens", "seq_start_id")
HARMLESS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "word_ids", "overflow_to_sample_mapping")

MASKING = frozenset((*LABELS, SHIFTED_LABELS, *LOSS_MASKS, *PROMPT_LENGTHS))
_HEEDED = MASKING.union(ROW_WEIGHTS, DOCUMENT_NUMBERS, DOCUMENT_LENGTHS, DOCUMENT_STARTS, (ATTENTION_MASK, POSITIONS))
_SOUNDS_LIKE_A_MASK = re.compile("mask|loss", re.IGNORECASE)

# A row of text cannot heed these, since they count another tokenizer's tokens or weigh the whole row.
TEXT_ROW_FIELDS = frozenset(("labels", "no_loss_ranges", "loss", *LOSS_MASKS, *ROW_WEIGHTS)) - {"weights"}

Flags = NDArray[np.bool_]
IdCheck = Callable[[NDArray[np.integer]], None]  # refuses ids that the tokenizer lacks


class UnsupportedFieldError(UserError):
    """The refusal of a row, with its place, for a field that cannot be heeded."""


class FieldError(UserError):
    """A field that cannot be heeded."""

    def __init__(self, name: str, fault: str) -> None:
        super().__init__(f"'{name}' {fault}")
        self.name = name

    def at(self, where: str, key: str, advice: str = "Mend the row") -> UnsupportedFieldError:
        """Return the error for the user, with the row's place and the key of its source."""
        return UnsupportedFieldError(
            f"{where}: {self}. {advice}, or train without that field: '{key}.ignore_fields=[{self.name}]'."
        )


class TokenFields:
    """Makes documents of the rows of one source. A token that is not predicted becomes the complement of its id."""

    def __init__(self, ids_field: str, config: SourceConfig) -> None:
        self._ids_field = ids_field
        self._ignored = config.ignore_fields
        self._is_first_reader = config.is_first_reader
        # `chosen_input_ids` goes with `chosen_labels`.
        self._prefix = ids_field.removesuffix(IDS) if ids_field.endswith(IDS) else ""

    def wanted(self, name: str, is_list: bool) -> bool:
        """Return whether a field must be looked at. `is_list` says whether it holds lists."""
        if self._is_first_reader:
            return name == ATTENTION_MASK
        if name == self._ids_field or name in self._ignored or not name.startswith(self._prefix):
            return False
        name = name.removeprefix(self._prefix)
        return name in _HEEDED or (is_list and name not in HARMLESS)

    def may_mask(self, name: str) -> bool:
        return self.wanted(name, False) and name.removeprefix(self._prefix) in MASKING

    def documents(
        self, ids: NDArray[np.integer], fields: Mapping[str, Any], is_first: bool, check: IdCheck
    ) -> list[NDArray[Any]]:
        """Return a row's documents. `fields` are its wanted ones, and `is_first` marks the first row of a file."""
        if not fields:
            check(ids)
            return [ids]
        try:
            if self._is_first_reader:
                check(real := ids[_Row(ids, fields).real])
                return [real]
            row = _Row(ids, {name.removeprefix(self._prefix): value for name, value in fields.items()})
            row.check_unknown_fields(is_first)
            return row.documents(check)
        except FieldError as error:
            error.name = error.name if error.name in fields else self._prefix + error.name
            raise


class _Row:
    def __init__(self, ids: NDArray[np.integer], fields: Mapping[str, Any]) -> None:
        self._ids, self._fields = ids, fields
        self._attention = self._per_token(ATTENTION_MASK)
        self.real: Flags = np.ones(len(ids), bool) if self._attention is None else self._attention != 0

    def check_unknown_fields(self, is_first: bool) -> None:
        """Only a file's first row is judged by lengths, as any list is as long as some row by chance."""
        for name in sorted(self._fields.keys() - _HEEDED):
            value = self._fields[name]
            if not len(value) or isinstance(value[0], str):
                continue
            if _SOUNDS_LIKE_A_MASK.search(name) or (is_first and len(value) == len(self._ids) > 1):
                raise FieldError(name, "is unknown, and may say which tokens to learn, as 'labels' and 'loss_mask' do")

    def documents(self, check: IdCheck) -> list[NDArray[Any]]:
        if not all(map(self._counts, ROW_WEIGHTS)) or not self.real.any():
            return [self._ids[:0]]
        ids, learnt, starts = self._ids[self.real], self._learnt()[self.real], self._starts()
        next_ids = self._shifted_labels(starts)
        documents = []
        for start, stop in pairwise([0, *starts.tolist(), len(ids)]):
            own, flags = ids[start:stop].astype(np.int64), learnt[start:stop]
            if next_ids is not None:  # each flag is about the token after its own
                own = np.append(own, int(next_ids[stop - 1])) if flags[-1] else own
                flags = np.append(True, flags)[: len(own)]
            check(own)
            documents.append(np.where(flags, own, ~own))
        return documents

    def _counts(self, name: str) -> bool:
        """Return whether a weight of the whole row lets it be trained on."""
        weight = self._fields.get(name)
        if not isinstance(weight, int | float):
            return True
        if weight not in (0, 1):
            raise FieldError(name, f"is {weight:g}, and only weights of 0 and 1 can be heeded")
        return bool(weight)

    def _labels(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield the fields of labels. A single number or a word there is a class, and is harmless."""
        for name in (*LABELS, SHIFTED_LABELS):
            value = self._fields.get(name)
            has_one_for_each = isinstance(value, list | np.ndarray) and len(value) == len(self._ids)
            if (has_one_for_each or _is_list_of_numbers(value)) and (labels := self._per_token(name)) is not None:
                yield name, labels

    def _shifted_labels(self, starts: NDArray[np.intp]) -> NDArray[Any] | None:
        """Return the labels if they are the next tokens, as Megatron's are, and not the tokens themselves."""
        ids = self._ids[self.real]
        shifted, has_unshifted = None, False
        for name, every in self._labels():
            labels = every[self.real]
            hidden = labels < 0
            if name != SHIFTED_LABELS and (hidden | (labels == ids)).all():
                has_unshifted = True
                continue
            is_next = hidden[:-1] | (labels[:-1] == ids[1:])
            is_next[starts - 1] = True  # a document's last label need not be among the ids
            if not is_next.all():
                raise FieldError(name, "holds other tokens than the ids, and only the next token can be learnt")
            if has_unshifted:
                raise FieldError(name, "is shifted, unlike the row's other labels")
            shifted = labels
        return shifted

    def _learnt(self) -> Flags:
        masks = [labels >= 0 for _, labels in self._labels()]
        for name in LOSS_MASKS:
            is_row_weight = name in ROW_WEIGHTS and isinstance(self._fields.get(name), int | float)
            if not is_row_weight and (mask := self._per_token(name)) is not None:
                if ((mask != 0) & (mask != 1)).any():
                    raise FieldError(name, "has other values than 0 and 1, and weights cannot be heeded")
                masks.append(mask != 0)
        if not masks:
            lengths = (self._fields.get(name) for name in PROMPT_LENGTHS)
            masks = [np.cumsum(self.real) > length for length in lengths if isinstance(length, int | float)]
        return np.logical_and.reduce(masks) if masks else self.real

    def _starts(self) -> NDArray[np.intp]:
        """Return where the documents after the first begin, among the tokens that are not padding."""
        numbers = [self._attention, *self._numbers_from_lengths()]
        for name in DOCUMENT_NUMBERS:  # a shorter list names the documents, and is harmless
            if _is_list_of_numbers(self._fields.get(name)) and len(self._fields[name]) == len(self._ids):
                numbers.append(self._per_token(name))
        changes = [np.diff(each[self.real]) != 0 for each in numbers if each is not None]
        if (positions := self._per_token(POSITIONS)) is not None:
            steps = np.diff(positions[self.real].astype(np.int64))
            if (steps > 1).any():
                raise FieldError(POSITIONS, "skips positions, and those of a document must follow each other")
            changes.append(steps < 1)
        return np.flatnonzero(np.logical_or.reduce(changes)) + 1 if changes else np.empty(0, np.intp)

    def _numbers_from_lengths(self) -> Iterator[NDArray[np.intp]]:
        """Yield the number of each token's document, for each field that gives lengths or starts."""
        count, real_count = len(self._ids), int(self.real.sum())
        for name in (*DOCUMENT_LENGTHS, *DOCUMENT_STARTS):
            if not _is_list_of_numbers(self._fields.get(name)):
                continue
            values = self._numbers(name)
            edges = np.cumsum(values) if name in DOCUMENT_LENGTHS else values
            adds_up = edges[-1] in (count, real_count) if name in DOCUMENT_LENGTHS else edges[-1] <= count
            if not adds_up or (np.diff(edges, prepend=0) < 0).any():
                raise FieldError(name, f"does not fit the row's {count:,} ids")
            places = np.arange(count) if edges[-1] > real_count else np.cumsum(self.real) - 1
            yield edges.searchsorted(places, "right")

    def _per_token(self, name: str) -> NDArray[Any] | None:
        if self._fields.get(name) is None:
            return None
        values = self._numbers(name)
        if len(values) != len(self._ids):
            raise FieldError(name, f"and the ids differ in length: {len(values):,} and {len(self._ids):,}")
        return values

    def _numbers(self, name: str) -> NDArray[Any]:
        try:
            values = np.asarray(self._fields[name])
        except ValueError:
            values = np.asarray(None)
        if values.ndim != 1 or values.dtype.kind not in "biuf" or not np.isfinite(values).all():  # a null becomes NaN
            raise FieldError(name, "is not a flat list of numbers")
        return values


def check_text_row(row: Mapping[str, Any], config: SourceConfig) -> None:
    """Refuse a row of text whose other fields ask that some of it be left out, or weigh more than other rows."""
    if config.is_first_reader:
        return
    for name in sorted(TEXT_ROW_FIELDS.intersection(row).difference(config.ignore_fields, [config.text_field])):
        value = row[name]
        if isinstance(value, list):
            hides = -100 in value if name == "labels" else any(each != 1 for each in value)
            if hides and name not in ("loss", "weight"):
                raise FieldError(name, "leaves some tokens out of the loss, which a row of text cannot do")
        elif isinstance(value, int | float) and name != "labels" and not math.isnan(value):
            is_measurement = name in ("loss", "weight") and value != 0  # a model's score, or kilograms
            if value != 1 and not is_measurement:
                raise FieldError(name, f"is {value:g}, and all rows of text weigh the same")


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list | np.ndarray) and len(value) > 0 and not isinstance(value[0], str)
