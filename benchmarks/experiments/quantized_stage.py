"""How much of MXFP4's cost does a quantised stage win back?

    python -m benchmarks.experiments.quantized_stage [--seeds 3] [--steps 600] [--tokens 1638400]
        [--batches 2048 16384] [overrides]

A model is pretrained for `--steps`. Two branches then go on over the same `--tokens` while the rate decays to zero, one
of them with `quantize=mxfp4`. Both are exported with MXFP4 experts, and scored beside the exact one on held-out rows.
"""

import json
from pathlib import Path

import numpy as np

from benchmarks.experiments.held_out import scorer
from benchmarks.experiments.trials import STEPS, Trials, options, print_header, print_row, quoted
from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.data import MAIN_SOURCE, DataConfig
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.loading.sources import open_source
from gptoss_train.tools.export import export

ROWS, DRAWS = 512, 2000
BASE = ["~stages.extend", "optimizer=muon", "eval.tokens=0", "model.vocab_size=1024", "model.num_hidden_layers=2"]


def row_losses(run: Path, format: str) -> np.ndarray:
    """[2, rows]: each held-out row's summed loss and its count of predicted tokens."""
    if not (file := run / f"rows-{format}.json").exists():
        export(
            ExportConfig(source=str(run), out=str(run / format), format=format, precision="fp32", overwrite=True),
            lambda _: None,
        )
        source = open_source(run)
        corpus = choose_eval_text(source, DataConfig(), [MAIN_SOURCE]).open(source.tokenizer, lambda _: None)
        rows = corpus.held_out_sequences(source.rope.length, ROWS, [MAIN_SOURCE])
        sums = scorer(load_model(run / format))(rows).losses.sum(1, dtype=np.float64)
        file.write_text(json.dumps([sums.tolist(), [int((row.labels >= 0).sum()) for row in rows]]))
    return np.array(json.loads(file.read_text()))


def report(batch: int, seed: object, scores: np.ndarray) -> None:
    """scores: [exact, quantised afterwards, quantised stage; sums and counts; rows]. Intervals redraw the rows."""
    rows = scores.shape[-1]
    draws = np.vstack([np.ones(rows), np.random.default_rng(0).multinomial(rows, np.full(rows, 1 / rows), DRAWS)])
    exact, afterwards, trained = scores[:, 0] @ draws.T / (scores[:, 1] @ draws.T)

    def cell(values: np.ndarray, form: str) -> str:
        low, high = np.quantile(values[1:], [0.025, 0.975])
        return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"

    won = (afterwards - trained) / (afterwards - exact)
    rises = (cell(each - exact, ".4f") for each in (afterwards, trained))
    print_row(f"{batch:,}", seed, f"{exact[0]:.4f}", *rises, cell(won, ".0%"))


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600, help="of pretraining")
    parser.add_argument("--tokens", type=int, default=1_638_400, help="of the last stage")
    parser.add_argument("--batches", type=int, nargs="+", default=[2048, 16384], help="its tokens in a step")
    parser.add_argument("--lr", type=float, default=1e-3, help="its first rate")
    arguments = parser.parse_args()
    trials, pretraining = Trials(arguments), [f"{STEPS}={arguments.steps}", "stages.pretrain.final_lr_ratio=0.1"]
    bases = [[*BASE, *pretraining, f"seed={seed}", *arguments.overrides] for seed in range(arguments.seeds)]
    print_header("Batch", "Seed", "Exact loss", "Rise, quantised afterwards", "Rise, quantised stage", "Won back")
    for batch in arguments.batches:
        sizes, scores = f"tokens:{arguments.tokens},batch_tokens:{batch}", []
        stage = f"+stages.serve={{{sizes},lr:{arguments.lr},schedule:linear,warmup:0,final_lr_ratio:0}}"
        for seed, (base, pretrained) in enumerate(zip(bases, trials(bases), strict=True)):
            branch = [*base, stage, "run.until=null", f"resume_from={quoted(pretrained.dir)}"]
            exact, trained = trials([branch, [*branch, "+stages.serve.quantize=mxfp4"]])
            arms = [exact.dir, exact.dir, trained.dir], ["hf", "hf_mxfp4", "hf_mxfp4"]
            scores.append(np.array(list(trials.pool.map(row_losses, *arms))))
            report(batch, seed, scores[-1])
        report(batch, "All", sum(scores))
    trials.pool.shutdown()


if __name__ == "__main__":
    main()
