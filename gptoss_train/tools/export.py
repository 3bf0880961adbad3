"""`gptoss export`: write a model as a folder that transformers, vLLM, llama.cpp or OpenAI's reference code loads.

Adapters are merged into their matrices, except by `format=peft`, which `export_peft` writes. `export_folder` makes an
export appear whole or not at all.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from gptoss_train import terminal
from gptoss_train.config.commands import ExportConfig
from gptoss_train.convert import gguf_writer, huggingface, original
from gptoss_train.convert.compatibility import ExportableWeights
from gptoss_train.convert.gguf_tokenizer import describe_tokenizer
from gptoss_train.convert.gguf_writer import GGUF_FILE
from gptoss_train.convert.merge_record import record_merged
from gptoss_train.convert.tensor_mapping import map_tensors
from gptoss_train.convert.unbiased import RoundToBf16Unbiased
from gptoss_train.convert.writer import WeightWriter, choose_lossless_dtypes, is_exact_in_mxfp4
from gptoss_train.errors import UserError
from gptoss_train.formatting import GIB
from gptoss_train.loading.adapter_base import has_expert_adapters
from gptoss_train.loading.average import AveragedWeights
from gptoss_train.loading.inference import inference_spec, quantized_dtype
from gptoss_train.loading.merged import includes_experts, list_merged_matrices
from gptoss_train.loading.sources import ModelSource, generation_defaults, open_source
from gptoss_train.model.lora import merge_adapters
from gptoss_train.model.spec import ModelSpec
from gptoss_train.tools.export_folder import ExportFolder
from gptoss_train.tools.export_peft import export_adapter
from gptoss_train.tools.export_sidecars import load_tokenizer_if_readable, write_config_and_sidecars


def export(settings: ExportConfig, report: Callable[[str], None] = terminal.write) -> None:
    """Export `settings.source` to `settings.out`, and tell `report` of the progress and of any caveats."""
    settings.check()
    assert settings.source and settings.out
    if settings.is_gguf:
        # A missing package is reported before any work.
        gguf_writer.import_gguf()

    destination = ExportFolder(settings)
    write = export_adapter if settings.format == "peft" else _export_merged
    try:
        destination.check()
        source = open_source(settings.source)
        destination.check_spares_base(source)
        write(source, destination, settings, report)
    except OSError as error:
        raise UserError(f"The export to out={destination.path} failed: {error}") from None


def _export_merged(
    source: ModelSource,
    destination: ExportFolder,
    settings: ExportConfig,
    report: Callable[[str], None],
) -> None:
    """Check that the format holds the model, and write all of it."""
    averaged = AveragedWeights(source, settings.average_with)
    for other in averaged.sources[1:]:
        destination.check_spares_base(other)
    adapted = [each for each in averaged.sources if has_expert_adapters(each)]
    with_merged_experts = _find_merged_experts(averaged, settings)
    # Experts with adapters were never trained rounded, whatever the others in a mean were.
    like = next(iter(with_merged_experts.values()), source)
    spec = inference_spec(averaged if settings.average_with else source, like=like)
    merged = merge_adapters(spec)
    weights = ExportableWeights(merged, settings.format)

    notes = averaged.notes + weights.notes
    gguf_tokenizer = None
    if settings.is_gguf:
        tokenizer = source.tokenizer
        gguf_tokenizer = describe_tokenizer(tokenizer, weights.config.vocab_size)
        notes += gguf_tokenizer.notes
    else:
        tokenizer = load_tokenizer_if_readable(source, report)
    for note in notes + weights.serving_notes(tokenizer):
        report(f"note: {note}")

    writer = _make_writer(weights, settings, quantized_dtype(like))
    merged_names = frozenset[str]().union(*map(list_merged_matrices, averaged.sources))
    packed_names = {mapping.parameter for mapping in writer.mappings if mapping.packed}
    rounded = merged_names & _list_stored_in_bf16(writer)
    if rounded:
        merged = merged.with_transforms(RoundToBf16Unbiased(rounded))
        writer = replace(writer, weights=ExportableWeights(merged, settings.format))
    if settings.format.startswith("hf") and settings.precision == "auto" and writer.dtype == torch.float32:
        report("note: this export is in fp32, which loses nothing. For SGLang, add precision=bf16.")
    if settings.is_mxfp4 and adapted:
        # Other exports need none of the engine that this imports.
        from gptoss_train.tools.merge_score import check_merge_keeps_training

        check_merge_keeps_training(adapted[0], spec, writer, settings, report)
    elif settings.is_mxfp4 and with_merged_experts and not is_exact_in_mxfp4(weights, writer.mappings):
        raise _unscored_merge_error(list(with_merged_experts), settings)

    with destination.staging(writer.total_bytes) as staging:
        if gguf_tokenizer:
            gguf_writer.write_gguf(staging / GGUF_FILE, writer, gguf_tokenizer, generation_defaults(source), report)
        else:
            write_config_and_sidecars(staging, source, tokenizer, writer, is_original=settings.format == "original")
            writer.write(
                staging,
                shard_bytes=settings.shard_gib * GIB,
                with_index=settings.format != "original",
                metadata=destination.record_sidecars(staging) | record_merged(merged_names - packed_names),
                report=report,
            )
    report(_describe_export(writer, destination.path, settings))


def _find_merged_experts(averaged: AveragedWeights, settings: ExportConfig) -> dict[str, ModelSource]:
    """Return the sources whose experts hold adapters once they are merged, by the names that the user gave them."""
    names = [str(settings.source), *settings.average_with]
    named = zip(names, averaged.sources, strict=True)
    return {name: each for name, each in named if includes_experts(ModelSpec(each), list_merged_matrices(each))}


def _list_stored_in_bf16(writer: WeightWriter) -> set[str]:
    """Return the parameters that the writer stores in bf16."""
    in_bf16 = {mapping.parameter for mapping in writer.mappings if writer.dtype_of(mapping) == torch.bfloat16}
    # q, k and v are one parameter, and a lossless export may store only some of them in bf16.
    in_fp32 = {mapping.parameter for mapping in writer.mappings if writer.dtype_of(mapping) == torch.float32}
    return in_bf16 - in_fp32


def _unscored_merge_error(source_names: list[str], settings: ExportConfig) -> UserError:
    """Build the error for experts that were merged earlier, which leaves no starting weights to score against."""
    return UserError(
        f"The experts of {', '.join(source_names)} hold merged adapters, and format={settings.format} may round away "
        "what those learnt. Use format=hf or format=gguf. For MXFP4, export the run or the adapter in which they are "
        "still apart, which is scored, or train the experts again in full in a stage with quantize=mxfp4."
    )


def _describe_export(writer: WeightWriter, out: Path, settings: ExportConfig) -> str:
    """Say what was written, where, and in which precision."""
    exported = str(settings.source)
    if settings.average_with:
        exported = f"the mean of {', '.join([exported, *settings.average_with])}"
    destination = out / GGUF_FILE if settings.is_gguf else out
    return f"Exported {exported} to {destination} (format={settings.format}, {writer.describe()})."


def _make_writer(
    weights: ExportableWeights,
    settings: ExportConfig,
    qat_dtype: torch.dtype | None,
) -> WeightWriter:
    """Return a writer, after deciding whether the experts are packed in MXFP4, and which dtype the other tensors get.

    `qat_dtype` is the dtype in which the weights were trained with quantized experts, or None if they were not. With
    `precision=auto` such weights keep that dtype, so that the export has the loss that training reported.
    """
    if settings.is_gguf:
        names = gguf_writer.TENSOR_NAMES
    elif settings.format == "original":
        names = original.TENSOR_NAMES
    else:
        names = huggingface.TENSOR_NAMES
    mappings = map_tensors(weights.config, names)

    packs_experts = settings.is_mxfp4
    if not packs_experts and settings.is_gguf and settings.precision == "auto":
        packs_experts = qat_dtype is not None or is_exact_in_mxfp4(weights, mappings)
    if packs_experts:
        mappings = [mapping.as_packed() for mapping in mappings]

    unpacked = [mapping for mapping in mappings if not mapping.packed]
    other_dtypes: dict[str, torch.dtype] = {}
    if settings.precision != "auto":
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
    elif qat_dtype is not None:
        dtype = qat_dtype
    elif settings.is_mxfp4:
        dtype = torch.bfloat16
    else:
        dtype, other_dtypes = choose_lossless_dtypes(weights, unpacked)
    if settings.is_gguf:
        other_dtypes |= {mapping.name: torch.float32 for mapping in unpacked if gguf_writer.needs_fp32(mapping)}
    return WeightWriter(weights, mappings, dtype, other_dtypes)
