"""Small corpora whose rows can be read back as text."""

import contextlib
import json
import random
from collections import Counter
from functools import cache
from itertools import pairwise

import numpy as np

from gptoss_train.config.data import DataConfig, MixtureEntry
from gptoss_train.config.stages import StageConfig, resolve_stages
from gptoss_train.data.pipeline import prepare_corpus
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.tokenizer.core import train_bpe
from gptoss_train.terminal import redirect_warnings

WORDS = "the a tide moon pulls sea coast bread flour waits oven map sailor river snow gull lamp keeper north of".split()  # noqa: SIM905


@cache
def byte_tokenizer():
    """One token for each byte, so a document of n ASCII characters has n + 1 tokens."""
    return train_bpe([], 257)


def prose(count, seed=0, words=(5, 60)):
    rng = random.Random(seed)
    return [f"{seed}.{n} " + " ".join(rng.choices(WORDS, k=rng.randint(*words))) for n in range(count)]


def texts_of_lengths(lengths, seed=0, letters="abcdefghijklmnopqrstuvwxyz"):
    """Texts of exactly so many tokens under `byte_tokenizer`, the separator included."""
    rng = random.Random(seed)
    return ["".join(rng.choices(letters, k=length - 1)) for length in lengths]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return str(path)


def files(folder, *paths, **settings):
    return DataConfig(paths=[str(path) for path in paths], cache_dir=str(folder / "cache"), **settings)


def prepare(data, tokenizer=None, vocab_size=512, report=None):
    """`report` gets the lines of progress and the warnings."""
    preparation = DataPreparer(data, report or (lambda line: None))
    with redirect_warnings(lambda text: report(f"warning: {text}")) if report else contextlib.nullcontext():
        return prepare_corpus(preparation, tokenizer or byte_tokenizer(), vocab_size, data.by_name)


def corpus_of(folder, texts, val_fraction=0, **settings):
    return prepare(files(folder, write_jsonl(folder / "texts.jsonl", texts), val_fraction=val_fraction, **settings))


def stage(seq_len, pretrained=None, name="stage", steps=1, rows=1, **mixture):
    """An extension stage if the `pretrained` length is given. A mixture entry is the dict of its settings."""
    entries = {label: MixtureEntry(**entry) for label, entry in mixture.items()}
    stages = {"before": StageConfig(seq_len=pretrained, batch_tokens=pretrained, steps=1, lr=1.0)} if pretrained else {}
    stages[name] = StageConfig(seq_len=seq_len, batch_tokens=rows * seq_len, steps=steps, lr=1.0, mixture=entries)
    return resolve_stages(stages, None, 1, False)[-1]


def pieces(corpus, rows):
    """The text of each document, or part of one, in the rows. A separator reads as a NUL."""
    spans = [(row, *span) for row in rows for span in pairwise(np.cumsum([0, *row.lengths]))]
    return [corpus.tokenizer.decode(row.tokens[a:b]).replace("<|endoftext|>", "\0") for row, a, b in spans]


def stored(corpus, side="train", name="main"):
    """The texts that a source keeps on one side, sorted, without their separators."""
    documents = getattr(corpus.indexes[name], side)
    lengths = np.repeat(documents.histogram["length"], documents.histogram["count"]).tolist()
    ids = (documents.store.read(documents.start(number), length) for number, length in enumerate(lengths))
    separator = corpus.tokenizer.separator
    return sorted(corpus.tokenizer.decode(tokens[:-1] if tokens[-1] == separator else tokens) for tokens in ids)


def predictions(rows):
    """How often each (token, label) pair occurs."""
    return Counter(
        pair
        for row in rows
        for pair in zip(row.tokens[: sum(row.lengths)].tolist(), row.labels[: sum(row.lengths)].tolist(), strict=True)
    )


def expected_predictions(tokenizer, texts):
    return Counter(pair for text in texts for pair in pairwise([*tokenizer.encode(text), tokenizer.separator, -100]))


def first_epoch(stream, tokens):
    """The leading rows that hold so many tokens."""
    rows = []
    while tokens > 0:
        rows.append(stream.sequence(len(rows)))
        tokens -= sum(rows[-1].lengths)
    return rows


def signature(stream, count=20):
    return [stream.sequence(index).tokens.tolist() for index in range(count)]


def flip(path, at=None):
    """One bit, by default in the middle."""
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


@cache
def merging_tokenizer():
    return train_bpe([*prose(200), *(f"The pass key is {number}.\n@a=B" for number in range(10_000, 10_400))], 400)
