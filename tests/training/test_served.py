"""Conversations, added tokens and quantized stages, in real runs, against transformers."""

import json
from dataclasses import replace

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.data.tokenizer.additions import with_chat_support
from gptoss_train.model.weights import parameter_declarations
from tests.convert.published import BLOCKY, save_hf, save_hf_mxfp4, small_tokenizer, stock_model
from tests.data.chats import conversations, in_transformers, write_rows
from tests.support.models import PLAIN, in_transformers_layout, relative_error
from tests.support.references import nearest_mxfp4
from tests.support.runs import BLOCKS, command, thorough
from tests.training.launches import SCORED, exported

ROWS = conversations(4, turns=1, words=3)


def stored(checkpoint, kind="weight"):
    opened = Checkpoint(checkpoint)
    declared = parameter_declarations(opened.config).items()
    return {name: opened.read(name, 0, each.size, kind).view(each.shape) for name, each in declared}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has no template, and no room for more tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("base"), small_tokenizer()
    tokenizer.save(save_hf(folder, replace(BLOCKY, vocab_size=tokenizer.size), PLAIN))
    return folder


@pytest.mark.parametrize(
    ("count", "quantize", "layout"),
    [
        (1, "null", []),
        (2, "mxfp4", ["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=2", "memory.recompute=true"]),
        thorough(1, "mxfp4", ["experts.backend=grouped", "memory.offload_optimizer=true"]),
        thorough(1, "mxfp4", ["compile=true"]),
        *(thorough(2, "mxfp4", [f"parallel.zero_stage={zero}"]) for zero in (1, 2, 3)),
        thorough(2, "mxfp4", ["parallel.zero_stage=2", "parallel.expert=2", "parallel.overlap=true"]),
        thorough(4, "mxfp4", ["parallel.zero_stage=3", "parallel.expert=2", "parallel.sequence=4"]),
    ],
)
def test_a_step_on_conversations_has_transformers_loss_and_gradients(run, base, tmp_path, count, quantize, layout):
    with_chat_support(small_tokenizer()).save(tmp_path / "tokenizer")
    texts = in_transformers(tmp_path / "tokenizer", ROWS)
    lengths = sorted(len(ids) for ids, _ in texts)
    seq_len = max(lengths[0] + lengths[3], lengths[1] + lengths[2]) // 4 * 4 + 4  # two rows hold them all
    stage = f"seq_len:{seq_len},batch_tokens:{2 * seq_len},steps:1,lr:0,yarn_factor:1,quantize:{quantize}"
    arguments = [
        f"init_from='{base}'", "data=chat", f"data.paths=['{write_rows(tmp_path / 'chats.jsonl', ROWS)}']",
        "data.val_fraction=0", "~stages.pretrain", "~stages.extend", f"+stages.chat={{{stage}}}", *layout,
        "loss.balance_coef=0", "loss.router_z_coef=0", "optimizer.clip_norm=0",
    ]  # fmt: skip
    assert "The vocabulary grows" in run.train(*arguments, count=count)

    config, weights = Checkpoint(run.checkpoint(1)).config, stored(run.checkpoint(1))
    if quantize == "mxfp4":
        weights = {name: nearest_mxfp4(each) if each.ndim == 3 else each for name, each in weights.items()}
    theirs = stock_model(exported(run.dir, tmp_path / "hf"))
    assert all(each.equal(theirs.get_parameter(name)) for name, each in in_transformers_layout(config, weights).items())
    loss = 0
    for ids, predicted in in_transformers(tmp_path / "hf", ROWS):
        labels = torch.tensor([ids]).where(torch.tensor([predicted]), -100)
        loss += theirs(torch.tensor([ids]), labels=labels).loss * sum(predicted) / sum(sum(each) for _, each in texts)
    loss.backward()
    assert run.records()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, moment in in_transformers_layout(config, stored(run.checkpoint(1), "exp_avg")).items():
        assert relative_error(moment / 0.1, theirs.get_parameter(name).grad) < 1e-4, name


@pytest.mark.parametrize("precision", ["fp32", thorough("bf16")])
def test_the_mxfp4_export_scores_what_a_quantized_stage_reported(run, tmp_path, precision):
    settings = [*BLOCKS, *SCORED, f"precision={precision}", "+stages.serve={steps:2,quantize:mxfp4}"]
    run.train(*settings, "run.stop_at_step=8")
    assert "stages.serve.quantize (mxfp4 -> null)" in run.refusal(*settings, "+stages.serve.quantize=null")
    assert "and MXFP4 experts" in run.train(*settings)
    before, entering, end = (record for record in run.records("evaluations") if record["stage"] == "serve")
    assert [each["quantize"] for each in (before, entering, end)] == [None, "mxfp4", "mxfp4"]
    assert before["loss"] != entering["loss"]
    data = [each for each in run.arguments() if each.startswith("data")]
    for source in (run.dir, exported(run.dir, tmp_path / "packed", "hf_mxfp4")):
        arguments = [f"source='{source}'", f"out='{tmp_path / 'score.json'}'", f"precision={precision}", *data, *SCORED]
        assert run.ranks(1, command, name="eval", arguments=arguments)[0]["error"] is None
        assert json.loads((tmp_path / "score.json").read_text())["loss"] == pytest.approx(end["loss"], abs=1e-6)
    served, packed = (load_model(each).state_dict() for each in (run.dir, tmp_path / "packed"))
    assert all(each.equal(packed[name]) for name, each in served.items() if each.ndim == 3)


def test_weights_on_the_grid_begin_a_quantized_stage_unchanged(run, tmp_path):
    small_tokenizer().save(release := save_hf_mxfp4(tmp_path / "release"))
    run.train(f"init_from='{release}'", *SCORED, "stages.pretrain.quantize=mxfp4", "run.stop_at_step=1")
    before, entering = run.records("evaluations")
    assert before["loss"] == entering["loss"]


def test_a_quantized_stage_needs_whole_blocks(run):
    assert "model.hidden_size to be a multiple of 32" in run.refusal("stages.extend.quantize=mxfp4")
    assert "stages.extend.quantize" in run.refusal("stages.extend.quantize=int4")


def test_a_finished_run_goes_on_to_conversations_and_then_answers(stopped_at, tmp_path):
    run = stopped_at(7)
    rows = [{"messages": [{"role": "user", "content": "Hi ${x}"}, {"role": "assistant", "content": "Ahoy"}]}]
    rows[0]["messages"][1]["thinking"] = "Greet."
    settings = [
        f"+data.sources.chats={{kind:chat,val_fraction:0,paths:['{write_rows(tmp_path / 'chats.jsonl', rows)}']}}",
        "+stages.chat={seq_len:64,batch_tokens:64,steps:80,lr:1e-2,mixture:{chats:{weight:1}}}",
        "tokenizer.add_tokens=['<|spare|>']",
    ]
    assert "The vocabulary grows from 300 to 320" in run.train(*settings, "run.stop_at_step=8")
    for kind in ("weight", "exp_avg_sq"):  # the first rate of the warm-up moves a weight by at most itself
        old, new = (stored(run.checkpoint(step), kind)["head.weight"] for step in (7, 8))
        assert len(new) == 320 and (new[:300] - old).abs().max() < 1e-2 and (new[:300] >= 0.9 * old).any()
    assert "New special tokens" not in run.train(*settings)

    def said(source, *arguments):
        return run.ranks(1, command, name="generate", arguments=[f"source='{source}'", "temperature=0", *arguments])[0]

    for source in (run.dir, exported(run.dir, tmp_path / "hf")):
        assert said(source, "message=Hi ${x}") == {"out": "Ahoy\n", "error": None}
    assert "needs a chat template" in said(run.checkpoint(7), "message=Hi")["error"]
    scoring = [f"source='{run.checkpoint(7)}'", "data=chat", f"data.val_paths=['{tmp_path / 'chats.jsonl'}']"]
    scoring.append(f"data.cache_dir='{tmp_path / 'cache'}'")
    assert "which these weights lack" in run.ranks(1, command, name="eval", arguments=scoring)[0]["error"]
    (ids, predicted), theirs = in_transformers(tmp_path / "hf", rows)[0], stock_model(tmp_path / "hf")
    assert theirs.generate(torch.tensor([ids[: predicted.index(True)]]), max_new_tokens=50)[0].tolist() == ids


def test_added_tokens_leave_the_old_logits_and_get_the_mean_one(run, base):
    run.train(f"init_from='{base}'", "tokenizer.add_tokens=['<a>','<b>']", "stages.pretrain.lr=0", "run.until=pretrain")
    tokens = torch.arange(20)[None]
    old, new = (load_model(each)(tokens).detach() for each in (base, run.dir))
    torch.testing.assert_close(new[..., : old.shape[-1]], old)
    torch.testing.assert_close(new[..., old.shape[-1]], old.mean(-1))
    tokenizer, embedding = Checkpoint(run.checkpoint(4)).tokenizer, stored(run.checkpoint(4))["embedding.weight"]
    assert not embedding[tokenizer.backend.token_to_id("<a>")].equal(embedding[tokenizer.backend.token_to_id("<b>")])
