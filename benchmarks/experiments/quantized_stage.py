"""How much of MXFP4's cost does a quantized stage win back?

    python -m benchmarks.experiments.quantized_stage [--seeds 3] [--steps 600] [--tokens 1638400]
        [--batches 2048 16384] [overrides]

A model is pretrained for `--steps`. Two branches then go on over the same `--tokens` while the learning rate decays to
zero, one of them with `quantize=mxfp4`. Both are exported with MXFP4 experts, and scored beside the exact one on
held-out sequences.
"""

import json
from pathlib import Path

import numpy as np

from benchmarks.experiments.held_out import make_scorer
from benchmarks.experiments.trials import STEPS_KEY, Trials, make_parser, print_header, print_row, quoted
from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.data import MAIN_SOURCE, DataConfig
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.loading.sources import open_source
from gptoss_train.tools.export import export

SEQUENCES = 512
BOOTSTRAP_DRAWS = 2000
BASE = ["~stages.extend", "optimizer=muon", "eval.tokens=0", "model.vocab_size=1024", "model.num_hidden_layers=2"]


def sequence_losses(run: Path, format: str) -> np.ndarray:
    """Export a run, and return [2, sequences]: each held-out sequence's summed loss and its predicted tokens."""
    file = run / f"rows-{format}.json"
    if not file.exists():
        settings = ExportConfig(source=str(run), out=str(run / format), format=format, precision="fp32", overwrite=True)
        export(settings, lambda _: None)
        source = open_source(run)
        corpus = choose_eval_text(source, DataConfig(), [MAIN_SOURCE]).open(source.tokenizer, lambda _: None)
        sequences = corpus.held_out_sequences(source.rope.length, SEQUENCES, [MAIN_SOURCE])
        score = make_scorer(load_model(run / format))
        sums = score(sequences).losses.sum(1, dtype=np.float64)
        counts = [int((sequence.labels >= 0).sum()) for sequence in sequences]
        file.write_text(json.dumps([sums.tolist(), counts]))
    return np.array(json.loads(file.read_text()))


def report(batch: int, seed: object, scores: np.ndarray) -> None:
    """Print one row, with 95% intervals from a bootstrap over the sequences.

    Args:
        scores: [3, 2, sequences]. The `sequence_losses` of the exact weights, of those quantized afterwards, and of
            those from the quantized stage.
    """
    count = scores.shape[-1]
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS)
    # The first draw takes each sequence once, and so gives the estimate itself.
    draws = np.vstack([np.ones(count), resamples])
    exact, afterwards, trained = scores[:, 0] @ draws.T / (scores[:, 1] @ draws.T)

    def with_interval(values: np.ndarray, form: str) -> str:
        low, high = np.quantile(values[1:], [0.025, 0.975])
        return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"

    print_row(
        f"{batch:,}",
        seed,
        f"{exact[0]:.4f}",
        with_interval(afterwards - exact, ".4f"),
        with_interval(trained - exact, ".4f"),
        with_interval((afterwards - trained) / (afterwards - exact), ".0%"),
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600, help="of pretraining")
    parser.add_argument("--tokens", type=int, default=1_638_400, help="of the last stage")
    parser.add_argument("--batches", type=int, nargs="+", default=[2048, 16384], help="its tokens in a step")
    parser.add_argument("--lr", type=float, default=1e-3, help="its first learning rate")
    arguments = parser.parse_args()
    trials = Trials(arguments)
    pretraining = [f"{STEPS_KEY}={arguments.steps}", "stages.pretrain.final_lr_ratio=0.1"]
    bases = [[*BASE, *pretraining, f"seed={seed}", *arguments.overrides] for seed in range(arguments.seeds)]
    print_header("Batch", "Seed", "Exact loss", "Rise, quantized afterwards", "Rise, quantized stage", "Won back")
    for batch in arguments.batches:
        scores = []
        sizes = f"tokens:{arguments.tokens},batch_tokens:{batch}"
        stage = f"+stages.serve={{{sizes},lr:{arguments.lr},schedule:linear,warmup:0,final_lr_ratio:0}}"
        for seed, (base, pretrained) in enumerate(zip(bases, trials(bases), strict=True)):
            branch = [*base, stage, "run.until=null", f"resume_from={quoted(pretrained.dir)}"]
            exact, trained = trials([branch, [*branch, "+stages.serve.quantize=mxfp4"]])
            runs = [exact.dir, exact.dir, trained.dir]
            formats = ["hf", "hf_mxfp4", "hf_mxfp4"]
            scores.append(np.array(list(trials.pool.map(sequence_losses, runs, formats))))
            report(batch, seed, scores[-1])
        report(batch, "All", sum(scores))
    trials.pool.shutdown()


if __name__ == "__main__":
    main()
