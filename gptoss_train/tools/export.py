"""`gptoss export`: write a model as a folder that transformers, vLLM, llama.cpp or OpenAI's reference code loads.

An export appears whole or not at all. It is written into a hidden staging folder inside `out`, and then moved into
place. It replaces only what an earlier export wrote: the weights' metadata records a digest of each sidecar file (the
tokenizer, the chat templates and generation_config.json), so that a file that the user has since edited is not lost.

A *published* source is a model in Hugging Face's or OpenAI's format, as opposed to one of our checkpoints.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import file_sha256
from gptoss_train.config.commands import ExportConfig
from gptoss_train.convert import gguf_writer, huggingface, original
from gptoss_train.convert.compatibility import ExportableWeights
from gptoss_train.convert.gguf_tokenizer import describe_tokenizer
from gptoss_train.convert.gguf_writer import GGUF_FILE
from gptoss_train.convert.model_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    SIDECAR_FILES,
    WEIGHT_FILES,
    list_adapter_files,
    list_file_names,
    read_json,
    write_json,
)
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.tensor_mapping import map_tensors
from gptoss_train.convert.writer import WeightWriter, choose_lossless_dtypes, is_exact_in_mxfp4
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import (
    CHAT_TEMPLATE_FILE,
    CHAT_TEMPLATES_FOLDER,
    DEFAULT_TEMPLATE,
    TOKENIZER_FILE,
)
from gptoss_train.errors import UserError
from gptoss_train.files import check_replaceable, fsync_path, not_replaceable_error, write_atomically
from gptoss_train.formatting import GIB, format_memory
from gptoss_train.loading.average import AveragedWeights
from gptoss_train.loading.inference import inference_spec, quantized_dtype
from gptoss_train.loading.sources import ModelSource, generation_defaults, open_source
from gptoss_train.model.lora import merge_adapters

_STAGING_FOLDER = ".unfinished-export"
_SPECIAL_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

# The weights' metadata holds the digests of the sidecar files under this key.
_DIGESTS_KEY = "companions_v1"


def export(settings: ExportConfig, report: Callable[[str], None] = terminal.write) -> None:
    """Export `settings.source` to `settings.out`, and tell `report` of the progress and of any caveats."""
    settings.check()
    assert settings.source and settings.out
    out = Path(settings.out).expanduser()
    if settings.is_gguf:
        # A missing package is reported before any work.
        gguf_writer.import_gguf()

    try:
        writer = _write_export(settings.source, out, settings, report)
    except OSError as error:
        raise UserError(f"The export to out={out} failed: {error}") from None

    exported = settings.source
    if settings.average_with:
        exported = f"the mean of {', '.join([settings.source, *settings.average_with])}"
    precision = "bf16" if writer.dtype == torch.bfloat16 else "fp32"
    if writer.has_packed_experts:
        precision = f"MXFP4 experts, the rest in {precision}"
    destination = out / GGUF_FILE if settings.is_gguf else out
    size = format_memory(writer.total_bytes)
    report(f"Exported {exported} to {destination} (format={settings.format}, {precision}, {size}).")


def _write_export(source_name: str, out: Path, settings: ExportConfig, report: Callable[[str], None]) -> WeightWriter:
    """Validate the source and the destination, write the export, and move it into `out`.

    Returns:
        The writer, which knows the export's size and precision.
    """
    source_names = [source_name, *settings.average_with]
    _check_destination(out, source_names, settings)

    source = open_source(source_name)
    averaged = AveragedWeights(source, settings.average_with)
    spec = inference_spec(averaged if settings.average_with else source, like=source)
    weights = ExportableWeights(merge_adapters(spec), settings.format)

    notes = averaged.notes + weights.notes
    gguf_tokenizer = None
    if settings.is_gguf:
        tokenizer = source.tokenizer
        gguf_tokenizer = describe_tokenizer(tokenizer, weights.config.vocab_size)
        notes += gguf_tokenizer.notes
    else:
        tokenizer = _load_tokenizer_if_readable(source, report)
    for note in notes + weights.serving_notes(tokenizer):
        report(f"note: {note}")

    writer = _make_writer(weights, settings, quantized_dtype(source))
    if settings.format.startswith("hf") and settings.precision == "auto" and writer.dtype == torch.float32:
        report("note: this export is in fp32, which loses nothing. For SGLang, add precision=bf16.")

    with _staging_folder(out) as staging:
        _check_free_space(out, writer.total_bytes)
        if gguf_tokenizer:
            gguf_writer.write_gguf(staging / GGUF_FILE, writer, gguf_tokenizer, generation_defaults(source), report)
        else:
            _write_config_and_sidecars(staging, source, tokenizer, writer, settings)
            _check_no_sidecar_is_lost(out, staging)
            writer.write(
                staging,
                shard_bytes=settings.shard_gib * GIB,
                with_index=settings.format != "original",
                metadata=_sidecar_metadata(staging),
                report=report,
            )
        # Other files may have appeared while the weights were written.
        _check_destination(out, source_names, settings)
        _move_into_place(staging, out, settings)
    return writer


def _load_tokenizer_if_readable(source: ModelSource, report: Callable[[str], None]) -> Tokenizer | None:
    """Return the source's tokenizer, or None if it has none or if unreadable files can be copied as they are."""
    try:
        tokenizer = source.tokenizer
    except UserError as error:
        has_files_to_copy = isinstance(source, PublishedModel) and (source.folder / TOKENIZER_FILE).is_file()
        if not has_files_to_copy:
            raise
        report(f"note: the tokenizer's files are copied without being read. {error}")
        return None
    if tokenizer is None:
        report("note: the source has no tokenizer, so the export has none.")
    return tokenizer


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
    other_dtypes = {}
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


def _write_config_and_sidecars(
    folder: Path,
    source: ModelSource,
    tokenizer: Tokenizer | None,
    writer: WeightWriter,
    settings: ExportConfig,
) -> None:
    """Write every file of a safetensors export but the weights."""
    if isinstance(source, PublishedModel):
        _copy_sidecars(source.folder, folder)
    if tokenizer and not (folder / TOKENIZER_FILE).exists():
        _save_tokenizer(tokenizer, folder)

    special_ids = _special_token_ids(source, tokenizer)
    is_original = settings.format == "original"
    if is_original:
        config_json = original.write_config(writer.weights.config, writer.weights.rope)
    else:
        config_json = huggingface.write_config(writer.weights.config, writer.weights.rope, packed=settings.is_mxfp4)
        config_json |= special_ids
        config_json["dtype"] = str(writer.dtype).removeprefix("torch.")
    write_json(folder / CONFIG_FILE, config_json)

    generation = generation_defaults(source)
    needs_generation_file = generation or (special_ids and not is_original)
    if needs_generation_file and not (folder / GENERATION_FILE).exists():
        write_json(folder / GENERATION_FILE, special_ids | generation)


def _copy_sidecars(source_folder: Path, folder: Path) -> None:
    """Copy a published model's sidecar files byte for byte."""
    for path in _list_sidecars(source_folder):
        copy = folder / path.relative_to(source_folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
        fsync_path(copy)


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Save a tokenizer, with each chat template in the file in which transformers looks for it."""
    tokenizer.save(folder)
    for name, template in tokenizer.metadata.templates.items():
        if name == DEFAULT_TEMPLATE:
            path = folder / CHAT_TEMPLATE_FILE
        else:
            path = folder / CHAT_TEMPLATES_FOLDER / f"{Path(name).name}.jinja"
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, template)


def _special_token_ids(source: ModelSource, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the start, end and padding ids for config.json. A published source's own values take precedence."""
    ids: dict[str, Any] = {}
    if tokenizer:
        ids = {f"{role}_id": token_id for role, token_id in tokenizer.role_ids.items()}
        if len(tokenizer.stop_ids) > 1:
            ids["eos_token_id"] = tokenizer.stop_ids
    if isinstance(source, PublishedModel):
        published = read_json(source.folder / CONFIG_FILE)
        ids |= {key: value for key, value in published.items() if value is not None}
    return {key: ids[key] for key in _SPECIAL_ID_KEYS if key in ids}


def _check_destination(out: Path, source_names: list[str], settings: ExportConfig) -> None:
    """Refuse a destination in which the export would replace, or be mixed with, anything but an earlier export."""
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    for name in source_names:
        source_path = Path(name).expanduser()
        if source_path.exists() and out.samefile(source_path):
            raise UserError(f"out={out} is the source itself. Name another folder.")

    # Other safetensors or adapter files belong to a checkpoint, or would stay and be loaded with the export.
    model_files = _list_model_files(out)
    foreign_files = [path.name for path in out.glob("[!.]*.safetensors") if path not in model_files]
    foreign_files += list_adapter_files(list_file_names(out))
    if foreign_files:
        raise UserError(f"out={out} holds {foreign_files[0]}, which no export wrote. Name another folder.")

    # A config or a tokenizer counts as an export's only if it lies beside an export's weights.
    replaced_files = _list_export_files(out, settings)
    weight_files = [path for path in replaced_files if path.suffix in (".safetensors", ".gguf")]
    check_replaceable("export", weight_files)
    if replaced_files and not weight_files:
        raise not_replaceable_error("export", replaced_files[0])

    is_empty = all(path.name == _STAGING_FOLDER for path in out.iterdir())
    if not is_empty and not settings.overwrite:
        raise UserError(f"out={out} is not empty. Name another folder, or add overwrite=true to replace its model.")


def _check_free_space(out: Path, needed_bytes: int) -> None:
    """Refuse an export that would not fit on the disk beside any earlier one, which is removed only at the end."""
    free_bytes = shutil.disk_usage(out).free
    if free_bytes < needed_bytes:
        raise UserError(
            f"out={out} has {format_memory(free_bytes)} free, and the export needs {format_memory(needed_bytes)}."
        )


def _check_no_sidecar_is_lost(out: Path, staging: Path) -> None:
    """Refuse if moving the export from `staging` into `out` would remove a file that the user added or edited."""
    recorded_digests = _read_recorded_digests(out)
    new_digests = _digest_sidecars(staging)
    for name, digest in _digest_sidecars(out).items():
        # If the earlier export recorded no digests, only the chat templates are taken to be the user's.
        is_chat_template = name.endswith(".jinja")
        was_exported = not is_chat_template if recorded_digests is None else recorded_digests.get(name) == digest
        if not was_exported and new_digests.get(name) != digest:
            raise UserError(
                f"{out / name} is not known to be the earlier export's own, and would be lost. Move it away and put it "
                "back after the export, or choose another out=."
            )


def _sidecar_metadata(folder: Path) -> dict[str, str]:
    """Return the metadata by which a later export recognises the sidecar files that this one wrote."""
    return {_DIGESTS_KEY: json.dumps(_digest_sidecars(folder))}


def _read_recorded_digests(folder: Path) -> dict[str, str] | None:
    """Read what `_sidecar_metadata` stored in the folder's weights, or return None if they have no such record."""
    for path in folder.glob(WEIGHT_FILES):
        with contextlib.suppress(SafetensorError, KeyError), safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            return json.loads(metadata[_DIGESTS_KEY])
    return None


def _digest_sidecars(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each sidecar file, by its path within the folder."""
    return {str(path.relative_to(folder)): file_sha256(path) for path in _list_sidecars(folder)}


def _list_sidecars(folder: Path) -> list[Path]:
    return sorted(path for path in _glob_all(folder, *SIDECAR_FILES) if path.is_file())


def _list_model_files(folder: Path) -> list[Path]:
    """List the files of a safetensors model, with config.json first.

    That file is removed first and moved in last. Without it, no tool takes a mix of old and new files for a model.
    """
    return _glob_all(folder, CONFIG_FILE, INDEX_FILE, *SIDECAR_FILES, WEIGHT_FILES)


def _list_export_files(folder: Path, settings: ExportConfig) -> list[Path]:
    """List the folder's files that belong to an export in the format of `settings`."""
    if settings.is_gguf:
        return _glob_all(folder, GGUF_FILE)
    return _list_model_files(folder)


def _glob_all(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


@contextlib.contextmanager
def _staging_folder(out: Path) -> Iterator[Path]:
    """Lock `out` against other exports, and yield an empty folder inside it, which is removed afterwards."""
    out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        descriptor = os.open(out, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another export is writing to out={out}. Wait for it, or name another folder.") from None
        except OSError:
            # Some network file systems cannot lock a folder.
            pass

        staging = out / _STAGING_FOLDER
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging


def _move_into_place(staging: Path, out: Path, settings: ExportConfig) -> None:
    """Move the export into `out` file by file, because `out` may be a mount point, or hold a model card."""
    if not settings.is_gguf:
        # A sidecar file may have been edited while the weights were written.
        _check_no_sidecar_is_lost(out, staging)
        for path in _list_model_files(out):
            path.unlink()
    for path in reversed(_list_export_files(staging, settings)):
        destination = out / path.relative_to(staging)
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
    fsync_path(out)
