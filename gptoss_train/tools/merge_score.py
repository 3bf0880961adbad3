"""Scoring a merge of the experts' adapters into MXFP4, and refusing one that rounds the training away.

Frozen experts lie on MXFP4's grid, and an adapter's product is often smaller than half the grid's spacing. The merged
matrix is then rounded back to where it began. So three models are scored on the same held-out text: the starting
weights, the trained model, and exactly what would be exported. One is on the device at a time, with its experts packed.

The export must keep most of the gain in loss. If the text shows no clear gain, the export must instead keep most of
the change that training made to each token's loss, whether that change was for the better or not.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.commands import ExportConfig
from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.config.parallelism import MachineConfig, MemoryConfig
from gptoss_train.convert.writer import WeightWriter
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.engine.inference import make_scorer, open_for_inference
from gptoss_train.engine.machine import Machine, set_up_machine
from gptoss_train.errors import UserError
from gptoss_train.evaluation.document_losses import confidence_interval
from gptoss_train.evaluation.eval_text import choose_eval_text
from gptoss_train.loading.adapter_base import lies_beneath, open_base
from gptoss_train.loading.inference import inference_spec
from gptoss_train.loading.sources import ModelSource
from gptoss_train.model.packing import pack_stored
from gptoss_train.model.spec import ModelSpec, Transform
from gptoss_train.model.weights import parameter_declarations, read_encoded

# An export must keep this share of the training.
LEAST_SHARE_KEPT = 0.8

# The losses of neighbouring tokens are correlated, so the gain's confidence interval is over this many stretches.
_INDEPENDENT_STRETCHES = 20
# Training that moves the tokens' losses by less than this, in nats and in root mean square, has left nothing to keep.
_NO_CHANGE = 1e-5

_WAY_OUT = "Use format=hf, format=gguf or format=peft, which keep all of it unless they are quantized later."

# The loss of each predicted token, in nats.
Losses = NDArray[np.float64]


@dataclass(frozen=True)
class MergeScore:
    """The losses of the three models on the same tokens."""

    start: Losses
    trained: Losses
    exported: Losses

    @property
    def has_clear_gain(self) -> bool:
        """Whether the 95% confidence interval of training's gain lies above zero."""
        stretches = np.array_split(self.start - self.trained, min(_INDEPENDENT_STRETCHES, len(self.start)))
        interval = confidence_interval([gains.sum() for gains in stretches], [len(gains) for gains in stretches])
        return interval is not None and interval[0] > 0

    @property
    def share_kept(self) -> float:
        """The share of the gain that the export keeps, or without a clear gain that of the tokens' squared changes."""
        change = self.start - self.trained
        error = self.exported - self.trained
        if np.square(change).mean() < _NO_CHANGE**2:
            return 1.0
        if self.has_clear_gain:
            return float(1 - error.mean() / change.mean())
        return float(1 - np.square(error).mean() / np.square(change).mean())

    def describe(self) -> str:
        """Give the three losses and the share that is kept."""
        losses = (
            f"The loss on {len(self.start):,} tokens is {self.start.mean():.4f} at the start, "
            f"{self.trained.mean():.4f} as trained and {self.exported.mean():.4f} as exported."
        )
        if self.has_clear_gain:
            return f"{losses} The export keeps {self.share_kept:.0%} of the gain."
        return (
            f"{losses} That is no clear gain. The export keeps {self.share_kept:.0%} of the change that training made "
            "to the tokens' losses."
        )


def check_merge_keeps_training(
    source: ModelSource,
    trained: ModelSpec,
    writer: WeightWriter,
    settings: ExportConfig,
    report: Callable[[str], None],
) -> None:
    """Score what `writer` would write, report the result, and refuse if much of the training is lost.

    Args:
        source: Weights whose experts have adapters. They give the text and the starting weights.
        trained: The model to be exported. It is `source`, or a mean of which that is a part.
        writer: The writer of the export.
        settings: The export's settings.
        report: Shows a line of progress or of results.
    """
    sequences = _read_text(source, settings, report)
    start, start_name = _describe_start(source, settings)
    # A layer that runs in the smallest pieces fits wherever the model could be trained.
    memory = MemoryConfig(attention_head_groups=trained.config.num_key_value_heads)
    machine = set_up_machine(MachineConfig(device=settings.score.device, memory=memory))
    models = {
        start_name: start.with_rope(trained.rope),
        "the trained model": trained,
        "the export": ModelSpec(_ExportedWeights(writer, machine.device)),
    }
    losses = []
    for name, spec in models.items():
        report(f"Scoring {name} on {machine.describe()}")
        losses.append(_score(spec, sequences, machine))
        # The next model needs this one's memory.
        gc.collect()

    score = MergeScore(*losses)
    if not all(np.isfinite(each).all() for each in losses) or score.share_kept < LEAST_SHARE_KEPT:
        raise UserError(
            f"format={settings.format} would round away much of what the experts' adapters learnt. {score.describe()} "
            f"It must keep {LEAST_SHARE_KEPT:.0%}. {_WAY_OUT}"
        )
    report(score.describe())


def _read_text(source: ModelSource, settings: ExportConfig, report: Callable[[str], None]) -> list[PackedSequence]:
    """Return sequences of the text that the user has named, or else of the run's held-out text."""
    seq_len = settings.score.seq_len or source.rope.length
    try:
        text = choose_eval_text(source, settings.data, held_out_names=[])
        if not text.chosen_by_user and not isinstance(source, Checkpoint):
            raise UserError("An adapter comes with no held-out text.")
        if source.tokenizer is None:
            raise UserError("The source has no tokenizer. Put its tokenizer.json beside the adapter.")
        corpus = text.open(source.tokenizer, report)
        if corpus.tokenizer.size > source.config.vocab_size:
            raise UserError("The text needs tokens that the weights lack.")
        sequences = corpus.held_out_sequences(seq_len, math.ceil(settings.score.tokens / seq_len), text.pooled_sources)
        if not any((sequence.labels != IGNORE_INDEX).any() for sequence in sequences):
            raise UserError("No text is held out.")
    except UserError as error:
        raise UserError(
            f"format={settings.format} may round away what the experts' adapters learnt, so it is scored on some text. "
            f"{error} Name text like that of the training, as in data.val_paths=[book.txt]. Otherwise: {_WAY_OUT}"
        ) from None
    report(f"Rounding may undo the experts' adapters, so the export is scored on {text.describe()}.")
    return sequences


def _describe_start(source: ModelSource, settings: ExportConfig) -> tuple[ModelSpec, str]:
    """Return the model that training began as, and a name for it.

    If its base is gone, or is no longer what the adapters lie on, that is the trained model without its adapters.
    """
    spec = inference_spec(source)
    base = open_base(source, settings.base, settings.data.cache)
    if base is not None:
        base_spec = inference_spec(base.weights).with_vocabulary(spec.config.vocab_size)
        if lies_beneath(base_spec, spec, chunks=1):
            return spec.with_transforms(_UndoTraining(base_spec)), f"the starting weights, {base.name},"
    if settings.base:
        raise UserError(f"base={settings.base} has other matrices than those beneath the source's adapters.")
    return spec.with_transforms(_UndoTraining(None)), "the model without its adapters, as its base is gone or changed,"


@dataclass(frozen=True)
class _UndoTraining(Transform):
    """Zeroes the adapters, and takes the other parameters from the base, if there is one.

    The frozen experts are the model's own, so they are packed even if the base's files are not.
    """

    base: ModelSpec | None

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range as it was before training."""
        declared = inner.declarations[name]
        if declared.is_adapter:
            return torch.zeros(stop - start)
        if self.base is None or declared.adapter:
            return inner.read(name, start, stop, kind)
        is_tied_head = name == "head.weight" and self.base.config.tie_word_embeddings
        base_name = "embedding.weight" if is_tied_head else name
        # An export gives a model the biases that it lacks, as zeros.
        if base_name not in self.base.declarations:
            return torch.zeros(stop - start)
        return self.base.read(base_name, start, stop, kind)


class _ExportedWeights:
    """The values that a writer stores: the experts' matrices in MXFP4, and the rest in the dtypes of their tensors."""

    def __init__(self, writer: WeightWriter, device: torch.device) -> None:
        self.config: ModelConfig = writer.weights.config
        self.rope: RopeScaling = writer.weights.rope
        self.packed = frozenset(mapping.parameter for mapping in writer.mappings if mapping.packed)
        self._weights = writer.weights
        self._dtypes = {mapping.parameter: writer.dtype_of(mapping) for mapping in writer.mappings}
        self._declarations = parameter_declarations(self.config)
        self._device = device

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return a range of a parameter that is not packed, rounded to its dtype."""
        assert name not in self.packed, "scoring holds the experts packed"
        return self._weights.read(name, start, stop).to(self._dtypes[name]).float()

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return a range of a merged matrix's bytes. They are encoded on the device, which is the faster."""

        def read_values(first: int, last: int) -> Tensor:
            return self._weights.read(name, first, last).to(self._device)

        return read_encoded(read_values, self._declarations[name], start, stop)


def _score(spec: ModelSpec, sequences: list[PackedSequence], machine: Machine) -> Losses:
    """Load a model, and return the loss of each token that the sequences predict."""
    spec = pack_stored(spec, frozen_only=False)
    with open_for_inference(spec, spec.rope, machine, len(sequences[0].tokens)) as (forward, layout):
        scores = make_scorer(forward, layout, spec, machine.mesh)(sequences)
    is_predicted = np.stack([sequence.labels != IGNORE_INDEX for sequence in sequences])
    return scores.losses[is_predicted].astype(np.float64)
