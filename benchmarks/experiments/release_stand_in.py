"""What do the settings of `serve_20b_8xh100` do to a small stand-in for OpenAI's release?

    python -m benchmarks.experiments.release_stand_in TEXT_FOLDER [--seeds 3] [--rates 1e-5 1e-4]

The stand-in is pretrained on Python, taught conversations about the standard library, and exported in MXFP4. The
experiment's first stage, with 64 steps of short sequences, then fine-tunes it on the prose in TEXT_FOLDER.

The first table says how much of the gain on held-out prose an MXFP4 export keeps. The second says what the mixture does
to held-out conversations. It fails unless the experiment's own export keeps nine tenths.
"""

import ast
import json
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.experiments.held_out import make_scorer
from benchmarks.experiments.trials import (
    STEPS_KEY,
    Trials,
    file_overrides,
    make_parser,
    mean_and_range,
    print_header,
    print_row,
    quoted,
)
from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.data import MAIN_SOURCE, DataConfig
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.loading.sources import open_source
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.spec import build_model
from gptoss_train.tools.export import export

LENGTH = 256
SEQUENCES = 128
CHATS = "chats"
PRETRAINING = [
    "~stages.extend", "run.until=null", "optimizer=muon", "eval.tokens=0", "model.vocab_size=1024",
    "model.num_hidden_layers=2", f"{STEPS_KEY}=400", "loss.balance_coef=0",
    "+stages.chat={steps:100,lr:1e-3,schedule:linear,final_lr_ratio:0,mixture:{chats:{weight:3},main:{weight:1}}}",
]  # fmt: skip
SHRUNK = [
    "experiment=serve_20b_8xh100", "~stages.chat", "run.until=null", "eval.tokens=0", "data.name=null",
    "data.val_fraction=0.2", "data.sources.chats.dataset=null", "parallel.zero_stage=1", "parallel.expert=1",
    "parallel.sequence=1", "parallel.overlap=false", "memory.recompute=false", f"stages.extend.seq_len={LENGTH}",
    f"stages.extend.batch_tokens={8 * LENGTH}", "stages.extend.steps=64", "stages.extend.sequence_parallel=1",
    "stages.extend.mixture.long.source=main", "stages.extend.mixture.long.min_length=0",
]  # fmt: skip
AS_SHIPPED = "Experts frozen, as shipped"
EXPERTS = {
    "Experts trained": ["freeze=[]", "stages.extend.quantize=null"],
    "Experts trained in MXFP4": ["freeze=[]"],
    AS_SHIPPED: [],
}
MIXTURES = {
    "No conversations": ["stages.extend.mixture.chats.weight=0"],
    "5% conversations": ["stages.extend.mixture.chats.weight=0.05"],
    "20% conversations, as shipped": [],
}


@dataclass(frozen=True)
class Outcome:
    """What fine-tuning did to one stand-in. A gain is a fall in held-out loss from the stand-in's, in nats."""

    exact_gain: float  # on prose, with the optimizer's own weights
    exported_gain: float  # on prose, after an MXFP4 export
    chat_gain: float  # on conversations, after that export
    changed: float  # the share of the experts' values in which that export differs from the stand-in


def write_conversations(path: Path) -> None:
    """Write a question and an answer for each documented function at the top of the standard library."""
    lines = []
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                question = {"role": "user", "content": f"What does {node.name} in {module.stem} do?"}
                thinking = f"They ask about {node.name}."
                answer = {"role": "assistant", "thinking": thinking, "content": docstring.splitlines()[0]}
                lines.append(json.dumps({"messages": [question, answer]}) + "\n")
    path.write_text("".join(lines))


def export_mxfp4(run: Path) -> Path:
    """Export a run with MXFP4 experts, unless that is done, and return the export's folder."""
    if not (run / "mxfp4/config.json").exists():
        export(ExportConfig(source=str(run), out=str(run / "mxfp4"), format="hf_mxfp4", overwrite=True), lambda _: None)
    return run / "mxfp4"


def mean_loss(model: GptOss, sequences: list[PackedSequence]) -> float:
    """Return the loss for each predicted token of the sequences."""
    total = make_scorer(model)(sequences).losses.sum(dtype=np.float64)
    return float(total / sum(int((sequence.labels >= 0).sum()) for sequence in sequences))


def expert_values(model: GptOss) -> torch.Tensor:
    """Return all of the experts' matrices as one flat tensor."""
    return torch.cat([matrix.flatten() for layer in model.layers for matrix in (layer.moe.gate_up, layer.moe.down)])


def measure(stand_in: Path, run: Path) -> Outcome:
    """Score a fine-tuned run and its export against the stand-in that it began from."""
    checkpoint = open_source(run)
    names = [MAIN_SOURCE, CHATS]
    corpus = choose_eval_text(checkpoint, DataConfig(), names).open(checkpoint.tokenizer, lambda _: None)
    prose, chats = (corpus.held_out_sequences(LENGTH, SEQUENCES, [name]) for name in names)
    before = load_model(stand_in)
    exact = build_model(checkpoint).eval()
    exported = load_model(export_mxfp4(run))
    first_loss = mean_loss(before, prose)
    return Outcome(
        exact_gain=first_loss - mean_loss(exact, prose),
        exported_gain=first_loss - mean_loss(exported, prose),
        chat_gain=mean_loss(before, chats) - mean_loss(exported, chats),
        changed=float((expert_values(before) != expert_values(exported)).double().mean()),
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[1e-5, 1e-4], help="learning rates; table 2 has the last"
    )
    arguments = parser.parse_args()
    trials = Trials(arguments)
    seeds = [f"seed={seed}" for seed in range(arguments.seeds)]
    conversations = trials.out / "conversations.jsonl"
    write_conversations(conversations)
    chats = f"+data.sources.chats={{kind:chat,val_fraction:0.1,paths:[{quoted(conversations)}]}}"
    stand_ins = [export_mxfp4(run.dir) for run in trials([*PRETRAINING, chats, seed] for seed in seeds)]

    def outcomes(lr: float, overrides: list[str]) -> list[Outcome]:
        common = [*SHRUNK, *file_overrides(arguments.text), chats, f"stages.extend.lr={lr}", *overrides]
        starts = [f"init_from={quoted(stand_in)}" for stand_in in stand_ins]
        runs = trials([*common, seed, start] for seed, start in zip(seeds, starts, strict=True))
        return list(trials.pool.map(measure, stand_ins, [run.dir for run in runs]))

    least_kept = 1.0
    print_header("Learning rate", "", "Gain, exact weights", "Gain, exported", "Kept, %", "Expert values changed, %")
    for lr in arguments.rates:
        for label, overrides in EXPERTS.items():
            results = outcomes(lr, overrides)
            kept = [outcome.exported_gain / outcome.exact_gain for outcome in results]
            if label == AS_SHIPPED:
                least_kept = min(least_kept, *kept)
            print_row(
                f"{lr:g}",
                label,
                mean_and_range([outcome.exact_gain for outcome in results]),
                mean_and_range([outcome.exported_gain for outcome in results]),
                mean_and_range([100 * share for share in kept], 1),
                mean_and_range([100 * outcome.changed for outcome in results], 2),
            )
    print_header("", "Gain on prose", "Gain on conversations")
    for label, overrides in MIXTURES.items():
        results = outcomes(arguments.rates[-1], overrides)
        prose = [outcome.exported_gain for outcome in results]
        chat = [outcome.chat_gain for outcome in results]
        print_row(label, mean_and_range(prose), mean_and_range(chat))
    trials.pool.shutdown()
    raise SystemExit(least_kept < 0.9)


if __name__ == "__main__":
    main()
