"""How much of full training's gain in a context extension do the cheap ways of training keep?

    python -m benchmarks.experiments.cheap_extension TEXT_FOLDER HELD_OUT_FILE [--seeds 0 1 3] [--only prose code]

For each seed, a model is pretrained on the prose in TEXT_FOLDER at 256 tokens. It is exported in MXFP4, so that its
experts are packed as those of OpenAI's release are. Each arm then extends that export to 2,048 tokens. It is scored
with its exact weights, and with its experts rounded as an MXFP4 export rounds them.

prose  The extension trains on the same prose, and is scored on HELD_OUT_FILE. It has little new to learn.
code   The extension trains and is scored on Python, which the model has never seen. A last table shows what
       rounding keeps at a small learning rate.

Each arm's learning rate is searched with the first seed's model, on held-out sequences that are not reported.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import gptoss_train
from benchmarks.experiments.held_out import make_scorer
from benchmarks.experiments.release_stand_in import export_mxfp4
from benchmarks.experiments.trials import (
    Trials,
    best_value,
    file_overrides,
    format_search,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quoted,
)
from gptoss_train.config.data import MAIN_SOURCE, DataConfig
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.evaluation.inference_settings import choose_rope
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.loading.resolve import build_spec
from gptoss_train.loading.sources import open_source
from gptoss_train.model.gpt_oss import GptOss

SHORT = 256
LONG = 2048
STRETCH = LONG // SHORT
SCORED_SEQUENCES = 32
SEARCH_SEQUENCES = 8
RANK = 4
RELEASE_RANK = 16  # for the count of gpt-oss-20b's trained parameters
PRETRAINING = [
    "~stages.extend", "optimizer=muon", "eval.tokens=0", "model.vocab_size=1024", "model.num_hidden_layers=2",
    "stages.pretrain.batch_tokens=4096", "stages.pretrain.steps=400", "stages.pretrain.lr=4e-3",
    "stages.pretrain.warmup=0.05", "stages.pretrain.final_lr_ratio=0.05",
]  # fmt: skip
EXTENSION = [
    "~stages.pretrain", "run.until=null", f"stages.extend.seq_len={LONG}", f"stages.extend.yarn_factor={STRETCH}",
    "stages.extend.steps=48", f"eval.tokens={SEARCH_SEQUENCES * LONG}", "loss.balance_coef=0",
]  # fmt: skip
LR_KEY = "stages.extend.lr"
# Large models are fine-tuned with steps that are small beside MXFP4's grid, as this learning rate's are.
SMALL_LR = 1e-4
LORA = f"lora.rank={RANK}"
UNTRAINED = "YaRN, untrained"
FULL = "Everything"
ATTENTION = "Attention, norms and sinks"
BOTH_ADAPTERS = "Adapters on attention and experts, norms and sinks"
ARMS = {
    FULL: [],
    ATTENTION: ["freeze=[embedding,head,router,experts]"],
    "Adapters on attention, norms and sinks": [
        LORA,
        "lora.roles=[attention]",
        "freeze=[embedding,head,router,experts]",
    ],
    BOTH_ADAPTERS: [LORA, "freeze=[embedding,head,router]"],
    "Adapters on attention and experts, and all the rest": [LORA],
    "Adapters on attention and experts alone": [LORA, "freeze=[embedding,head,router,norms,sinks]"],
}
# As many tokens for every parameter, at the pretrained length and RoPE. It shows what more training gives by itself.
NO_EXTENSION = [f"stages.extend.seq_len={SHORT}", "stages.extend.yarn_factor=1"]


@dataclass(frozen=True)
class Losses:
    """A model's mean losses on the held-out sequences."""

    whole: float
    within: float  # at the positions that pretraining has seen
    beyond: float  # at the later ones
    short: float  # on the same text, cut into sequences of the pretrained length
    rounded: float  # like `whole`, with the experts rounded to MXFP4


def list_reported_sequences(corpus: Corpus) -> list[PackedSequence]:
    """Return held-out sequences of the full length, none of which the search for learning rates has scored."""
    search_sequences = corpus.held_out_sequences(LONG, SEARCH_SEQUENCES, [MAIN_SOURCE])
    searched = {sequence.tokens.tobytes() for sequence in search_sequences}
    return [
        sequence
        for sequence in corpus.held_out_sequences(LONG, SCORED_SEQUENCES, [MAIN_SOURCE])
        if sequence.lengths == (LONG,) and sequence.tokens.tobytes() not in searched
    ]


def token_losses(model: GptOss, sequences: list[PackedSequence]) -> np.ma.MaskedArray:
    """Return the loss at each position of each sequence, masked where nothing is predicted."""
    labels = np.stack([sequence.labels for sequence in sequences])
    return np.ma.masked_array(make_scorer(model)(sequences).losses.astype(np.float64), labels < 0)


def cut_short(sequences: list[PackedSequence]) -> list[PackedSequence]:
    """Return the same tokens and labels, as documents of the pretrained length."""
    return [PackedSequence(sequence.tokens, sequence.labels, (SHORT,) * STRETCH) for sequence in sequences]


@torch.no_grad()
def round_experts(model: GptOss) -> bool:
    """Round the experts' matrices to MXFP4 in place, and return whether any value has changed."""
    has_changed = False
    for layer in model.layers:
        for matrix in (layer.moe.gate_up, layer.moe.down):
            rounded = fake_quantize_mxfp4(matrix)
            has_changed |= not torch.equal(rounded, matrix)
            matrix.copy_(rounded)
    return has_changed


def measure(weights: Path, extension: Path, yarn_factor: int, label: str) -> Losses:
    """Score weights on the held-out text of the run `extension`, with its RoPE at this YaRN factor.

    The result is stored under `label`, and not made again.
    """
    file = weights / f"losses-{label}-x{yarn_factor}.json"
    if not file.exists():
        source = open_source(extension)
        text = choose_eval_text(source, DataConfig(), [MAIN_SOURCE])
        corpus = text.open(source.tokenizer, lambda _: None)
        sequences = list_reported_sequences(corpus)
        model = gptoss_train.load_model(weights)
        model.rope = choose_rope(source, yarn_factor)

        exact = token_losses(model, sequences)
        short = token_losses(model, cut_short(sequences))
        rounded = token_losses(model, sequences) if round_experts(model) else exact
        losses = Losses(
            whole=exact.mean(),
            within=exact[:, :SHORT].mean(),
            beyond=exact[:, SHORT:].mean(),
            short=short.mean(),
            rounded=rounded.mean(),
        )
        file.write_text(json.dumps(asdict(losses)))
    return Losses(**json.loads(file.read_text()))


def count_trained(overrides: list[str]) -> int:
    """Return the number of parameters that a model trains under these overrides."""
    config = gptoss_train.compose(overrides)
    declarations = build_spec(config.model, config).declarations.values()
    return sum(declared.size for declared in declarations if not declared.frozen)


def format_share(arm: list[Losses], untrained: list[Losses], full: list[Losses], kind: str) -> str:
    """Format an arm's gain in one kind of loss, in percent of the gain of full training's exact weights."""
    full_kind = "whole" if kind == "rounded" else kind
    shares = []
    for losses, start, best in zip(arm, untrained, full, strict=True):
        first_loss = getattr(start, kind)
        gain = first_loss - getattr(losses, kind)
        full_gain = first_loss - getattr(best, full_kind)
        shares.append(100 * gain / full_gain)
    return mean_and_range(shares, digits=0)


def report(results: dict[str, list[Losses]]) -> None:
    """Print each row's losses, and then each arm's share of full training's gain."""
    print_header("", "Loss", "Within", "Beyond", "Cut short", "Gain from distant text", "Rounded")
    for name, seeds in results.items():
        means = np.mean([astuple(losses) for losses in seeds], axis=0)
        whole, within, beyond, short, rounded = (f"{mean:.3f}" for mean in means)
        distant = mean_and_range([losses.short - losses.whole for losses in seeds])
        print_row(name, whole, within, beyond, short, distant, rounded)

    print_header("", "Gain kept, %", "Within", "Beyond", "In MXFP4", "Trained", "Trained in gpt-oss-20b")
    for name, overrides in ARMS.items():
        kinds = ("whole", "within", "beyond", "rounded")
        shares = [format_share(results[name], results[UNTRAINED], results[FULL], kind) for kind in kinds]
        release_overrides = [f"lora.rank={RELEASE_RANK}" if each == LORA else each for each in overrides]
        trained_here = count_trained([*PRETRAINING, *overrides])
        trained_in_release = count_trained(["model=gpt_oss_20b", *release_overrides])
        print_row(name, *shares, f"{trained_here:,}", f"{trained_in_release:,}")


def report_rounding(name: str, arm: list[Losses], untrained: list[Losses]) -> None:
    """Print a row with an arm's gain before and after its experts are rounded."""
    first_losses = np.array([losses.whole for losses in untrained])
    exact = first_losses - [losses.whole for losses in arm]
    rounded = first_losses - [losses.rounded for losses in arm]
    print_row(name, mean_and_range(exact), mean_and_range(rounded), mean_and_range(100 * rounded / exact, digits=0))


def compare_arms(trials: Trials, label: str, text: list[str], exports: dict[int, Path]) -> None:
    """Extend each seed's export on this text under each arm, and print the tables."""
    # The extension has a seed of its own, so that it does not repeat the order of the pretraining text.
    starts = [[*EXTENSION, *text, f"seed={100 + seed}", f"init_from={quoted(path)}"] for seed, path in exports.items()]

    def train(name: str, overrides: list[str], first_lr: float = 2e-3) -> list[Path]:
        losses = trials.search([*starts[0], *overrides], LR_KEY, first_lr)
        lr = best_value(losses)
        print_row(name, f"{lr:g}", format_search(losses))
        return [run.dir for run in trials([*start, *overrides, f"{LR_KEY}={lr:g}"] for start in starts)]

    print_header(f"On {label}", "Learning rate", "Losses of the search")
    runs = {name: train(name, overrides) for name, overrides in ARMS.items()}
    unextended = train("No extension", NO_EXTENSION, first_lr=2.5e-4 if label == "prose" else 2e-3)

    def score(weights: Iterable[Path], yarn_factor: int) -> list[Losses]:
        measure_seed = partial(measure, yarn_factor=yarn_factor, label=label)
        return list(trials.pool.map(measure_seed, weights, runs[FULL]))

    results = {"Plain RoPE": score(exports.values(), 1), UNTRAINED: score(exports.values(), STRETCH)}
    results |= {name: score(folders, STRETCH) for name, folders in runs.items()}
    results["More training, with no extension"] = score(unextended, 1)
    report(results)

    if label == "code":
        print_header(f"At a learning rate of {SMALL_LR:g}", "Gain", "Gain in MXFP4", "Kept, %")
        for name in (ATTENTION, BOTH_ADAPTERS):
            gentle = trials([*start, *ARMS[name], f"{LR_KEY}={SMALL_LR:g}", "eval.tokens=0"] for start in starts)
            report_rounding(name, score([run.dir for run in gentle], STRETCH), results[UNTRAINED])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 3])
    parser.add_argument("--only", nargs="+", choices=["prose", "code"], default=["prose", "code"])
    arguments = parser.parse_args()
    trials = Trials(arguments)
    texts = {
        "prose": [*file_overrides(arguments.text), f"data.val_paths=[{quoted(arguments.held_out)}]"],
        "code": ["data=stdlib"],
    }
    pretrained = trials([*PRETRAINING, *texts["prose"], f"seed={seed}"] for seed in arguments.seeds)
    exports = {seed: export_mxfp4(run.dir) for seed, run in zip(arguments.seeds, pretrained, strict=True)}
    for label in arguments.only:
        compare_arms(trials, label, texts[label], exports)
    trials.pool.shutdown()


if __name__ == "__main__":
    main()
