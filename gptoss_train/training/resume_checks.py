"""Holding a launch's settings against the checkpoint that it goes on from."""

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import is_under
from gptoss_train.distributed.peers import Peers
from gptoss_train.errors import UserError, mark_on_every_rank
from gptoss_train.run.history import format_value
from gptoss_train.run.resume import ResumeOrigin
from gptoss_train.run.stored_settings import read_amendment, settings_to_yaml
from gptoss_train.training.settings import LaunchSettings, RestartLaunch, settings_for_resume

_MOST_SHOWN = 12
# Besides the maths, these are in effect only while steps are taken.
_WHILE_TRAINING = ("eval", "guard", "diagnostics", "callbacks", "tokenizer.add_tokens", "tokenizer.chat_template")


def confirmed(settings: LaunchSettings, checkpoint: Checkpoint, is_branch: bool, peers: Peers) -> LaunchSettings:
    """Return `settings`, or those that follow from `checkpoint` if they were settled without it. Every rank calls it.

    That is so when the checkpoint has only now come from a store, or a live parent has saved meanwhile.
    """
    training = checkpoint.manifest.training
    is_from_this_launch = training["history"].get("run_settings") == settings_to_yaml(settings.to_store)
    step = training["progress"]["step"]
    is_stale = (step != settings.step if is_branch else step > settings.step) and not is_from_this_launch
    saved = checkpoint.folder, checkpoint.manifest
    if not is_branch and step == settings.step and read_amendment(saved) != settings.amendment:
        is_stale = True
    if not peers.max([int(is_stale)])[0]:
        return settings
    own = peers.run_on_all_ranks(lambda: settings_for_resume(saved, settings.request, is_branch))
    if peers.max([int(_set_up_by(own.config) != _set_up_by(settings.config))])[0]:
        raise mark_on_every_rank(RestartLaunch(own))
    return own


def check_applies(
    settings: LaunchSettings,
    changes: list[str],
    checkpoint: Checkpoint,
    origin: ResumeOrigin,
    has_steps: bool,
    done: str,
) -> None:
    """Refuse stated settings that would have no effect, and stored ones that cannot. `changes` are in the maths.

    `done` says why the launch has nothing to do, if that is so. With no steps left it may still have to evaluate.
    """
    unused = [] if has_steps else _unless_cut_short(changes, checkpoint)
    for key, (before, now) in settings.changed.items():
        if done and is_under(key, *_WHILE_TRAINING):
            unused.append(f"{key} ({format_value(before)} -> {format_value(now)})")
    if unused:
        why = done or f"The run in {origin.path} has taken all its steps. To go on, lengthen its last stage or add one."
        way_out = "To train with them from the start, choose a new run.dir."
        if all(is_under(each.split()[0], "eval") for each in unused):
            way_out = f"To score the weights, use `gptoss eval source={origin.path}`."
        raise UserError(f"These settings would have no effect: {'; '.join(unused)}. {why} {way_out}")
    if settings.unnamed_code and not done:
        removals = " ".join(f"{key}=null" for key in settings.unnamed_code)
        raise UserError(
            f"The run in {origin.path} has {' and '.join(settings.unnamed_code)}, and this launch does not name that code. "
            f"Code is never imported from a run's stored settings: give it again, or go on without it by {removals}."
        )
    if settings.config.init_from:
        _check_architecture(settings, checkpoint, origin)


def describe_kept(settings: LaunchSettings) -> str:
    """Name the run's own values that stand where the command alone would give others."""
    maths_first = sorted(settings.kept, key=lambda key: not is_under(key, "stages", "optimizer", "loss"))
    kept = [f"{key}={format_value(settings.kept[key])}" for key in maths_first]
    rest = f", and {len(kept) - _MOST_SHOWN} more that its config.yaml lists" if len(kept) > _MOST_SHOWN else ""
    return f"The run keeps its own settings: {' '.join(kept[:_MOST_SHOWN])}{rest}"


def _unless_cut_short(changes: list[str], checkpoint: Checkpoint) -> list[str]:
    """Return the changes without a length that ends the stage at the checkpoint, which does have an effect."""
    progress = checkpoint.manifest.training["progress"]
    length, end = f"stages.{progress['stage']}.steps ", f"-> {progress['stage_step']})"
    return [change for change in changes if not (change.startswith(length) and change.endswith(end))]


def _check_architecture(settings: LaunchSettings, checkpoint: Checkpoint, origin: ResumeOrigin) -> None:
    """With `init_from`, the checkpoint alone has the architecture, and no history compares it."""
    if checkpoint.manifest.training["history"].get("run_settings") is None:
        return  # An earlier release passed over such keys, and its commands still go on.
    stated = settings.request.stated
    changes = [
        f"{key} ({format_value(has)} -> {format_value(now)})"
        for key, (_, now) in settings.changed.items()
        if key.startswith("model.")
        and (key in stated or "model" in stated)
        and now != (has := getattr(checkpoint.config, key.removeprefix("model.")))
    ]
    if changes:
        raise UserError(
            f"The run in {origin.path} has begun, so its model cannot change: {'; '.join(changes)}. Undo that, or "
            f"choose a new run.dir, with init_from={origin.path} to keep the weights."
        )


def _set_up_by(config: TrainConfig) -> tuple[object, ...]:
    """Return the settings that a launch uses before it opens its checkpoint."""
    waits = config.parallel.timeout_minutes, config.parallel.frozen_minutes
    machine = config.precision, config.attention, config.compile, config.memory.offload_optimizer
    uploads = config.checkpoint.upload, config.checkpoint.upload_keep
    return *waits, *machine, *uploads, config.callbacks, config.loss.terms
