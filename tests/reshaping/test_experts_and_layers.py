"""Cutting and copying a gpt-oss model's experts, and adding layers, against what transformers computes."""

import contextlib
import json
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gptoss_train import load_model
from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.model.spec import build_model
from gptoss_train.reshaping.layerwise import LayerwiseModel
from gptoss_train.reshaping.ranking import measure_expert_use
from gptoss_train.reshaping.shape import list_layer_origins
from tests.convert.published import BLOCKY, save_hf, save_hf_mxfp4, small_tokenizer, stock_model, tensors_in
from tests.reshaping.sources import (
    TOKENS,
    attempt,
    held_out_losses,
    largest_difference,
    refusal,
    reshape,
    save_dense,
    text_settings,
)
from tests.support.models import SMALL, YARN, NoisyWeights, relative_error, transformers_reference
from tests.support.tensor_meter import TensorMeter

EIGHT_EXPERTS = replace(BLOCKY, num_local_experts=8)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = save_hf(tmp_path_factory.mktemp("plain"))
    small_tokenizer().save(folder)
    return folder


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = save_hf_mxfp4(tmp_path_factory.mktemp("packed"), EIGHT_EXPERTS)
    small_tokenizer().save(folder)
    return folder


def two_sequences():
    """The second has two documents, and then padding."""
    tokens = np.random.default_rng(0).integers(0, SMALL.vocab_size, (2, 200))
    labels = np.roll(tokens, -1, axis=1)
    labels[0, -1] = labels[1, 49] = labels[1, 169:] = IGNORE_INDEX
    return [PackedSequence(tokens[0], labels[0], (200,)), PackedSequence(tokens[1], labels[1], (50, 120))]


def documents_of(sequences):
    for sequence in sequences:
        used = sum(sequence.lengths)
        columns = (torch.from_numpy(each[:used]).split(sequence.lengths) for each in (sequence.tokens, sequence.labels))
        yield from zip(*columns, strict=True)


def run_layerwise():
    """Runs on a rank."""
    weights, machine = NoisyWeights(SMALL, YARN), set_up_machine(MachineConfig())
    use = measure_expert_use(weights, two_sequences(), machine, lambda _: None)
    loss = LayerwiseModel(weights, two_sequences(), machine, lambda _: None).compute_loss()
    return use.counts.tolist(), use.contributions.tolist(), loss


@torch.no_grad()
def test_the_ranking_and_the_loss_are_those_of_transformers_one_document_at_a_time(ranks):
    ((counts, contributions, loss),) = ranks(1, run_layerwise)
    model = transformers_reference(build_model(NoisyWeights(SMALL, YARN)))
    expected = torch.zeros(2, SMALL.num_hidden_layers, SMALL.num_local_experts)
    inputs, losses = [], []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    for tokens, labels in documents_of(two_sequences()):
        inputs.clear()
        losses.append(F.cross_entropy(model(tokens[None]).logits[0], labels, reduction="none")[labels >= 0])
        for index, (layer, x) in enumerate(zip(model.model.layers, inputs, strict=True)):
            experts = layer.mlp.experts
            top_logits, chosen = F.linear(x, layer.mlp.router.weight, layer.mlp.router.bias).topk(2)
            projected = (
                torch.einsum("th,tchw->tcw", x, experts.gate_up_proj[chosen]) + experts.gate_up_proj_bias[chosen]
            )
            gate, linear = projected[..., ::2].clamp(max=7), projected[..., 1::2].clamp(-7, 7)
            hidden = gate * torch.sigmoid(1.702 * gate) * (linear + 1)
            out = torch.einsum("tcw,tcwh->tch", hidden, experts.down_proj[chosen]) + experts.down_proj_bias[chosen]
            expected[0, index].index_add_(0, chosen.flatten(), torch.ones(chosen.numel()))
            expected[1, index].index_add_(0, chosen.flatten(), (top_logits.softmax(-1) * out.norm(dim=-1)).flatten())
    assert counts == expected[0].tolist()
    assert relative_error(torch.tensor(contributions), expected[1]) < 1e-5
    assert loss == pytest.approx(float(torch.cat(losses).mean()), rel=1e-5)


def test_a_busy_expert_that_adds_nothing_is_cut_and_so_is_one_that_is_never_chosen(ranks, corpus_file, tmp_path):
    weights = NoisyWeights(BLOCKY, YARN)
    useless = {0: (1, 2), 1: (3, 0)}  # by layer: the busy expert, and the idle one
    for layer, (busy, idle) in useless.items():
        weights.tensors[f"layers.{layer}.moe.router.bias"][[busy, idle]] = torch.tensor([3.0, -100.0])
        weights.tensors[f"layers.{layer}.moe.down"][busy] = 0
        weights.tensors[f"layers.{layer}.moe.down_bias"][busy] = 0
    transformers_reference(build_model(weights)).save_pretrained(tmp_path / "source")
    small_tokenizer().save(tmp_path / "source")

    out = reshape(
        ranks, tmp_path / "source", tmp_path / "out", "model.num_local_experts=2", *text_settings(corpus_file)
    )
    assert re.findall(r"of the choices: (.*)", out) == ["0 3", "1 2"]
    assert "The function changes, through the experts." in out and "before, and" in out
    assert stock_model(tmp_path / "out").config.num_local_experts == 2


def test_kept_experts_stay_byte_for_byte_in_mxfp4_with_their_rows_of_the_router(ranks, packed, corpus_file, tmp_path):
    out = reshape(ranks, packed, tmp_path / "out", "model.num_local_experts=5", *text_settings(corpus_file))
    kept = [list(map(int, line.split())) for line in re.findall(r"of the choices: (.*)", out)]
    before, after = tensors_in(packed), tensors_in(tmp_path / "out")
    assert before.keys() == after.keys() and kept[0] != kept[1]
    for name, tensor in before.items():
        expected = tensor[kept[int(name.split(".")[2])]] if ".mlp." in name else tensor
        assert after[name].dtype == tensor.dtype and torch.equal(after[name], expected), name
    assert relative_error(load_model(tmp_path / "out")(TOKENS), stock_model(tmp_path / "out")(TOKENS).logits) < 1e-4


@pytest.mark.parametrize(
    ("source", "shape", "stays_packed"),
    [
        ("plain", ["model.num_local_experts=8"], False),
        ("plain", ["model.num_local_experts=12", "model.num_experts_per_tok=6", "model.num_hidden_layers=8"], False),
        ("packed", ["model.num_local_experts=16"], True),
        ("packed", ["model.num_local_experts=24"], False),
        ("packed", ["model.num_hidden_layers=4"], True),
    ],
    ids=str,
)
def test_copied_experts_and_added_layers_keep_the_function(ranks, request, tmp_path, source, shape, stays_packed):
    folder = request.getfixturevalue(source)
    assert "The function is kept." in reshape(ranks, folder, tmp_path / "out", *shape)
    assert largest_difference(stock_model(folder), stock_model(tmp_path / "out")) < 1e-3
    assert ("quantization_config" in json.loads((tmp_path / "out/config.json").read_text())) == stays_packed


@pytest.mark.parametrize("old_top", [1, 2])
def test_the_function_is_said_to_be_kept_exactly_when_it_is(ranks, tmp_path, old_top):
    source = save_hf(tmp_path / "source", replace(BLOCKY, num_experts_per_tok=old_top))
    original = stock_model(source)
    for experts, top in [(4, 3), (6, 1), (6, 2), (8, 1), (8, 2), (8, 4), (12, 3)]:
        shape = [f"model.num_local_experts={experts}", f"model.num_experts_per_tok={top}", "overwrite=true"]
        is_said_to_be_kept = "The function is kept." in reshape(ranks, source, tmp_path / "out", *shape)
        assert is_said_to_be_kept == (largest_difference(original, stock_model(tmp_path / "out")) < 1e-3), shape


@pytest.mark.parametrize(
    ("source", "shape", "old_experts"),
    [
        ("plain", ["model.num_local_experts=8"], 4),
        ("plain", ["model.num_local_experts=8", "model.num_experts_per_tok=2"], 4),
        ("dense", ["model.num_local_experts=4"], 1),
    ],
    ids=str,
)
def test_copies_of_an_expert_grow_apart_in_training(run, plain, tmp_path, source, shape, old_experts):
    folder = plain if source == "plain" else save_dense(tmp_path / "dense")
    reshape(run.ranks, folder, tmp_path / "out", *shape)
    run.train(f"init_from='{tmp_path / 'out'}'", "optimizer.weight_decay=0")
    for before, after in zip(load_model(tmp_path / "out").layers, load_model(run.dir).layers, strict=True):
        first, copy = (after.moe.gate_up - before.moe.gate_up)[[0, old_experts]]
        assert torch.equal(*before.moe.gate_up[[0, old_experts]])
        assert (first - copy).norm() > 0.3 * first.norm() > 0


def test_every_part_of_an_added_layer_learns(run, plain, tmp_path):
    reshape(run.ranks, plain, tmp_path / "out", "model.num_hidden_layers=4")
    run.train(f"init_from='{tmp_path / 'out'}'", "optimizer.weight_decay=0")
    before, after = (load_model(each).layers[2:].state_dict() for each in (tmp_path / "out", run.dir))
    assert [name for name in before if torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize(
    ("old", "new", "origins"),
    [
        (2, 6, [0, 1, 0, 1, 0, 1]),
        (4, 8, [0, 1, 0, 1, 2, 3, 2, 3]),
        (8, 12, [0, 1, 2, 3, 2, 3, 4, 5, 6, 7, 6, 7]),
        (3, 5, [0, 1, 0, 1, 2]),
    ],
)
def test_added_pairs_are_spread_evenly_and_keep_each_layers_parity(old, new, origins):
    assert list_layer_origins(old, new) == origins


def test_a_run_with_adapters_and_a_tied_head_is_reshaped_as_it_computes(run, tmp_path):
    run.train("model.tie_word_embeddings=true", "model.mlp_bias=false", "lora.rank=4", "stages.pretrain.lr=1e-2")
    reshape(run.ranks, run.dir, tmp_path / "out", "model.num_local_experts=8", "model.num_hidden_layers=4")
    assert (stock_model(tmp_path / "out")(TOKENS).logits - load_model(run.dir)(TOKENS)).abs().max() < 1e-4
    assert (tmp_path / "out/tokenizer.json").is_file()


@contextlib.contextmanager
def no_weights_are_read():
    with mock.patch("gptoss_train.convert.tensor_files.StoredTensor.read", side_effect=AssertionError("work began")):
        yield


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ([], "already has this shape"),
        (["model.num_local_experts=2"], "ranked on your text"),
        (["model.num_local_experts=1", "data=stdlib"], "model.num_experts_per_tok=2 is more than"),
        (["model.num_local_experts=0"], "model.num_local_experts=0"),
        (["model.num_hidden_layers=5"], "Use 4 or 6."),
        (["model.num_hidden_layers=1"], "layers can only be added"),
        (["model.hidden_size=128"], "model.hidden_size"),
        (["model.layer_types=[full_attention]"], "1 entries for the source's 2 layers"),
        (["model.num_local_experts=2", "data=files", "data.paths=[nowhere]"], "nowhere"),
    ],
    ids=str,
)
def test_an_impossible_shape_is_refused_before_any_work(ranks, plain, tmp_path, shape, words):
    assert words in refusal(ranks, plain, tmp_path / "out", *shape, fault=[__name__, "no_weights_are_read"])


def test_neither_the_source_nor_an_earlier_result_is_replaced_unasked(ranks, plain, tmp_path):
    assert (
        "is the source itself" in attempt(ranks, plain, plain, "model.num_hidden_layers=4", "overwrite=true")["error"]
    )
    reshape(ranks, plain, tmp_path / "out", "model.num_hidden_layers=4")
    assert "overwrite=true" in attempt(ranks, plain, tmp_path / "out", "model.num_hidden_layers=6")["error"]
    reshape(ranks, plain, tmp_path / "out", "model.num_hidden_layers=6", "overwrite=true")
    assert stock_model(tmp_path / "out").config.num_hidden_layers == 6


def test_a_run_folder_is_refused_as_out_since_its_checkpoints_would_hide_the_result(stopped_at, run, plain):
    stopped_at(2)
    error = attempt(run.ranks, plain, run.dir, "model.num_hidden_layers=4", "overwrite=true")["error"]
    assert "is a run folder" in error and not (run.dir / "config.json").exists()


def test_ranking_on_less_text_than_was_asked_for_is_noted(ranks, plain, corpus_file, tmp_path):
    settings = ["model.num_local_experts=3", *text_settings(corpus_file), "text.score_tokens=0", "overwrite=true"]
    assert "data has only" not in reshape(ranks, plain, tmp_path / "out", *settings)
    assert "data has only" in reshape(ranks, plain, tmp_path / "out", *settings, "data.max_tokens=1000")


@contextlib.contextmanager
def printing_the_peak():
    with TensorMeter() as meter:
        yield
    print(f"peak {meter.peak}")


def test_four_times_the_layers_take_no_more_memory(ranks, corpus_file, tmp_path):
    peaks = []
    for layers in (2, 8):
        source = save_hf(tmp_path / f"source{layers}", replace(EIGHT_EXPERTS, num_hidden_layers=layers))
        small_tokenizer().save(source)
        settings = ["model.num_local_experts=4", *text_settings(corpus_file)[:3], "text.fit_tokens=32"]
        settings += ["text.score_tokens=32", "text.seq_len=32"]
        out = reshape(ranks, source, tmp_path / f"out{layers}", *settings, fault=[__name__, "printing_the_peak"])
        peaks.append(int(out.split()[-1]))
    layer_bytes = 8 * 3 * 64 * 96 * 4
    assert layer_bytes < peaks[0] and peaks[1] < peaks[0] + layer_bytes / 4


@pytest.mark.parametrize("source", ["packed", "dense"])
def test_on_the_gpu_the_losses_are_close_to_the_cpus(gpu_ranks, ranks, packed, corpus_file, tmp_path, source):
    folder, shape = packed, ["model.num_local_experts=6"]
    if source == "dense":
        folder, shape = save_dense(tmp_path / "dense"), ["model.sliding_window=16", "model.swiglu_limit=7"]
    on_gpu = reshape(gpu_ranks, folder, tmp_path / "gpu", *shape, *text_settings(corpus_file), "device=cuda")
    on_cpu = reshape(ranks, folder, tmp_path / "cpu", *shape, *text_settings(corpus_file), "device=cpu")
    assert " x CPU" not in on_gpu
    assert held_out_losses(on_gpu) == pytest.approx(held_out_losses(on_cpu), rel=0.03)
