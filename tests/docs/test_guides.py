"""The commands and the Python of the README, the tutorial and the guides work when they are followed in order.

Each page runs in a folder of its own, with a tiny model and a hundredth of the steps. A command that needs GPUs is
planned instead, and one that needs a download or a store is only composed.
"""

import contextlib
import io
import json
import math
import random
import re
import shutil
from unittest import mock

import pytest

import gptoss_train
from tests.docs.pages import (
    DOCS,
    ONE_GPU_GUIDE,
    PAGES,
    RESHAPING_GUIDE,
    Command,
    code_blocks,
    commands,
    page_id,
    write_files,
)
from tests.support.ranks import ROOT
from tests.support.runs import command

TUTORIAL = DOCS / "start/tutorial.md"
GUIDES = [ROOT / "README.md", TUTORIAL, *(page for page in sorted(DOCS.glob("how-to/*.md")) if commands(page))]
GUIDES.remove(ONE_GPU_GUIDE)  # It needs a GPU, and has a test of its own.
GUIDES.remove(RESHAPING_GUIDE)  # So has this one, which needs a dense model.

NEEDS_GPUS = re.compile(r"(experiment|model)=\w*\d+b")
NEEDS_MORE = re.compile(r"s3://|openai/|hellaswag|ruler")  # a store, a download, or minutes of making texts

MODEL = {
    "model.vocab_size": 320,
    "model.hidden_size": 32,
    "model.intermediate_size": 32,
    "model.num_hidden_layers": 2,
    "model.head_dim": 8,
}
EVALUATION = {"eval.tokens": 256, "eval.retrieval.trials": 1, "eval.retrieval.depths": 1}
RUN = {"run.sample_tokens": 0, "wandb.mode": "disabled", "eval.retrieval.tasks": "[]"}
# The guide's own experiment is for one node of GPUs at 131,072 tokens.
LONG_EXPERIMENT = {
    "stages.extend.seq_len": 4096,
    "stages.extend.batch_tokens": 4096,
    "stages.extend.mixture.long.min_length": 1024,
    "parallel.sequence": 1,
}
# These runs define a source beside the default corpus, for which there are checks of its own.
KEEP_THE_DEFAULT_CORPUS = {"runs/watched"}


def write_inputs(folder):
    """Write the texts that the pages expect the reader to have."""
    rng = random.Random(0)
    words = ["".join(rng.choices("aeinorst", k=rng.randint(2, 6))) for _ in range(200)]
    for name, lengths in {"my_texts": [3000] * 8, "books": [3000] * 8, "web": [100] * 100}.items():
        (folder / name).mkdir()
        for number, length in enumerate(lengths):
            (folder / name / f"{number}.txt").write_text(" ".join(rng.choices(words, k=length)))
    (folder / "held_out.txt").write_text(" ".join(rng.choices(words, k=1000)))


def add_conversations(path):
    with path.open("a") as file:
        for number in range(100):
            messages = [{"role": "user", "content": f"Say {number}."}, {"role": "assistant", "content": f"{number}."}]
            file.write(json.dumps({"messages": messages}) + "\n")


def with_fewer_steps(argument):
    """Divide the step counts and step numbers in an argument by 100, rounding up."""

    def shrink(match):
        return f"{match[1]}{math.ceil(int(match[2]) / 100):0{len(match[2]) if match[1] == 'step-' else 1}d}"

    return re.sub(r"(steps?[=:]|step-)(\d+)", shrink, argument)


def tiny_settings(written):
    """Return the overrides that make a command small, for the keys that it leaves open."""
    if written.name == "eval":
        return EVALUATION
    if written.name not in ("train", "prepare", "inspect") or written.value("source") or written.value("resume_from"):
        return {}
    settings = EVALUATION | RUN
    is_long_experiment = written.value("experiment") == "long"
    if is_long_experiment:
        settings |= LONG_EXPERIMENT
    elif not written.value("init_from"):
        settings |= MODEL
    if written.value("run.dir") in KEEP_THE_DEFAULT_CORPUS:
        settings |= {"data.max_tokens": 100_000, "tokenizer.sample_mb": 0.05}
    elif not written.value("data") and not written.value("experiment"):
        settings |= {"data": "files", "data.paths": "[my_texts]"}
    if "~stages.pretrain" not in written.arguments and not is_long_experiment:
        settings["stages.pretrain.steps"] = 4
    if "~stages.extend" not in written.arguments:
        settings["stages.extend.steps"] = 1
    return settings


def at_tiny_size(written):
    added = [f"{key}={value}" for key, value in tiny_settings(written).items() if written.value(key) is None]
    return Command(written.name, [*map(with_fewer_steps, written.arguments), *added])


def only_composed(written):
    return Command(written.name, [*written.arguments, "--cfg", "job"])


def as_testable(written, untrained_runs):
    """Return the nearest thing to a command that can run here."""
    if written.name == "plan":
        return written
    if written.name == "train" and NEEDS_GPUS.search(str(written)):
        untrained_runs.add(written.value("run.dir"))
        return Command("plan", written.arguments)
    is_too_large = written.name == "bench" or NEEDS_GPUS.search(str(written))
    if is_too_large or NEEDS_MORE.search(str(written)) or written.value("source") in untrained_runs - {None}:
        return only_composed(written)
    return at_tiny_size(written)


@contextlib.contextmanager
def offline_in(folder):
    with contextlib.chdir(folder), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        yield


def run_in(folder, ranks, runnable):
    inside = [__name__, offline_in.__name__, str(folder)]
    (outcome,) = ranks(1, command, name=runnable.name, arguments=runnable.arguments, fault=inside)
    assert outcome["error"] is None, runnable
    return outcome["out"]


def run_program(code, folder):
    """Runs on a rank, with the tiny settings after the program's own."""
    compose = gptoss_train.compose

    def compose_tiny(overrides):
        return compose(at_tiny_size(Command("train", overrides)).arguments)

    out = io.StringIO()
    with offline_in(folder), mock.patch.object(gptoss_train, "compose", compose_tiny), contextlib.redirect_stdout(out):
        exec(code, {"__name__": "page"})
    return out.getvalue()


@pytest.fixture(scope="module")
def readers_folder(ranks, tmp_path_factory):
    """A folder with the reader's texts, in which the default run has finished."""
    folder = tmp_path_factory.mktemp("reader")
    write_inputs(folder)
    run_in(folder, ranks, at_tiny_size(Command("train", [])))
    return folder


# What following a page must leave behind, as globs.
RESULTS = {
    "README.md": ["exported/config.json"],
    "tutorial.md": ["scores.json", "runs/mine/plots/loss.png"],
    "customize.md": [
        "runs/from_python/checkpoints/*",
        "runs/with_term/checkpoints/*",
        "runs/qk_norm/checkpoints/*",
        "merged/config.json",
    ],
    "evaluate.md": ["scores-plots/*.png"],
    "export-and-serve.md": ["small/config.json", "served/model.gguf"],
    "extend-context.md": ["runs/long/plots/loss_by_position.png", "long.json", "long_model/config.json"],
    "fine-tune-on-chats.md": ["runs/sft/checkpoints/*", "runs/tiny-quickstart/checkpoints/step-00000007"],
    "prepare-data.md": ["prepared/prepared.json", "runs/from_prepared/checkpoints/*"],
    "resume-and-recover.md": ["runs/slow/checkpoints/step-00000006", "runs/again/checkpoints/step-00000005"],
    "run-on-a-cluster.md": ["runs/two_ranks/checkpoints/*"],
    "tune-and-compare.md": ["comparison/loss_by_time.png", "runs/annealed/checkpoints/*", "mean/config.json"],
}


@pytest.mark.parametrize("page", GUIDES, ids=page_id)
def test_a_guide_can_be_followed(page, readers_folder, ranks, tmp_path):
    folder = shutil.copytree(readers_folder, tmp_path / "reader")
    if page.name == "README.md":
        shutil.rmtree(folder / "runs")  # Its first command is the default run.
    write_files(page, folder)
    add_conversations(folder / "chats.jsonl")

    untrained_runs = set()
    for written in commands(page):
        run_in(folder, ranks, as_testable(written, untrained_runs))
    programs = [code for code in code_blocks(page, "python") if code.startswith(("import ", "from "))]
    outputs = [ranks(1, run_program, code=code, folder=str(folder))[0] for code in programs]

    assert [pattern for pattern in RESULTS[page.name] if not list(folder.glob(pattern))] == []
    if page == TUTORIAL:
        assert outputs[0].startswith("It was a dark night, and")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.parent.name != "how-to" and page not in GUIDES and commands(page)],
    ids=page_id,
)
def test_the_commands_of_the_other_pages_compose(page, ranks, tmp_path):
    for written in commands(page):
        if not any(argument.startswith("--") for argument in written.arguments):
            run_in(tmp_path, ranks, only_composed(written))
