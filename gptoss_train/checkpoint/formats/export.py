"""`gptoss export`: a folder that other tools load. It appears whole or not at all."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gptoss_train.checkpoint.average import AveragedWeights
from gptoss_train.checkpoint.formats import huggingface, original
from gptoss_train.checkpoint.formats.compatibility import ExportableWeights
from gptoss_train.checkpoint.formats.pieces import list_pieces
from gptoss_train.checkpoint.formats.reader import (
    COMPANION_FILES,
    CONFIG_FILE,
    GENERATION_FILE,
    INDEX_FILE,
    WEIGHT_FILES,
    PublishedModel,
    read_json,
)
from gptoss_train.checkpoint.formats.writer import Writer, exact_in_bf16, write_json
from gptoss_train.checkpoint.source import ModelSource, open_source
from gptoss_train.config.commands.export import ExportConfig
from gptoss_train.data.tokenizer import MODEL_FILE as TOKENIZER_FILE
from gptoss_train.errors import UserError
from gptoss_train.files import sync

_DRAFT = ".unfinished-export"
_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def export(settings: ExportConfig, report: Callable[[str], None] = print) -> None:
    settings.check()
    assert settings.source and settings.out
    out = Path(settings.out).expanduser()
    draft, names = out / _DRAFT, [settings.source, *settings.average_with]
    try:
        _check_destination(out, [Path(name).expanduser() for name in names], settings.overwrite)
        source = open_source(settings.source)
        mean = AveragedWeights(source, settings.average_with)
        weights = ExportableWeights(mean if settings.average_with else source, settings.format)
        for note in mean.notes + weights.notes:
            report(f"note: {note}")
        writer = _plan(weights, settings)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if (free := shutil.disk_usage(draft).free) < writer.size:
            raise UserError(f"out={out} has {_amount(free)} free, and the export needs {_amount(writer.size)}.")
        token_ids = _write_companions(source, draft, report) | _published_ids(source)
        write_json(draft / CONFIG_FILE, _config(writer, settings, token_ids))
        if settings.format != "original" and token_ids and not (draft / GENERATION_FILE).exists():
            write_json(draft / GENERATION_FILE, token_ids)
        writer.write(draft, settings.shard_gib * 2**30, index=settings.format != "original", report=report)
        _publish(draft, out)
    except OSError as error:
        raise UserError(f"The export to out={out} failed: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    precision = "bf16" if writer.dtype == torch.bfloat16 else "fp32"
    content = f"MXFP4 experts, the rest in {precision}" if settings.quantises else precision
    what = f"the mean of {', '.join(names)}" if settings.average_with else settings.source
    report(f"Exported {what} to {out} (format={settings.format}, {content}, {_amount(writer.size)}).")


def _check_destination(out: Path, sources: list[Path], overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"out={out} is a file. Name a folder.")
    if any(source.exists() and out.samefile(source) for source in sources):
        raise UserError(f"out={out} is the source itself. Name another folder.")
    if not overwrite and any(path.name != _DRAFT for path in out.iterdir()):
        raise UserError(f"out={out} is not empty. Name another folder, or add overwrite=true to replace its model.")
    # Only a published model is ever replaced: not a checkpoint, nor another program's config.json.
    replaced = _model_files(out)
    if foreign := [path for path in out.glob("[!.]*.safetensors") if path not in replaced]:
        raise UserError(f"out={out} holds {foreign[0].name}, which no export wrote. Name another folder.")
    if (out / CONFIG_FILE).exists() and not any(out.glob(WEIGHT_FILES)):
        raise UserError(f"out={out} holds a {CONFIG_FILE} but no model to replace. Name another folder.")


def _plan(weights: ExportableWeights, settings: ExportConfig) -> Writer:
    pieces = list_pieces(weights.config, (original if settings.format == "original" else huggingface).NAMING)
    if settings.quantises:
        pieces = [piece.as_packed() for piece in pieces]
    narrow = settings.precision == "bf16"
    if settings.precision == "auto":
        narrow = settings.quantises or exact_in_bf16(weights, pieces)
    return Writer(weights, pieces, torch.bfloat16 if narrow else torch.float32)


def _write_companions(source: ModelSource, folder: Path, report: Callable[[str], None]) -> dict[str, Any]:
    """The tokenizer and, from a published model, its own chat template and stop tokens. Returns the special ids."""
    if isinstance(source, PublishedModel):
        for name in COMPANION_FILES:
            if (source.folder / name).is_file():
                shutil.copyfile(source.folder / name, folder / name)
                sync(folder / name)
    try:
        tokenizer = source.tokenizer
    except UserError as error:
        if not isinstance(source, PublishedModel):
            raise
        report(f"note: the export goes on without reading the tokenizer. {error}")
        return {}
    if tokenizer is None:
        report("note: the source has no tokenizer, so the export has none.")
        return {}
    if not (folder / TOKENIZER_FILE).exists():
        tokenizer.save(folder)
    ids: dict[str, Any] = {f"{role}_id": token for role, token in tokenizer.roles.items() if f"{role}_id" in _ID_KEYS}
    return ids | ({"eos_token_id": tokenizer.stops} if len(tokenizer.stops) > 1 else {})


def _published_ids(source: ModelSource) -> dict[str, Any]:
    """A chat model stops at the end of its turn, which is not the document separator."""
    settings = read_json(source.folder / CONFIG_FILE) if isinstance(source, PublishedModel) else {}
    return {key: settings[key] for key in _ID_KEYS if settings.get(key) is not None}


def _config(writer: Writer, settings: ExportConfig, token_ids: dict[str, Any]) -> dict[str, Any]:
    config, rope = writer.weights.config, writer.weights.rope
    if settings.format == "original":
        return original.write_config(config, rope)
    dtype = str(writer.dtype).removeprefix("torch.")
    return huggingface.write_config(config, rope, settings.quantises) | token_ids | {"dtype": dtype}


def _model_files(folder: Path) -> list[Path]:
    """The config comes first: without it, no tool takes a mixture of old and new files for a model."""
    return [path for name in (CONFIG_FILE, INDEX_FILE, *COMPANION_FILES, WEIGHT_FILES) for path in folder.glob(name)]


def _publish(draft: Path, out: Path) -> None:
    """File by file, because `out` may be a mount point, or hold a model card that should stay."""
    for path in _model_files(out):
        path.unlink()
    for path in reversed(_model_files(draft)):
        path.rename(out / path.name)
    sync(out)


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
