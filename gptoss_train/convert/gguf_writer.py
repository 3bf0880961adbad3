"""GGUF, the one file that llama.cpp loads. It is written a parameter at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.convert import huggingface
from gptoss_train.convert.gguf_tokenizer import GgufTokenizer
from gptoss_train.convert.tensor_mapping import TensorMapping, TensorNames
from gptoss_train.convert.writer import WeightWriter
from gptoss_train.errors import UserError
from gptoss_train.files import fsync_path

FILE = "model.gguf"
_BOTH = "gate|up"  # in a name, it stands for two tensors
NAMING = TensorNames(
    top={"embedding.weight": "token_embd.weight", "norm.weight": "output_norm.weight", "head.weight": "output.weight"},
    layer_prefix="blk.",
    layer={
        "attention_norm.weight": "attn_norm.weight",
        "attention.sinks": "attn_sinks.weight",
        "attention.qkv.weight": "attn_{}.weight",
        "attention.qkv.bias": "attn_{}.bias",
        "attention.out.weight": "attn_output.weight",
        "attention.out.bias": "attn_output.bias",
        "moe_norm.weight": "post_attention_norm.weight",
        "moe.router.weight": "ffn_gate_inp.weight",
        "moe.router.bias": "ffn_gate_inp.bias",
        "moe.gate_up": f"ffn_{_BOTH}_exps.weight",
        "moe.gate_up_bias": f"ffn_{_BOTH}_exps.bias",
        "moe.down": "ffn_down_exps.weight",
        "moe.down_bias": "ffn_down_exps.bias",
    },
    packed_separator=".",
    transposes_experts=True,
)
EXPRESSIBLE = huggingface.EXPRESSIBLE - {"swiglu_limit", "swiglu_alpha", "layer_types"}
_PACKED_BYTES = 1 + MXFP4_BLOCK // 2  # of a block, with its scale
# The fields of generation_config.json that llama.cpp knows, and their names there.
_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def library() -> ModuleType:
    try:
        import gguf
    except ImportError:
        raise UserError("A GGUF export needs the gguf package: pip install 'gptoss_train[gguf]'") from None
    return gguf


def write_gguf(
    path: Path,
    writer: WeightWriter,
    tokenizer: GgufTokenizer,
    generation: dict[str, Any],
    report: Callable[[str], None],
) -> None:
    gguf = library()
    file = gguf.GGUFWriter(path, "gpt-oss")
    _describe_model(file, writer)
    _describe_sampling(file, generation)
    adders = {bool: file.add_bool, int: file.add_uint32, str: file.add_string, list: file.add_array}
    for key, value in tokenizer.fields.items():
        adders[type(value)](key, value)
    kinds = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "MXFP4"}
    for piece in writer.pieces:
        dtype, (*shape, inputs) = _dtype(piece, writer), _shape(piece)
        row_bytes = inputs // MXFP4_BLOCK * _PACKED_BYTES if piece.packed else inputs * dtype.itemsize
        like = torch.empty(*shape, row_bytes, dtype=torch.uint8, device="meta")
        for name in _names(piece):
            file.add_tensor_info(name, like.shape, np.uint8, like.numel(), gguf.GGMLQuantizationType[kinds[dtype]])
    report(f"Writing {path.name}")
    try:
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_ti_data_to_file()
        for piece in writer.pieces:
            for tensor in _tensors(piece, writer):
                file.write_tensor_data(tensor.contiguous().view(torch.uint8).numpy())
    finally:
        file.close()
    fsync_path(path)


def _describe_model(file: Any, writer: WeightWriter) -> None:
    gguf, config, rope = library(), writer.weights.config, writer.weights.rope
    plain = "ALL_F32" if writer.dtype == torch.float32 else "MOSTLY_BF16"
    file.add_file_type(gguf.LlamaFileType["MOSTLY_MXFP4_MOE" if any(each.packed for each in writer.pieces) else plain])
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)
    file.add_context_length(rope.length)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_expert_feed_forward_length(config.intermediate_size)
    file.add_expert_count(config.num_local_experts)
    file.add_expert_used_count(config.num_experts_per_tok)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_key_length(config.head_dim)
    file.add_value_length(config.head_dim)
    file.add_sliding_window(config.sliding_window)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_theta)
    if rope.yarn_factor != 1:
        file.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        file.add_rope_scaling_factor(rope.yarn_factor)
        file.add_rope_scaling_orig_ctx_len(rope.original_length)
        file.add_rope_scaling_yarn_beta_fast(rope.beta_fast)
        file.add_rope_scaling_yarn_beta_slow(rope.beta_slow)


def _describe_sampling(file: Any, generation: dict[str, Any]) -> None:
    for ours, theirs in _SAMPLING.items():
        if isinstance(generation.get(ours), int | float):
            file.add_float32(f"general.sampling.{theirs}", generation[ours])
    if isinstance(generation.get("top_k"), int):
        file.add_int32("general.sampling.top_k", generation["top_k"])


def _names(piece: TensorMapping) -> list[str]:
    return [piece.name.replace(_BOTH, half) for half in _BOTH.split("|")] if piece.interleaved else [piece.name]


def _shape(piece: TensorMapping) -> list[int]:
    """Of each of its tensors."""
    (shape,) = map(list, replace(piece, packed=False).stored_shapes.values())
    return [shape[0], shape[1] // 2, *shape[2:]] if piece.interleaved else shape


def _dtype(piece: TensorMapping, writer: WeightWriter) -> torch.dtype:
    """llama.cpp adds and scales only by fp32, and its router stays so too."""
    is_narrow = len(piece.shape) > 1 and piece.name.endswith(".weight") and "ffn_gate_inp" not in piece.name
    return torch.uint8 if piece.packed else writer.dtype if is_narrow else torch.float32


def _tensors(piece: TensorMapping, writer: WeightWriter) -> Iterator[Tensor]:
    stored = (writer if piece.packed else replace(writer, dtype=_dtype(piece, writer))).tensors(piece)
    for parts in ([each[:, half::2] for each in stored] for half in (0, 1)) if piece.interleaved else [stored]:
        yield _repacked(*parts) if piece.packed else parts[0]


def _repacked(blocks: Tensor, scales: Tensor) -> Tensor:
    """A block begins with its scale, and byte j then holds values j and j + 16, where OpenAI's holds 2j and 2j + 1."""
    out, (low, high) = blocks.new_empty(*scales.shape, _PACKED_BYTES), blocks.chunk(2, dim=-1)
    out[..., 0] = scales
    out[..., 1::2] = low & 0x0F | high << 4
    out[..., 2::2] = low >> 4 | high & 0xF0
    return out
