"""What do the settings of `serve_20b_8xh100` do to a small stand-in for OpenAI's release?

    python -m benchmarks.experiments.release_stand_in TEXT_FOLDER [--seeds 3] [--rates 1e-5 1e-4]

The stand-in is pretrained on Python, taught conversations about the standard library, and exported in MXFP4. The
experiment's first stage, with 64 steps of short rows, then fine-tunes it on the prose in TEXT_FOLDER.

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

from benchmarks.experiments.held_out import scorer
from benchmarks.experiments.trials import STEPS, Trials, files, mean_and_range, options, print_header, print_row, quoted
from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.data import MAIN_SOURCE, DataConfig
from gptoss_train.data.sequence import PackedSequence
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.loading.sources import open_source
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.spec import build_model
from gptoss_train.tools.export import export

LENGTH, ROWS, CHATS = 256, 128, "chats"
PRETRAINING = [
    "~stages.extend", "run.until=null", "optimizer=muon", "eval.tokens=0", "model.vocab_size=1024",
    "model.num_hidden_layers=2", f"{STEPS}=400", "loss.balance_coef=0",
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
    """Falls in held-out loss from the stand-in's, in nats."""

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


def in_mxfp4(run: Path) -> Path:
    if not (run / "mxfp4/config.json").exists():
        export(ExportConfig(source=str(run), out=str(run / "mxfp4"), format="hf_mxfp4", overwrite=True), lambda _: None)
    return run / "mxfp4"


def loss(model: GptOss, rows: list[PackedSequence]) -> float:
    total = scorer(model)(rows).losses.sum(dtype=np.float64)
    return float(total / sum(int((row.labels >= 0).sum()) for row in rows))


def expert_values(model: GptOss) -> torch.Tensor:
    return torch.cat([matrix.flatten() for layer in model.layers for matrix in (layer.moe.gate_up, layer.moe.down)])


def measure(stand_in: Path, run: Path) -> Outcome:
    checkpoint, names = open_source(run), [MAIN_SOURCE, CHATS]
    corpus = choose_eval_text(checkpoint, DataConfig(), names).open(checkpoint.tokenizer, lambda _: None)
    prose, chats = (corpus.held_out_sequences(LENGTH, ROWS, [name]) for name in names)
    before, exact, exported = load_model(stand_in), build_model(checkpoint).eval(), load_model(in_mxfp4(run))
    first_loss = loss(before, prose)
    return Outcome(
        exact_gain=first_loss - loss(exact, prose),
        exported_gain=first_loss - loss(exported, prose),
        chat_gain=loss(before, chats) - loss(exported, chats),
        changed=float((expert_values(before) != expert_values(exported)).double().mean()),
    )


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 1e-4], help="the second table takes the last")
    arguments = parser.parse_args()
    trials, seeds = Trials(arguments), [f"seed={seed}" for seed in range(arguments.seeds)]
    write_conversations(conversations := trials.out / "conversations.jsonl")
    chats = f"+data.sources.chats={{kind:chat,val_fraction:0.1,paths:[{quoted(conversations)}]}}"
    stand_ins = [in_mxfp4(run.dir) for run in trials([*PRETRAINING, chats, seed] for seed in seeds)]

    def outcomes(rate: float, overrides: list[str]) -> list[Outcome]:
        common = [*SHRUNK, *files(arguments.text), chats, f"stages.extend.lr={rate}", *overrides]
        runs = trials([*common, seed, f"init_from={quoted(each)}"] for seed, each in zip(seeds, stand_ins, strict=True))
        return list(trials.pool.map(measure, stand_ins, [run.dir for run in runs]))

    least_kept = 1.0
    print_header("Rate", "", "Gain, exact weights", "Gain, exported", "Kept, %", "Expert values changed, %")
    for rate in arguments.rates:
        for label, overrides in EXPERTS.items():
            found = outcomes(rate, overrides)
            kept = [each.exported_gain / each.exact_gain for each in found]
            if label == AS_SHIPPED:
                least_kept = min(least_kept, *kept)
            print_row(
                f"{rate:g}",
                label,
                mean_and_range([each.exact_gain for each in found]),
                mean_and_range([each.exported_gain for each in found]),
                mean_and_range([100 * each for each in kept], 1),
                mean_and_range([100 * each.changed for each in found], 2),
            )
    print_header("", "Gain on prose", "Gain on conversations")
    for label, overrides in MIXTURES.items():
        found = outcomes(arguments.rates[-1], overrides)
        prose, chat = [each.exported_gain for each in found], [each.chat_gain for each in found]
        print_row(label, mean_and_range(prose), mean_and_range(chat))
    trials.pool.shutdown()
    raise SystemExit(least_kept < 0.9)


if __name__ == "__main__":
    main()
