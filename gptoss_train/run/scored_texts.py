"""Sorting held-out losses by the text that was scored. Only losses of one text share a table or a curve."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gptoss_train.data.cache import digest

Record = Mapping[str, Any]

_MOST_NAMES = 3  # in the name of a pooled text
_ID_CHARACTERS = 6


@dataclass(frozen=True)
class Score:
    """The loss of one text in one evaluation."""

    run: int  # the place of its run among those given
    record: Record  # the whole evaluation
    figures: Record  # `loss`, `bits_per_byte`, `tokens`, `bytes` and `text_id`
    source: str | None  # None for several sources together

    @property
    def is_pooled(self) -> bool:
        """Whether it is the evaluation's own `loss`, and not only one of its `sources`."""
        return self.figures is self.record


@dataclass(frozen=True)
class Text:
    """One held-out text in rows of one length, with all its scores in order."""

    name: str  # no other text of this length has it
    seq_len: int
    scores: list[Score]

    @property
    def label(self) -> str:
        return f"{self.name} at {self.seq_len:,} tokens"

    @property
    def is_pooled(self) -> bool:
        return any(score.is_pooled for score in self.scores)


def group_scores_by_text(runs: Sequence[Sequence[Record]], origins: Sequence[str] = ()) -> list[Text]:
    """Group the losses in each run's evaluations by text. The texts that a stage scored as its own come first.

    A record of format 1 has no `text_id`. Its text is known by its counts of tokens and bytes, and by its run's entry
    in `origins`, which stands for the settings that name the data.
    """
    scores = [score for run, records in enumerate(runs) for record in records for score in _scores(run, record)]

    def traits(score: Score) -> str:
        origin = origins[score.run] if origins else None
        return digest(origin, score.source, score.record["seq_len"], score.figures["tokens"], score.figures["bytes"])

    known_ids = {traits(score): score.figures["text_id"] for score in scores if score.figures["text_id"]}
    groups: dict[tuple[str | None, int, str], list[Score]] = {}
    for score in scores:
        text_id = score.figures["text_id"] or known_ids.get(traits(score), traits(score))
        groups.setdefault((score.source, score.record["seq_len"], text_id), []).append(score)

    uses = Counter((_name(group), seq_len) for (_, seq_len, _), group in groups.items())
    texts = []
    for (_, seq_len, text_id), group in groups.items():
        name = _name(group)
        if uses[name, seq_len] > 1:
            name = with_id(name, text_id)
        texts.append(Text(name, seq_len, group))
    return sorted(texts, key=lambda text: not text.is_pooled)


def with_id(name: str, text_id: str) -> str:
    """Tell a text apart from others of the same name."""
    return f"{name} (text {text_id[:_ID_CHARACTERS]})"


def differ_in_tokens(scores: Sequence[Score]) -> bool:
    """Whether one text was scored under several tokenizers, whose losses for each token cannot be compared."""
    return len({score.figures["tokens"] for score in scores}) > 1


def pooled_name(record: Record) -> str:
    """Name the text of an evaluation's own `loss` by its sources."""
    names = record["pooled"]
    if not names:
        return "the mixture"
    return " + ".join(names) if len(names) <= _MOST_NAMES else f"{len(names):,} sources"


def _scores(run: int, record: Record) -> Iterator[Score]:
    alone = record["pooled"][0] if len(record["pooled"]) == 1 else None
    if record["tokens"]:
        yield Score(run, record, record, alone)
    for name, figures in record["sources"].items():
        if name != alone and figures["tokens"]:
            yield Score(run, record, figures, name)


def _name(scores: list[Score]) -> str:
    return scores[-1].source or pooled_name(scores[-1].record)
