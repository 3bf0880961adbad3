"""The rule for which checkpoints may be deleted.

It depends only on the manifests and on the sizes of the files, so a run folder and its remote copy share the rule.
The "guards" are the checks for divergence and for router collapse, which may roll the run back to a healthy checkpoint.
A checkpoint is "complete" here if its manifest is readable and all its own files have their recorded sizes. Checksums
are not checked, as that would read every byte. Nor are the frozen weights, which are the same for all checkpoints.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gptoss_train.checkpoint.manifest import MANIFEST_FILE, Manifest
from gptoss_train.errors import UserError
from gptoss_train.run.state import RunState

# From this `keep` on, the divergence guard gets a second healthy checkpoint in reserve. A healthy run then has two
# anyway, so the reserve costs it no space.
_MIN_KEEP_FOR_RESERVE = 3


def select_prunable(
    steps: Iterable[int],
    keep: int,
    read_manifest: Callable[[int], Manifest | None],
    upcoming: Manifest | None = None,
) -> list[int]:
    """Return the `steps` whose checkpoints may be deleted, oldest first.

    These checkpoints always stay:
    - the newest `keep`;
    - each that ended a stage, even if the stage was lengthened later;
    - for each guard, the newest that it has seen to be healthy;
    - with a `keep` of 3 or more, one more that the divergence guard has seen to be healthy, since a checksum may still
      fail when the run rolls back;
    - each that is incomplete, which also counts as none of the above.

    Args:
        steps: The steps of all saved checkpoints.
        keep: The value of `checkpoint.keep` or of `checkpoint.upload_keep`.
        read_manifest: Returns the manifest of a step, or None if that checkpoint is incomplete.
        upcoming: The manifest of a checkpoint that is about to be written. It has the guards' latest findings.
    """
    steps = sorted(steps)
    if len(steps) <= keep:
        return []

    states: dict[int, RunState | None] = {}
    for step in steps:
        manifest = read_manifest(step)
        if manifest:
            states[step] = RunState.from_manifest(manifest)
    if len(states) <= keep:
        return []

    latest = RunState.from_manifest(upcoming) if upcoming else states[max(states)]
    protected = set(list(states)[-keep:])
    for state in (*states.values(), latest):
        if state:
            protected |= state.stage_ends()
    if latest:
        protected |= _select_for_guards(states, latest.health.sound_steps, keep)
    return [step for step in states if step not in protected]


def checkpoints_kept_for_guards(keep: int) -> tuple[int, int]:
    """Return how many healthy checkpoints stay for the divergence guard, and how many for the routers' guard."""
    for_divergence = 2 if keep >= _MIN_KEEP_FOR_RESERVE else 1
    return for_divergence, 1


def _select_for_guards(states: dict[int, RunState | None], last_healthy_steps: list[int], keep: int) -> set[int]:
    """Return the steps that the guards could roll back to, given the last step that each has seen to be healthy."""
    faultless = [step for step, state in states.items() if not (state and state.health.fault)]
    selected = set()
    for last_healthy, count in zip(last_healthy_steps, checkpoints_kept_for_guards(keep), strict=False):
        healthy = [step for step in faultless if step <= last_healthy]
        selected.update(healthy[-count:])
    return selected


def parse_complete_manifest(text: bytes, sizes: Mapping[str, int]) -> Manifest | None:
    """Decode a manifest, given the sizes of the files beside it by name.

    Returns None if this release cannot read it, or if one of its files is missing or has another size.
    """
    try:
        manifest = Manifest.parse(text, "")
    except UserError:
        return None
    if all(sizes.get(file.name) == file.size for file in manifest.files):
        return manifest
    return None


def read_complete_manifest(folder: Path) -> Manifest | None:
    """Return the manifest of a local checkpoint, or None if the checkpoint is incomplete."""
    try:
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        text = (folder / MANIFEST_FILE).read_bytes()
    except OSError:
        return None
    return parse_complete_manifest(text, sizes)


def is_healthy_stage_end(folder: Path) -> bool:
    """Return whether a local checkpoint is complete, has no known fault, and ended a stage."""
    manifest = read_complete_manifest(folder)
    state = RunState.from_manifest(manifest) if manifest else None
    if state is None or state.health.fault:
        return False
    return state.step in state.stage_ends()
