"""Needle-in-a-haystack and passkey retrieval, as a grid of accuracies by context length and depth.

A *haystack* is held-out text with facts hidden in it, followed by a question and its answer for each fact. Each such
question is one *trial*. The answers are teacher-forced and not generated, so one forward pass scores all trials of a
haystack. A fact's *depth* is its place in the text, from 0 at the start to 1 at the end, and the grid divides that
range into `config.depths` equal *bands*.

Every haystack has a *control*: the same text and questions, with *decoys* that state other answers in place of the
facts. The *lift* is how much more likely the answer is with the fact than with its decoy. It shows that a model uses a
fact long before the model gets whole answers right. The control costs a second forward pass.
"""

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
from gptoss_train.engine.inference import Scorer
from gptoss_train.evaluation.document_losses import confidence_interval, score_documents

_MAX_DEFAULT_TRIALS = 25  # in each cell of the grid, unless `config.trials` is set
_MAX_DEFAULT_LENGTHS = 6
_MAX_DECOY_DRAWS = 99

# A length's last haystack may have more facts than there are trials left. Those spare facts get this depth band, and
# are not counted.
_UNCOUNTED = -1


@dataclass(frozen=True)
class Lift:
    """How much a fact raises its answer's log-probability, over the same text with another answer in its place."""

    mean: float  # in nats; 0 for a model that makes no use of the fact
    interval: tuple[float, float] | None  # the 95% confidence interval

    @staticmethod
    def from_trials(lifts_by_haystack: Sequence[Sequence[float]]) -> "Lift":
        """Average the lifts of single trials.

        The trials of one haystack share a control, so the interval takes each haystack as one independent sample.
        """
        sums = [sum(lifts) for lifts in lifts_by_haystack]
        counts = [len(lifts) for lifts in lifts_by_haystack]
        return Lift(
            mean=sum(sums) / sum(counts),
            interval=confidence_interval(sums, counts),
        )


@dataclass(frozen=True)
class RetrievalGrid:
    """The results of one retrieval task. The fields are keys of the evaluation's record.

    Attributes:
        chance: The accuracy of a model that knows the form of the answer and cannot see the fact.
        lengths: The lengths of the haystacks, in tokens.
        depths: The edges of the depth bands. 0 is the start of the text, and 1 is next to the questions.
        trials: [length][band], the number of trials.
        correct: [length][band], the number of trials in which greedy decoding would give the whole answer.
        lift: The lift over all trials.
        lift_by_length: The lift at each length.
    """

    chance: float
    lengths: list[int]
    depths: list[float]
    trials: list[list[int]]
    correct: list[list[int]]
    lift: Lift
    lift_by_length: list[Lift]


@dataclass(frozen=True)
class _HaystackPlan:
    """What goes into one haystack and its control, apart from the filler text."""

    length: int
    key: int  # seeds every random choice
    facts: list[Fact]
    decoys: list[Fact]  # the same questions and answers, after statements that give other answers
    depth_bands: list[int]  # for each fact


def choose_grid_lengths(
    config: RetrievalGridConfig,
    seq_len: int,
    pretrained_len: int,
) -> list[int]:
    """Return the lengths to test, in ascending order: the configured ones that fit `seq_len`.

    If none are configured, they are `seq_len`, its half, its quarter and so on, down to `pretrained_len`. Only the
    longest six are taken.
    """
    lengths = config.lengths
    if not lengths:
        shortest = min(pretrained_len, seq_len)
        halves = [seq_len // 2**halvings for halvings in range(_MAX_DEFAULT_LENGTHS)]
        lengths = [length for length in halves if length >= shortest]
    return sorted({length for length in lengths if length <= seq_len})


def evaluate_retrieval(
    score: Scorer,
    task: str,
    lengths: list[int],
    filler: Sequence[PackedSequence],
    tokenizer: Tokenizer,
    seq_len: int,
    config: RetrievalGridConfig,
) -> RetrievalGrid | None:
    """Run one retrieval task at several lengths and depths. All ranks must call it.

    Args:
        score: Runs the model on sequences, and returns their per-token losses and whether each label was the argmax.
        task: "needle" or "passkey".
        lengths: The lengths of the haystacks, ascending. A length that is too short for the task is left out.
        filler: The text to hide the facts in.
        tokenizer: The model's tokenizer.
        seq_len: The length of the sequences that `score` takes.
        config: The numbers of depths, needles and trials.

    Returns:
        The results, or None if no length holds the task.
    """
    plans = []
    # The longest come first, so that the shorter haystacks fill sequences without gaps.
    for length in reversed(lengths):
        plans += _plan_haystacks(task, length, tokenizer, config)
    if not plans:
        return None
    lengths = sorted({plan.length for plan in plans})
    num_bands = config.depths

    # The haystacks are built only as they are scored, since all of them together could take gigabytes.
    # One copy of the stream feeds the scorer, and the other tells where the answers are in each result.
    haystacks, haystacks_to_score = itertools.tee(_build_haystacks(plans, filler, tokenizer, num_bands))
    sequences = (haystack.sequence(answers_only=True) for haystack in haystacks_to_score)
    scored = zip(haystacks, score_documents(score, sequences, seq_len), strict=True)

    trials = np.zeros((len(lengths), num_bands), np.int64)
    correct = np.zeros_like(trials)
    lifts: list[list[list[float]]] = [[] for _ in lengths]  # [length][haystack][trial]
    for plan in plans:
        # Each plan has two consecutive results: its haystack's, and then its control's.
        haystack, (losses, hits) = next(scored)
        _, (control_losses, _) = next(scored)
        length_index = lengths.index(plan.length)
        haystack_lifts = []
        for band, answer in zip(plan.depth_bands, haystack.answers, strict=True):
            if band == _UNCOUNTED:
                continue
            trials[length_index, band] += 1
            if hits[answer].all():
                correct[length_index, band] += 1
            lift_by_token = control_losses[answer] - losses[answer]
            haystack_lifts.append(float(lift_by_token.sum()))
        lifts[length_index].append(haystack_lifts)

    return RetrievalGrid(
        chance=1 / len(ANSWERS[task]),
        lengths=lengths,
        depths=[band / num_bands for band in range(num_bands + 1)],
        trials=trials.tolist(),
        correct=correct.tolist(),
        lift=Lift.from_trials(list(itertools.chain.from_iterable(lifts))),
        lift_by_length=[Lift.from_trials(lifts_at_length) for lifts_at_length in lifts],
    )


def _plan_haystacks(
    task: str,
    length: int,
    tokenizer: Tokenizer,
    config: RetrievalGridConfig,
) -> list[_HaystackPlan]:
    """Draw the facts for all trials of one length. Returns no plans if the length is too short to hold them."""
    num_bands = config.depths
    facts_per_haystack = config.needles if task == "needle" else 1
    trials_per_band = config.trials
    if trials_per_band is None:
        affordable_trials = config.tokens // length * facts_per_haystack
        trials_per_band = min(max(affordable_trials // num_bands, 1), _MAX_DEFAULT_TRIALS)
    num_trials = num_bands * trials_per_band

    plans = []
    for index in range(math.ceil(num_trials / facts_per_haystack)):
        key = derive_key("evaluation", task, length, index)
        facts = draw_facts(task, config.needles, tokenizer, key)
        if min_haystack_length(task, facts) > length:
            return []
        # The trials take the depth bands in turn.
        trial_numbers = range(index * facts_per_haystack, (index + 1) * facts_per_haystack)
        depth_bands = [trial % num_bands if trial < num_trials else _UNCOUNTED for trial in trial_numbers]
        plans.append(
            _HaystackPlan(
                length=length,
                key=key,
                facts=facts,
                decoys=_draw_decoys(task, facts, tokenizer, key),
                depth_bands=depth_bands,
            )
        )
    return plans


def _draw_decoys(
    task: str,
    facts: list[Fact],
    tokenizer: Tokenizer,
    key: int,
) -> list[Fact]:
    """Draw a decoy for each fact, with as many tokens, so that nothing else in the text moves.

    A fact for which no such decoy is drawn stays as it is.
    """
    decoys = list(facts)
    for attempt in range(1, _MAX_DECOY_DRAWS + 1):
        candidates = draw_facts(task, len(facts), tokenizer, key, decoy=attempt)
        for index, candidate in enumerate(candidates):
            fact = facts[index]
            needs_decoy = decoys[index] is fact
            if needs_decoy and len(candidate.statement) == len(fact.statement):
                decoys[index] = replace(fact, statement=candidate.statement)
        if set(decoys).isdisjoint(facts):
            break
    return decoys


def _build_haystacks(
    plans: list[_HaystackPlan],
    filler: Sequence[PackedSequence],
    tokenizer: Tokenizer,
    num_bands: int,
) -> Iterator[Haystack]:
    """Yield each plan's haystack, and then its control."""

    def read_filler(index: int) -> PackedSequence:
        return filler[index % len(filler)]

    for plan in plans:
        first_sequence = plan.key % len(filler)
        offset = derive_key(plan.key, "start") % len(filler[0].tokens)
        text = filler_text(read_filler, first_sequence, offset + plan.length, tokenizer.separator)
        text = text[offset:]

        # Each fact lies at a random depth within its band. An uncounted fact goes into the last band.
        depths = []
        for index, band in enumerate(plan.depth_bands):
            place_in_band = uniform_draw(plan.key, "depth", index)
            actual_band = num_bands - 1 if band == _UNCOUNTED else band
            depths.append((actual_band + place_in_band) / num_bands)

        yield build_haystack(plan.facts, depths, text, plan.key)
        yield build_haystack(plan.decoys, depths, text, plan.key)
