"""What the user states beside `init_from` is applied or refused, and so are settings under which nothing can work."""

import json

import pytest
import torch

from gptoss_train import load_model
from gptoss_train.checkpoint.store import Checkpoint
from tests.data.corpora import byte_tokenizer, texts_of_lengths, write_jsonl
from tests.support.runs import command


@pytest.fixture(scope="module")
def exported(whole_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model"
    assert command("export", [f"source={whole_run.dir}", f"out={out}", "precision=fp32"])["error"] is None
    return out


def test_stated_settings_that_change_no_shape_are_trained_with_and_saved(run, exported, tmp_path):
    from transformers import AutoModelForCausalLM

    changes = {"rope_theta": 1000.0, "sliding_window": 5, "num_experts_per_tok": 3}
    typed = [f"model.{key}={value}" for key, value in changes.items()]
    run.train(f"init_from={exported}", *typed, "stages.pretrain.lr=0", "run.stop_at_step=1")
    saved = Checkpoint(run.checkpoint(1)).config
    assert {key: getattr(saved, key) for key in changes} == changes

    written = json.loads((exported / "config.json").read_text())
    edited = written | changes | {"experts_per_token": 3}
    for key in {"rope_parameters", "rope_scaling"} & written.keys():
        edited[key] = written[key] | {"rope_theta": 1000.0}
    (tmp_path / "edited").mkdir()
    (tmp_path / "edited/config.json").write_text(json.dumps(edited))
    for file in exported.glob("*.safetensors*"):
        (tmp_path / "edited" / file.name).symlink_to(file)
    ids = torch.arange(40)[None]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tmp_path / "edited")(ids).logits
        torch.testing.assert_close(load_model(run.dir)(ids), expected, rtol=1e-4, atol=1e-5)


def test_a_stated_value_that_equals_the_default_is_applied_too(run, whole_run):
    run.train(f"init_from={whole_run.dir}", "model.sliding_window=128", "run.stop_at_step=1")
    assert Checkpoint(run.checkpoint(1)).config.sliding_window == 128


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hidden_size=128", "model.hidden_size=128 (they have 24)"),
        ("model.qk_norm=true", "model.qk_norm=True (they have False)"),
        ("model.num_experts_per_tok=99", "model.num_experts_per_tok=99 is more than"),
        ("model=lite_502m", "Drop model="),
        ("tokenizer.sample_mb=1", "tokenizer=bpe is another"),
    ],
)
def test_stated_settings_that_the_weights_cannot_take_are_refused(run, whole_run, override, message):
    assert message in run.refusal(f"init_from={whole_run.dir}", override)
    assert not run.dir.exists()


def test_another_tokenizer_is_refused_and_the_weights_own_may_be_named(run, whole_run, exported, tmp_path):
    (tmp_path / "bytes").mkdir()
    byte_tokenizer().save(tmp_path / "bytes")
    start = [f"init_from={whole_run.dir}", "run.stop_at_step=1", "tokenizer=hf"]
    assert "their own tokenizer" in run.refusal(*start, f"tokenizer.name={tmp_path}/bytes")
    run.train(*start, f"tokenizer.name={exported}")


def test_a_large_model_does_not_get_the_default_recipes_learning_rates(run, tmp_path):
    from transformers import GptOssConfig, GptOssForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "num_local_experts": 10}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    GptOssForCausalLM(GptOssConfig(vocab_size=512, **sizes, **heads)).bfloat16().save_pretrained(tmp_path / "large")
    plain = [
        each for each in run.arguments(f"init_from={tmp_path}/large") if not each.startswith(("model.", "stages."))
    ]

    def error(*more):
        return run.ranks(1, command, name="train", arguments=[*plain, *more])[0]["error"]

    assert "stages.pretrain.lr=0.003 and stages.extend.lr=0.0007 would undo" in error()
    assert "default recipe's stages.extend.lr=0.0007 would undo" in error("stages.pretrain.lr=1e-5")
    # With a choice made, the run gets as far as finding that these weights have no tokenizer.
    assert "have no tokenizer" in error("stages.pretrain.lr=3e-3", "~stages.extend")
    assert "have no tokenizer" in error("recipe=quickstart")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.extend.warmup_steps=4"], "stages.extend.warmup_steps=4 is more than the stage's 3 steps"),
        (["optimizer.qk_clip=4"], "would shrink the queries without end"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(run, overrides, message):
    assert message in run.refusal(*overrides)
    assert not run.dir.exists()


@pytest.mark.parametrize("role", ["embedding", "head"])
def test_new_tokens_that_could_not_be_learned_are_refused(run, whole_run, role):
    error = run.refusal(f"init_from={whole_run.dir}", f"freeze=[{role}]", "tokenizer.add_tokens=['<|think|>']")
    assert f"<|think|>, and freeze has {role}" in error


def test_an_extension_needs_a_document_beyond_the_context_so_far(run, whole_run, tmp_path):
    short = write_jsonl(tmp_path / "short.jsonl", texts_of_lengths([20] * 400))
    error = run.refusal(f"data.paths=['{short}']")
    assert "none is longer than 32 tokens" in error and "'~stages.extend'" in error
    assert not run.dir.exists()
    # Weights that have the context already are only fine-tuned.
    run.train(f"data.paths=['{short}']", f"init_from={whole_run.dir}", "~stages.pretrain", "run.stop_at_step=1")
