"""RULER (Hsieh et al., 2024): its tasks, its lengths, and its figure of merit."""

from collections.abc import Mapping
from typing import Any

OFFLINE = ("niah_single_1", "niah_multikey_2", "niah_multikey_3", "ruler_vt", "ruler_cwe", "ruler_fwe")
ESSAYS = ("niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multiquery", "niah_multivalue")
QUESTIONS = ("ruler_qa_squad", "ruler_qa_hotpot")
TASKS = (*OFFLINE, *ESSAYS, *QUESTIONS)
NAMES = {"ruler": TASKS, "longcxt": TASKS, "ruler_offline": OFFLINE} | {task: (task,) for task in TASKS}

SHORTEST = 4096  # of the published lengths
THRESHOLD = 0.856  # the mean that a length must pass: that of Llama-2-7B at 4,096


def usual_lengths(seq_len: int) -> list[int]:
    """The published lengths below `seq_len`, and that one."""
    return [SHORTEST << times for times in range(seq_len.bit_length()) if SHORTEST << times < seq_len] + [seq_len]


def summary(scores: Mapping[str, Mapping[int, float | None]]) -> dict[str, Any]:
    """`scores` is by task and length. A length at which a task failed has no mean, and so does not pass."""
    lengths = sorted({length for own in scores.values() for length in own})
    table = {task: [own.get(length) for length in lengths] for task, own in scores.items()}
    means = [None if None in column else sum(column) / len(column) for column in zip(*table.values(), strict=True)]
    effective = None
    for length, mean in zip(lengths, means, strict=True):
        if mean is None or mean <= THRESHOLD:
            break
        effective = length
    return {"lengths": lengths, "scores": table, "mean": means, "threshold": THRESHOLD, "effective_length": effective}
