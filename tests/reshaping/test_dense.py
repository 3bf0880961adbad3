"""Dense models of the Llama family as gpt-oss, against what transformers computes from the original folder."""

import json

import pytest
import torch
from safetensors.torch import save_file

from gptoss_train import load_model
from gptoss_train.config.reshape import ReshapeConfig, ShapeConfig
from gptoss_train.errors import UserError
from gptoss_train.reshaping.calibration import _SinkErrors
from gptoss_train.tools.reshape import reshape as reshape_model
from tests.convert.published import edit_config, stock_model, tensors_in
from tests.loading.test_sources import MODEL, hub  # noqa: F401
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

YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "truncate": False,
    "rope_theta": 5e4,
}
THREE_EXPERTS = ("model.num_local_experts=3", "model.num_experts_per_tok=2")


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ({}, ()),
        ({"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard_size": "40KB"}, THREE_EXPERTS),
        ({"attention_bias": True, "mlp_bias": True, "head_dim": 16, "rms_norm_eps": 1e-2}, THREE_EXPERTS),
        ({"rope_parameters": YARN, "num_hidden_layers": 3}, ("model.num_local_experts=4", "model.num_hidden_layers=7")),
        ({"model_type": "mistral", "sliding_window": 20, "dtype": torch.float16}, THREE_EXPERTS),
        ({"model_type": "mistral", "sliding_window": None}, ()),
        ({"model_type": "qwen2", "sliding_window": 20}, THREE_EXPERTS),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 3}, ()),
    ],
    ids=str,
)
def test_the_logits_are_the_dense_models_in_transformers_and_here(ranks, tmp_path, model, shape):
    dense = save_dense(tmp_path / "dense", **model)
    assert "The function is kept." in reshape(ranks, dense, tmp_path / "out", *shape)
    original, converted = stock_model(dense), stock_model(tmp_path / "out")
    assert type(converted).__name__ == "GptOssForCausalLM"
    assert largest_difference(original, converted) < 1e-4
    assert (load_model(tmp_path / "out")(TOKENS) - original(TOKENS).logits).abs().max() < 1e-4


def test_a_config_as_older_versions_of_transformers_wrote_it_gives_the_same_model(ranks, tmp_path):
    dense = save_dense(tmp_path / "dense")
    older = {"rope_theta": 777, "rope_scaling": None, "rope_interleaved": False, "pretraining_tp": 1}
    edit_config(dense, drop=["rope_parameters", "head_dim", "mlp_bias", "attention_bias", "rms_norm_eps"], **older)
    reshape(ranks, dense, tmp_path / "out")
    assert largest_difference(stock_model(dense), stock_model(tmp_path / "out")) < 1e-4


def test_the_tokenizer_the_chat_template_and_the_sampling_defaults_come_along(ranks, tmp_path):
    dense = save_dense(tmp_path / "dense")
    (dense / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (dense / "generation_config.json").write_text('{"temperature": 0.3, "do_sample": true}')
    reshape(ranks, dense, tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (dense / name).read_bytes()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_dense(tmp_path_factory.mktemp("dense"))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 'rope_scaling.rope_type="llama3"'),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 'rope_scaling.type="linear"'),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "YaRN with rounded bounds"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_interleaved": True}, "rope_interleaved=true"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50.0"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map="),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"model_type": "qwen3"}, "model_type=qwen3 has norms of q and k"),
        ({"model_type": "gpt2"}, "model_type=gpt2 is another architecture"),
        ({"intermediate_size": 48}, "mlp.gate_proj.weight is [40, 48], not [48, 48]"),
        ({"attention_bias": True}, "Missing: model.layers.0.self_attn.q_proj.bias"),
        ({"num_hidden_layers": 3}, "Unused: model.layers.3."),
    ],
    ids=str,
)
def test_what_cannot_be_carried_over_is_refused_by_name(ranks, dense, tmp_path, fields, words):
    edited = tmp_path / "edited"
    edited.mkdir()
    (edited / "model.safetensors").symlink_to(dense / "model.safetensors")
    (edited / "config.json").write_text(json.dumps(json.loads((dense / "config.json").read_text()) | fields))
    assert words in refusal(ranks, edited, tmp_path / "out")


def test_a_weight_that_is_not_finite_is_refused_and_leaves_no_model(ranks, tmp_path):
    dense = save_dense(tmp_path / "dense")
    tensors = tensors_in(dense)
    tensors["model.layers.2.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(tensors, dense / "model.safetensors")
    assert "model.layers.2.mlp holds NaN" in attempt(ranks, dense, tmp_path / "out")["error"]
    assert not list(tmp_path.glob("out/*"))


def test_training_from_a_dense_model_names_the_command_that_converts_it(run, dense):
    assert "`gptoss reshape` converts" in run.refusal(f"init_from='{dense}'")


def test_the_window_and_the_clamp_come_only_when_they_are_asked_for(ranks, dense, tmp_path):
    out = reshape(ranks, dense, tmp_path / "out", "model.sliding_window=16", "model.swiglu_limit=7")
    assert "The function changes, through the window and the clamp." in out
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["layer_types"] == ["sliding_attention", "full_attention"] * 2
    assert (config["sliding_window"], config["swiglu_limit"]) == (16, 7)


def test_linear_halves_that_pass_the_clamp_are_scaled_so_that_it_changes_nothing(ranks, corpus_file, tmp_path):
    def small_gates(model):
        for layer in model.model.layers:
            layer.mlp.gate_proj.weight *= 0.1

    dense = save_dense(tmp_path / "dense", edit=small_gates, mlp_bias=True)
    reshape(ranks, dense, tmp_path / "plain", "model.swiglu_limit=7")
    out = reshape(ranks, dense, tmp_path / "fitted", "model.swiglu_limit=7", *text_settings(corpus_file))
    before, after = held_out_losses(out)
    assert after == pytest.approx(before, abs=2e-4)

    from transformers import AutoTokenizer

    text = json.loads(corpus_file.read_text().splitlines()[0])["text"]
    tokens = AutoTokenizer.from_pretrained(dense)(text, return_tensors="pt")["input_ids"][:, :128]
    original, plain, fitted = (stock_model(tmp_path / name)(tokens).logits for name in ("dense", "plain", "fitted"))
    assert (fitted - original).abs().max() < 1e-3 < 0.05 < (plain - original).abs().max()


def test_a_gate_that_passes_the_clamp_is_scaled_too(ranks, corpus_file, tmp_path):
    def one_large_gate(model):
        """It lies where SiLU is nearly the identity, so scaling it is nearly exact."""
        for layer in model.model.layers:
            layer.mlp.gate_proj.weight *= 0.1
            layer.mlp.gate_proj.bias[5] = 40
            layer.mlp.up_proj.weight *= 0.1

    dense = save_dense(tmp_path / "dense", edit=one_large_gate, mlp_bias=True)
    reshape(ranks, dense, tmp_path / "plain", "model.swiglu_limit=7")
    reshape(ranks, dense, tmp_path / "fitted", "model.swiglu_limit=7", *text_settings(corpus_file))
    original, plain, fitted = (stock_model(tmp_path / name) for name in ("dense", "plain", "fitted"))
    assert largest_difference(original, fitted) < 1e-3 < 0.5 < largest_difference(original, plain)


def test_a_fitted_sink_stands_in_for_keys_that_the_window_hides():
    """Three quarters of each head's attention lie outside the window, on values of zero."""
    windowed = torch.randn(500, 2, 8, generator=torch.Generator().manual_seed(0))
    lse = torch.tensor([2.0, -30.0]).expand(500, 2)
    errors = _SinkErrors(window=16)
    errors._add(windowed / 4, windowed, lse)
    assert errors.choose_sinks() == pytest.approx(lse[0] + torch.tensor(3.0).log(), abs=0.125)


def test_only_the_layers_that_get_a_window_get_sinks(ranks, dense, corpus_file, tmp_path):
    reshape(ranks, dense, tmp_path / "out", "model.sliding_window=16", *text_settings(corpus_file))
    tensors = tensors_in(tmp_path / "out")
    is_on = [bool((tensors[f"model.layers.{layer}.self_attn.sinks"] > -100).all()) for layer in range(4)]
    assert is_on == [True, False, True, False]


def test_a_model_that_was_converted_earlier_is_fitted_as_the_dense_one_is(ranks, dense, corpus_file, tmp_path):
    as_served = ["model.sliding_window=16", "model.swiglu_limit=7", *text_settings(corpus_file)]
    reshape(ranks, dense, tmp_path / "at_once", *as_served)
    reshape(ranks, dense, tmp_path / "exact")
    reshape(ranks, tmp_path / "exact", tmp_path / "later", *as_served)
    at_once, later = tensors_in(tmp_path / "at_once"), tensors_in(tmp_path / "later")
    assert [name for name in at_once if not torch.equal(at_once[name], later[name])] == []


def test_text_that_never_reaches_the_window_fits_no_sink_and_says_so(ranks, dense, corpus_file, tmp_path):
    out = reshape(ranks, dense, tmp_path / "out", "model.sliding_window=128", *text_settings(corpus_file))
    assert "no sink is fitted, and the losses cannot show the window" in out
    assert tensors_in(tmp_path / "out")["model.layers.0.self_attn.sinks"].max() < -100


def test_a_mistrals_tokenizer_gives_the_same_ids_in_transformers_beside_a_gpt_oss(ranks, tmp_path):
    """Its file puts a space before every piece of text, which the class that its config names would not."""
    from tokenizers import Tokenizer, models, normalizers
    from transformers import AutoTokenizer

    dense = save_dense(tmp_path / "dense", model_type="mistral")
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.save(str(dense / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    (dense / "tokenizer_config.json").write_text(json.dumps(settings))
    reshape(ranks, dense, tmp_path / "out")
    before, after = (AutoTokenizer.from_pretrained(each)("a</s>b")["input_ids"] for each in (dense, tmp_path / "out"))
    assert before == after == [6, 2, 7]


def test_a_clamp_that_leaves_the_linear_half_no_room_still_gives_finite_weights(ranks, dense, corpus_file, tmp_path):
    reshape(ranks, dense, tmp_path / "out", "model.swiglu_limit=1", *text_settings(corpus_file))
    assert all(tensor.isfinite().all() for tensor in tensors_in(tmp_path / "out").values())


def test_a_dense_model_comes_from_the_hub_and_an_impossible_shape_downloads_no_weights(hub, dense, tmp_path):  # noqa: F811
    hub.files = {path.name: path.read_bytes() for path in dense.iterdir()}
    with pytest.raises(UserError, match="adds an odd number of layers"):
        reshape_model(ReshapeConfig(source=MODEL, out=str(tmp_path / "out"), model=ShapeConfig(num_hidden_layers=5)))
    assert not [path for path in hub.requests if "safetensors" in path]
    reshape_model(ReshapeConfig(source=MODEL, out=str(tmp_path / "out"), model=ShapeConfig(num_local_experts=2)))
    assert largest_difference(stock_model(dense), stock_model(tmp_path / "out")) < 1e-4
