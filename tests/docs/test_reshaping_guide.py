"""The guide for starting from a model, followed with a tiny dense model in place of the one that it downloads."""

import json

import gguf
import pytest
import torch
import torch.nn.functional as F

from gptoss_train import load_model
from gptoss_train.loading.sources import open_source
from tests.convert.published import stock_model
from tests.docs.pages import RESHAPING_GUIDE, Command, commands
from tests.docs.test_guides import NEEDS_GPUS, at_tiny_size, only_composed, run_in, write_inputs
from tests.reshaping.sources import TOKENS, largest_difference, save_dense

ADDED = {
    "reshape": ["text.fit_tokens=2048", "text.score_tokens=1024", "text.seq_len=256"],
    "train": [
        "stages.heal.steps=12", "stages.heal.seq_len=256", "stages.heal.batch_tokens=512", "stages.heal.lr=1e-3",
        "eval.tokens=0", "run.sample_tokens=0", "wandb.mode=disabled",
    ],
}  # fmt: skip


def as_testable(written):
    if written.name == "train" and NEEDS_GPUS.search(str(written)):
        return only_composed(written)
    if "openai/" in str(written):
        return only_composed(written)
    arguments = [argument.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "dense") for argument in written.arguments]
    return Command(written.name, [*arguments, *ADDED.get(written.name, [])])


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    """The reader's folder after the guide."""
    folder = tmp_path_factory.mktemp("reshaping")
    write_inputs(folder)
    save_dense(folder / "dense")
    run_in(folder, ranks, at_tiny_size(Command("train", [])))
    for written in commands(RESHAPING_GUIDE):
        run_in(folder, ranks, as_testable(written))
    return folder


@torch.no_grad()
def test_healing_brings_the_converted_model_nearer_to_the_dense_one(folder, ranks):
    text = (folder / "held_out.txt").read_text()
    tokens = torch.tensor([open_source(folder / "exact").tokenizer.encode(text)[:256]])
    wanted = stock_model(folder / "dense")(tokens).logits.log_softmax(-1)
    start, healed = (
        F.kl_div(load_model(folder / name)(tokens).log_softmax(-1), wanted, reduction="sum", log_target=True)
        for name in ("start", "runs/healed")
    )
    assert healed < 0.9 * start
    assert largest_difference(stock_model(folder / "dense"), stock_model(folder / "exact")) < 1e-4


def test_the_served_file_is_a_gpt_oss_with_the_window_and_the_experts(folder, ranks):
    fields = gguf.GGUFReader(folder / "served/model.gguf").fields
    keys = ("general.architecture", "gpt-oss.attention.sliding_window", "gpt-oss.expert_count")
    assert [fields[key].contents() for key in keys] == ["gpt-oss", 128, 4]


def test_the_smaller_model_was_distilled_and_the_larger_one_is_its_source(folder, ranks):
    assert stock_model(folder / "smaller").config.num_local_experts == 2
    steps = [json.loads(line) for line in (folder / "runs/smaller/metrics.jsonl").read_text().splitlines()]
    assert all("loss/distill" in step for step in steps)
    difference = stock_model(folder / "grown")(TOKENS).logits - load_model(folder / "runs/tiny-quickstart")(TOKENS)
    assert difference.abs().max() < 1e-4
