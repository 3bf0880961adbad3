"""The long-context benchmark RULER (Hsieh et al., 2024): its tasks, its lengths, and a model's effective length.

This module does not import lm-evaluation-harness, so that results can be read without it. `ruler_data` makes the texts.
"""

from collections.abc import Mapping
from typing import Any

# The offline tasks need no download. The others need Paul Graham's essays, or a data set of questions.
OFFLINE = ("niah_single_1", "niah_multikey_2", "niah_multikey_3", "ruler_vt", "ruler_cwe", "ruler_fwe")
ESSAYS = ("niah_single_2", "niah_single_3", "niah_multikey_1", "niah_multiquery", "niah_multivalue")
QUESTIONS = ("ruler_qa_squad", "ruler_qa_hotpot")
TASKS = (*OFFLINE, *ESSAYS, *QUESTIONS)

# These are the tasks that each name in `eval.tasks` stands for.
TASKS_BY_NAME = {
    "ruler": TASKS,
    "longcxt": TASKS,
    "ruler_offline": OFFLINE,
    **{task: (task,) for task in TASKS},
}

SHORTEST_PUBLISHED_LENGTH = 4096

# A model passes at a length if its mean score over the tasks is above this, the score of Llama-2-7B at 4,096 tokens.
THRESHOLD = 0.856


def default_lengths(seq_len: int) -> list[int]:
    """Return the published lengths below `seq_len`, each twice the one before, and then `seq_len` itself."""
    lengths = []
    length = SHORTEST_PUBLISHED_LENGTH
    while length < seq_len:
        lengths.append(length)
        length *= 2
    return [*lengths, seq_len]


def summarize(scores: Mapping[str, Mapping[int, float | None]]) -> dict[str, Any]:
    """Return the entry `ruler` of an evaluation's record, from the scores by task and length.

    The effective length is the longest length up to which every mean score passes the threshold. A score is None if
    its task raised an error. That length then has no mean, and so does not pass.
    """
    all_lengths: set[int] = set()
    for scores_by_length in scores.values():
        all_lengths.update(scores_by_length)
    lengths = sorted(all_lengths)
    table = {}
    for task, scores_by_length in scores.items():
        table[task] = [scores_by_length.get(length) for length in lengths]

    means = []
    for column in zip(*table.values(), strict=True):
        has_failure = None in column
        means.append(None if has_failure else sum(column) / len(column))

    effective_length = None
    for length, mean in zip(lengths, means, strict=True):
        if mean is None or mean <= THRESHOLD:
            break
        effective_length = length

    return {
        "lengths": lengths,
        "scores": table,
        "mean": means,
        "threshold": THRESHOLD,
        "effective_length": effective_length,
    }
