"""Synthetic retrieval tasks: facts are hidden in ordinary text, and asked for at its end.

Training and evaluation build them alike. `passkey` hides one number in an English sentence. `needle` hides several
facts of the form `@a=B`. `copy` has no facts, and repeats a passage. Answers are drawn independently of each other, so
no question, and no earlier answer, gives one away.

For example, a `needle` document with two facts reads like this, with ordinary text in place of the dots:

    ...
    @k=R
    ...
    @c=W
    ...
    @c=W
    @k=R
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

# The possible answers of each task, and the names of needles. Changing either breaks the resume of existing runs.
ANSWERS: dict[str, Sequence[object]] = {
    "needle": string.ascii_uppercase,
    "passkey": range(10_000, 100_000),
}
_NEEDLE_NAMES = string.ascii_lowercase

# The length of one fact with its question and its answer.
_CHARACTERS_PER_FACT = {"needle": 11, "passkey": 82}

TokenIds = tuple[int, ...]
# Returns a sequence of the ordinary text in which facts are hidden, given its index.
FillerFn = Callable[[int], PackedSequence]


@dataclass(frozen=True)
class Fact:
    """A statement to hide in the text, the question that asks for it, and the answer, all as token ids."""

    statement: TokenIds
    question: TokenIds
    answer: TokenIds


@dataclass(frozen=True)
class Haystack:
    """One synthetic document.

    Attributes:
        tokens: [length], the text with its facts, and then the questions with their answers.
        answers: For each fact, the positions whose next tokens are its answer.
    """

    tokens: NDArray[np.int64]
    answers: list[slice]

    def sequence(self, answers_only: bool) -> PackedSequence:
        """Return the document as a sequence. With `answers_only`, the loss covers nothing but the answers."""
        labels = np.append(self.tokens[1:], IGNORE_INDEX)
        if answers_only:
            next_tokens = labels
            labels = np.full_like(next_tokens, IGNORE_INDEX)
            for answer in self.answers:
                labels[answer] = next_tokens[answer]
        return PackedSequence(self.tokens, labels, lengths=(len(self.tokens),))


def retrieval_sequence(
    config: RetrievalConfig,
    tokenizer: Tokenizer,
    filler: FillerFn,
    seq_len: int,
    seed: int,
    index: int,
) -> PackedSequence:
    """Build the training sequence with this index for a retrieval source.

    Args:
        config: The source's task and its options.
        filler: Gives the ordinary text. Its sequences are read from the same `index` on.
        seed: The seed of the mixture entry.
    """
    key = derive_key(seed, "retrieval", index)
    if config.task == COPY_TASK:
        haystack = _build_repeated_passage(
            filler=filler,
            index=index,
            seq_len=seq_len,
            separator=tokenizer.separator,
            key=key,
        )
        return haystack.sequence(config.answers_only)

    facts = draw_facts(config.task, config.needles, tokenizer, key)
    min_length = min_haystack_length(config.task, facts)
    if min_length > seq_len:
        raise UserError(
            f"A sequence of {seq_len} tokens cannot hold the {config.task} task, which takes {min_length}. "
            "Raise the stage's seq_len, or lower the source's retrieval.needles."
        )
    text = filler_text(filler, index, seq_len, tokenizer.separator)
    depths = [uniform_draw(key, "depth", number) for number in range(len(facts))]
    return build_haystack(facts, depths, text, key).sequence(config.answers_only)


def _build_repeated_passage(
    filler: FillerFn,
    index: int,
    seq_len: int,
    separator: int,
    key: int,
) -> Haystack:
    """Build the copy task: one passage over and over. Everything after its first occurrence counts as the answer."""
    # The period varies from 1/8 to 1/2 of the sequence, so the copy must be found by content and not by position.
    period = round(seq_len * (1 + 3 * uniform_draw(key, "period")) / 8)
    period = max(period, 1)
    passage = filler_text(filler, index, period, separator)
    return Haystack(np.resize(passage, seq_len), answers=[slice(period, seq_len - 1)])


def uniform_draw(*parts: int | str) -> float:
    """Return a uniform random number in [0, 1) that depends only on the parts."""
    return derive_key(*parts) % 2**53 / 2**53


def draw_facts(
    task: str,
    needles: int,
    tokenizer: Tokenizer,
    key: int,
    decoy: int = 0,
) -> list[Fact]:
    """Draw the facts of one document.

    Args:
        task: `needle` or `passkey`.
        needles: The number of facts for `needle`, up to 26. `passkey` always has one.
        key: The seed of the document.
        decoy: 0 for the true facts. Each larger value gives the same questions with wrong answers.
    """
    if task == "passkey":
        answer = _encode(tokenizer, f" {_draw_answer(task, key, decoy, fact_number=0)}")
        statement = _encode(tokenizer, "\nThe pass key is") + answer + _encode(tokenizer, ". Remember it.\n")
        question = _encode(tokenizer, "\nWhat is the pass key? The pass key is")
        return [Fact(statement, question, answer)]

    facts = []
    names = permutation(len(_NEEDLE_NAMES), derive_key(key, "keys"))[:needles]
    for fact_number, name in enumerate(names):
        # The pieces are encoded apart, so that the name and the answer are tokens of their own.
        question = _encode(tokenizer, "\n", "@", _NEEDLE_NAMES[name], "=")
        answer = _encode(tokenizer, str(_draw_answer(task, key, decoy, fact_number)))
        statement = question + answer + _encode(tokenizer, "\n")
        facts.append(Fact(statement, question, answer))
    return facts


def _draw_answer(task: str, key: int, decoy: int, fact_number: int) -> object:
    """Draw the answer of one fact. With a `decoy` above 0 it is a wrong one."""
    choices = ANSWERS[task]
    choice = derive_key(key, "answer", fact_number)
    if decoy:
        # The shift is never a multiple of the number of choices, so a decoy differs from the true answer.
        choice += 1 + derive_key(key, "decoy", decoy, fact_number) % (len(choices) - 1)
    return choices[choice % len(choices)]


def min_haystack_length(task: str, facts: list[Fact]) -> int:
    """Return the fewest tokens in which the task fits.

    It allows a token for each character, so that a length which fits these facts also fits any that are drawn later.
    """
    return max(_CHARACTERS_PER_FACT[task] * len(facts), _count_fact_tokens(facts))


def filler_text(
    filler: FillerFn,
    first: int,
    length: int,
    separator: int,
) -> NDArray[np.int64]:
    """Return a stretch of ordinary text, as [length].

    Padding is left out. So are separators, which would tell the model that the text is over.

    Args:
        first: The index of the filler's first sequence to read. Later ones follow until there is enough.
        separator: The id of the token that ends a document.
    """
    text = np.empty(0, np.int64)
    max_sequences = 4 * length + 64
    for index in range(first, first + max_sequences):
        sequence = filler(index)
        tokens = sequence.tokens[: sum(sequence.lengths)]
        text = np.concatenate([text, tokens[tokens != separator]])
        if len(text) >= length:
            return text[:length]
    raise UserError("The text in which to hide facts is only separators. If its shards are damaged, delete them.")


def build_haystack(
    facts: list[Fact],
    depths: list[float],
    text: NDArray[np.int64],
    key: int,
) -> Haystack:
    """Build a document: the text with each statement in it, and then the questions with their answers.

    Args:
        depths: The place of each fact's statement, from 0 at the start of the text to 1 at its end.
        text: [length], ordinary text. Its end is dropped to make room, so the document has the same length.
        key: The seed for the order of the questions.
    """
    text_length = len(text) - _count_fact_tokens(facts)
    pieces: list[TokenIds | NDArray[np.int64]] = []
    text_used = 0
    for fact_number in np.argsort(depths, kind="stable"):
        position = round(depths[fact_number] * text_length)
        pieces.append(text[text_used:position])
        pieces.append(facts[fact_number].statement)
        text_used = position
    pieces.append(text[text_used:text_length])

    answers = {}
    end = sum(len(piece) for piece in pieces)
    for fact_number in permutation(len(facts), derive_key(key, "questions")):
        fact = facts[fact_number]
        pieces += [fact.question, fact.answer]
        end += len(fact.question) + len(fact.answer)
        # Each token is predicted from the position before it.
        answers[fact_number] = slice(end - len(fact.answer) - 1, end - 1)

    return Haystack(
        tokens=np.concatenate([np.asarray(piece, np.int64) for piece in pieces]),
        answers=[answers[fact_number] for fact_number in sorted(answers)],
    )


def _count_fact_tokens(facts: list[Fact]) -> int:
    return sum(len(fact.statement) + len(fact.question) + len(fact.answer) for fact in facts)


@lru_cache(maxsize=1024)
def _encode(tokenizer: Tokenizer, *pieces: str) -> TokenIds:
    """Encode each piece of text by itself, and join the ids."""
    return tuple(token_id for piece in pieces for token_id in tokenizer.encode(piece))
