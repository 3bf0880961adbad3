"""Facts hidden in ordinary text and asked for at its end. Training and evaluation build them alike.

Answers are drawn independently of each other, so no question, and no earlier answer, gives one away.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import COPY_TASK, RetrievalConfig
from gptoss_train.data.sampling.shuffle import derive_key, permutation
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

# These decide which rows a seed gives: changing one breaks the resume of existing runs.
ANSWERS: dict[str, Sequence[object]] = {"needle": string.ascii_uppercase, "passkey": range(10_000, 100_000)}
KEYS = string.ascii_lowercase
_CHARACTERS = {"needle": 11, "passkey": 82}  # of one fact, with its question and answer

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Fact:
    statement: Tokens
    question: Tokens
    answer: Tokens


@dataclass(frozen=True)
class Haystack:
    """One document."""

    tokens: NDArray[np.int64]
    answers: list[slice]  # for each fact, the positions that predict its answer

    def sequence(self, answers_only: bool) -> PackedSequence:
        following = np.append(self.tokens[1:], IGNORE_INDEX)
        labels = np.full_like(following, IGNORE_INDEX) if answers_only else following
        for answer in self.answers:
            labels[answer] = following[answer]
        return PackedSequence(self.tokens, labels, (len(self.tokens),))


def retrieval_sequence(
    config: RetrievalConfig,
    tokenizer: Tokenizer,
    filler: Callable[[int], PackedSequence],
    seq_len: int,
    seed: int,
    index: int,
) -> PackedSequence:
    """Training row `index`. `filler(i)` is row i of the text in which the facts are hidden."""
    key = derive_key(seed, "retrieval", index)
    if config.task == COPY_TASK:
        return _repeated(filler, index, seq_len, tokenizer.separator, key).sequence(config.answers_only)
    facts = draw_facts(config.task, config.needles, tokenizer, key)
    if (needed := min_haystack_length(config.task, facts)) > seq_len:
        raise UserError(
            f"A row of {seq_len} tokens cannot hold the {config.task} task, which takes {needed}. "
            "Raise the stage's seq_len, or lower the source's retrieval.needles."
        )
    text = filler_text(filler, index, seq_len, tokenizer.separator)
    depths = [uniform_draw(key, "depth", number) for number in range(len(facts))]
    return build_haystack(facts, depths, text, key).sequence(config.answers_only)


def _repeated(filler: Callable[[int], PackedSequence], index: int, seq_len: int, separator: int, key: int) -> Haystack:
    """A passage, over and over. Its length varies, so the copy must be found by what it says and not by its place."""
    period = max(round(seq_len * (1 + 3 * uniform_draw(key, "period")) / 8), 1)
    return Haystack(np.resize(filler_text(filler, index, period, separator), seq_len), [slice(period, seq_len - 1)])


def uniform_draw(*parts: int | str) -> float:
    """A uniform draw from [0, 1)."""
    return derive_key(*parts) % 2**53 / 2**53


def draw_facts(task: str, needles: int, tokenizer: Tokenizer, key: int, decoy: int = 0) -> list[Fact]:
    """Each `decoy` above 0 gives the same keys with other answers."""

    def answer(number: int) -> object:
        count = len(ANSWERS[task])
        shift = 1 + derive_key(key, "decoy", decoy, number) % (count - 1) if decoy else 0
        return ANSWERS[task][(derive_key(key, "answer", number) + shift) % count]

    if task == "passkey":
        digits = _encode(tokenizer, f" {answer(0)}")
        statement = _encode(tokenizer, "\nThe pass key is") + digits + _encode(tokenizer, ". Remember it.\n")
        return [Fact(statement, _encode(tokenizer, "\nWhat is the pass key? The pass key is"), digits)]
    facts = []
    for number, letter in enumerate(permutation(len(KEYS), derive_key(key, "keys"))[:needles]):
        # Encoded piece by piece, so that the key and the answer are tokens of their own.
        question = _encode(tokenizer, "\n", "@", KEYS[letter], "=")
        value = _encode(tokenizer, str(answer(number)))
        facts.append(Fact(question + value + _encode(tokenizer, "\n"), question, value))
    return facts


def min_haystack_length(task: str, facts: list[Fact]) -> int:
    """A token for each character, so that a length which fits one draw does not fail on a later one."""
    return max(_CHARACTERS[task] * len(facts), _size(facts))


def filler_text(filler: Callable[[int], PackedSequence], first: int, length: int, separator: int) -> NDArray[np.int64]:
    """`length` tokens from row `first` on, without padding, and without the separators that say a text is over."""
    text = np.empty(0, np.int64)
    for row in map(filler, range(first, first + 4 * length + 64)):
        tokens = row.tokens[: sum(row.lengths)]
        if len(text := np.concatenate([text, tokens[tokens != separator]])) >= length:
            return text[:length]
    raise UserError("The text in which to hide facts is only separators. If its shards are damaged, delete them.")


def build_haystack(facts: list[Fact], depths: list[float], text: NDArray[np.int64], key: int) -> Haystack:
    """A document as long as `text`: each statement at its depth (0 is the start), then the questions, shuffled."""
    room = len(text) - _size(facts)
    pieces: list[Tokens | NDArray[np.int64]] = []
    used = 0
    for number in np.argsort(depths, kind="stable"):
        place = round(depths[number] * room)
        pieces += [text[used:place], facts[number].statement]
        used = place
    pieces.append(text[used:room])
    answers, end = {}, sum(map(len, pieces))
    for number in permutation(len(facts), derive_key(key, "questions")):
        fact = facts[number]
        pieces += [fact.question, fact.answer]
        end += len(fact.question) + len(fact.answer)
        answers[number] = slice(end - len(fact.answer) - 1, end - 1)
    tokens = np.concatenate([np.asarray(piece, np.int64) for piece in pieces])
    return Haystack(tokens, [answers[number] for number in sorted(answers)])


def _size(facts: list[Fact]) -> int:
    return sum(len(fact.statement) + len(fact.question) + len(fact.answer) for fact in facts)


@lru_cache(maxsize=1024)
def _encode(tokenizer: Tokenizer, *pieces: str) -> Tokens:
    return tuple(token for piece in pieces for token in tokenizer.encode(piece))
