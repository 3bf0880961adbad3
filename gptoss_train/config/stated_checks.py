"""The checks that depend on which settings the user *stated*, that is, gave explicitly (see `stated.py`).

The defaults make `gptoss train` work with no arguments: a toy recipe, on Python's standard library. Those defaults must
never slip into a real run unnoticed. So a new run is refused if it would train a stage or a corpus that only a default
chose, and any run is refused if a stated setting would have no effect.
"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace

from gptoss_train.config.data import MAIN_SOURCE, SourceConfig
from gptoss_train.config.resume import RunSettings
from gptoss_train.config.stages import Stage
from gptoss_train.config.stated import USER, StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, is_under
from gptoss_train.errors import UserError

# The standard library has a few million tokens.
_MAX_DEFAULT_CORPUS_TOKENS = 1e8
_STDLIB_HINT = "To train on the standard library, add data=stdlib."


def drop_default_stages(config: TrainConfig, stated: StatedKeys) -> StatedKeys:
    """Take the default recipe's stages out of `config`, if the user's files define a complete first stage.

    Returns `stated` without the provenance of the stages that were dropped.
    """
    user_stages = _list_user_stages(config, stated)
    if not user_stages or not _is_complete_stage(user_stages[0], stated):
        return stated

    kept = [name for name in config.stages if stated.mentions(f"stages.{name}")]
    dropped_keys = [f"stages.{name}" for name in config.stages if name not in kept]
    # The files' stages take the files' order. A stage that only the command line mentions keeps its place.
    in_file_order = iter(user_stages)
    order = [next(in_file_order) if name in user_stages else name for name in kept]
    config.stages = {name: config.stages[name] for name in order}

    writers = {}
    for key, writer in stated.provenance.writers.items():
        if not is_under(key, *dropped_keys):
            writers[key] = writer
    return replace(stated, provenance=replace(stated.provenance, writers=writers))


def check_entries_exist(stated: StatedKeys, known: Collection[str], composed: Collection[str]) -> None:
    """Refuse an override of a stage, a source or another entry that neither the config nor the run has.

    Args:
        stated: What the command states. Its `assumed` has the entries that the config lacked.
        known: The keys and sections of the run that it resumes, if any.
        composed: The keys and sections of the command's own config.
    """
    missing = stated.assumed - set(known)
    if not missing:
        return
    entry = min(missing)
    section, _, name = entry.rpartition(".")
    siblings = set()
    for key in (*known, *composed):
        key_section, _, key_name = key.rpartition(".")
        if key_section == section and key_name != name:
            siblings.add(key_name)
    close = difflib.get_close_matches(name, siblings, n=1)
    hint = f" Did you mean {section}.{close[0]}?" if close else ""
    if entry in stated.whole:
        raise UserError(f"There is no {entry} to remove.{hint}")
    raise UserError(f"There is no {entry}.{hint} To add it, put + before its first override.")


def check_new_run_settings(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse to begin a run on a stage or a corpus that nobody chose, or with a setting that would have no effect."""
    _check_no_default_stages(config, stated)
    _check_model_choice(stated)
    _check_lora_has_rank(config, stated)
    _check_weights_have_teacher(config, stated, stored_values={})
    stages = config.resolved_stages()
    is_corpus_chosen = stated.is_chosen("data") or "data.kind" in stated
    if config.data.kind == "stdlib" and not is_corpus_chosen:
        _check_default_corpus(config, stages, stated)
    for stage in stages:
        _check_steps_and_tokens_agree(config, stage, stated)
        _check_decay_applies(stage, stated)


def check_resume_changes(config: TrainConfig, stated: StatedKeys, stored: RunSettings) -> None:
    """Refuse a change to a run that has begun, if the change would have no effect."""
    stored_values = dict(flatten(stored.values))
    stages = config.resolved_stages()
    _check_weights_have_teacher(config, stated, stored_values)

    # A `decay` that the run was begun with is not refused now, since the same command must go on working.
    provenance = stored.provenance
    stated_before = provenance.keys_written_by(USER, *provenance.own_files)
    for stage in stages:
        key = f"stages.{stage.name}.decay"
        was_stated = provenance.has_gaps or key in stated_before
        is_repeated = was_stated and stored_values.get(key) == stage.decay
        if not is_repeated:
            _check_decay_applies(stage, stated)

    used = set(config.eval.sources)
    for stage in stages:
        used.update(entry.source for entry in stage.mixture.values() if entry.source)
    for name, source in config.data.sources.items():
        key = f"data.sources.{name}"
        is_new = f"{key}.kind" not in stored_values and stated.mentions(key)
        if is_new and name not in used and not _is_only_held_out(source):
            raise UserError(
                f"{key} would have no effect, since no mixture names it. To train on it, add a stage, as in "
                f"+stages.more.steps=100 +stages.more.mixture.{name}.weight=1. To score it, add it to eval.sources."
            )


def _list_user_stages(config: TrainConfig, stated: StatedKeys) -> list[str]:
    """Return the stages that the user's files add to the default recipe or change in it, in the files' order."""
    if stated.is_chosen("recipe"):
        return []
    return [name for name in stated.user_file_stages if name in config.stages]


def _is_complete_stage(name: str, stated: StatedKeys) -> bool:
    """Return whether the user stated all that a stage needs in order to be the first."""
    key = f"stages.{name}"
    has_length = f"{key}.steps" in stated or f"{key}.tokens" in stated
    return has_length and all(f"{key}.{field}" in stated for field in ("seq_len", "batch_tokens", "lr"))


def _check_no_default_stages(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse stages of the default recipe beside those of the user's files."""
    user_stages = _list_user_stages(config, stated)
    default_stages = [name for name in config.stages if not stated.mentions(f"stages.{name}")]
    if user_stages and default_stages:
        recipe = stated.provenance.choices.get("recipe")
        raise UserError(
            f"Your YAML has the stage(s) {', '.join(user_stages)}, and the run would also train "
            f"{' and '.join(default_stages)}, from the default recipe. To keep those, add recipe={recipe}, or "
            f"`- override /recipe: {recipe}` to its defaults list. For your own alone, give stages.{user_stages[0]} "
            "its seq_len, batch_tokens, lr and steps."
        )


def _check_model_choice(stated: StatedKeys) -> None:
    """Refuse `model=` beside an experiment that sets the model's keys itself, since those would win."""
    if "model" not in stated:
        return
    provenance = stated.provenance
    for key, writer in provenance.writers.items():
        if key.startswith("model.") and writer.startswith("experiment/") and key not in stated:
            raise UserError(
                f"{writer.replace('/', '=')} has a model of its own, whose {key} would overrule that of "
                f"model={provenance.choices['model']}. Drop model=, and state the model.* keys to change."
            )


def _is_only_held_out(source: SourceConfig) -> bool:
    """Return whether a source has nothing to train on. Every evaluation scores it, so it needs no mixture."""
    return bool(source.val_paths) and not source.paths


def _check_default_corpus(config: TrainConfig, stages: list[Stage], stated: StatedKeys) -> None:
    """Refuse a run that would train on the default corpus, Python's standard library, by mistake.

    There are three such mistakes: the user defines sources that no mixture names, a recipe leads from the user's text
    back to the main source, or a large recipe is chosen with no data at all. Stages on the standard library that come
    before those on the user's text are accepted, as the pretraining of a toy model.
    """
    user_sources = {
        name
        for name, source in config.data.sources.items()
        if stated.mentions(f"data.sources.{name}")
        and not config.data.is_synthetic(name)
        and not _is_only_held_out(source)
        and name not in config.eval.sources
    }

    trained_sources: set[str] = set()
    for stage in stages:
        trained_sources.update(stage.sources)
    if MAIN_SOURCE in trained_sources and user_sources and user_sources.isdisjoint(trained_sources):
        name = min(user_sources)
        raise UserError(
            f"No mixture names data.sources.{name}, so the run would train on the default corpus, Python's standard "
            f"library. Add +stages.{stages[0].name}.mixture.{name}.weight=1. {_STDLIB_HINT}"
        )

    has_reached_user_text = False
    for stage in stages:
        if not user_sources.isdisjoint(stage.sources):
            has_reached_user_text = True
        entry = _find_unstated_main_entry(config, stage, stated)
        if has_reached_user_text and entry:
            raise UserError(
                f"The recipe's {entry} draws on the default corpus, Python's standard library. "
                f"Set its source to {min(user_sources)}, or give your text as `data`. {_STDLIB_HINT}"
            )

    tokens = sum(stage.total_tokens for stage in stages if MAIN_SOURCE in stage.sources)
    if tokens > _MAX_DEFAULT_CORPUS_TOKENS and stated.is_chosen("recipe"):
        raise UserError(
            f"No data is chosen, so {tokens:,} tokens would come from the default corpus, Python's standard library. "
            f"Choose some, as in data=fineweb_edu or data=files 'data.paths=[...]'. {_STDLIB_HINT}"
        )


def _find_unstated_main_entry(config: TrainConfig, stage: Stage, stated: StatedKeys) -> str | None:
    """Return the key of an entry of a stage's mixture that draws on the main source without the user's saying so."""
    for label, entry in config.stages[stage.name].mixture.items():
        if stage.mixture[label].source != MAIN_SOURCE or not entry.weight:
            continue
        key = f"stages.{stage.name}.mixture.{label}"
        is_stated = f"{key}.source" in stated or (label == MAIN_SOURCE and stated.mentions(key))
        if not is_stated:
            return key
    return None


def _check_steps_and_tokens_agree(config: TrainConfig, stage: Stage, stated: StatedKeys) -> None:
    """Refuse a user's file that gives a stage both `steps` and `tokens`, unless the two agree."""
    key = f"stages.{stage.name}"
    written = config.stages[stage.name]
    writers = stated.provenance.writers
    file = writers.get(f"{key}.steps")
    if f"{key}.steps" not in stated or file == USER:
        return
    has_tokens_too = writers.get(f"{key}.tokens") == file
    if has_tokens_too and written.steps not in (None, stage.steps):
        raise UserError(
            f"{file}.yaml gives {key} both steps={written.steps} and tokens={written.tokens:g}, which are "
            f"{stage.steps:,} steps. Drop one."
        )


def _check_lora_has_rank(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse settings of adapters when there are none. A stated `lora.rank=null` is accepted, as in a sweep."""
    if config.lora.rank is not None or "lora.rank" in stated:
        return
    for key in ("lora.alpha", "lora.roles", "optimizer.lora_lr_ratio"):
        if key in stated:
            raise UserError(f"{key} has no effect without adapters. Add a rank, as in lora.rank=16, or drop it.")


def _check_weights_have_teacher(config: TrainConfig, stated: StatedKeys, stored_values: Mapping[str, object]) -> None:
    """Refuse a new weight of distillation in a run without a teacher. A stated `distill.teacher=null` is accepted."""
    if config.distill.teacher is not None or "distill.teacher" in stated:
        return
    weights = {f"stages.{name}.distill_weight": stage.distill_weight for name, stage in config.stages.items()}
    weights["distill.weight"] = config.distill.weight
    for key, weight in weights.items():
        if weight and key in stated and stored_values.get(key) != weight:
            raise UserError(f"{key}={weight:g} has no effect without a teacher. Add distill.teacher=..., or drop it.")


def _check_decay_applies(stage: Stage, stated: StatedKeys) -> None:
    """Refuse a stated `decay` on a stage whose schedule ignores it.

    It is accepted if the schedule is stated together with it or after it, as in a sweep over schedules.
    """
    key = f"stages.{stage.name}"
    if f"{key}.decay" not in stated or stage.schedule == "wsd":
        return
    writers = stated.provenance.writers
    decay_writer = writers.get(f"{key}.decay")
    schedule_writer = writers.get(f"{key}.schedule")
    is_stated_later = decay_writer == USER and schedule_writer != USER
    if is_stated_later or f"{key}.schedule" not in stated:
        raise UserError(
            f"{key}.decay={stage.decay:g} has no effect on that stage's {stage.schedule} schedule. "
            f"Add {key}.schedule=wsd, or drop it."
        )
