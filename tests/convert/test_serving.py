"""Exports as servers read them. benchmarks/llama_cpp.py runs llama.cpp itself."""

import json
import re
import sys
from dataclasses import replace

import gguf
import jinja2
import pytest
import tokenizers
import torch

from gptoss_train import load_model
from gptoss_train.config.commands import ExportConfig
from gptoss_train.convert.compatibility import vllm_notes
from gptoss_train.convert.gguf_tokenizer import describe_tokenizer
from gptoss_train.data.chat import harmony
from gptoss_train.data.tokenizer.additions import with_chat_support
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import TokenizerMetadata
from gptoss_train.errors import UserError
from gptoss_train.tools.export import export
from tests.convert.published import (
    BLOCKY,
    TOKENS,
    edit_config,
    save_hf,
    save_hf_mxfp4,
    small_tokenizer,
    stock_model,
    tensors_in,
)
from tests.support.models import PLAIN


def notes_of(source, out, format="hf", precision="auto"):
    said = []
    export(
        ExportConfig(source=str(source), out=str(out), format=format, precision=precision),
        said.append,
    )
    return " ".join(line for line in said if line.startswith("note"))


def under_gguf_names(model):
    """transformers' parameters, under the names that the gguf package gives them."""
    names, found = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, 2), {}
    for name, tensor in model.state_dict().items():
        parts = {name + ".weight" * name.endswith("sinks"): tensor}
        if match := re.fullmatch(r"(.*experts\.)(\w+_proj)(_bias)?", name):
            tensor, kind = (tensor, "bias") if match[3] else (tensor.mT, "weight")
            halves = {"gate_proj": tensor[:, ::2], "up_proj": tensor[:, 1::2]} if "gate" in name else {match[2]: tensor}
            parts = {f"{match[1]}{half}.{kind}": part for half, part in halves.items()}
        for key, part in parts.items():
            theirs = names.get_name(key, (".weight", ".bias"))
            found[theirs.replace("ffn_norm", "post_attention_norm")] = part
    return found


@pytest.mark.parametrize(
    ("save", "settings", "reference", "kinds"),
    [
        (save_hf, ["gguf"], ["hf"], {"F32"}),
        (save_hf, ["gguf", "bf16"], ["hf"], {"F32", "BF16"}),
        (save_hf, ["gguf_mxfp4", "fp32"], ["hf_mxfp4", "fp32"], {"F32", "MXFP4"}),
        (save_hf_mxfp4, ["gguf"], ["hf"], {"F32", "BF16", "MXFP4"}),
    ],
)
def test_the_gguf_package_reads_back_transformers_weights(tmp_path, save, settings, reference, kinds):
    (tokenizer := with_chat_support(small_tokenizer())).save(source := save(tmp_path / "source"))
    assert "llama.cpp rounds YaRN's bounds" in notes_of(source, tmp_path / "out", *settings)
    notes_of(source, tmp_path / "reference", *reference)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.gguf"]
    file, want = gguf.GGUFReader(tmp_path / "out/model.gguf"), under_gguf_names(stock_model(tmp_path / "reference"))
    assert {each.tensor_type.name for each in file.tensors} == kinds
    assert {each.name for each in file.tensors} == want.keys()
    for each in file.tensors:
        expected = want[each.name].bfloat16() if each.tensor_type.name == "BF16" else want[each.name]
        assert torch.tensor(gguf.dequantize(each.data, each.tensor_type)).equal(expected.float()), each.name
    fields = {key: field.contents() for key, field in file.fields.items()}
    tokens = fields["tokenizer.ggml.tokens"]
    assert len(set(tokens)) == BLOCKY.vocab_size and tokens[fields["tokenizer.ggml.eos_token_id"]] == "<|return|>"
    assert fields["tokenizer.chat_template"] == tokenizer.metadata.templates["default"]
    assert (fields["tokenizer.ggml.pre"], fields["gpt-oss.rope.scaling.factor"]) == ("gpt-2", 8)


def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, monkeypatch):
    tokenizer, source = small_tokenizer(), save_hf(tmp_path / "source")
    with pytest.raises(UserError, match="the source has none"):
        notes_of(source, tmp_path / "out", "gguf")
    tokenizer.backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    with pytest.raises(UserError, match="splits text like none of"):
        describe_tokenizer(tokenizer, 300)
    edit_config(source, swiglu_limit=5.0)
    with pytest.raises(UserError, match=r"cannot express model\.swiglu_limit=5"):
        notes_of(source, tmp_path / "out", "gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match=r"pip install 'gptoss_train\[gguf\]'"):
        notes_of(source, tmp_path / "out", "gguf")


@pytest.mark.parametrize("format", ["gguf", "hf"])
def test_a_normalizer_that_llama_cpp_lacks_is_noted_only_for_gguf(tmp_path, format):
    tokenizer = small_tokenizer()
    tokenizer.backend.normalizer = tokenizers.normalizers.NFC()
    tokenizer.save(source := save_hf(tmp_path / "source"))
    assert ("does not normalise text to NFC" in notes_of(source, tmp_path / "out", format)) == (format == "gguf")


def with_markers(markers, **conventions):
    backend = small_tokenizer().backend
    backend.add_special_tokens(markers)
    return Tokenizer(backend, metadata=TokenizerMetadata(**conventions))


def test_a_template_gets_the_same_special_tokens_from_llama_cpp_as_in_training():
    template = "\n{{ bos_token }}a{{ eos_token }}b{{ pad_token }}"
    roles = {"eos_token": "<turn>", "pad_token": "<pad>"}
    tokenizer = with_markers(["<turn>", "<pad>"], roles=roles, stops=["<|endoftext|>"], templates={"default": template})
    fields = describe_tokenizer(tokenizer, 320).fields
    given = {f"{role}_token": fields[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos")}
    given = {role: fields["tokenizer.ggml.tokens"][token] for role, token in given.items()}
    assert jinja2.Template(fields["tokenizer.chat_template"], trim_blocks=True).render(given) == "\na<turn>b<pad>"


@pytest.mark.parametrize(
    ("markers", "stops", "note"),
    [
        (["<|return|>", "<|call|>", "<|end|>"], ["<|return|>", "<|call|>"], ""),
        (["<|return|>", "<|call|>", "<|end|>"], ["<|end|>", "<|return|>", "<|call|>"], "will not stop at <|end|>."),
        (["<a>", "<|im_end|>", "<b>", "<c>"], ["<a>", "<|im_end|>", "<b>", "<c>"], ""),
        (["<a>", "<b>", "<c>", "<d>"], ["<a>", "<b>", "<c>", "<d>"], "will not stop at <d>."),
    ],
)
def test_where_llama_cpp_treats_a_marker_differently_is_said(markers, stops, note):
    tokenizer = with_markers(markers, stops=stops, templates={"default": "".join(map(str, markers))})
    notes = describe_tokenizer(tokenizer, 320).notes
    assert len(notes) == bool(note) and note in "".join(notes)


@pytest.mark.parametrize(
    ("markers", "stops", "message"),
    [
        (["<|end|>", "<a>"], ["<a>"], "always stops at <|end|>,"),
        ([tokenizers.AddedToken("<a>", lstrip=True)], [], "text around <a> differently"),
    ],
)
def test_a_marker_that_llama_cpp_gets_wrong_is_refused_only_if_the_template_writes_it(markers, stops, message):
    describe_tokenizer(with_markers(markers, stops=stops), 320)
    with pytest.raises(UserError, match=re.escape(message)):
        describe_tokenizer(with_markers(markers, stops=stops, templates={"default": "".join(map(str, markers))}), 320)


def test_words_that_only_ignore_merges_reaches_are_counted():
    spec = json.loads(small_tokenizer().backend.to_str())
    spec["model"]["ignore_merges"] = True
    assert not describe_tokenizer(Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec))), 320).notes
    spec["model"]["vocab"] |= {"Ġzzzq": 300, "zq!": 301}  # the second is never one word
    (note,) = describe_tokenizer(Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec))), 320).notes
    assert "1 word(s) differently, such as ' zzzq'" in note


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"num_local_experts": 513, "intermediate_size": 8}])
def test_a_shape_that_llama_cpp_cannot_run_is_refused(tmp_path, change):
    small_tokenizer().save(source := save_hf(tmp_path / "source", replace(BLOCKY, **change), PLAIN))
    with pytest.raises(UserError, match=r"llama\.cpp cannot run .* Use format=hf"):
        notes_of(source, tmp_path / "out", "gguf")
    assert not (tmp_path / "out").exists()


SYSTEM_MESSAGE = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n"
    "Current date: {{ strftime_now('%Y-%m-%d') }}\n\nReasoning: medium\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
)


@pytest.mark.parametrize(
    ("template", "has_harmonys_ids", "note"),
    [
        (SYSTEM_MESSAGE + harmony.template(), True, ""),
        (SYSTEM_MESSAGE + harmony.template(), False, "which is not this tokenizer"),
        (harmony.template(), True, "writes another prompt"),
        (SYSTEM_MESSAGE.replace("ChatGPT", "Ishmael") + harmony.template(), True, "writes another prompt"),
        ("{{ raise_exception('No.') }}", True, "writes another prompt"),
    ],
    ids=["as the release", "another tokenizer", "ours", "another identity", "one that fails"],
)
def test_a_template_that_vllms_chat_endpoints_would_pass_over_is_said(monkeypatch, template, has_harmonys_ids, note):
    tokenizer = with_markers(harmony.TOKENS, stops=harmony.STOPS, templates={"default": template})
    if has_harmonys_ids:
        monkeypatch.setattr(harmony, "START_ID", tokenizer.backend.token_to_id(harmony.START))
    notes = list(vllm_notes([], tokenizer))
    assert len(notes) == bool(note) and note in "".join(notes)


def test_plain_rope_is_written_as_the_yarn_that_vllm_needs(tmp_path):
    source = save_hf(tmp_path / "source", rope=PLAIN)
    assert "vLLM" not in notes_of(source, tmp_path / "out")
    scaling = json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"]
    assert scaling.items() >= {"rope_type": "yarn", "factor": 1, "original_max_position_embeddings": 64}.items()
    assert {"beta_fast", "beta_slow"} <= scaling.keys() and "lm_head.weight" in tensors_in(tmp_path / "out")
    torch.testing.assert_close(*(stock_model(each)(TOKENS).logits for each in (source, tmp_path / "out")))
    assert load_model(tmp_path / "out").rope == PLAIN


@pytest.mark.parametrize(
    "change", [{"swiglu_limit": 5.0}, {"rms_norm_eps": 1e-6}, {"layer_types": ["full_attention"] * 2}]
)
def test_what_vllm_would_ignore_is_said(tmp_path, change):
    edit_config(source := save_hf(tmp_path / "source", replace(BLOCKY, vocab_size=97)), **change)
    assert re.search(f"vLLM cannot serve this model faithfully.*{min(change)}", notes_of(source, tmp_path / "out"))
