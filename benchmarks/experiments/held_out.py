"""Scores a checkpoint on its run's held-out text in this process, through the code of `gptoss eval`."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptoss_train.config.data import MAIN_SOURCE, DataConfig
from gptoss_train.config.evaluation import EvalSuiteConfig
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.inference import Scorer, Scores
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.evaluation.evaluator import evaluate
from gptoss_train.evaluation.inference_settings import choose_rope
from gptoss_train.kernels.attention.operation import SavedAttention
from gptoss_train.kernels.documents import Documents
from gptoss_train.loading.sources import open_source
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.spec import build_model
from gptoss_train.run.journal import Record


@dataclass(frozen=True)
class AnswersOnly:
    """In the last layer, attends from the scored tokens alone. Nothing reads the others' outputs, so this is exact.

    It makes a trial linear in the length for a model whose only full layer is its last.
    """

    ordinary: LocalAttention
    last_layer: int
    scored: list[int]

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor:
        if window or layer != self.last_layer:
            return self.ordinary(layer, q, k, v, sinks, window, saved)
        out = torch.zeros_like(q)
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        for at in self.scored:
            seen = slice(at - int(self.ordinary.documents.positions[at]), at + 1)
            logits = torch.einsum("hd,khd->hk", q[at], k[seen]) / math.sqrt(q.shape[-1])
            weights = torch.cat([logits, sinks[:, None]], 1).softmax(1)[:, :-1]
            out[at] = torch.einsum("hk,khd->hd", weights, v[seen])
        return out


@torch.no_grad()
def score_sequence(model: GptOss, sequence: PackedSequence, shortcut: bool) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and whether its label was the top choice. `shortcut` attends with `AnswersOnly`."""
    padding = len(sequence.tokens) - sum(sequence.lengths)
    lengths = (*sequence.lengths, padding) if padding else sequence.lengths
    documents = Documents(lengths, torch.device("cpu"))
    ordinary = LocalAttention(documents, "torch")
    scored = np.flatnonzero(sequence.labels >= 0).tolist()
    attend = AnswersOnly(ordinary, len(model.layers) - 1, scored) if shortcut else ordinary
    execution = ExecutionContext(attend, tile_tokens=2048)
    hidden, _ = model.hidden(torch.tensor(sequence.tokens), documents.positions, execution)

    losses = torch.zeros(len(hidden))
    hits = torch.zeros(len(hidden), dtype=torch.bool)
    losses[scored], hits[scored] = model.head(hidden[scored], torch.tensor(sequence.labels[scored]), 2048, True)
    return losses, hits


def make_scorer(model: GptOss) -> Scorer:
    """Return a scorer for the model, after checking that the shortcut gives what ordinary attention does."""
    tokens = np.arange(1000) * 7 % 251
    probe = PackedSequence(tokens, np.where(tokens < 5, tokens, -1), (300, 700))
    with_shortcut = score_sequence(model, probe, shortcut=True)
    reference = score_sequence(model, probe, shortcut=False)
    torch.testing.assert_close(with_shortcut, reference, atol=1e-4, rtol=0)

    def score(sequences: Any) -> Scores:
        results = []
        for sequence in sequences:
            scored_share = (sequence.labels >= 0).mean()
            results.append(score_sequence(model, sequence, shortcut=scored_share < 0.01))
        losses, hits = zip(*results, strict=True)
        return Scores(np.stack(losses), np.stack(hits))

    return score


def score(checkpoint: Path, yarn_factor: float, suites: dict[int, EvalSuiteConfig]) -> dict[str, Record]:
    """Return an evaluation's record for each sequence length. They are stored beside the run, and not made again."""
    file = checkpoint.parents[1] / f"scores-{checkpoint.name}-x{yarn_factor}-{max(suites)}.json"
    if not file.exists():
        source = open_source(checkpoint)
        assert source.tokenizer
        model = build_model(source).eval()
        model.rope = choose_rope(source, yarn_factor)
        corpus = choose_eval_text(source, DataConfig(), [MAIN_SOURCE]).open(source.tokenizer, lambda _: None)
        records = {
            length: evaluate(make_scorer(model), corpus, [MAIN_SOURCE], length, config, min(suites)).to_json()
            for length, config in suites.items()
        }
        file.write_text(json.dumps(records, indent=2))
    return json.loads(file.read_text())
