"""The exports in each format, and the models and folders that an export refuses."""

import errno
import json
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from gptoss_train import load_model
from gptoss_train.cli.main import run_command
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION, ModelConfig, RopeScaling
from gptoss_train.convert import writer
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import open_source
from gptoss_train.model.spec import build_model
from gptoss_train.model.weights import RandomWeights
from gptoss_train.tools import export as exporting
from tests.convert.published import (
    BLOCKY,
    SQUARE,
    TOKENS,
    edit_config,
    original_settings,
    save_hf,
    save_hf_mxfp4,
    save_original,
    small_tokenizer,
    stock_model,
    tensors_in,
    under_original_names,
)
from tests.support.models import PLAIN, YARN, NoisyWeights, relative_error

KIB = 2**-20  # in GiB
LONGER = RopeScaling(256, 2048, 8.0)  # OpenAI's reference code cannot run the shorter YARN


def export(source, out, **options):
    lines = []
    exporting.export(ExportConfig(source=str(source), out=str(out), **options), lines.append)
    return "\n".join(lines)


@pytest.fixture
def trained(monkeypatch):
    """Makes weights in memory stand for a run's checkpoint."""

    def make(config=BLOCKY, rope=LONGER):
        weights = NoisyWeights(config, rope)
        weights.tokenizer = small_tokenizer()
        monkeypatch.setattr(exporting, "open_source", lambda name: weights if name == "run" else open_source(name))
        return weights

    return make


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("config", "rope", "shard_gib"),
    [
        (BLOCKY, PLAIN, 4),
        (SQUARE, YARN, 100 * KIB),
        (BLOCKY, RopeScaling(64, 256, 8.0, 4.0, 0.5), 4),
        (
            replace(
                BLOCKY,
                swiglu_alpha=1,
                swiglu_limit=3,
                layer_types=[FULL_ATTENTION, SLIDING_ATTENTION],
                rms_norm_eps=0.1,
            ),
            YARN,
            4,
        ),
    ],
)
def test_transformers_gives_the_runs_logits_and_nothing_is_lost(trained, tmp_path, config, rope, shard_gib):
    weights = trained(config, rope)
    assert "fp32" in export("run", tmp_path, shard_gib=shard_gib)
    assert relative_error(stock_model(tmp_path)(TOKENS).logits, build_model(weights)(TOKENS)) < 1e-4
    again = load_model(tmp_path)
    assert (again.config, again.rope) == (config, rope)
    assert all(torch.equal(value, weights.tensors[name]) for name, value in again.named_parameters())


def test_transformers_loads_the_tokenizer_and_stops_at_the_separator(trained, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ours, text = trained().tokenizer, "the quick  fox, naïve\n"
    export("run", tmp_path)
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    assert tokenizer(text).input_ids == ours.encode(text)
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == ours.separator
    assert model.dtype == torch.float32
    greedy = load_model(tmp_path)(torch.tensor([ours.encode(text)]))[0, -1].argmax()
    assert model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=1)[0, -1] == greedy


def test_bf16_is_written_on_request_or_when_it_loses_nothing(trained, tmp_path):
    weights = trained()
    export("run", tmp_path / "asked", precision="bf16")
    export(tmp_path / "asked", tmp_path / "auto")
    assert contents(tmp_path / "auto") == contents(tmp_path / "asked")
    head = tensors_in(tmp_path / "auto")["lm_head.weight"]
    assert head.dtype == torch.bfloat16 and torch.equal(head, weights.tensors["head.weight"].bfloat16())


@pytest.mark.parametrize("config", [BLOCKY, SQUARE])
def test_quantized_formats_hold_the_same_nearby_weights(trained, tmp_path, config):
    weights = trained(config)
    for format in ("hf_mxfp4", "original"):
        export("run", tmp_path / format, format=format, shard_gib=50 * KIB)
    ours = load_model(tmp_path / "hf_mxfp4")
    assert relative_error(stock_model(tmp_path / "hf_mxfp4")(TOKENS).logits, ours(TOKENS)) < 1e-4
    for name, value in ours.named_parameters():
        assert relative_error(value, weights.tensors[name]) < (0.12 if value.ndim == 3 else 2**-8), name
    want, got = under_original_names(tensors_in(tmp_path / "hf_mxfp4")), tensors_in(tmp_path / "original")
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)
    assert json.loads((tmp_path / "original/config.json").read_text()) == original_settings(config, LONGER)
    assert open_source(tmp_path / "original").tokenizer.fingerprint == weights.tokenizer.fingerprint


def test_a_release_passes_through_every_format_unchanged(tmp_path):
    source = release = save_hf_mxfp4(tmp_path / "release", rope=LONGER)
    small_tokenizer().save(release)
    (release / "chat_template.jinja").write_text("{{ messages }}")
    (release / "generation_config.json").write_text('{"eos_token_id": [7, 0]}')
    for format in ("hf", "original", "hf_mxfp4"):
        assert "bf16" in export(source, tmp_path / format, format=format)
        source = tmp_path / format
    want, got = stock_model(release).state_dict(), stock_model(source).state_dict()
    assert all(torch.equal(got[name], want[name]) for name in want)
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer.json"):
        assert contents(source)[name] == contents(release)[name]


def test_a_converted_chat_model_still_stops_at_the_end_of_its_turn(tmp_path):
    release = save_hf(tmp_path / "release")
    small_tokenizer().save(release)
    (release / "generation_config.json").unlink(missing_ok=True)
    edit_config(release, eos_token_id=7)
    export(release, tmp_path / "out")
    model = stock_model(tmp_path / "out")
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (7, 7)


def test_options_with_an_exact_equivalent_are_rewritten(trained, tmp_path):
    options = {"tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False, "sink_range": [-0.5, 0.5]}
    weights = trained(replace(BLOCKY, **options))
    for name, tensor in weights.tensors.items():
        if tensor.ndim == 3:  # on MXFP4's grid
            weights.tensors[name] = tensor.sign() / 8
    said = export("run", tmp_path / "original", format="original", precision="fp32")
    assert all(f"model.{name}=" in said for name in options)
    export("run", tmp_path / "hf")
    assert {"lm_head.weight", "model.layers.0.self_attn.q_proj.bias"} <= tensors_in(tmp_path / "hf").keys()  # for vLLM
    want = build_model(weights)(TOKENS)
    assert relative_error(load_model(tmp_path / "original")(TOKENS), want) < 1e-5
    assert relative_error(stock_model(tmp_path / "hf")(TOKENS).logits, want) < 1e-4


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("hf", {"num_shared_experts": 1}, "model.num_shared_experts=1. No format can"),
        ("hf", {"swiglu_limit": None}, "model.swiglu_limit=null"),
        ("hf_mxfp4", {"swiglu_alpha": 1.0}, "model.swiglu_alpha=1.0. Use format=hf"),
        ("hf_mxfp4", {"intermediate_size": 40}, "model.intermediate_size=40 .*multiple of 32"),
        ("original", {"layer_types": [FULL_ATTENTION, FULL_ATTENTION]}, "model.layer_types="),
        ("original", {"rms_norm_eps": 1e-6}, "model.rms_norm_eps=1e-06"),
    ],
)
def test_an_option_that_the_format_lacks_is_refused_by_name(trained, tmp_path, format, changes, message):
    trained(replace(BLOCKY, **changes))
    with pytest.raises(UserError, match=message):
        export("run", tmp_path / "out", format=format)
    assert not (tmp_path / "out").exists()


def test_lite_502m_is_refused_with_all_of_its_reasons(tmp_path, monkeypatch):
    config = ModelConfig(**yaml.safe_load((Path(__file__).parents[2] / "conf/model/lite_502m.yaml").read_text()))
    monkeypatch.setattr(exporting, "open_source", lambda _: RandomWeights(config, PLAIN, 0))
    with pytest.raises(UserError) as refusal:
        export("run", tmp_path)
    for name in ("swiglu_offset", "num_shared_experts", "unrotated_fraction", "swiglu_limit"):
        assert f"model.{name}=" in str(refusal.value)


def test_a_context_that_openais_code_rejects_is_refused(trained, tmp_path):
    trained(rope=YARN)
    with pytest.raises(UserError, match=r"assertion on YaRN's bounds.*Use format=hf_mxfp4"):
        export("run", tmp_path / "short", format="original")
    rope = RopeScaling(4096, 131_072, 32.0, 40.0, 0.75)
    trained(rope=rope)
    assert "note" not in export("run", tmp_path / "long", format="original")
    assert open_source(tmp_path / "long").rope == rope


def test_no_export_is_written_without_the_tokenizer_that_the_source_implies(tmp_path, monkeypatch):
    def offline(*_):
        raise UserError("There is no network.")

    source = save_original(tmp_path / "original", save_hf_mxfp4(tmp_path / "release"))
    monkeypatch.setattr("gptoss_train.convert.reader._HARMONY_SIZE", BLOCKY.vocab_size)
    monkeypatch.setattr("gptoss_train.data.tokenizer.core.download_tokenizer", offline)
    with pytest.raises(UserError, match="o200k_harmony tokenizer, which could not be fetched"):
        export(source, tmp_path / "out")


def test_overwriting_must_be_asked_for_and_replaces_only_the_model(trained, tmp_path):
    trained()
    export("run", tmp_path, shard_gib=100 * KIB)
    (tmp_path / "README.md").write_text("a model card")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="overwrite=true"):
        export("run", tmp_path)
    with pytest.raises(UserError, match="the source itself"):
        export(tmp_path, tmp_path / ".", format="hf_mxfp4", overwrite=True)
    assert contents(tmp_path) == before
    export("run", tmp_path, format="original", overwrite=True)
    tokenizer_files = {"tokenizer.json", "tokenizer_config.json"}
    assert contents(tmp_path).keys() == {"README.md", "config.json", "model.safetensors", *tokenizer_files}


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("config.json", "hf"),
        ("rank-00000.safetensors", "hf"),
        ("tokenizer.json", "hf"),
        ("adapter_config.json", "hf"),
        ("model.gguf", "gguf"),
    ],
)
def test_overwriting_spares_a_folder_of_another_kind(trained, tmp_path, name, format):
    trained()
    (tmp_path / name).write_text("precious")
    with pytest.raises(UserError, match=name):
        export("run", tmp_path, format=format, overwrite=True)
    assert contents(tmp_path) == {name: b"precious"}


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "added_tokens.json"])
def test_overwriting_spares_a_file_that_was_added_to_the_export_or_edited(trained, tmp_path, name):
    trained()
    export("run", tmp_path)
    (tmp_path / name).write_text("precious")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"{name} is not known to be the earlier export's"):
        export("run", tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_an_earlier_releases_export_is_replaced_unless_it_has_another_template(trained, tmp_path, monkeypatch):
    trained()
    with monkeypatch.context() as patch:
        patch.setattr(exporting.ExportFolder, "record_sidecars", lambda self, staging: {})
        export("run", tmp_path)
    (template := tmp_path / "chat_template.jinja").write_text("precious")
    with pytest.raises(UserError, match=template.name):
        export("run", tmp_path, overwrite=True)
    template.unlink()
    export("run", tmp_path, format="original", overwrite=True)
    assert "generation_config.json" not in contents(tmp_path)


def test_overwriting_spares_a_model_that_transformers_saved(trained, tmp_path):
    trained()
    before = contents(save_hf(tmp_path))
    with pytest.raises(UserError, match=r"model\.safetensors exists, and `gptoss export` did not write it"):
        export("run", tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_gguf_export_replaces_the_earlier_one_and_spares_the_folders_other_model(trained, tmp_path):
    trained()
    before = contents(save_hf(tmp_path))
    export("run", tmp_path, format="gguf", overwrite=True)
    size = (tmp_path / "model.gguf").stat().st_size
    export("run", tmp_path, format="gguf", precision="bf16", overwrite=True)
    assert (tmp_path / "model.gguf").stat().st_size < size
    assert contents(tmp_path).items() >= before.items()


def test_a_second_export_to_the_same_folder_does_not_disturb_the_first(trained, tmp_path):
    weights = trained()

    def export_again(line):
        if line.startswith("Writing"):
            with pytest.raises(UserError, match="Another export is writing"):
                export("run", tmp_path)

    exporting.export(ExportConfig(source="run", out=str(tmp_path)), export_again)
    assert load_model(tmp_path)(TOKENS).equal(build_model(weights)(TOKENS))


def test_a_failed_export_leaves_the_old_one_whole(trained, tmp_path, monkeypatch):
    weights = trained()
    (tmp_path / ".unfinished-export").mkdir()  # as a kill leaves it
    export("run", tmp_path)
    before = contents(tmp_path)
    weights.tensors["layers.1.moe.down"][3, 2, 1] = torch.nan
    with pytest.raises(UserError, match=r"layers\.1\.moe\.down holds NaN"):
        export("run", tmp_path, format="hf_mxfp4", shard_gib=50 * KIB, overwrite=True)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "write_tensor_file", full_disk)
    with pytest.raises(UserError, match="No space left"):
        export("run", tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["hf", "hf_mxfp4"])
def test_no_more_than_a_shard_is_held_and_parameters_are_read_in_runs(trained, tmp_path, monkeypatch, format):
    weights, alive, held, asked = trained(), [], [], []
    real_tensors, real_read = writer.WeightWriter.convert, weights.read

    def watched(self, piece):
        tensors = real_tensors(self, piece)
        alive.extend(map(weakref.ref, tensors))
        held.append(sum(ref().nbytes for ref in alive if ref() is not None))
        return tensors

    export("run", tmp_path / "at_once", format=format)
    monkeypatch.setattr(writer, "_CHUNK_VALUES", 1000)
    monkeypatch.setattr(writer.WeightWriter, "convert", watched)
    weights.read = lambda name, start, stop: asked.append(stop - start) or real_read(name, start, stop)
    export("run", tmp_path / "in_runs", format=format, shard_gib=200 * KIB)
    want, got = tensors_in(tmp_path / "at_once"), tensors_in(tmp_path / "in_runs")
    assert max(held) <= 200 * 1024 < sum(tensor.nbytes for tensor in got.values())
    assert max(asked) == 32 * 192  # one block's worth of an expert's rows
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


def test_the_command_writes_each_format_of_a_sweep_to_its_own_folder(trained, tmp_path, monkeypatch):
    trained()
    monkeypatch.chdir(tmp_path)
    run_command("export", ["source=run", "out=out", "format=hf,original", "--multirun"])
    assert "lm_head.weight" in tensors_in(tmp_path / "out/format=hf")
    assert "unembedding.weight" in tensors_in(tmp_path / "out/format=original")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out=out"], "source is not set"),
        (["source=run"], "out is not set"),
        (["source=run", "out=out", "format=onnx"], "format=onnx is not supported. Use hf, hf_mxfp4, original"),
        (["source=run", "out=out", "precision=fp16"], "precision=fp16"),
        (["source=run", "out=out", "shard_gib=0"], "shard_gib=0"),
    ],
)
def test_the_command_refuses_bad_settings_and_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run_command("export", arguments)
    assert not contents(tmp_path)
