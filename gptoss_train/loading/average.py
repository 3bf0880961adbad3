"""The mean of several sources' weights, for `gptoss export average_with=...`.

The mean is a working model only if the sources share an architecture, a tokenizer and a common ancestor, since weights
from different initializations have their hidden units in different orders. All three are checked first.
"""

import json
import math
import statistics
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.kernels.packed import packed_shape
from gptoss_train.loading.inference import refuse_non_finite
from gptoss_train.loading.sources import ModelSource, open_source
from gptoss_train.model.lora import merge_adapters
from gptoss_train.model.parameters import PACKED
from gptoss_train.model.spec import ModelSpec
from gptoss_train.run.directory import RunDir
from gptoss_train.run.state import RunState

# The correlation is taken over this many ranges of each parameter, of this length, spread over its rows and experts.
_SAMPLED_RANGES = 16
_RANGE_LENGTH = 1024
# Weights from different initializations have a correlation of about 0, and fine-tunings of one model nearly 1.
_LEAST_CORRELATION = 0.2
_COMPARED_BYTES = 2**24
_WAY_OUT = "Average checkpoints of one run, of its branches, or of runs with the same init_from."


class AveragedWeights:
    """The mean of some sources, read by range like any one of them. The first gives the RoPE settings."""

    def __init__(self, first: ModelSource, others: list[str]) -> None:
        """Open the `others`, and refuse any that cannot be averaged with `first`."""
        self.config = first.config
        self.rope = first.rope
        # The export shows these remarks to the user.
        self.notes: list[str] = []
        self.sources = [first]
        for name in others:
            other = open_source(name)
            _check_same_architecture(first, other, name)
            _check_same_tokenizer(first, other, name)
            _check_common_ancestor(first, other, name)
            if other.rope != first.rope:
                self.notes.append(f"{name} was trained for another length or YaRN factor. The source's are exported.")
            self.sources.append(other)
        # The mean of adapters' factors is not the mean of their products.
        self._merged = [_merge(source) for source in self.sources]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return the mean of the sources' elements start..stop, summed in float64."""
        total = torch.zeros(stop - start, dtype=torch.float64)
        for source in self._merged:
            total += source.read(name, start, stop)
        return total.div_(len(self._merged)).float()

    @cached_property
    def packed(self) -> frozenset[str]:
        """The matrices that all the sources store in MXFP4 with the same bytes, as they do frozen experts."""
        return frozenset(name for name in self._merged[0].declarations if self._has_same_bytes(name))

    def read_packed(self, name: str, start: int, stop: int) -> Tensor:
        """Return bytes start..stop of one of the `packed` matrices."""
        return self._merged[0].read(name, start, stop, PACKED)

    def _has_same_bytes(self, name: str) -> bool:
        first, *others = self._merged
        if not others or not all(source.declarations[name].is_on_grid for source in self._merged):
            return False
        size = math.prod(packed_shape(first.declarations[name].shape))
        for start in range(0, size, _COMPARED_BYTES):
            stop = min(start + _COMPARED_BYTES, size)
            expected = first.read(name, start, stop, PACKED)
            if not all(expected.equal(other.read(name, start, stop, PACKED)) for other in others):
                return False
        return True


def _merge(source: ModelSource) -> ModelSpec:
    """Return a source's weights with its adapters merged, checked for NaN and infinity as they are read."""
    return merge_adapters(refuse_non_finite(source))


def _check_same_architecture(first: ModelSource, other: ModelSource, name: str) -> None:
    """Refuse weights whose settings make them compute something else, and list those settings."""
    expected = _architecture_settings(first.config)
    actual = _architecture_settings(other.config)
    differences = [
        f"model.{key} ({json.dumps(actual[key])}, not {json.dumps(expected[key])})"
        for key in expected
        if actual[key] != expected[key]
    ]
    if differences:
        raise UserError(
            f"average_with has {name}, whose architecture differs from the source's: {'; '.join(differences)}. "
            "Only weights of one architecture can be averaged."
        )


def _architecture_settings(config: ModelConfig) -> dict[str, Any]:
    """Return the settings that decide what a model computes from its weights."""
    settings = asdict(config)
    del settings["initializer_range"]
    # The default pattern of sliding-window layers may be written out or left unset, which is no difference.
    default = ModelConfig(num_hidden_layers=config.num_hidden_layers, sliding_window=config.sliding_window)
    if config.windows == default.windows:
        settings["layer_types"] = None
    return settings


def _check_same_tokenizer(first: ModelSource, other: ModelSource, name: str) -> None:
    """Refuse weights whose token ids mean other tokens. Weights with no tokenizer pass."""
    tokenizers = [source.tokenizer for source in (first, other) if source.tokenizer]
    fingerprints = {tokenizer.fingerprint_for("tokens") for tokenizer in tokenizers}
    if len(fingerprints) > 1:
        raise UserError(
            f"average_with has {name}, whose tokenizer differs from the source's, so their embeddings are of "
            "different tokens. Average checkpoints of one run, or of its branches."
        )


def _check_common_ancestor(first: ModelSource, other: ModelSource, name: str) -> None:
    """Refuse weights that do not descend from the same initialization.

    For two checkpoints, their seeds and their runs' folders may settle that. Otherwise their values must correlate.
    """
    first_settings = _read_run_settings(first)
    other_settings = _read_run_settings(other)
    if first_settings and other_settings:
        first_seed = first_settings["seed"]
        other_seed = other_settings["seed"]
        are_from_scratch = first_settings["init_from"] is None and other_settings["init_from"] is None
        if are_from_scratch and first_seed != other_seed:
            raise UserError(
                f"average_with has {name}, which began from seed={other_seed}, and the source from "
                f"seed={first_seed}. Their units are in different orders, so the mean would be no model. {_WAY_OUT}"
            )
        # They are related if one run or parent run is common to both.
        if first_seed == other_seed and _find_run_and_parent(first) & _find_run_and_parent(other):
            return

    correlation = _measure_correlation(_merge(first), _merge(other))
    if correlation < _LEAST_CORRELATION:
        raise UserError(
            f"average_with has {name}, whose weights are unrelated to the source's, as those of another seed are: "
            f"their correlation is {correlation:.2f}, and a mean needs {_LEAST_CORRELATION}. {_WAY_OUT}"
        )


def _read_run_settings(source: ModelSource) -> dict[str, Any]:
    """Return the settings of a checkpoint's run, or nothing for other weights."""
    if not isinstance(source, Checkpoint):
        return {}
    state = RunState.from_manifest(source.manifest)
    return state.settings if state else {}


def _find_run_and_parent(source: ModelSource) -> set[Path]:
    """Return the folder of a checkpoint's run, and that of the run from which it branched, where they are known."""
    assert isinstance(source, Checkpoint)
    runs = set()
    run = RunDir.containing(source.folder)
    if run is not None:
        runs.add(run.path)

    resume_from = _read_run_settings(source).get("resume_from")
    if resume_from:
        # It names a run, or one of a run's checkpoints.
        parent = Path(resume_from).expanduser().resolve()
        parent_run = RunDir.containing(parent)
        runs.add(parent_run.path if parent_run else parent)
    return runs


def _measure_correlation(first: ModelSpec, other: ModelSpec) -> float:
    """Return the mean correlation of two models' hidden matrices, from a sample of each."""
    correlations = []
    for name, declared in first.declarations.items():
        if not declared.is_hidden_matrix:
            continue
        samples = torch.stack([_sample(first, name, declared.size), _sample(other, name, declared.size)])
        correlation = torch.corrcoef(samples.double())[0, 1]
        # A constant matrix has no correlation, and tells nothing.
        if correlation.isfinite():
            correlations.append(float(correlation))
    return statistics.fmean(correlations) if correlations else 1.0


def _sample(spec: ModelSpec, name: str, size: int) -> Tensor:
    """Read evenly spaced ranges of a parameter's values."""
    stride = max(size // _SAMPLED_RANGES, _RANGE_LENGTH)
    ranges = [spec.read(name, start, min(start + _RANGE_LENGTH, size)) for start in range(0, size, stride)]
    return torch.cat(ranges)
