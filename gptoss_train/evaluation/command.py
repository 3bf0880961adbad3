"""The work of `gptoss eval`, on every rank, with the cheap refusals first."""

import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from gptoss_train.checkpoint.distributed import open_together
from gptoss_train.config.commands.eval import ScoreConfig
from gptoss_train.data.cache import Report
from gptoss_train.data.row import Row
from gptoss_train.errors import UserError
from gptoss_train.evaluation.held_out import choose_held_out
from gptoss_train.evaluation.overrides import choose_rope, choose_tokenizer, stretch_warning
from gptoss_train.evaluation.report import describe_rope, report_lines
from gptoss_train.evaluation.suite import evaluate
from gptoss_train.runtime.machine import Machine
from gptoss_train.runtime.scoring import Scorer, Scores, open_scorer

R = TypeVar("R")

_TOKENS_BETWEEN_LOOKS = 32_768  # for each rank
_SECONDS_BETWEEN_LINES = 10


def run_evaluation(config: ScoreConfig, machine: Machine, say: Report) -> None:
    peers = machine.mesh.peers

    def shared(work: Callable[[], R]) -> R:
        """Rank 0 goes first, so that whatever has to be downloaded or tokenized is done once."""
        first = peers.on_first(work)
        return peers.together(lambda: work() if first is None else first)

    out = Path(config.out) if config.out else None
    if out:
        peers.on_first(lambda: _check_writable(out))
    source = open_together(str(config.source), config.data.cache, peers)
    rope, seq_len = choose_rope(source, config.yarn_factor), config.seq_len or source.rope.length
    peers.together(lambda: _check_lengths(config.eval.retrieval.lengths, seq_len))
    tokenizer = shared(lambda: choose_tokenizer(source, config.tokenizer))
    text = peers.together(lambda: choose_held_out(source, config.data, config.held_out, config.eval.sources))
    say(f"Rows of {seq_len:,} tokens with {describe_rope(rope.yarn_factor)}, from {text.describe()}")
    if warning := stretch_warning(source, config.yarn_factor, seq_len):
        say(f"warning: {warning}")
    corpus = text.open(tokenizer, say, peers)
    peers.together(lambda: corpus.require_held_out(text.also))
    peers.together(lambda: _check_text(sum(index.held_out.tokens for index in corpus.indexes.values())))

    score = _with_progress(open_scorer(source, rope, machine, seq_len), peers.size, say)
    found = evaluate(score, corpus, text.names, seq_len, config.eval, rope.original_length)
    where = {"source": config.source, "text": text.describe(), "seq_len": seq_len, "yarn_factor": rope.yarn_factor}
    record = where | found.to_json()
    for line in report_lines(record):
        say(line)
    if out:
        peers.on_first(lambda: out.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8"))
        say(f"Wrote {out}")


def _check_writable(out: Path) -> None:
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if out.is_dir() or not folder.is_dir() or not os.access(out if out.exists() else folder, os.W_OK):
        raise UserError(f"out={out} cannot be written as a file. Name another, as in out=result.json.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _check_lengths(lengths: list[int], seq_len: int) -> None:
    if max(lengths, default=0) > seq_len:
        raise UserError(f"eval.retrieval.lengths={lengths} goes beyond seq_len={seq_len}. Set seq_len={max(lengths)}.")


def _check_text(tokens: int) -> None:
    if not tokens:
        raise UserError("No text is held out. Name the files to score, as in data.val_paths=[book.txt].")


def _with_progress(score: Scorer, ranks: int, say: Report) -> Scorer:
    tokens, began = 0, time.monotonic()
    said = began

    def scored(rows: Sequence[Row]) -> Scores:
        nonlocal tokens, said
        seq_len, parts = len(rows[0].tokens), []
        count = ranks * max(1, _TOKENS_BETWEEN_LOOKS // seq_len)
        for start in range(0, len(rows), count):
            parts.append(score(rows[start : start + count]))
            tokens += parts[-1].losses.size
            if (now := time.monotonic()) - said > _SECONDS_BETWEEN_LINES:
                said = now
                say(f"{tokens:,} tokens of text and trials so far, at {tokens / (now - began):,.0f} a second")
        return Scores(np.concatenate([part.losses for part in parts]), np.concatenate([part.hits for part in parts]))

    return scored
