"""Writing a model as GGUF, the single file that llama.cpp loads.

The header lists every tensor's size in advance, so the tensors can then be converted and written one at a time.
"""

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
from gptoss_train.convert.tensor_mapping import BLOCK_BYTES, TensorMapping, TensorNames
from gptoss_train.convert.writer import WeightWriter
from gptoss_train.errors import UserError
from gptoss_train.files import fsync_path

GGUF_FILE = "model.gguf"

# GGUF stores the gate and the linear ("up") halves as two tensors. A name with this in it stands for both.
_GATE_OR_UP = "gate|up"

TENSOR_NAMES = TensorNames(
    top={
        "embedding.weight": "token_embd.weight",
        "norm.weight": "output_norm.weight",
        "head.weight": "output.weight",
    },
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
        "moe.gate_up": f"ffn_{_GATE_OR_UP}_exps.weight",
        "moe.gate_up_bias": f"ffn_{_GATE_OR_UP}_exps.bias",
        "moe.down": "ffn_down_exps.weight",
        "moe.down_bias": "ffn_down_exps.bias",
    },
    packed_separator=".",
    transposes_experts=True,
)

# These fields of ModelConfig may differ from gpt-oss's. llama.cpp hard-codes the three that are left out.
SUPPORTED_FIELDS = huggingface.SUPPORTED_FIELDS - {"swiglu_limit", "swiglu_alpha", "layer_types"}

# GGUF stores each MXFP4 block together with its scale.
_SCALED_BLOCK_BYTES = 1 + BLOCK_BYTES

_GGML_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.uint8: "MXFP4",
}

# llama.cpp knows these real-valued fields of generation_config.json, under other names.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def import_gguf() -> ModuleType:
    """Import the optional gguf package, or say how to install it."""
    try:
        import gguf
    except ImportError:
        raise UserError("A GGUF export needs the gguf package: pip install 'gptoss_train[gguf]'") from None
    return gguf


def needs_fp32(mapping: TensorMapping) -> bool:
    """Return whether llama.cpp takes a tensor only in fp32, as it does biases, norms, sinks and the router."""
    is_matrix = len(mapping.shape) > 1 and mapping.name.endswith(".weight")
    is_router = "ffn_gate_inp" in mapping.name
    return is_router or not is_matrix


def write_gguf(
    path: Path,
    writer: WeightWriter,
    tokenizer: GgufTokenizer,
    generation: dict[str, Any],
    report: Callable[[str], None],
) -> None:
    """Write a GGUF file with the model, its tokenizer, and the sampling defaults in `generation`."""
    file = import_gguf().GGUFWriter(path, "gpt-oss")
    _add_model_metadata(file, writer)
    _add_sampling_metadata(file, generation)
    _add_tokenizer_metadata(file, tokenizer)
    _add_tensor_headers(file, writer)

    report(f"Writing {path.name}")
    try:
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_ti_data_to_file()
        for mapping in writer.mappings:
            for tensor in _convert(mapping, writer):
                file.write_tensor_data(tensor.contiguous().view(torch.uint8).numpy())
    finally:
        file.close()
    fsync_path(path)


def _add_model_metadata(file: Any, writer: WeightWriter) -> None:
    """Add the file's type, the architecture and the RoPE scaling."""
    gguf = import_gguf()
    if writer.has_packed_experts:
        file.add_file_type(gguf.LlamaFileType.MOSTLY_MXFP4_MOE)
    elif writer.dtype == torch.float32:
        file.add_file_type(gguf.LlamaFileType.ALL_F32)
    else:
        file.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    file.add_quantization_version(gguf.GGML_QUANT_VERSION)

    config = writer.weights.config
    rope = writer.weights.rope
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


def _add_sampling_metadata(file: Any, generation: dict[str, Any]) -> None:
    """Add those fields of generation_config.json that llama.cpp reads."""
    for key, gguf_key in _SAMPLING_KEYS.items():
        if isinstance(generation.get(key), int | float):
            file.add_float32(f"general.sampling.{gguf_key}", generation[key])
    if isinstance(generation.get("top_k"), int):
        file.add_int32("general.sampling.top_k", generation["top_k"])


def _add_tokenizer_metadata(file: Any, tokenizer: GgufTokenizer) -> None:
    add_by_type = {
        bool: file.add_bool,
        int: file.add_uint32,
        str: file.add_string,
        list: file.add_array,
    }
    for key, value in tokenizer.fields.items():
        add_by_type[type(value)](key, value)


def _add_tensor_headers(file: Any, writer: WeightWriter) -> None:
    """Add each tensor's name, type and shape to the gguf package's writer, which takes the last axis in bytes."""
    for mapping in writer.mappings:
        dtype = writer.dtype_of(mapping)
        ggml_type = import_gguf().GGMLQuantizationType[_GGML_TYPES[dtype]]
        *leading_shape, inputs = _stored_shape(mapping)
        row_bytes = inputs // MXFP4_BLOCK * _SCALED_BLOCK_BYTES if mapping.packed else inputs * dtype.itemsize
        byte_shape = torch.Size([*leading_shape, row_bytes])
        for name in _stored_names(mapping):
            file.add_tensor_info(name, byte_shape, np.uint8, byte_shape.numel(), ggml_type)


def _stored_names(mapping: TensorMapping) -> list[str]:
    """Return the names of a mapping's tensors: two for the gate and linear halves, and otherwise one."""
    if not mapping.is_interleaved:
        return [mapping.name]
    return [mapping.name.replace(_GATE_OR_UP, half) for half in ("gate", "up")]


def _stored_shape(mapping: TensorMapping) -> list[int]:
    """Return the shape, in values, that each of a mapping's tensors has."""
    unpacked = replace(mapping, packed=False)
    shape = list(unpacked.stored_shapes[mapping.name])
    if mapping.is_interleaved:
        shape[1] //= 2  # Axis 1 has the outputs, of which gate and up each get half.
    return shape


def _convert(mapping: TensorMapping, writer: WeightWriter) -> Iterator[Tensor]:
    """Yield a mapping's tensors as GGUF stores them, in the order of `_stored_names`."""
    # This is one plain tensor, or the blocks and the scales.
    stored = writer.convert(mapping)

    groups = [stored]
    if mapping.is_interleaved:
        gate = [tensor[:, 0::2] for tensor in stored]
        up = [tensor[:, 1::2] for tensor in stored]
        groups = [gate, up]
    for tensors in groups:
        yield _repack_for_gguf(*tensors) if mapping.packed else tensors[0]


def _repack_for_gguf(blocks: Tensor, scales: Tensor) -> Tensor:
    """Convert MXFP4 from OpenAI's layout to GGUF's.

    In OpenAI's layout, byte j of a block holds the values 2j and 2j + 1. In GGUF's, a block begins with its scale, and
    byte j after that holds the values j and j + 16.
    """
    first_half, second_half = blocks.chunk(2, dim=-1)
    repacked = blocks.new_empty(*scales.shape, _SCALED_BLOCK_BYTES)
    repacked[..., 0] = scales
    repacked[..., 1::2] = (first_half & 0x0F) | (second_half << 4)
    repacked[..., 2::2] = (first_half >> 4) | (second_half & 0xF0)
    return repacked
