"""Reading weights in Hugging Face's format and in OpenAI's original one."""

import json
import math
import random
import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelInfo
from safetensors.torch import save_file

from gptoss_train import load_model
from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, RopeScaling
from gptoss_train.convert import reader, tensor_files
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from gptoss_train.model.weights import parameter_declarations
from tests.convert.published import (
    BLOCKY,
    SQUARE,
    TOKENS,
    edit_config,
    save_hf,
    save_hf_mxfp4,
    save_original,
    small_tokenizer,
    stock_model,
    tensors_in,
)
from tests.support.models import PLAIN, SMALL, YARN, relative_error

YARN_SETTINGS = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    mxfp4 = save_hf_mxfp4(root / "mxfp4")
    return {"hf": save_hf(root / "hf"), "mxfp4": mxfp4, "original": save_original(root / "original", mxfp4)}


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda kind: shutil.copytree(folders[kind], tmp_path / kind)


def error_against_transformers(folder, oracle=None):
    with torch.no_grad():
        return relative_error(load_model(folder)(TOKENS), stock_model(oracle or folder)(TOKENS).logits)


@pytest.mark.parametrize(
    ("config", "rope", "dtype"),
    [(SMALL, PLAIN, torch.float16), (BLOCKY, YARN, torch.bfloat16), (SQUARE, YARN, torch.float32)],
)
def test_sharded_folder_gives_transformers_logits(tmp_path, config, rope, dtype):
    save_hf(tmp_path, config, rope, dtype, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert error_against_transformers(tmp_path) < 1e-4
    assert (open_source(tmp_path).config, open_source(tmp_path).rope) == (config, rope)


@pytest.mark.parametrize(("config", "rope"), [(BLOCKY, YARN), (SQUARE, PLAIN)])
def test_mxfp4_in_both_formats_gives_transformers_logits(tmp_path, config, rope):
    mxfp4 = save_hf_mxfp4(tmp_path / "mxfp4", config, rope)
    original = save_original(tmp_path / "original", mxfp4, config, rope)
    assert error_against_transformers(mxfp4) < 1e-4
    assert error_against_transformers(original, mxfp4) < 1e-4
    assert (open_source(original).config, open_source(original).rope) == (config, rope)


def test_original_format_with_plain_experts_is_read_transposed(tmp_path):
    plain = save_hf(tmp_path / "hf", SQUARE)
    original = save_original(tmp_path / "original", plain, SQUARE)
    tensors = tensors_in(original)
    for name in [name for name in tensors if "experts" in name]:
        renamed = name.replace("experts.gate_up_proj", "mlp1_weight").replace("experts.down_proj", "mlp2_weight")
        tensors[renamed] = tensors.pop(name).mT.contiguous()
    save_file(tensors, next(original.glob("*.safetensors")))
    assert error_against_transformers(original, plain) < 1e-4


@pytest.mark.parametrize(
    ("changes", "rope"),
    [
        ({"rope_scaling": YARN_SETTINGS, "rope_theta": 5000}, YARN),
        ({"rope_parameters": YARN_SETTINGS | {"rope_theta": 5000.0}, "rope_theta": 9}, YARN),
        ({"rope_scaling": YARN_SETTINGS | {"beta_fast": 4.0, "beta_slow": 0.5}}, RopeScaling(64, 512, 8.0, 4.0, 0.5)),
        ({"rope_scaling": YARN_SETTINGS | {"attention_factor": 0.1 * math.log(8) + 1}}, YARN),
        ({"rope_scaling": YARN_SETTINGS, "rope_parameters": {"rope_type": "default"}}, YARN),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0, "truncate": False}}, RopeScaling(512, 512, 2.0)),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 1.0}}, RopeScaling(512, 512)),
        ({"rope_scaling": {"rope_type": "default"}}, RopeScaling(512, 512)),
        ({"rope_scaling": None, "rope_theta": 5000}, RopeScaling(4096, 512, 32.0)),
        (
            {"layer_types": [FULL_ATTENTION, SLIDING_ATTENTION], "swiglu_limit": 2.0, "swiglu_alpha": 1.1},
            RopeScaling(4096, 512, 32.0),
        ),
    ],
)
def test_settings_mean_what_they_mean_to_transformers(copy_of, changes, rope):
    folder = copy_of("hf")
    edit_config(folder, drop=["rope_parameters"], **changes)
    assert open_source(folder).rope == rope
    assert error_against_transformers(folder) < 1e-4


def test_settings_of_the_release_give_the_20b_preset(tmp_path):
    scaling = YARN_SETTINGS | {"factor": 32.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0}
    in_hf = {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "experts_per_token": 4,
        "layer_types": [SLIDING_ATTENTION, FULL_ATTENTION] * 12, "rope_scaling": scaling,
        "rope_theta": 150000, "router_aux_loss_coef": 0.9,
    }  # fmt: skip
    for settings in (in_hf, {"num_hidden_layers": 24, "num_experts": 32, "rope_theta": 150000, "rope_ntk_beta": 32}):
        (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
        assert reader.read_architecture(tmp_path)[:2] == (ModelConfig(), RopeScaling(4096, 131_072, 32.0))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("hf", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, 'rope_parameters.rope_type="linear"'),
        ("hf", {"rope_scaling": YARN_SETTINGS | {"truncate": True}}, "rope_scaling.truncate is true"),
        ("hf", {"rope_scaling": {"rope_type": "yarn", "factor": 8}}, "rope_scaling.truncate is missing"),
        ("hf", {"rope_scaling": YARN_SETTINGS | {"attention_factor": 1}}, "attention_factor=1"),
        ("hf", {"rope_scaling": YARN_SETTINGS | {"mscale": 1, "mscale_all_dim": 1}}, "mscale_all_dim=1"),
        ("hf", {"rope_scaling": YARN_SETTINGS | {"factor": 0.5}}, "factor=0.5"),
        ("hf", {"rope_scaling": {"factor": 8.0}}, "rope_scaling has a factor but no rope_type"),
        ("hf", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("hf", {"rope_parameters": {FULL_ATTENTION: YARN_SETTINGS}}, "rope_parameters.full_attention"),
        ("hf", {"model_type": "llama"}, "model_type=llama"),
        ("hf", {"quantization_config": {"quant_method": "awq"}}, "quant_method=awq"),
        ("hf", {"hidden_size": "64"}, 'hidden_size="64" must be a whole number'),
        ("hf", {"sliding_window": None}, "sliding_window=null"),
        ("hf", {"transformers_weights": "../other.safetensors"}, "must lie in that folder"),
        ("hf", {"layer_types": [FULL_ATTENTION]}, "layer_types has 1 entries"),
        ("hf", {"num_local_experts": 8}, r"Misshapen: .* is \[4, 64, 192\], not \[8, 64, 192\]"),
        ("hf", {"num_hidden_layers": 3, "layer_types": None}, "Missing: model.layers.2.* and 14 more"),
        ("original", {"num_hidden_layers": 1}, "Unused: block.1"),
        ("hf", {"num_hidden_layers": 1, "layer_types": None}, "Unused: model.layers.1"),
        ("hf", {"is_causal": False}, "is_causal=false"),
        ("hf", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("hf", {"final_logit_softcapping": 30}, "final_logit_softcapping=30"),
        ("hf", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config="),
        ("hf", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "names the model's own code"),
        ("hf", {"experts_per_token": 3}, "experts_per_token=3 and num_experts_per_tok=2"),
        ("hf", {"rope_scaling": YARN_SETTINGS | {"attn_factor": 2}}, "rope_scaling.attn_factor=2"),
        ("original", {"num_expert": 4}, "no setting num_expert"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused_by_name(copy_of, kind, changes, message):
    folder = copy_of(kind)
    edit_config(folder, **changes)
    with pytest.raises(UserError, match=message):
        open_source(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.layers.1.self_attn.sinks", None, "Missing: model.layers.1.self_attn.sinks"),
        ("model.layers.0.mlp.experts.down_proj_scales", None, "Missing: .*down_proj_scales"),
        ("lm_head.weight", lambda old: old.T.contiguous(), "Misshapen: lm_head.weight"),
        ("lm_head.weight", lambda old: old.to(torch.int8), "wrong type: lm_head.weight is I8"),
    ],
)
def test_a_faulty_tensor_is_an_error_on_opening(copy_of, name, change, message):
    folder = copy_of("mxfp4")
    tensors = tensors_in(folder)
    old = tensors.pop(name, None)
    save_file(tensors | ({name: change(old)} if change else {}), folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        open_source(folder)


def test_notes_of_other_tools_in_a_config_change_nothing(copy_of, folders):
    folder = copy_of("hf")
    notes = {
        "unsloth_fixed": True,
        "unsloth_version": "2025.8",
        "trained_steps": 9,
        "_attn_implementation_autoset": True,
    }
    edit_config(folder, **notes, attn_logit_softcapping=None, use_qk_norm=False, pruned_heads={}, experts_per_token=2)
    assert load_model(folder)(TOKENS).equal(load_model(folders["hf"])(TOKENS))


LORA = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize("as_url", [False, True])
@pytest.mark.parametrize("with_base", [False, True])
def test_a_pickled_adapter_is_refused_with_the_way_to_merge_it(copy_of, tmp_path, with_base, as_url):
    folder = copy_of("hf") if with_base else tmp_path / "alone"
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.bin").touch()
    with pytest.raises(UserError, match=r"adapter_config\.json.*merge_and_unload"):
        open_source(f"file://{folder}" if as_url else folder, tmp_path / "cache")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        ("model", LORA, r"adapter \(base_model.* in model\.safetensors"),
        ("tuned", LORA, r"adapter \(base_model.* in tuned\.safetensors"),
        ("model", "model.layers.0.self_attn.q_norm.weight", "Unused: model.layers.0.self_attn.q_norm.weight"),
        ("model", "lm_head.bias", "Unused: lm_head.bias"),
        ("model-00001-of-00001", "lm_head.weight", "two sets of weights"),
    ],
)
def test_a_tensor_that_could_matter_is_never_left_out(copy_of, file, name, message):
    folder = copy_of("hf")
    others = tensors_in(folder) if file == "model" else {}
    save_file(others | {name: torch.ones(4)}, folder / f"{file}.safetensors")
    with pytest.raises(UserError, match=message):
        open_source(folder)


def test_a_stale_copy_in_a_later_shard_does_not_replace_the_indexed_tensor(copy_of):
    folder = copy_of("hf")
    tensors = tensors_in(folder)
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({HEAD: tensors[HEAD] * 2, NORM: tensors[NORM]}, folder / "b.safetensors")
    weight_map = dict.fromkeys(tensors, "a.safetensors") | {NORM: "b.safetensors"}
    (folder / reader.INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(UserError, match=f"{HEAD} is in both"):
        open_source(folder)


def test_a_url_gives_the_named_chat_templates_and_the_index_that_the_config_names(copy_of, tmp_path):
    folder = copy_of("hf")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    index = {"weight_map": dict.fromkeys(tensors_in(folder), "model.safetensors")}
    (folder / "best.safetensors.index.json").write_text(json.dumps(index))
    edit_config(folder, transformers_weights="best.safetensors.index.json")
    copy = open_source(f"file://{folder}", tmp_path / "cache").folder
    assert (copy / "additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"


@pytest.mark.parametrize(
    ("name", "start", "stop"),
    [("norm.scale", 0, 4), ("norm.weight", 0, 65), ("norm.weight", -1, 4), ("norm.weight", 4, 2)],
)
def test_reading_what_the_model_lacks_is_an_error(folders, name, start, stop):
    with pytest.raises(UserError, match=name):
        open_source(folders["hf"]).read(name, start, stop)


def test_a_scale_that_means_nan_is_an_error(copy_of):
    folder = copy_of("mxfp4")
    tensors = tensors_in(folder)
    tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 5, 1] = 255
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match="down_proj has a scale that stands for NaN"):
        load_model(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "model.safetensors is missing or incomplete"),
        (lambda file: file.write_text("version git-lfs\nsize 12\n"), "git lfs pull"),
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "Pickled weights"),
        (lambda file: shutil.copy(file.rename(file.with_stem("a")), file.with_stem("b")), "is in both"),
        (lambda file: file.with_name("config.json").write_text("{,}"), "cannot be read as JSON"),
        (
            lambda file: file.rename(file.with_name(reader.INDEX_FILE)).write_text('{"weight_map": {"a": "gone"}}'),
            "gone is missing",
        ),
    ],
)
def test_damaged_files_are_named(copy_of, damage, message):
    folder = copy_of("hf")
    damage(folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        open_source(folder)


@pytest.mark.parametrize("kind", ["hf", "mxfp4", "original"])
def test_any_range_equals_that_part_of_the_whole(folders, kind):
    source, chance = open_source(folders[kind]), random.Random(0)
    for name, declared in parameter_declarations(BLOCKY).items():
        size = declared.size
        whole = source.read(name, 0, size)
        ranges = [sorted(chance.choices(range(size + 1), k=2)) for _ in range(4)]
        for start, stop in [*ranges, (0, 0), (size - 1, size), (size, size)]:
            assert torch.equal(source.read(name, start, stop), whole[start:stop]), (name, start, stop)


def test_a_range_dequantizes_only_the_blocks_that_it_touches(folders, monkeypatch):
    sizes, real = [], tensor_files.decode
    monkeypatch.setattr(
        tensor_files, "decode", lambda *given: sizes.append(given[0].numel() // 17 * 32) or real(*given)
    )
    source, expert = open_source(folders["mxfp4"]), 96 * 64
    source.read("layers.0.moe.down", expert, 3 * expert)
    source.read("layers.0.moe.down", expert + 33 * 64, expert + 40 * 64)
    assert sizes == [expert, expert, 32 * 64]


def test_tokenizer_comes_from_beside_the_weights(copy_of):
    for folder in (copy_of("hf"), copy_of("original")):
        assert open_source(folder).tokenizer is None
        small_tokenizer().save(folder)
        assert open_source(folder).tokenizer.fingerprint == small_tokenizer().fingerprint


def test_original_format_fetches_o200k_harmony_only_when_asked(copy_of, monkeypatch):
    folder, asked = copy_of("original"), []
    monkeypatch.setattr(reader.tokenizing, "download_tokenizer", lambda *args: asked.append(args) or "fetched")
    source = open_source(folder)
    source.config = replace(source.config, vocab_size=201_088)
    assert not asked
    assert (source.tokenizer, asked) == ("fetched", [("openai/gpt-oss-20b", "<|endoftext|>")])


HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
SINGLE, FIRST, SECOND = "model", "model-00001-of-00002", "model-00002-of-00002"


def other(tensors):
    return {name: tensor.flip(0) for name, tensor in tensors.items()}


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("files", "settings", "warning"),
    [
        (lambda own: {SINGLE: own, FIRST: other(own)}, {"transformers_weights": "model.safetensors"}, ""),
        (lambda own: {SINGLE: own | {"model.rotary_emb.inv_freq": own[NORM]}}, {}, ""),
        (lambda own: {SINGLE: own, "adapter": {"a": own[NORM]}, "old": other(own)}, {}, ""),
        (lambda own: {FIRST: own, SECOND: other({NORM: own[NORM]}), "consolidated": other(own)}, {}, ""),
        (lambda own: {SINGLE: other(own), "best": own}, {"transformers_weights": "best.safetensors"}, ""),
        (lambda own: {SINGLE: own | {"value_head.weight": own[NORM]}}, {}, "Unused: value_head.weight"),
        (lambda own: {SINGLE: {name.removeprefix("model."): each for name, each in own.items()}}, {}, ""),
        (lambda own: {SINGLE: own}, {"tie_word_embeddings": True}, "Both are used"),
        (lambda own: {SINGLE: own | {HEAD: own[EMBEDDING]}}, {"tie_word_embeddings": True}, ""),
        (lambda own: {SINGLE: without(own, EMBEDDING)}, {"tie_word_embeddings": True}, ""),
    ],
)
def test_a_cluttered_folder_gives_the_weights_that_transformers_picks(copy_of, capsys, files, settings, warning):
    from transformers import AutoModelForCausalLM

    folder, weight_map = copy_of("hf"), {}
    made = files({name: tensor.clone() for name, tensor in tensors_in(folder).items()})
    (folder / "model.safetensors").unlink()
    for stem, tensors in made.items():
        save_file({k: v.clone() for k, v in tensors.items()}, folder / f"{stem}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors if stem in (FIRST, SECOND) else (), f"{stem}.safetensors")
    if weight_map:
        (folder / reader.INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    edit_config(folder, **settings)
    ours, said = load_model(folder), capsys.readouterr().err
    assert warning in said and bool(warning) == ("warning" in said)
    assert relative_error(ours(TOKENS), AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits) < 1e-4


def test_a_stray_file_never_stands_in_silently_for_the_weights(copy_of, capsys):
    folder = copy_of("hf")
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    open_source(folder)
    assert "transformers cannot load it. Reading ema.safetensors" in capsys.readouterr().err
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(UserError, match=r"are in pytorch_model\.bin"):
        open_source(folder)


@pytest.mark.parametrize("named", [None, "best.safetensors", "best.safetensors.index.json"])
def test_the_hub_is_asked_for_the_files_that_the_config_and_the_index_name(copy_of, tmp_path, monkeypatch, named):
    remote, cache = copy_of("hf"), tmp_path / "cache"
    (remote / "model.safetensors").rename(remote / "best.safetensors")
    if named != "best.safetensors":
        index = {"weight_map": dict.fromkeys(tensors_in(remote), "best.safetensors")}
        (remote / (named or reader.INDEX_FILE)).write_text(json.dumps(index))
    edit_config(remote, transformers_weights=named)
    (remote / "other.safetensors").touch()
    cache.mkdir()

    def download(name, allow_patterns):
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda _, name, files_metadata: ModelInfo(id=name))
    assert load_model("someone/model")(TOKENS).equal(load_model(remote)(TOKENS))
    assert not (cache / "other.safetensors").exists()
