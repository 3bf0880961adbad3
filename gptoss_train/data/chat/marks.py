"""Reads the fields with which a file says which messages, and which parts of them, count in the loss.

Trainers differ in what they call such a *loss mark*: OpenAI has `weight`, axolotl `train` and `train_detail`, ms-swift
`loss`, and torchtune `masked`. A message without one is trained on if it is the assistant's.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gptoss_train.data.chat.messages import ASSISTANT, TEXT_PART, ContentPart, Message, parse_json_field
from gptoss_train.errors import UserError

# A range of characters, as (start, stop).
CharRange = tuple[int, int]

# Each of these fields is 1 or true for what is trained on, and 0 or false for what is only context.
TRAIN_FLAGS = (
    "weight",
    "loss",
    "loss_mask",
    "loss_weight",
    "loss_scale",
    "step_loss_mask",
    "train",
    "training",
    "trainable",
)
# torchtune's flag means the opposite.
MASKED_FLAG = "masked"
FLAG_FIELDS = (*TRAIN_FLAGS, MASKED_FLAG)
# axolotl's fields hold ranges of characters.
_RANGE_FIELDS = ("train_detail", "training_detail")
MARK_FIELDS = (*FLAG_FIELDS, *_RANGE_FIELDS)

_FLAG_OF_TEXT = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


@dataclass(frozen=True)
class LossMark:
    """Says which parts of one message count in the loss.

    Attributes:
        is_trained: Whether the message is trained on at all.
        skipped: The ranges of characters in its content that are not trained on, though the rest is.
    """

    is_trained: bool
    skipped: Sequence[CharRange] = ()


def read_loss_mark(
    message: Message,
    parts: Sequence[ContentPart],
    label: str,
) -> LossMark:
    """Combine the marks on a message and on the parts of its content. `label` names the message in errors.

    The first of these rules that applies decides:

    1. Ranges of characters decide, unless the message's own flag switches it off.
    2. Flags on parts decide. A part without one follows the next rule.
    3. The message's flag decides, or without one its role.
    """
    message_flag = read_train_flag(message, label)
    range_lists = [parse_json_field(message.get(key), list, f"'{key}' of {label}") for key in _RANGE_FIELDS]
    part_flags = [read_train_flag(part.other_fields, f"a part of {label}") for part in parts]

    ranges = next((ranges for ranges in range_lists if ranges), None)
    if ranges and message_flag is not False:
        length = len(message.get("content", ""))
        trained_ranges = _parse_trained_ranges(ranges, length, label)
        return LossMark(is_trained=bool(trained_ranges), skipped=_complement(trained_ranges, length))

    is_assistant = message["role"] == ASSISTANT
    default = is_assistant if message_flag is None else message_flag
    if all(flag is None for flag in part_flags):
        return LossMark(is_trained=default)

    is_part_trained = [default if flag is None else flag for flag in part_flags]
    if not any(is_part_trained):
        return LossMark(is_trained=False)
    if message_flag is False:
        raise UserError(f"{label} is marked as not to be learnt, and a part of it as to be learnt. Remove one mark")
    return LossMark(is_trained=True, skipped=_find_skipped_ranges(parts, is_part_trained, label))


def read_train_flag(
    fields: dict[str, Any],
    label: str,
    keys: Sequence[str] = FLAG_FIELDS,
) -> bool | None:
    """Return whether the flags among `fields` ask for training, or None if there are none.

    Args:
        fields: A row, a message, a part or a range.
        label: Its name in errors.
        keys: The fields that count as flags there.

    Raises:
        UserError: A flag is neither 0 nor 1, or two flags disagree.
    """
    flags = set()
    for key in keys:
        raw = fields.get(key)
        if raw in (None, ""):
            continue
        value = _FLAG_OF_TEXT.get(raw.strip().lower()) if isinstance(raw, str) else raw
        if value not in (0, 1):
            raise UserError(
                f"{label} has {key}={json.dumps(raw, default=str)[:40]}, and a token is either learnt or not. Use 1 "
                "or 0, or name the field in ignore_fields if it is no weight"
            )
        flags.add(not value if key == MASKED_FLAG else bool(value))
    if len(flags) > 1:
        raise UserError(f"{label} is marked both as to be learnt and as not. Remove one mark")
    return flags.pop() if flags else None


def _find_skipped_ranges(
    parts: Sequence[ContentPart],
    is_trained: list[bool],
    label: str,
) -> list[CharRange]:
    """Return where the parts that are not trained on lie in the message's content, which joins its text parts."""
    skipped = []
    start = 0
    for part, is_part_trained in zip(parts, is_trained, strict=True):
        if part.kind == TEXT_PART:
            stop = start + len(part.value)
            if not is_part_trained:
                skipped.append((start, stop))
            start = stop
        elif not is_part_trained:
            raise UserError(
                f"{label} marks its {part.kind} as not to be learnt, and only text can be left out of a message that "
                "is learnt. Mark the whole message, or remove that part"
            )
    return skipped


def _parse_trained_ranges(
    ranges: list[Any],
    length: int,
    label: str,
) -> list[CharRange]:
    """Return the trained ranges in axolotl's `train_detail`, clipped to `length`. Its `end_offset` is inclusive."""
    trained = []
    for item in ranges:
        fields = item if isinstance(item, dict) else {}
        first: Any = fields.get("begin_offset")
        last: Any = fields.get("end_offset")
        is_trained = read_train_flag(fields, f"a range of {label}")
        has_valid_offsets = isinstance(first, int) and isinstance(last, int) and 0 <= first <= last
        if not has_valid_offsets or is_trained is None:
            raise UserError(f"a range in the train_detail of {label} needs a begin_offset, an end_offset and train")
        if is_trained and first < length:
            trained.append((first, min(last + 1, length)))
    return trained


def _complement(ranges: Sequence[CharRange], length: int) -> list[CharRange]:
    """Return the parts of range(length) that no range covers."""
    gaps = []
    covered_until = 0
    for start, stop in sorted(ranges):
        if start > covered_until:
            gaps.append((covered_until, start))
        covered_until = max(covered_until, stop)
    if covered_until < length:
        gaps.append((covered_until, length))
    return gaps
