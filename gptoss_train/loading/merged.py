"""Finding the matrices that hold a merged adapter, which rounding to the nearest value could undo.

An export records them (see `convert.merge_record`), and so does a run, since training at a low learning rate leaves
them near their base's grid. The experts of a quantized stage's checkpoint do not count, since their rounded values are
what was trained. They count again once training goes on from their exact values.
"""

from collections.abc import Set

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import Role
from gptoss_train.convert.peft_reader import PeftAdapter
from gptoss_train.convert.reader import PublishedModel
from gptoss_train.model.lora import MergeAdapters
from gptoss_train.model.spec import ModelSpec, NoWeights
from gptoss_train.model.weights import Weights, parameter_declarations
from gptoss_train.run.state import RunState


def list_merged_matrices(source: Weights) -> frozenset[str]:
    """Return the matrices that hold an adapter once a source's own adapters are merged too."""
    return list_merged_before(source) | ModelSpec(source).adapted_matrices


def list_merged_in_spec(spec: ModelSpec) -> frozenset[str]:
    """Return the matrices of a model into which an adapter was merged, earlier or as its source is loaded."""
    roles = {role for each in spec.transforms if isinstance(each, MergeAdapters) for role in each.roles}
    stored = ModelSpec(spec.base)
    merged_on_loading = {name for name in stored.adapted_matrices if stored.declarations[name].role in roles}
    return (list_merged_before(spec.base) | merged_on_loading).intersection(spec.declarations)


def list_merged_in_run(spec: ModelSpec) -> frozenset[str]:
    """Return the matrices that a run records as merged if it trains this model."""
    merged = list_merged_in_spec(spec)
    if isinstance(spec.base, Checkpoint) and Role.EXPERTS not in spec.frozen_roles:
        merged |= _read_run_record(spec.base.manifest)
    return merged


def includes_experts(spec: ModelSpec, names: Set[str]) -> bool:
    """Return whether any of some matrices of a model belongs to its experts."""
    return any(declared.role == Role.EXPERTS and name in names for name, declared in spec.declarations.items())


def list_merged_before(source: Weights) -> frozenset[str]:
    """Return the matrices whose values already hold an adapter as the source gives them."""
    if isinstance(source, PublishedModel | NoWeights):
        return source.merged
    if isinstance(source, PeftAdapter):
        return source.merged | list_merged_before(source.base)
    return list_merged_in_checkpoint(source.manifest) if isinstance(source, Checkpoint) else frozenset()


def list_merged_in_checkpoint(manifest: Manifest) -> frozenset[str]:
    """Return the matrices that hold an adapter as a checkpoint's stage used them."""
    recorded = _read_run_record(manifest)
    if not recorded or not manifest.quantize:
        return recorded
    declarations = parameter_declarations(manifest.model)
    return recorded - {name for name, declared in declarations.items() if declared.role == Role.EXPERTS}


def _read_run_record(manifest: Manifest) -> frozenset[str]:
    """Return the matrices that a checkpoint's run has recorded as merged."""
    state = RunState.from_manifest(manifest)
    return frozenset(state.merged if state else ())
