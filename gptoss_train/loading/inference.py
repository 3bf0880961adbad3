"""Naming weights that hold NaN or infinity, as they are read. That takes no second pass over them.

A checkpoint holds the exact weights that the optimizer updates. A quantised stage computed with rounded ones.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from gptoss_train.checkpoint.manifest import WEIGHT
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import MXFP4_BLOCK
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import AllRanksError, UserError
from gptoss_train.kernels.fusion import fusion
from gptoss_train.kernels.mxfp4 import fake_quantize_mxfp4
from gptoss_train.loading.sources import open_source
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.spec import GrownWeights, RestatedWeights, build_model
from gptoss_train.model.weights import CPU, Weights, parameter_declarations


class FiniteWeights:
    """The same weights, whose `read` refuses a range that is not finite."""

    def __init__(self, weights: Weights) -> None:
        self.config = weights.config
        self.rope = weights.rope
        self._weights = weights

    def read(self, name: str, start: int, stop: int, *kind: str) -> Tensor:
        values = self._weights.read(name, start, stop, *kind)
        is_weight = kind in ((), (WEIGHT,))
        if is_weight and stop > start and not all(map(math.isfinite, values.aminmax())):
            index = start + int(values.isfinite().byte().argmin())
            raise _refusal(self._weights, name, index)
        return values


def _refusal(weights: Weights, name: str, index: int) -> UserError:
    source = weights
    while isinstance(source, GrownWeights | RestatedWeights):
        source = source.original
    if isinstance(source, PublishedModel):
        return UserError(
            f"The weights in {source.folder} cannot be used: {source.stored_name(name, index)} holds NaN or infinity. "
            "Fetch or save the model again, or use an earlier checkpoint of it."
        )
    where = f" in {source.folder}" if isinstance(source, Checkpoint) else ""
    return UserError(f"The weights{where} cannot be used: {name} holds NaN or infinity. Name an earlier checkpoint.")


class _HeldRefusal:
    """The same weights, which give zeros from the first refusal on, and keep that refusal."""

    def __init__(self, weights: Weights) -> None:
        self.config = weights.config
        self.rope = weights.rope
        self.refusal: str | None = None
        self._weights = weights

    def read(self, name: str, start: int, stop: int, *kind: str) -> Tensor:
        if self.refusal is None:
            try:
                return self._weights.read(name, start, stop, *kind)
            except UserError as error:
                self.refusal = str(error)
        return torch.zeros(stop - start)


@contextmanager
def defer_read_errors(weights: Weights, peers: Peers) -> Iterator[Weights]:
    """Yield weights to load from. If any rank's range is refused, every rank raises that once the block has ended.

    Each rank reads only its own ranges, and loading ends in collectives, so a rank that raised at once would leave
    the others waiting. Every rank must call it.
    """
    held = _HeldRefusal(weights)
    yield held
    if refusal := peers.first_error(held.refusal):
        raise AllRanksError(refusal)


def quantized_dtype(source: Weights) -> torch.dtype | None:
    """If it was saved in a quantised stage, the type in which that computed."""
    if not (isinstance(source, Checkpoint) and source.manifest.quantize):
        return None
    return torch.bfloat16 if source.manifest.precision == "bf16" else torch.float32


def inference_spec(weights: Weights, like: Weights | None = None, device: torch.device = CPU) -> Weights:
    """Return the weights as inference takes them: finite, and rounded as their last stage, or that of `like`, did.

    `device` does the rounding.
    """
    finite = FiniteWeights(weights)  # Rounding could hide a NaN.
    dtype = quantized_dtype(like or weights)
    return _Rounded(finite, dtype, device) if dtype else finite


class _Rounded:
    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self.config = weights.config
        self.rope = weights.rope
        self._weights = weights
        self._dtype = dtype
        self._device = device
        declared = parameter_declarations(weights.config).items()
        self._outputs = {name: each.shape[-1] for name, each in declared if each.split_by_expert and each.matrices}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name not in self._outputs or start == stop:
            return self._weights.read(name, start, stop)
        band = MXFP4_BLOCK * self._outputs[name]  # the rows that make whole blocks
        first, last = start // band * band, math.ceil(stop / band) * band
        rows = self._weights.read(name, first, last).view(-1, self._outputs[name])
        with fusion(False):  # every range has another size, and would be compiled anew
            rounded = fake_quantize_mxfp4(rows.to(self._device, self._dtype))
        return rounded.flatten()[start - first : stop - first].float()


def load_model(source: str | Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> GptOss:
    """The model in eval mode. `model(input_ids)` maps [batch, tokens] to logits."""
    device = torch.device(device)
    weights = inference_spec(open_source(source, device=device), device=device)
    return build_model(weights, device, dtype).eval()
