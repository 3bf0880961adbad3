"""Reading weights for inference: checked for NaN and infinity, and rounded to MXFP4 if training ended that way.

Both happen as each range is read, so neither takes a second pass over the weights.

A checkpoint holds the exact weights that the optimizer updates, but a stage of quantization-aware training computed
with rounded ones. The rounded weights are the model that was trained, so evaluation, generation and export use them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import MXFP4, MXFP4_BLOCK
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.convert.unbiased import RoundToBf16Unbiased
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.kernels.packed import BAND_BYTE_ROWS, LARGEST_SAFE_SCALE
from gptoss_train.loading.merged import list_merged_matrices
from gptoss_train.loading.sources import open_source
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.lora import merge_adapters
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec, Quantize, Transform, build_model
from gptoss_train.model.weights import CPU, Weights


def load_model(source: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> GptOss:
    """Load a run, a checkpoint or a published model, in eval mode.

    `model(input_ids)` maps [batch, tokens] to logits. A checkpoint of a quantized stage comes with its experts rounded.
    Adapters are merged into their matrices, in bf16 as an export merges them, and experts are unpacked.
    """
    device = torch.device(device)
    opened = open_source(source, device=device)
    merged = merge_adapters(inference_spec(opened, device=device))
    if dtype == torch.bfloat16:
        merged = merged.with_transforms(RoundToBf16Unbiased(list_merged_matrices(opened)))
    return build_model(merged, device, dtype).eval()


def inference_spec(weights: Weights, like: Weights | None = None, device: torch.device = CPU) -> ModelSpec:
    """Return a spec that checks the weights for NaN and infinity, and rounds them if their last stage was quantized.

    If `like` is given, its last stage decides the rounding instead. That is for an average of checkpoints, which has
    no stage of its own. The rounding runs on `device`.
    """
    # The check comes first, because rounding could hide a NaN.
    spec = refuse_non_finite(weights)
    dtype = quantized_dtype(like or weights)
    if dtype is None:
        return spec
    return spec.with_transforms(Quantize(MXFP4), _RoundOnRead(dtype, device))


def quantized_dtype(weights: Weights) -> torch.dtype | None:
    """Return the dtype in which a checkpoint's quantized stage computed. None for any other weights."""
    source = ModelSpec.of(weights).base
    if not isinstance(source, Checkpoint) or not source.manifest.quantize:
        return None
    return torch.bfloat16 if source.manifest.precision == "bf16" else torch.float32


@dataclass(frozen=True)
class _RoundOnRead(Transform):
    """Rounds the quantized parameters once, as they are read, so that the forward pass no longer has to."""

    dtype: torch.dtype
    device: torch.device

    def edit_model(self, model: GptOss) -> None:
        """Turn off the fake quantization in the model's forward pass."""
        Quantize(None).edit_model(model)

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range, and round it if its parameter is quantized."""
        declared = inner.declarations[name]
        if not declared.quantize or kind is not None or start == stop:
            return inner.read(name, start, stop, kind)

        # A block runs down a column, so the range is widened to whole bands of 32 rows.
        columns = declared.shape[-1]
        band_values = MXFP4_BLOCK * columns
        bands_start = start // band_values * band_values
        bands_stop = math.ceil(stop / band_values) * band_values
        rows = inner.read(name, bands_start, bands_stop).view(-1, columns)
        # Compilation is turned off, since every range has another size and would be compiled anew.
        with fusion(False):
            rounded = fake_quantize_mxfp4(rows.to(self.device, self.dtype))
        return rounded.flatten()[start - bands_start : stop - bands_start].float()


def refuse_non_finite(weights: Weights) -> ModelSpec:
    """Return the same model, whose `read` refuses a range of weights that holds NaN or infinity."""
    return ModelSpec.of(weights).with_transforms(_RefuseNonFinite())


class _RefuseNonFinite(Transform):
    """Checks each range of weights as it is read. The optimizer's state is not checked."""

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range, and refuse it if it holds NaN or infinity."""
        values = inner.read(name, start, stop, kind)
        if kind == PACKED:
            self._check_bands(inner, name, start, values)
        if kind is not None or start == stop:
            return values
        # A NaN anywhere makes both of these NaN.
        smallest, largest = values.aminmax()
        if math.isfinite(smallest) and math.isfinite(largest):
            return values
        first_bad = start + int(values.isfinite().byte().argmin())
        raise _non_finite_error(inner.base, name, first_bad)

    def _check_bands(self, inner: ModelSpec, name: str, start: int, packed: Tensor) -> None:
        """Check the values of each band that has a suspect scale among these bytes, which begin at `start`."""
        outputs = inner.declarations[name].shape[-1]
        band_bytes = BAND_BYTE_ROWS * outputs
        band_values = MXFP4_BLOCK * outputs
        padding = (start % band_bytes, -(start + len(packed)) % band_bytes)
        scales = F.pad(packed, padding).view(-1, BAND_BYTE_ROWS, outputs)[:, -1]
        for index in (scales > LARGEST_SAFE_SCALE).any(1).nonzero().flatten().tolist():
            first_value = (start // band_bytes + index) * band_values
            self.read(inner, name, first_value, first_value + band_values, None)


def _non_finite_error(source: Weights, name: str, index: int) -> UserError:
    """Build the error for a bad element `index` of a parameter. It names the folder, and the tensor as it is stored."""
    if isinstance(source, PublishedModel):
        return UserError(
            f"The weights in {source.folder} cannot be used: {source.stored_name(name, index)} holds NaN or infinity. "
            "Fetch or save the model again, or use an earlier checkpoint of it."
        )
    where = f" in {source.folder}" if isinstance(source, Checkpoint) else ""
    return UserError(f"The weights{where} cannot be used: {name} holds NaN or infinity. Name an earlier checkpoint.")


@contextmanager
def defer_read_errors(weights: Weights, peers: Peers) -> Iterator[ModelSpec]:
    """Yield the model to load from. If a read fails on any rank, every rank raises that error when the block ends.

    Each rank reads only its own ranges, and loading ends in collectives, so a rank that raised at once would leave the
    others waiting. Collective.
    """
    deferred = _DeferErrors()
    yield ModelSpec.of(weights).with_transforms(deferred)
    error = peers.first_error(deferred.error)
    if error:
        raise AllRanksError(error)


class _DeferErrors(Transform):
    """Keeps the message of the first `UserError` that a read raises, and returns zeros from then on."""

    def __init__(self) -> None:
        self.error: str | None = None

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range, or return zeros once a read has failed."""
        if self.error is None:
            try:
                return inner.read(name, start, stop, kind)
            except UserError as error:
                self.error = str(error)
        return torch.zeros(stop - start)
