"""Needle and passkey retrieval, by length and depth."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gptoss_train.config.evaluation import RetrievalGridConfig
from gptoss_train.data.sampling.needles import (
    ANSWERS,
    Fact,
    Haystack,
    build_haystack,
    draw_facts,
    filler_text,
    min_haystack_length,
    uniform_draw,
)
from gptoss_train.data.sampling.shuffle import derive_key
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.engine.scoring import Scorer
from gptoss_train.evaluation.document_losses import confidence_interval, score_documents

MOST_TRIALS = 25  # in a cell, unless more are asked for
MOST_LENGTHS = 6
_DECOY_DRAWS = 100


@dataclass(frozen=True)
class Lift:
    """How much a fact raises its answer's log-probability, over the same text with another answer in its place."""

    mean: float  # in nats; 0 for a model that makes no use of the fact
    interval: tuple[float, float] | None  # 95%

    @staticmethod
    def of(texts: Sequence[Sequence[float]]) -> "Lift":
        """From the trials of each text, which share one control and so are not independent."""
        sums, counts = [sum(trials) for trials in texts], [len(trials) for trials in texts]
        return Lift(sum(sums) / sum(counts), confidence_interval(sums, counts))


@dataclass(frozen=True)
class RetrievalGrid:
    """A trial is correct if greedy decoding would give the whole answer."""

    chance: float  # of a model that knows the form of the answer and cannot see the fact
    lengths: list[int]
    depths: list[float]  # the edges of the bands: 0 is the start of the text, and 1 is next to the questions
    trials: list[list[int]]  # [length][band]
    correct: list[list[int]]
    lift: Lift  # over all trials
    lift_by_length: list[Lift]


@dataclass(frozen=True)
class _Text:
    length: int
    key: int
    facts: list[Fact]
    decoys: list[Fact]  # the same questions and answers, after statements that give other answers
    bands: list[int]  # for each fact; -1 where it only fills up the last text and is not counted


def grid_lengths(config: RetrievalGridConfig, seq_len: int, pretrained: int) -> list[int]:
    halved = [seq_len >> times for times in range(MOST_LENGTHS) if seq_len >> times >= min(pretrained, seq_len)]
    return sorted(length for length in set(config.lengths or halved) if length <= seq_len)


def evaluate_retrieval(
    score: Scorer,
    task: str,
    lengths: list[int],
    filler: Sequence[PackedSequence],
    tokenizer: Tokenizer,
    seq_len: int,
    config: RetrievalGridConfig,
) -> RetrievalGrid | None:
    """Lengths too short to hold the task are left out. None if that leaves no trial."""
    # Longest first, so that the shorter texts fill rows without gaps.
    texts = [text for length in reversed(lengths) for text in _plan(task, length, tokenizer, config)]
    if not texts:
        return None
    lengths = sorted({text.length for text in texts})
    haystacks, again = itertools.tee(_haystacks(texts, filler, tokenizer, config.depths))
    results = score_documents(score, (haystack.sequence(answers_only=True) for haystack in again), seq_len)
    trials, correct = np.zeros((2, len(lengths), config.depths), np.int64)
    lifts: list[list[list[float]]] = [[] for _ in lengths]  # [length][text][trial]
    scored = zip(haystacks, results, strict=True)
    for text, (haystack, (losses, hits)), (_, (control_losses, _)) in zip(texts, scored, scored, strict=True):
        at = lengths.index(text.length)
        lifts[at].append([])
        for band, answer in zip(text.bands, haystack.answers, strict=True):
            if band >= 0:
                trials[at, band] += 1
                correct[at, band] += hits[answer].all()
                lifts[at][-1].append(float((control_losses[answer] - losses[answer]).sum()))
    edges = [band / config.depths for band in range(config.depths + 1)]
    lift, by_length = Lift.of(list(itertools.chain(*lifts))), [Lift.of(each) for each in lifts]
    return RetrievalGrid(1 / len(ANSWERS[task]), lengths, edges, trials.tolist(), correct.tolist(), lift, by_length)


def _plan(task: str, length: int, tokenizer: Tokenizer, config: RetrievalGridConfig) -> list[_Text]:
    each = config.needles if task == "needle" else 1
    affordable = min(max(config.tokens // length * each // config.depths, 1), MOST_TRIALS)
    total = config.depths * (affordable if config.trials is None else config.trials)
    texts = []
    for number in range(math.ceil(total / each)):
        key = derive_key("evaluation", task, length, number)
        facts = draw_facts(task, config.needles, tokenizer, key)
        if min_haystack_length(task, facts) > length:
            return []
        trials = range(number * each, (number + 1) * each)
        bands = [trial % config.depths if trial < total else -1 for trial in trials]
        texts.append(_Text(length, key, facts, _decoys(task, facts, tokenizer, key), bands))
    return texts


def _decoys(task: str, facts: list[Fact], tokenizer: Tokenizer, key: int) -> list[Fact]:
    """Of as many tokens as the facts, so that nothing else in the text moves. A fact with no such decoy stays."""
    decoys = list(facts)
    for draw in range(1, _DECOY_DRAWS):
        for at, other in enumerate(draw_facts(task, len(facts), tokenizer, key, draw)):
            if decoys[at] is facts[at] and len(other.statement) == len(facts[at].statement):
                decoys[at] = replace(facts[at], statement=other.statement)
        if not set(decoys) & set(facts):
            break
    return decoys


def _haystacks(
    texts: list[_Text], filler: Sequence[PackedSequence], tokenizer: Tokenizer, bands: int
) -> Iterator[Haystack]:
    """Each text, and then its control."""
    for text in texts:
        first, start = text.key % len(filler), derive_key(text.key, "start") % len(filler[0].tokens)
        words = filler_text(lambda index: filler[index % len(filler)], first, start + text.length, tokenizer.separator)
        depths = [(band % bands + uniform_draw(text.key, "depth", at)) / bands for at, band in enumerate(text.bands)]
        for facts in (text.facts, text.decoys):
            yield build_haystack(facts, depths, words[start:], text.key)
