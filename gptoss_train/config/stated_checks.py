"""Keeping a new run from a stage or a corpus that only our defaults chose, and from settings that would do nothing."""

import difflib
from collections.abc import Collection
from dataclasses import replace

from gptoss_train.config.data import MAIN_SOURCE
from gptoss_train.config.resume import RunSettings
from gptoss_train.config.stages import Stage
from gptoss_train.config.stated import USER, StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.tree import flatten, is_under
from gptoss_train.errors import UserError

_MOST_DEFAULT_TOKENS = 1e8  # The standard library has a few million.
_OR_SAY_SO = "To train on the standard library, add data=stdlib."


def without_default_stages(config: TrainConfig, stated: StatedKeys) -> StatedKeys:
    """Take the default recipe's stages out of `config`, if the user's own file has stages that stand by themselves."""
    own = _own_stages(config, stated)
    if not own or not _stands_alone(own[0], stated):
        return stated
    chosen = [name for name in config.stages if stated.mentions(f"stages.{name}")]
    dropped = [f"stages.{name}" for name in config.stages if name not in chosen]
    in_file_order = iter(own)
    order = [next(in_file_order) if name in own else name for name in chosen]
    config.stages = {name: config.stages[name] for name in order}
    writers = {key: writer for key, writer in stated.provenance.writers.items() if not is_under(key, *dropped)}
    return replace(stated, provenance=replace(stated.provenance, writers=writers))


def check_entries_exist(stated: StatedKeys, known: Collection[str], composed: Collection[str]) -> None:
    """Refuse an override of a stage, a source or another entry that neither the config nor the run has.

    `known` are the run's own keys and sections, and `composed` those of the config.
    """
    for entry in sorted(stated.assumed - set(known)):
        section, _, name = entry.rpartition(".")
        siblings = {key.rpartition(".")[2] for key in {*known, *composed} if key.rpartition(".")[0] == section}
        close = difflib.get_close_matches(name, siblings - {name}, n=1)
        hint = f" Did you mean {section}.{close[0]}?" if close else ""
        if entry in stated.whole:
            raise UserError(f"There is no {entry} to remove.{hint}")
        raise UserError(f"There is no {entry}.{hint} To add it, put + before its first override.")


def check_new_run_settings(config: TrainConfig, stated: StatedKeys) -> None:
    """Refuse to begin a run on a stage or a corpus that nobody chose, or with a setting that would be passed over."""
    _check_stages(config, stated)
    _check_model(stated)
    stages = config.resolved_stages()
    if config.data.kind == "stdlib" and not stated.is_chosen("data") and "data.kind" not in stated:
        _check_default_corpus(config, stages, stated)
    for stage in stages:
        _check_heeded(config, stage, stated)


def check_resume_changes(config: TrainConfig, stated: StatedKeys, stored: RunSettings) -> None:
    """Refuse a change to a run that has begun, if it would be passed over."""
    before, then = dict(flatten(stored.values)), stored.provenance
    stages = config.resolved_stages()
    for stage in stages:
        key = f"stages.{stage.name}.decay"
        was_stated = then.has_gaps or then.writers.get(key) in (USER, *then.own_files)
        if before.get(key) != stage.decay or not was_stated:
            _check_decay(stage, stated)
    used = {entry.source for stage in stages for entry in stage.mixture.values()} | set(config.eval.sources)
    used |= {name for name, source in config.data.sources.items() if source.val_paths and not source.paths}  # held out
    for name in config.data.sources:
        key = f"data.sources.{name}"
        if name not in used and f"{key}.kind" not in before and stated.mentions(key):
            raise UserError(
                f"{key} would have no effect, since no mixture names it. To train on it, add a stage, as in "
                f"+stages.more.steps=100 +stages.more.mixture.{name}.weight=1. To score it, add it to eval.sources."
            )


def _own_stages(config: TrainConfig, stated: StatedKeys) -> list[str]:
    """Return the stages that the user's files add to the default recipe or change, in the files' order."""
    if stated.is_chosen("recipe"):
        return []
    return [name for name in stated.own_stages if name in config.stages]


def _stands_alone(name: str, stated: StatedKeys) -> bool:
    def has(*keys: str) -> bool:
        return any(f"stages.{name}.{key}" in stated for key in keys)

    return has("seq_len") and has("batch_tokens") and has("lr") and has("steps", "tokens")


def _check_stages(config: TrainConfig, stated: StatedKeys) -> None:
    own = _own_stages(config, stated)
    unchosen = [name for name in config.stages if not stated.mentions(f"stages.{name}")]
    if own and unchosen:
        recipe = stated.provenance.choices.get("recipe")
        raise UserError(
            f"Your YAML has the stage(s) {', '.join(own)}, and the run would also train {' and '.join(unchosen)}, "
            f"from the default recipe. To keep those, add recipe={recipe}, or `- override /recipe: {recipe}` to its "
            f"defaults list. For your own alone, give stages.{own[0]} its seq_len, batch_tokens, lr and steps."
        )


def _check_model(stated: StatedKeys) -> None:
    provenance = stated.provenance
    if "model" not in stated:
        return
    for key, writer in provenance.writers.items():
        if key.startswith("model.") and writer.startswith("experiment/") and key not in stated:
            raise UserError(
                f"{writer.replace('/', '=')} has a model of its own, whose {key} would overrule that of "
                f"model={provenance.choices['model']}. Drop model=, and state the model.* keys to change."
            )


def _check_default_corpus(config: TrainConfig, stages: list[Stage], stated: StatedKeys) -> None:
    """The standard library may come before the user's own text, as a toy's pretraining, but not in its place."""
    own = {name for name in config.data.sources if not config.data.is_synthetic(name)}
    own = {name for name in own if stated.mentions(f"data.sources.{name}") and name not in config.eval.sources}
    used = {name for stage in stages for name in stage.sources}
    if MAIN_SOURCE in used and own and own.isdisjoint(used):
        name = min(own)
        raise UserError(
            f"No mixture names data.sources.{name}, so the run would train on the default corpus, Python's standard "
            f"library. Add +stages.{stages[0].name}.mixture.{name}.weight=1. {_OR_SAY_SO}"
        )
    has_met_own_text = False
    for stage in stages:
        written = config.stages[stage.name].mixture
        labels = [label for label in written if stage.mixture[label].source == MAIN_SOURCE and written[label].weight]
        unstated = [label for label in labels if not _names_main(f"stages.{stage.name}.mixture.{label}", stated)]
        has_met_own_text = has_met_own_text or not own.isdisjoint(stage.sources)
        if unstated and has_met_own_text:
            raise UserError(
                f"The recipe's stages.{stage.name}.mixture.{unstated[0]} draws on the default corpus, Python's "
                f"standard library. Set its source to {min(own)}, or give your text as `data`. {_OR_SAY_SO}"
            )
    tokens = sum(stage.steps * stage.batch_tokens for stage in stages if MAIN_SOURCE in stage.sources)
    if tokens > _MOST_DEFAULT_TOKENS and stated.is_chosen("recipe"):
        raise UserError(
            f"No data is chosen, so {tokens:,} tokens would come from the default corpus, Python's standard library. "
            f"Choose some, as in data=fineweb_edu or data=files 'data.paths=[...]'. {_OR_SAY_SO}"
        )


def _names_main(entry: str, stated: StatedKeys) -> bool:
    return f"{entry}.source" in stated or (entry.endswith(f".{MAIN_SOURCE}") and stated.mentions(entry))


def _check_heeded(config: TrainConfig, stage: Stage, stated: StatedKeys) -> None:
    key = f"stages.{stage.name}"
    written = config.stages[stage.name]
    writers = stated.provenance.writers
    file = writers.get(f"{key}.steps")
    in_one_file = file == writers.get(f"{key}.tokens") != USER and f"{key}.steps" in stated
    if in_one_file and written.steps not in (None, stage.steps):
        raise UserError(
            f"{file}.yaml gives {key} both steps={written.steps} and tokens={written.tokens:g}, which are "
            f"{stage.steps:,} steps. Drop one."
        )
    _check_decay(stage, stated)


def _check_decay(stage: Stage, stated: StatedKeys) -> None:
    """A schedule may be stated with `decay` or after it, as in a sweep over schedules."""
    key = f"stages.{stage.name}"
    writers = stated.provenance.writers
    if f"{key}.decay" not in stated or stage.schedule == "wsd":
        return
    is_overridden = writers.get(f"{key}.decay") == USER != writers.get(f"{key}.schedule")
    if is_overridden or f"{key}.schedule" not in stated:
        raise UserError(
            f"{key}.decay={stage.decay:g} has no effect on that stage's {stage.schedule} schedule. "
            f"Add {key}.schedule=wsd, or drop it."
        )
