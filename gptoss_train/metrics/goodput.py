"""Goodput: the fraction of a run's wall time that was spent on steps which were kept.

It covers all of the run's launches (invocations of `gptoss train`), and the time between them.
"""

import time
from enum import StrEnum

from gptoss_train.run.journal import Record


class TimeCategory(StrEnum):
    """What wall time is spent on. The metrics have the total of each as `seconds/<value>`."""

    STEPS = "steps"
    LOST_STEPS = "lost_steps"
    START_UP = "start_up"
    EVALUATION = "evaluation"
    SAVING = "saving"
    BETWEEN_LAUNCHES = "between_launches"


_OVERHEAD_DESCRIPTIONS = {
    TimeCategory.LOST_STEPS: "steps that were skipped, lost or rolled back",
    TimeCategory.START_UP: "starting",
    TimeCategory.EVALUATION: "evaluating",
    TimeCategory.SAVING: "waiting for saves",
    TimeCategory.BETWEEN_LAUNCHES: "between launches",
}


class GoodputTimer:
    """Assigns all time since its creation to categories.

    Every line of metrics.jsonl has the totals so far, so a kill loses none of them.
    """

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(TimeCategory, 0.0)
        self._start_unix_time = time.time()
        self._recorded_until = time.monotonic()

    def add_earlier_launches(self, latest: Record, resumed: Record) -> None:
        """Add the totals of the run's earlier launches. Both records are empty for a new run.

        Args:
            latest: The last line that an earlier launch logged.
            resumed: The line of the step that this launch resumes from. The steps after it count as lost.
        """
        earlier = {category: _read_seconds(latest, category) for category in TimeCategory}
        lost = max(0.0, earlier[TimeCategory.STEPS] - _read_seconds(resumed, TimeCategory.STEPS))
        earlier[TimeCategory.STEPS] -= lost
        earlier[TimeCategory.LOST_STEPS] += lost

        last_seen = latest.get("unix_time", self._start_unix_time)
        earlier[TimeCategory.BETWEEN_LAUNCHES] += max(0.0, self._start_unix_time - last_seen)
        for category, seconds in earlier.items():
            self._seconds[category] += seconds

    def record(self, category: TimeCategory) -> None:
        """Assign the time since the last call to a category."""
        now = time.monotonic()
        self._seconds[category] += now - self._recorded_until
        self._recorded_until = now

    def metrics(self) -> Record:
        """Return the present time, the goodput and each category's total, as they are logged."""
        metrics = {
            "unix_time": round(time.time(), 3),
            "goodput": round(self._fraction(TimeCategory.STEPS), 5),
        }
        for category, seconds in self._seconds.items():
            metrics[f"seconds/{category}"] = round(seconds, 3)
        return metrics

    def describe(self) -> str:
        """Return two sentences on where the time has gone."""
        overheads = []
        for category, description in _OVERHEAD_DESCRIPTIONS.items():
            if self._seconds[category]:
                overheads.append(f"{self._fraction(category):.1%} {description}")
        goodput = self._fraction(TimeCategory.STEPS)
        return (
            f"Goodput: {goodput:.1%} of the wall time went on steps that were kept. The rest: {', '.join(overheads)}."
        )

    def _fraction(self, category: TimeCategory) -> float:
        total = sum(self._seconds.values())
        return self._seconds[category] / (total or 1)


def _read_seconds(record: Record, category: TimeCategory) -> float:
    return record.get(f"seconds/{category}", 0.0)
