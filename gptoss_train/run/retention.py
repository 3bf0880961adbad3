"""The one rule for which checkpoints may be deleted, from a run folder and from its upload alike."""

from collections.abc import Callable, Iterable, Mapping

from gptoss_train.checkpoint.manifest import Manifest
from gptoss_train.errors import UserError
from gptoss_train.run.state import Health, stage_ends

_KEEP_WITH_A_RESERVE = 3  # the least `keep` with which a healthy run has two sound checkpoints in any case


def prunable(
    steps: Iterable[int], keep: int, read: Callable[[int], Manifest | None], upcoming: Manifest | None = None
) -> list[int]:
    """Return the `steps` whose checkpoints may be deleted, oldest first.

    These always stay:
    - the newest `keep`;
    - each that ended a stage, even if the stage was lengthened later;
    - for each guard, the newest that it has seen to be sound;
    - with a `keep` of 3 or more, one more that the divergence guard has seen to be sound, since only sizes are checked
      here, and a checksum may still fail when the run goes back;
    - each that is damaged, which also counts as none of the above.

    `read` gives the `whole_manifest` of a step. `upcoming` is that of a checkpoint which is about to be written.
    """
    steps = sorted(steps)
    if len(steps) <= keep:
        return []
    whole = {step: manifest for step in steps if (manifest := read(step))}
    if len(whole) <= keep:
        return []
    latest = upcoming or whole[max(whole)]
    spared = set(list(whole)[-keep:])
    for manifest in (*whole.values(), latest):
        spared |= stage_ends(manifest)
    faultless = [step for step, manifest in whole.items() if not Health.of(manifest).fault]
    for sound_step, count in zip(Health.of(latest).sound_steps, checkpoints_kept_for_guards(keep), strict=False):
        spared.update([step for step in faultless if step <= sound_step][-count:])
    return [step for step in whole if step not in spared]


def checkpoints_kept_for_guards(keep: int) -> tuple[int, int]:
    """Return how many sound checkpoints stay for the divergence guard, and for the routers' guard."""
    return 2 if keep >= _KEEP_WITH_A_RESERVE else 1, 1


def whole_manifest(text: bytes, sizes: Mapping[str, int]) -> Manifest | None:
    """Decode a manifest, given the sizes of the files beside it by name.

    Returns None if this release cannot read it, or if one of its files is missing or has another size.
    """
    try:
        manifest = Manifest.parse(text, "")
    except UserError:
        return None
    is_whole = all(sizes.get(file.name) == file.size for file in manifest.files)
    return manifest if is_whole else None
