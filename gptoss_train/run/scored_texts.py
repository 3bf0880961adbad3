"""Grouping held-out losses by the text that was scored.

Each data source and sequence length has its own held-out text, and losses of different texts cannot be compared. The
run's summary, `gptoss compare` and the plots therefore put only the losses of one text into one table or curve.

An evaluation has a loss for each source, and a "pooled" loss over the sources that its stage trains on.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gptoss_train.data.cache import digest

# An evaluation's record, or a part of one.
RecordView = Mapping[str, Any]

_MAX_SOURCES_IN_NAME = 3
_ID_CHARACTERS = 6


@dataclass(frozen=True)
class TextScore:
    """The loss of one text in one evaluation.

    Attributes:
        run: The index of the evaluation's run among those given.
        record: The whole evaluation.
        figures: The text's `loss`, `bits_per_byte`, `tokens`, `bytes`, and `text_id`, which identifies its content.
        source: The text's source, or None if it pools several.
    """

    run: int
    record: RecordView
    figures: RecordView
    source: str | None

    @property
    def is_pooled(self) -> bool:
        """Whether this is the evaluation's pooled, top-level `loss`, as opposed to an entry under its `sources`."""
        return self.figures is self.record


@dataclass(frozen=True)
class ScoredText:
    """One held-out text at one sequence length, with all of its scores in order."""

    name: str  # no other text of this length has it
    seq_len: int
    scores: list[TextScore]

    @property
    def label(self) -> str:
        """The name with the length, for a legend."""
        return f"{self.name} at {self.seq_len:,} tokens"

    @property
    def source(self) -> str | None:
        """The text's source, or None if it pools several."""
        return self.scores[0].source

    @property
    def is_pooled(self) -> bool:
        """Whether this text gave the pooled loss of any evaluation."""
        return any(score.is_pooled for score in self.scores)


class _TextKey(NamedTuple):
    source: str | None
    seq_len: int
    text_id: str


def group_scores_by_text(runs: Sequence[Sequence[RecordView]], origins: Sequence[str] = ()) -> list[ScoredText]:
    """Group the losses in each run's evaluations by text. The texts of the pooled losses come first.

    An older record has no `text_id`. Its text is recognized by its counts of tokens and bytes, and by its run's entry
    in `origins`, which describes the settings that chose that run's held-out data.
    """
    scores: list[TextScore] = []
    for run, records in enumerate(runs):
        for record in records:
            scores += _iterate_scores(run, record)

    groups = _group_by_key(scores, origins)
    name_counts = Counter((_plain_name(group), key.seq_len) for key, group in groups.items())
    texts = []
    for key, group in groups.items():
        name = _plain_name(group)
        if name_counts[name, key.seq_len] > 1:
            name = name_with_id(name, key.text_id)
        texts.append(ScoredText(name, key.seq_len, group))
    return sorted(texts, key=lambda text: not text.is_pooled)


def name_with_id(name: str, text_id: str) -> str:
    """Return a name that tells a text apart from others of the same name."""
    return f"{name} (text {text_id[:_ID_CHARACTERS]})"


def has_several_tokenizations(scores: Sequence[TextScore]) -> bool:
    """Return whether one text was split into tokens in several ways, so that losses per token cannot be compared."""
    token_counts = {score.figures["tokens"] for score in scores}
    return len(token_counts) > 1


def pooled_name(record: RecordView) -> str:
    """Return a name for the text of an evaluation's pooled loss, made from its sources."""
    sources = record["pooled"]
    if not sources:
        return "the mixture"
    if len(sources) > _MAX_SOURCES_IN_NAME:
        return f"{len(sources):,} sources"
    return " + ".join(sources)


def _iterate_scores(run: int, record: RecordView) -> Iterator[TextScore]:
    """Yield an evaluation's pooled loss and those of its sources. A pool of one source is yielded only once."""
    only_source = record["pooled"][0] if len(record["pooled"]) == 1 else None
    if record["tokens"]:
        yield TextScore(run, record, figures=record, source=only_source)
    for source, figures in record["sources"].items():
        if source != only_source and figures["tokens"]:
            yield TextScore(run, record, figures=figures, source=source)


def _group_by_key(scores: list[TextScore], origins: Sequence[str]) -> dict[_TextKey, list[TextScore]]:
    """Group scores by text. A score with no `text_id` joins any text of the same origin, source, length and counts."""

    def fallback_id(score: TextScore) -> str:
        origin = origins[score.run] if origins else None
        return digest(origin, score.source, score.record["seq_len"], score.figures["tokens"], score.figures["bytes"])

    recorded_ids = {}
    for score in scores:
        if score.figures["text_id"]:
            recorded_ids[fallback_id(score)] = score.figures["text_id"]

    groups: dict[_TextKey, list[TextScore]] = {}
    for score in scores:
        text_id = score.figures["text_id"]
        if not text_id:
            text_id = recorded_ids.get(fallback_id(score), fallback_id(score))
        key = _TextKey(score.source, score.record["seq_len"], text_id)
        groups.setdefault(key, []).append(score)
    return groups


def _plain_name(scores: list[TextScore]) -> str:
    latest = scores[-1]
    return latest.source or pooled_name(latest.record)
