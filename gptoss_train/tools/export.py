"""The files beside a published model's weights: its tokenizer, chat templates and stop tokens.

`gptoss export`: a folder that other tools load. It appears whole or not at all.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gptoss_train import terminal
from gptoss_train.checkpoint.manifest import file_sha256
from gptoss_train.config.commands import ExportConfig
from gptoss_train.convert import gguf_writer as gguf_file
from gptoss_train.convert import huggingface, original
from gptoss_train.convert.compatibility import ExportableWeights
from gptoss_train.convert.gguf_tokenizer import describe_tokenizer
from gptoss_train.convert.model_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    SIDECAR_FILES,
    WEIGHT_FILES,
    adapter_files,
    list_file_names,
    read_json,
    write_json,
)
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.tensor_mapping import map_tensors
from gptoss_train.convert.writer import WeightWriter, exact_in_bf16, exact_in_mxfp4
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.tokenizer.hf_files import (
    CHAT_TEMPLATE_FILE,
    CHAT_TEMPLATES_FOLDER,
    DEFAULT_TEMPLATE,
    TOKENIZER_FILE,
)
from gptoss_train.errors import UserError
from gptoss_train.files import fsync_path, write_atomically
from gptoss_train.loading.average import AveragedWeights
from gptoss_train.loading.inference import inference_spec, quantized_dtype
from gptoss_train.loading.sources import ModelSource, generation_defaults, open_source
from gptoss_train.outputs import check_replaceable, not_replaceable_error

_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_RECORD_KEY = "companions_v1"  # in the metadata of an export's weights


def tokenizer_if_any(source: ModelSource, report: Callable[[str], None]) -> Tokenizer | None:
    """Return the source's tokenizer. One that cannot be read is no obstacle if its files can be copied as they are."""
    try:
        tokenizer = source.tokenizer
    except UserError as error:
        if not (isinstance(source, PublishedModel) and (source.folder / TOKENIZER_FILE).is_file()):
            raise
        report(f"note: the tokenizer's files are copied without being read. {error}")
        return None
    if tokenizer is None:
        report("note: the source has no tokenizer, so the export has none.")
    return tokenizer


def write_companions(source: ModelSource, tokenizer: Tokenizer | None, folder: Path) -> dict[str, Any]:
    """A published model's own files are copied as they are. Returns the special ids, for config.json."""
    published: dict[str, Any] = {}
    if isinstance(source, PublishedModel):
        published = read_json(source.folder / CONFIG_FILE)
        for path in (path for name in SIDECAR_FILES for path in source.folder.glob(name) if path.is_file()):
            (copy := folder / path.relative_to(source.folder)).parent.mkdir(exist_ok=True)
            fsync_path(shutil.copyfile(path, copy))
    if tokenizer and not (folder / TOKENIZER_FILE).exists():
        tokenizer.save(folder)
        for name, template in tokenizer.metadata.templates.items():
            path = (
                folder / CHAT_TEMPLATE_FILE
                if name == DEFAULT_TEMPLATE
                else folder / CHAT_TEMPLATES_FOLDER / f"{Path(name).name}.jinja"
            )
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, template)
    ids: dict[str, Any] = {f"{role}_id": token for role, token in tokenizer.role_ids.items()} if tokenizer else {}
    if tokenizer and len(tokenizer.stop_ids) > 1:
        ids["eos_token_id"] = tokenizer.stop_ids
    ids |= {key: value for key, value in published.items() if value is not None}
    return {key: ids[key] for key in _ID_KEYS if key in ids}


def record_companions(folder: Path) -> dict[str, str]:
    """Return metadata for an export's weights, by which a later export knows the files that this one wrote."""
    return {_RECORD_KEY: json.dumps(_digests(folder))}


def require_exported_companions(out: Path, draft: Path) -> None:
    """Refuse if the export in `draft` would take the place of a file that was added to `out` or edited there."""
    recorded, new = _recorded_digests(out), _digests(draft)
    for name, digest in _digests(out).items():
        # Earlier releases kept no record. Of their files, templates are the ones that users add.
        is_exported = not name.endswith(".jinja") if recorded is None else recorded.get(name) == digest
        if not is_exported and new.get(name) != digest:
            raise UserError(
                f"{out / name} is not known to be the earlier export's own, and would be lost. Move it away and put it "
                "back after the export, or choose another out=."
            )


def _digests(folder: Path) -> dict[str, str]:
    paths = sorted(path for name in SIDECAR_FILES for path in folder.glob(name) if path.is_file())
    return {str(path.relative_to(folder)): file_sha256(path) for path in paths}


def _recorded_digests(folder: Path) -> dict[str, str] | None:
    for path in folder.glob(WEIGHT_FILES):
        with contextlib.suppress(SafetensorError, KeyError), safe_open(path, "pt") as weights:
            return json.loads((weights.metadata() or {})[_RECORD_KEY])
    return None


_DRAFT = ".unfinished-export"


def export(settings: ExportConfig, report: Callable[[str], None] = terminal.write) -> None:
    settings.check()
    assert settings.source and settings.out
    out = Path(settings.out).expanduser()
    names = [settings.source, *settings.average_with]
    if settings.is_gguf:
        gguf_file.library()
    try:
        _check_destination(out, names, settings)
        source = open_source(settings.source)
        mean = AveragedWeights(source, settings.average_with)
        weights = ExportableWeights(inference_spec(mean if settings.average_with else source, source), settings.format)
        tokenizer = source.tokenizer if settings.is_gguf else tokenizer_if_any(source, report)
        in_gguf = describe_tokenizer(tokenizer, weights.config.vocab_size) if settings.is_gguf else None
        for note in mean.notes + weights.notes + (in_gguf.notes if in_gguf else []) + weights.serving_notes(tokenizer):
            report(f"note: {note}")
        writer = _plan(weights, settings, quantized_dtype(source))
        if settings.format.startswith("hf") and settings.precision == "auto" and writer.dtype == torch.float32:
            report("note: this export is in fp32, which loses nothing. For SGLang, add precision=bf16.")
        with _draft_in(out) as draft:
            if (free := shutil.disk_usage(draft).free) < writer.size:
                raise UserError(f"out={out} has {_amount(free)} free, and the export needs {_amount(writer.size)}.")
            if in_gguf:
                gguf_file.write_gguf(draft / gguf_file.FILE, writer, in_gguf, generation_defaults(source), report)
            else:
                _write_side_files(draft, source, tokenizer, writer, settings)
                require_exported_companions(out, draft)
                has_index = settings.format != "original"
                writer.write(draft, settings.shard_gib * 2**30, has_index, record_companions(draft), report)
            _check_destination(out, names, settings)  # Other files may have appeared in the meantime.
            _publish(draft, out, settings)
    except OSError as error:
        raise UserError(f"The export to out={out} failed: {error}") from None
    precision = "bf16" if writer.dtype == torch.bfloat16 else "fp32"
    content = f"MXFP4 experts, the rest in {precision}" if any(each.packed for each in writer.pieces) else precision
    what = f"the mean of {', '.join(names)}" if settings.average_with else settings.source
    where = out / gguf_file.FILE if settings.is_gguf else out
    report(f"Exported {what} to {where} (format={settings.format}, {content}, {_amount(writer.size)}).")


def _check_destination(out: Path, sources: list[str], settings: ExportConfig) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    paths = [Path(source).expanduser() for source in sources]
    if any(path.exists() and out.samefile(path) for path in paths):
        raise UserError(f"out={out} is the source itself. Name another folder.")
    # Such files belong to a checkpoint, or would stay and be loaded with the export.
    others = [path.name for path in out.glob("[!.]*.safetensors") if path not in _model_files(out)]
    if foreign := others + adapter_files(list_file_names(out)):
        raise UserError(f"out={out} holds {foreign[0]}, which no export wrote. Name another folder.")
    # A config or a tokenizer is an export's if it lies beside an export's weights.
    replaced = _replaced_files(out, settings)
    weights = [path for path in replaced if path.suffix in (".safetensors", ".gguf")]
    check_replaceable("export", weights)
    if replaced and not weights:
        raise not_replaceable_error("export", replaced[0])
    if not settings.overwrite and any(path.name != _DRAFT for path in out.iterdir()):
        raise UserError(f"out={out} is not empty. Name another folder, or add overwrite=true to replace its model.")


@contextmanager
def _draft_in(out: Path) -> Iterator[Path]:
    """Yield an empty folder inside `out`, and keep other exports from that folder meanwhile."""
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(out, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another export is writing to out={out}. Wait for it, or name another folder.") from None
        except OSError:  # Some network file systems cannot lock a folder.
            pass
        draft = out / _DRAFT
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft


def _plan(weights: ExportableWeights, settings: ExportConfig, quantised_in: torch.dtype | None) -> WeightWriter:
    """By default a quantised stage's weights keep its precision, so that they score what it reported."""
    naming = (gguf_file if settings.is_gguf else original if settings.format == "original" else huggingface).NAMING
    pieces, is_auto = map_tensors(weights.config, naming), settings.precision == "auto"
    if settings.is_mxfp4 or (settings.is_gguf and is_auto and (quantised_in or exact_in_mxfp4(weights, pieces))):
        pieces = [piece.as_packed() for piece in pieces]
    if is_auto and quantised_in:
        return WeightWriter(weights, pieces, quantised_in)
    narrow = settings.precision == "bf16"
    if is_auto:
        narrow = settings.is_mxfp4 or exact_in_bf16(weights, [piece for piece in pieces if not piece.packed])
    return WeightWriter(weights, pieces, torch.bfloat16 if narrow else torch.float32)


def _write_side_files(
    folder: Path, source: ModelSource, tokenizer: Tokenizer | None, writer: WeightWriter, settings: ExportConfig
) -> None:
    config, rope, token_ids = writer.weights.config, writer.weights.rope, write_companions(source, tokenizer, folder)
    if settings.format == "original":
        write_json(folder / CONFIG_FILE, original.write_config(config, rope))
    else:
        dtype = {"dtype": str(writer.dtype).removeprefix("torch.")}
        write_json(folder / CONFIG_FILE, huggingface.write_config(config, rope, settings.is_mxfp4) | token_ids | dtype)
    generation = generation_defaults(source)
    is_needed = generation or (token_ids and settings.format != "original")
    if is_needed and not (folder / GENERATION_FILE).exists():
        write_json(folder / GENERATION_FILE, token_ids | generation)


def _model_files(folder: Path) -> list[Path]:
    """The config comes first: without it, no tool takes a mixture of old and new files for a model."""
    return [path for name in (CONFIG_FILE, INDEX_FILE, *SIDECAR_FILES, WEIGHT_FILES) for path in folder.glob(name)]


def _replaced_files(folder: Path, settings: ExportConfig) -> list[Path]:
    """Return the folder's files that an export in this format takes the place of."""
    return list(folder.glob(gguf_file.FILE)) if settings.is_gguf else _model_files(folder)


def _publish(draft: Path, out: Path, settings: ExportConfig) -> None:
    """Move the export into place file by file, because `out` may be a mount point, or hold a model card."""
    if not settings.is_gguf:
        require_exported_companions(out, draft)  # One may have been edited in the meantime.
        for path in _model_files(out):
            path.unlink()
    for path in reversed(_replaced_files(draft, settings)):
        place = out / path.relative_to(draft)
        place.parent.mkdir(exist_ok=True)
        path.replace(place)
    fsync_path(out)


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
