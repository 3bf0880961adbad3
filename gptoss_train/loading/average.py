"""The mean of several sources' weights, read by range like any one of them."""

import json
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig
from gptoss_train.errors import UserError
from gptoss_train.loading.inference import FiniteWeights
from gptoss_train.loading.sources import ModelSource, open_source
from gptoss_train.model.weights import Weights, parameter_declarations
from gptoss_train.run.directory import CHECKPOINTS_DIR

_SAMPLED_RUNS = 16  # of each parameter, spread over its rows and experts
_RUN_VALUES = 1024
_LEAST_CORRELATION = 0.2  # Weights that began apart have about 0, and fine-tunings of one model nearly 1.
_WAY_OUT = "Average checkpoints of one run, of its branches, or of runs with the same init_from."


class AveragedWeights:
    """The mean of the sources, of which the first gives the RoPE settings. `notes` are for the user."""

    def __init__(self, first: ModelSource, others: list[str]) -> None:
        self.config = first.config
        self.rope = first.rope
        self.notes: list[str] = []
        self._sources = [FiniteWeights(first)]
        for name in others:
            other = open_source(name)
            _require_same_meaning(first, other, name)
            _require_related(first, other, name)
            if other.rope != first.rope:
                self.notes.append(f"{name} was trained for another length or YaRN factor. The source's are exported.")
            self._sources.append(FiniteWeights(other))

    def read(self, name: str, start: int, stop: int) -> Tensor:
        total = torch.zeros(stop - start, dtype=torch.float64)
        for source in self._sources:
            total += source.read(name, start, stop)
        return total.div_(len(self._sources)).float()


def _require_same_meaning(first: ModelSource, other: ModelSource, name: str) -> None:
    ours = _architecture(first.config)
    theirs = _architecture(other.config)
    if different := [key for key in ours if ours[key] != theirs[key]]:
        listed = (f"model.{key} ({json.dumps(theirs[key])}, not {json.dumps(ours[key])})" for key in different)
        raise UserError(
            f"average_with has {name}, whose architecture differs from the source's: {'; '.join(listed)}. "
            "Only weights of one architecture can be averaged."
        )
    if len({each.tokenizer.fingerprint_for("tokens") for each in (first, other) if each.tokenizer}) > 1:
        raise UserError(
            f"average_with has {name}, whose tokenizer differs from the source's, so their embeddings are of "
            "different tokens. Average checkpoints of one run, or of its branches."
        )


def _require_related(first: ModelSource, other: ModelSource, name: str) -> None:
    """Refuse weights with no common ancestor. Their units are in different orders, so their mean is no model.

    Two checkpoints may record the answer. Exports and fine-tunings do not, so their values are compared.
    """
    ours = _recorded_settings(first)
    theirs = _recorded_settings(other)
    if ours and theirs:
        from_scratch = ours["init_from"] is None and theirs["init_from"] is None
        if from_scratch and ours["seed"] != theirs["seed"]:
            raise UserError(
                f"average_with has {name}, which began from seed={theirs['seed']}, and the source from "
                f"seed={ours['seed']}. Their units are in different orders, so the mean would be no model. {_WAY_OUT}"
            )
        if ours["seed"] == theirs["seed"] and _run_and_parent(first) & _run_and_parent(other):
            return
    correlation = _correlation(FiniteWeights(first), FiniteWeights(other))
    if correlation < _LEAST_CORRELATION:
        raise UserError(
            f"average_with has {name}, whose weights are unrelated to the source's, as those of another seed are: "
            f"their correlation is {correlation:.2f}, and a mean needs {_LEAST_CORRELATION}. {_WAY_OUT}"
        )


def _recorded_settings(source: ModelSource) -> dict[str, Any]:
    """Return the settings of a checkpoint's run, or nothing for other weights."""
    return source.manifest.training.get("history", {}).get("settings", {}) if isinstance(source, Checkpoint) else {}


def _run_and_parent(source: ModelSource) -> set[Path]:
    """Return the folder of a checkpoint's run, and that of the run from which it branched, where they are known."""
    assert isinstance(source, Checkpoint)
    runs = set()
    folder = source.folder.resolve()
    if folder.parent.name == CHECKPOINTS_DIR:
        runs.add(folder.parent.parent)
    if resume_from := _recorded_settings(source).get("resume_from"):
        parent = Path(resume_from).expanduser().resolve()
        runs.add(parent.parent.parent if parent.parent.name == CHECKPOINTS_DIR else parent)
    return runs


def _correlation(first: Weights, other: Weights) -> float:
    """Return the mean correlation of the layers' matrices, from a sample of each. Constant ones tell nothing."""
    found = []
    for name, declared in parameter_declarations(first.config).items():
        if declared.is_hidden_matrix:
            samples = torch.stack([_sample(weights, name, declared.size) for weights in (first, other)])
            correlation = torch.corrcoef(samples.double())[0, 1]
            if correlation.isfinite():
                found.append(float(correlation))
    return statistics.fmean(found) if found else 1.0


def _sample(weights: Weights, name: str, size: int) -> Tensor:
    starts = range(0, size, max(size // _SAMPLED_RUNS, _RUN_VALUES))
    return torch.cat([weights.read(name, start, min(start + _RUN_VALUES, size)) for start in starts])


def _architecture(config: ModelConfig) -> dict[str, Any]:
    """The settings that decide what a model computes from its weights."""
    settings = asdict(config)
    del settings["initializer_range"]
    # Which layers slide may be written out or left unset.
    usual = ModelConfig(num_hidden_layers=config.num_hidden_layers, sliding_window=config.sliding_window)
    return settings | {"layer_types": None if config.windows == usual.windows else config.layer_types}
