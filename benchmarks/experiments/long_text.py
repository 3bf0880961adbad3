"""Does the extension teach a model to use distant text, and which mixture and packing teach it best?

    python -m benchmarks.experiments.long_text [--seeds 3] [--only extension mixtures]

A model is pretrained on the default corpus at 256 tokens. Each arm then goes on from it for the same tokens at the same
learning rate, and is scored on the two held-out packages.

extension  Sequences of 4,096 tokens with YaRN x16, beside no training and beside sequences of 256.
mixtures   The same packages, cut up so that they are mostly short documents, as web text is: a seventh of the text
           stays in long ones. The arms differ in how often those are drawn, and in how documents share a sequence.
"""

import contextlib
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from benchmarks.experiments.held_out import score
from benchmarks.experiments.trials import (
    Trial,
    Trials,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quoted,
    train,
)
from gptoss_train.config.evaluation import EvalSuiteConfig, RetrievalGridConfig
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.sampling import stream
from gptoss_train.data.sources.stdlib_source import StdlibSource
from gptoss_train.run.journal import Record
from gptoss_train.tools import charts

SHORT = 256
LONG = 4096
STRETCH = LONG // SHORT
# All of the held-out text.
SUITES = {length: EvalSuiteConfig(tokens=10**6, retrieval=RetrievalGridConfig(tasks=[])) for length in (SHORT, LONG)}
BASE = [
    "data=stdlib",  # Unless it is stated, a run that defines the source `web` and does not use it is refused.
    "optimizer=muon", "eval.tokens=0", "model.vocab_size=1024", "model.intermediate_size=64",
    "model.num_hidden_layers=2", "model.num_key_value_heads=4", "stages.pretrain.batch_tokens=4096",
    "stages.pretrain.steps=1250", "stages.pretrain.lr=4e-3", "stages.pretrain.warmup=0.05",
    "stages.pretrain.decay=0.2", "stages.pretrain.final_lr_ratio=0.1", f"stages.extend.seq_len={LONG}",
    f"stages.extend.batch_tokens={LONG}", "stages.extend.steps=120", "stages.extend.lr=1e-3",
]  # fmt: skip
SHORT_CHARACTERS = 200
LONG_CHARACTERS = 20_000
LONG_CHANCE = 0.003


@dataclass(frozen=True)
class Arm:
    """One way to go on from the pretrained model."""

    overrides: tuple[str, ...] | None  # None: no further training
    yarn_factor: int = STRETCH  # with which it is scored
    packing: str = "whole"  # or chunked, or unmasked


def mixture(long: float) -> tuple[str, ...]:
    """Return the overrides for an extension in which the share `long` comes from long documents."""
    return (
        f"+stages.extend.mixture.long={{source:web,weight:{long:g},min_length:{4 * SHORT}}}",
        f"+stages.extend.mixture.short={{source:web,weight:{1 - long:g}}}",
    )


SHORT_SEQUENCES = (f"stages.extend.seq_len={SHORT}",)
TABLES = {
    "extension": {
        "Plain RoPE": Arm(None, 1),
        "YaRN, untrained": Arm(None),
        "Short sequences, then YaRN": Arm(SHORT_SEQUENCES),
        "Short sequences under YaRN": Arm((*SHORT_SEQUENCES, f"stages.extend.yarn_factor={STRETCH}")),
        "Extension": Arm(()),
    },
    "mixtures": {
        "The text as it comes": Arm(mixture(0)),
        "40% long": Arm(mixture(0.4)),
        "70% long": Arm(mixture(0.7)),
        "Only long": Arm(mixture(1)),
        "40% long, cut at the sequences' ends": Arm(mixture(0.4), packing="chunked"),
        "40% long, cut, and not masked": Arm(mixture(0.4), packing="unmasked"),
    },
}


def write_web(path: Path) -> None:
    """Write the standard library as mostly short documents, each a run of whole paragraphs."""
    rng = random.Random(0)
    documents: list[str] = []
    for package in StdlibSource().inputs()[0]:
        wanted = 0
        for paragraph in b"".join(package.texts()).decode().split("\n\n"):
            if wanted <= 0:
                wanted = LONG_CHARACTERS if rng.random() < LONG_CHANCE else SHORT_CHARACTERS
                documents.append("")
            documents[-1] += paragraph + "\n\n"
            wanted -= len(paragraph)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def train_packed(config: TrainConfig, packing: str) -> None:
    """Train with one of the three ways to pack. The package offers only "whole", so the others are patched in."""
    real_make_sampler = stream.make_stage_sampler
    real_sequence = stream.SequenceStream.sequence

    def chunked(documents, seq_len: int, _: bool, key: int):
        return real_make_sampler(documents, seq_len, extends_context=False, key=key)

    def as_one_document(self: stream.SequenceStream, index: int):
        packed = real_sequence(self, index)
        return replace(packed, lengths=(sum(packed.lengths),))

    with contextlib.ExitStack() as patches:
        if packing != "whole":
            patches.enter_context(mock.patch.object(stream, "make_stage_sampler", chunked))
        if packing == "unmasked":
            patches.enter_context(mock.patch.object(stream.SequenceStream, "sequence", as_one_document))
        train(config)


def run_arm(config: TrainConfig | None, arm: Arm, pretrained: Path) -> dict[str, Record]:
    """Train an arm, unless it has no settings, and return its scores."""
    if config is None:
        return score(pretrained, arm.yarn_factor, SUITES)
    train_packed(config, arm.packing)
    return score(Trial(Path(config.run.dir)).checkpoints["extend"], arm.yarn_factor, SUITES)


def report(arms: dict[str, list[dict[str, Record]]], reference: str) -> None:
    """Print a row for each arm. Seeds differ far more than arms, so each loss is also set against the reference's."""
    print_header("", f"Loss at {LONG:,}", f"Beside '{reference}'", f"Loss at {SHORT}", "Gain", "Widest interval")
    reference_losses = [records[str(LONG)]["loss"] for records in arms[reference]]
    for name, seeds in arms.items():
        short_losses = [records[str(SHORT)]["loss"] for records in seeds]
        long_losses = [records[str(LONG)]["loss"] for records in seeds]
        differences = [loss - other for loss, other in zip(long_losses, reference_losses, strict=True)]
        estimates = [records[str(LONG)]["distant_context"] for records in seeds]
        widest = max(estimate["interval"][1] - estimate["gain"] for estimate in estimates)
        print_row(
            name,
            f"{sum(long_losses) / len(seeds):.3f}",
            "" if name == reference else mean_and_range(differences),
            f"{sum(short_losses) / len(seeds):.3f}",
            mean_and_range([estimate["gain"] for estimate in estimates]),
            f"{widest:.3f}",
        )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    arguments = parser.parse_args()
    trials = Trials(arguments)
    web = trials.out / "web.jsonl"
    if not web.exists():
        write_web(web)
    bases = [[*BASE, f"seed={seed}", f"+data.sources.web.paths=[{quoted(web)}]"] for seed in range(arguments.seeds)]
    pretrained = [run.checkpoints["pretrain"] for run in trials(bases)]

    def submit(arm: Arm, base: list[str], start: Path):
        config = None
        if arm.overrides is not None:
            config = trials.configure([*base, *arm.overrides, "run.until=null", f"resume_from={quoted(start)}"])
            config.run.dir += f"-{arm.packing}"
        return trials.pool.submit(run_arm, config, arm, start)

    for table in arguments.only:
        jobs = {
            name: [submit(arm, base, start) for base, start in zip(bases, pretrained, strict=True)]
            for name, arm in TABLES[table].items()
        }
        arms = {name: [job.result() for job in by_seed] for name, by_seed in jobs.items()}
        report(arms, {"extension": "Extension", "mixtures": "40% long"}[table])
        curves = {name: seeds[0][str(LONG)] for name, seeds in arms.items()}
        charts.position_chart(curves).savefig(trials.out / f"loss-by-position-{table}.png", dpi=90)


if __name__ == "__main__":
    main()
