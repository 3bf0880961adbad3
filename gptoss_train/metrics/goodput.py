"""Where a run's wall time has gone, over all of its launches."""

import time

from gptoss_train.run.journal import Record

LAUNCHES_FILE = "launches.jsonl"
STEPS, LOST, START_UP, EVALUATION, SAVING, BETWEEN = _KINDS = (
    "steps", "lost_steps", "start_up", "evaluation", "saving", "between_launches",
)  # fmt: skip
_WORDS = {
    LOST: "steps that were skipped, lost or rolled back",
    START_UP: "starting",
    EVALUATION: "evaluating",
    SAVING: "waiting for saves",
    BETWEEN: "between launches",
}


class GoodputTimer:
    """Every row of metrics.jsonl has the totals so far, so a kill loses none of them."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(_KINDS, 0.0)
        self._began, self._booked_until = time.time(), time.monotonic()

    def carry_over(self, last: Record, kept: Record) -> None:
        """`last` has the latest totals of an earlier launch, and `kept` those of the step that is resumed from."""
        before = {kind: last.get(f"seconds/{kind}", 0.0) for kind in _KINDS}
        redone = max(0.0, before[STEPS] - kept.get(f"seconds/{STEPS}", 0.0))
        before[STEPS] -= redone
        before[LOST] += redone
        before[BETWEEN] += max(0.0, self._began - last.get("unix_time", self._began))
        self._seconds = {kind: self._seconds[kind] + before[kind] for kind in _KINDS}

    def book(self, kind: str) -> None:
        """The time since the last booking went on this."""
        began, self._booked_until = self._booked_until, time.monotonic()
        self._seconds[kind] += self._booked_until - began

    def figures(self) -> Record:
        seconds = {f"seconds/{kind}": round(value, 3) for kind, value in self._seconds.items()}
        return {"unix_time": round(time.time(), 3), "goodput": round(self._share(STEPS), 5), **seconds}

    def describe(self) -> str:
        rest = ", ".join(f"{self._share(kind):.1%} {words}" for kind, words in _WORDS.items() if self._seconds[kind])
        return f"Goodput: {self._share(STEPS):.1%} of the wall time went on steps that were kept. The rest: {rest}."

    def _share(self, kind: str) -> float:
        return self._seconds[kind] / (sum(self._seconds.values()) or 1)
