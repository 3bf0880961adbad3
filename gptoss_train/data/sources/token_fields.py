"""Applies the fields beside a row's token ids that mask tokens out of the loss, mark padding, or divide documents.

The names are those of transformers' collators, TRL, axolotl, LLaMA-Factory, NeMo and verl. An unknown field that has a
number for each token may mean the same, and so is refused unless it is known to be harmless. In the documents that come
out, a token that is masked out of the loss is stored as the complement of its id, `~id`.

For example, this row gives the two documents [~5, 6, 7] and [8, 9]:

    input_ids       [   5, 6, 7, 8, 9,    0]
    attention_mask  [   1, 1, 1, 1, 1,    0]
    labels          [-100, 6, 7, 8, 9, -100]
    position_ids    [   0, 1, 2, 0, 1,    0]
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import SourceConfig
from gptoss_train.data.sequence import IGNORE_INDEX
from gptoss_train.errors import UserError

INPUT_IDS_FIELD = "input_ids"

# The attention mask is 0 on padding. A packed row may number its documents 1, 2, 3 in it.
_ATTENTION_MASK = "attention_mask"
# Fields of labels, which hold the ids or the next ids, and -100 where there is no loss.
_LABEL_FIELDS = ("labels", "label", "label_ids", "targets", "target_ids")
_SHIFTED_LABELS = "shift_labels"
# Fields that hold 1 for each token that is trained on, and 0 for the others.
_LOSS_MASK_FIELDS = (
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "assistant_tokens_mask",
    "response_mask",
    "loss_mask",
    "loss_masks",
    "label_mask",
    "labels_mask",
    "target_mask",
    "loss_weight",
    "loss_weights",
    "weights",
    "weight",
    "sample_weight",
)
# The loss mask fields that may instead hold one number, for the whole row.
_ROW_WEIGHT_FIELDS = ("weight", "loss_weight", "sample_weight", "loss_mask")
# Fields that give the number of tokens at the start that have no loss.
_PROMPT_LENGTH_FIELDS = ("prompt_length", "prompt_len", "answer_start_idx")

# Fields that divide a packed row into documents.
_POSITION_IDS = "position_ids"
_DOCUMENT_ID_FIELDS = (
    "document_ids",
    "doc_ids",
    "segment_ids",
    "sequence_ids",
    "seq_idx",
)
_DOCUMENT_LENGTH_FIELDS = ("seq_lengths", "seq_lens", "doc_lens")
_DOCUMENT_START_FIELDS = ("cu_seqlens", "seq_start_id")

# Lists that tokenizers often save, and that affect neither the loss nor the documents' boundaries.
_HARMLESS_FIELDS = (
    "token_type_ids",
    "special_tokens_mask",
    "offset_mapping",
    "word_ids",
    "overflow_to_sample_mapping",
)
_MASKING_FIELDS = frozenset((*_LABEL_FIELDS, _SHIFTED_LABELS, *_LOSS_MASK_FIELDS, *_PROMPT_LENGTH_FIELDS))
_SUPPORTED_FIELDS = _MASKING_FIELDS.union(
    _ROW_WEIGHT_FIELDS,
    _DOCUMENT_ID_FIELDS,
    _DOCUMENT_LENGTH_FIELDS,
    _DOCUMENT_START_FIELDS,
    (_ATTENTION_MASK, _POSITION_IDS),
)
_MASK_LIKE_NAME = re.compile("mask|loss", re.IGNORECASE)

# Fields that cannot be applied to a row of text, since they count another tokenizer's tokens or weight the whole row.
TEXT_ROW_MASK_FIELDS = frozenset(("labels", "no_loss_ranges", "loss", *_LOSS_MASK_FIELDS)) - {"weights"}

# A function that raises if any id is outside the tokenizer's vocabulary.
CheckIdsFn = Callable[[NDArray[np.integer]], None]


class UnsupportedFieldError(UserError):
    """A row has a field that cannot be applied. The message names the row, and the setting that ignores the field."""


class FieldError(UserError):
    """A field cannot be applied. The reader that catches this adds the row's place with `with_context`."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"'{name}' {problem}")
        self.name = name

    def with_context(
        self,
        where: str,
        key: str,
        advice: str = "Mend the row",
    ) -> UnsupportedFieldError:
        """Return the error for the user, given the row's place and the key of its source's settings."""
        return UnsupportedFieldError(
            f"{where}: {self}. {advice}, or train without that field: '{key}.ignore_fields=[{self.name}]'."
        )


class TokenFields:
    """Turns the rows of one source of token ids into documents. With reader_version 1, it only removes padding."""

    def __init__(self, ids_field: str, config: SourceConfig) -> None:
        """Take the name of the field that holds the ids, and the source's settings."""
        self._ids_field = ids_field
        self._ignored = config.ignore_fields
        self._is_first_reader = config.is_first_reader
        # The fields that belong to the ids share their prefix, as `chosen_labels` goes with `chosen_input_ids`.
        self._prefix = ids_field.removesuffix(INPUT_IDS_FIELD) if ids_field.endswith(INPUT_IDS_FIELD) else ""

    def is_relevant(self, name: str, is_list: bool) -> bool:
        """Return whether a field must be read. `is_list` says whether it holds lists."""
        if self._is_first_reader:
            return name == _ATTENTION_MASK
        if name == self._ids_field or name in self._ignored:
            return False
        if not name.startswith(self._prefix):
            return False
        name = name.removeprefix(self._prefix)
        return name in _SUPPORTED_FIELDS or (is_list and name not in _HARMLESS_FIELDS)

    def may_mask(self, name: str) -> bool:
        """Return whether a field can take tokens out of the loss."""
        if not self.is_relevant(name, is_list=False):
            return False
        return name.removeprefix(self._prefix) in _MASKING_FIELDS

    def split_documents(
        self,
        ids: NDArray[np.integer],
        fields: Mapping[str, Any],
        is_first_row: bool,
        check_ids: CheckIdsFn,
    ) -> list[NDArray[Any]]:
        """Return the documents of one row, without padding and with its masks applied.

        Args:
            fields: The row's relevant fields.
            is_first_row: Whether it is the first row of its file.
            check_ids: Checks each document's ids against the vocabulary, before any is replaced by `~id`.
        """
        if not fields:
            check_ids(ids)
            return [ids]
        try:
            if self._is_first_reader:
                unpadded = ids[_TokenRow(ids, fields).is_unpadded]
                check_ids(unpadded)
                return [unpadded]
            unprefixed_fields = {}
            for name, value in fields.items():
                unprefixed_fields[name.removeprefix(self._prefix)] = value
            row = _TokenRow(ids, unprefixed_fields)
            row.check_no_unknown_masks(is_first_row)
            return row.split_documents(check_ids)
        except FieldError as error:
            # The advice must name the field as the file does.
            if error.name not in fields:
                error.name = self._prefix + error.name
            raise


class _TokenRow:
    """One row of ids, with its other fields under their names without any prefix.

    Attributes:
        is_unpadded: [row length], False on padding.
    """

    def __init__(self, ids: NDArray[np.integer], fields: Mapping[str, Any]) -> None:
        self._ids = ids
        self._fields = fields
        self._attention_mask = self._per_token(_ATTENTION_MASK)
        self.is_unpadded: NDArray[np.bool_]
        if self._attention_mask is None:
            self.is_unpadded = np.ones(len(ids), bool)
        else:
            self.is_unpadded = self._attention_mask != 0

    def check_no_unknown_masks(self, is_first_row: bool) -> None:
        """Refuse an unknown list of numbers that is named like a mask, or that has a number for each token."""
        for name in sorted(self._fields.keys() - _SUPPORTED_FIELDS):
            value = self._fields[name]
            if len(value) == 0 or isinstance(value[0], str):
                continue
            # Lengths are compared only in a file's first row. Over many rows, any list would match once by chance.
            has_one_per_token = is_first_row and len(value) == len(self._ids) > 1
            if _MASK_LIKE_NAME.search(name) or has_one_per_token:
                raise FieldError(name, "is unknown, and may say which tokens to learn, as 'labels' and 'loss_mask' do")

    def split_documents(self, check_ids: CheckIdsFn) -> list[NDArray[Any]]:
        """Return the row's documents. A row that has weight 0, or only padding, gives one empty document."""
        if any(self._has_zero_weight(name) for name in _ROW_WEIGHT_FIELDS):
            return [self._ids[:0]]
        if not self.is_unpadded.any():
            return [self._ids[:0]]
        ids = self._ids[self.is_unpadded]
        loss_mask = self._loss_mask()[self.is_unpadded]
        starts = self._document_starts()
        shifted_labels = self._find_shifted_labels(starts)

        documents = []
        for start, stop in pairwise([0, *starts.tolist(), len(ids)]):
            document = ids[start:stop].astype(np.int64)
            is_trained = loss_mask[start:stop]
            if shifted_labels is not None:
                # Shifted labels describe the next token. So the last label adds a token, and the mask moves by one.
                if is_trained[-1]:
                    document = np.append(document, int(shifted_labels[stop - 1]))
                is_trained = np.append(True, is_trained)[: len(document)]
            check_ids(document)
            documents.append(np.where(is_trained, document, ~document))
        return documents

    def _has_zero_weight(self, name: str) -> bool:
        """Return whether a field is a weight of 0 for the whole row. Refuses any weight but 0 and 1."""
        weight = self._fields.get(name)
        if not isinstance(weight, int | float):
            return False
        if weight not in (0, 1):
            raise FieldError(name, f"is {weight:g}, and only weights of 0 and 1 are supported")
        return weight == 0

    def _label_fields(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield each field of labels with its name. One number or word is a class label, and is ignored."""
        for name in (*_LABEL_FIELDS, _SHIFTED_LABELS):
            value = self._fields.get(name)
            has_one_per_token = isinstance(value, list | np.ndarray) and len(value) == len(self._ids)
            if has_one_per_token or _is_list_of_numbers(value):
                labels = self._per_token(name)
                assert labels is not None
                yield name, labels

    def _find_shifted_labels(self, starts: NDArray[np.intp]) -> NDArray[Any] | None:
        """Return the unpadded labels if they are the next tokens, as Megatron's are, and None if they are the ids.

        Labels that are neither are refused, as are shifted labels that follow unshifted ones.

        Args:
            starts: Where the documents after the first begin.
        """
        ids = self._ids[self.is_unpadded]
        shifted_labels = None
        has_unshifted = False
        for name, padded_labels in self._label_fields():
            labels = padded_labels[self.is_unpadded]
            is_ignored = labels < 0
            if name != _SHIFTED_LABELS and (is_ignored | (labels == ids)).all():
                has_unshifted = True
                continue
            is_next_token = is_ignored[:-1] | (labels[:-1] == ids[1:])
            is_next_token[starts - 1] = True  # A document's last label need not be among the ids.
            if not is_next_token.all():
                raise FieldError(name, "holds other tokens than the ids, and only the next token can be learnt")
            if has_unshifted:
                raise FieldError(name, "is shifted, unlike the row's other labels")
            shifted_labels = labels
        return shifted_labels

    def _loss_mask(self) -> NDArray[np.bool_]:
        """Return [row length], True for the tokens that all of the row's labels and masks train on.

        A field with the prompt's length is used only if the row has neither labels nor masks.
        """
        masks = [labels >= 0 for _, labels in self._label_fields()]
        for name in _LOSS_MASK_FIELDS:
            if name in _ROW_WEIGHT_FIELDS and isinstance(self._fields.get(name), int | float):
                continue
            mask = self._per_token(name)
            if mask is None:
                continue
            if ((mask != 0) & (mask != 1)).any():
                raise FieldError(name, "has other values than 0 and 1, and weights are not supported")
            masks.append(mask != 0)

        if not masks:
            for name in _PROMPT_LENGTH_FIELDS:
                prompt_length = self._fields.get(name)
                if isinstance(prompt_length, int | float):
                    masks.append(np.cumsum(self.is_unpadded) > prompt_length)
        return np.logical_and.reduce(masks) if masks else self.is_unpadded

    def _document_starts(self) -> NDArray[np.intp]:
        """Return where the documents after the first begin, among the tokens that are not padding.

        A document begins wherever any field says so: where the attention mask or a document id changes, at a boundary
        from a list of lengths or starts, or where the position ids do not go up.
        """
        # Each of these gives every token a number, which changes from one document to the next.
        numberings = [self._attention_mask, *self._numberings_from_boundaries()]
        for name in _DOCUMENT_ID_FIELDS:
            value = self._fields.get(name, ())
            # A shorter list only names the documents, and is harmless.
            if _is_list_of_numbers(value) and len(value) == len(self._ids):
                numberings.append(self._per_token(name))
        changes = []
        for numbering in numberings:
            if numbering is not None:
                changes.append(np.diff(numbering[self.is_unpadded]) != 0)

        positions = self._per_token(_POSITION_IDS)
        if positions is not None:
            steps = np.diff(positions[self.is_unpadded].astype(np.int64))
            if (steps > 1).any():
                raise FieldError(_POSITION_IDS, "skips positions, and those of a document must follow each other")
            changes.append(steps < 1)
        if not changes:
            return np.empty(0, np.intp)
        return np.flatnonzero(np.logical_or.reduce(changes)) + 1

    def _numberings_from_boundaries(self) -> Iterator[NDArray[np.intp]]:
        """Yield the number of each token's document, once for each field of documents' lengths or starts.

        For example, the lengths [2, 3] give [0, 0, 1, 1, 1].
        """
        row_length = len(self._ids)
        token_count = int(self.is_unpadded.sum())
        for name in (*_DOCUMENT_LENGTH_FIELDS, *_DOCUMENT_START_FIELDS):
            if not _is_list_of_numbers(self._fields.get(name)):
                continue
            if name in _DOCUMENT_LENGTH_FIELDS:
                boundaries = np.cumsum(self._as_array(name))
                fits = boundaries[-1] in (row_length, token_count)
            else:
                boundaries = self._as_array(name)
                fits = boundaries[-1] <= row_length
            if not fits or (np.diff(boundaries, prepend=0) < 0).any():
                raise FieldError(name, f"does not fit the row's {row_length:,} ids")

            # Some writers count the padding in their boundaries, and some do not.
            counts_padding = boundaries[-1] > token_count
            positions = np.arange(row_length) if counts_padding else np.cumsum(self.is_unpadded) - 1
            yield boundaries.searchsorted(positions, "right")

    def _per_token(self, name: str) -> NDArray[Any] | None:
        """Return a field that must have one number for each id, or None if the row lacks it."""
        if self._fields.get(name) is None:
            return None
        values = self._as_array(name)
        if len(values) != len(self._ids):
            raise FieldError(name, f"and the ids differ in length: {len(values):,} and {len(self._ids):,}")
        return values

    def _as_array(self, name: str) -> NDArray[Any]:
        """Return a field that must be a flat list of numbers."""
        try:
            values = np.asarray(self._fields[name])
        except ValueError:  # The list is ragged.
            raise FieldError(name, "is not a flat list of numbers") from None
        # In a table's column, a null has become NaN.
        if values.ndim != 1 or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise FieldError(name, "is not a flat list of numbers")
        return values


def check_text_row_has_no_mask(row: Mapping[str, Any], config: SourceConfig) -> None:
    """Refuse a row of text whose other fields leave some of it out of the loss, or weight it unlike other rows."""
    if config.is_first_reader:
        return
    names = TEXT_ROW_MASK_FIELDS.intersection(row).difference(config.ignore_fields, [config.text_field])
    for name in sorted(names):
        value = row[name]
        # A column `loss` may just be a model's score, and `weight` a physical weight.
        may_be_measurement = name in ("loss", "weight")
        if isinstance(value, list):
            masks_tokens = IGNORE_INDEX in value if name == "labels" else any(item != 1 for item in value)
            if masks_tokens and not may_be_measurement:
                raise FieldError(name, "leaves some tokens out of the loss, which a row of text cannot do")
        elif isinstance(value, int | float) and name != "labels" and not math.isnan(value):
            is_measurement = may_be_measurement and value != 0
            if value != 1 and not is_measurement:
                raise FieldError(name, f"is {value:g}, and all rows of text weigh the same")


def _is_list_of_numbers(value: Any) -> bool:
    if not isinstance(value, list | np.ndarray):
        return False
    return len(value) > 0 and not isinstance(value[0], str)
