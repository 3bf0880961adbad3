"""What one step trains on: its rows, and the entry, file, document and text of each part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import yaml

from gptoss_train.config.stages import Stage
from gptoss_train.config.train import TrainConfig
from gptoss_train.config.validation import settings_from_dict
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.history import DataStart, restore_data_config
from gptoss_train.data.pipeline import list_eval_sources
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.run_corpus import prepare_run_corpus, rebuild_stage_corpus
from gptoss_train.data.sampling.stream import first_sequence_index
from gptoss_train.data.store.origins import find_document_origins
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.run.directory import CONFIG_FILE, ROLLBACKS_FILE
from gptoss_train.run.download import fetch_run_records
from gptoss_train.run.journal import replaced_ranges
from gptoss_train.run.state import count_substitutions
from gptoss_train.terminal import escape_control_characters


@dataclass(frozen=True)
class StoredRun:
    config: TrainConfig
    checkpoints: dict[int, Path]  # only their manifests and tokenizers are read
    folder: Path

    def replaced(self) -> list[list[int]]:
        """The ranges of steps that rollbacks gave other batches."""
        from gptoss_train.checkpoint.manifest import Manifest

        newest = Manifest.read(self.checkpoints[max(self.checkpoints)]).training["progress"] if self.checkpoints else {}
        return replaced_ranges(newest.get("replaced", []), self.folder / ROLLBACKS_FILE)

    def starting_point(self, config: TrainConfig) -> DataStart | None:
        """Return the start after the newest checkpoint. None if the run has not saved."""
        from gptoss_train.checkpoint.manifest import Manifest

        if not self.checkpoints:
            return None
        folder = self.checkpoints[max(self.checkpoints)]
        manifest = Manifest.read(folder)
        return DataStart.from_checkpoint(config, folder, manifest.model, manifest.training)

    def fingerprints(self, step: int) -> dict[str, str]:
        """Of the stages' data, as the first checkpoint from `step` on has them."""
        from gptoss_train.checkpoint.manifest import Manifest

        if not self.checkpoints:
            return {}
        later = min((each for each in self.checkpoints if each >= step), default=max(self.checkpoints))
        training = Manifest.read(self.checkpoints[later]).training
        stage = training["progress"]["stage"]
        return {stage: training["history"]["streams"][stage]}


def read_run(source: str) -> StoredRun:
    from gptoss_train.run.directory import CHECKPOINTS_DIR, RunDir

    folder = fetch_run_records(source, with_checkpoints=True)
    if folder.resolve().parent.name == CHECKPOINTS_DIR:
        folder = folder.resolve().parents[1]
    try:
        written = yaml.safe_load((folder / CONFIG_FILE).read_bytes())
        config = settings_from_dict(written, TrainConfig)
        config.data = restore_data_config(written.get("data", {}))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"source={source} has no {CONFIG_FILE}. Give a run folder.") from None
    except (OSError, yaml.YAMLError, UserError) as error:
        raise UserError(f"{folder / CONFIG_FILE} cannot be read: {error}") from None
    return StoredRun(config, RunDir(folder).saved_checkpoints(), folder)


def describe_step(
    start: DataStart,
    step: int,
    characters: int | None,
    report: ProgressFn,
    fingerprints: dict[str, str] | None = None,
    replaced: Sequence[Sequence[int]] = (),
) -> Iterator[str]:
    """Every line is safe for a terminal, and those of a document's text begin with a bar."""
    config, vocab_size = start.config, start.model.vocab_size
    stage, done = _stage_of(step, start.stages)
    preparation = DataPreparer(config.data, report)
    if start.history and stage.name in start.history.mixtures:
        assert isinstance(start.tokenizer, Tokenizer)
        corpus = rebuild_stage_corpus(preparation, start.tokenizer, vocab_size, stage, start.demand, start.history)
    else:
        scored = list_eval_sources(preparation, config.eval.sources, start.stages)
        corpus = prepare_run_corpus(
            preparation, start.tokenizer, vocab_size, start.remaining, scored, start.demand, start.history, start.parent
        )
    stream = corpus.stream(stage, config.seed)
    if (fingerprints or {}).get(stage.name, stream.fingerprint) != stream.fingerprint:
        raise UserError(
            f"The data of stage {stage.name} has changed since the run trained on it, so its rows would be others. "
            "Put it back, or say where it is now with data.paths=[...]."
        )
    substituted = count_substitutions(step, config.guard.skip_batches, replaced)
    first = first_sequence_index(stage, done, substituted)
    rows = [
        (stream.sequence(first + number), *stream.origin(first + number)) for number in range(stage.global_batch_size)
    ]
    origins = {}
    for name in {name for _, name, parts in rows if parts}:
        starts = (part.document_start for _, each, parts in rows if each == name for part in parts)
        origins[name] = find_document_origins(
            corpus.indexes[name], preparation.shard_inputs(name, corpus.indexes[name]), starts
        )

    counts = ", ".join(
        f"{count:,} of {label}" for label, count in sorted(Counter(row.entry for row, *_ in rows).items())
    )
    yield _line(
        f"Step {step:,} (stage {stage.name}, {done + 1:,} of {stage.steps:,}): {stage.global_batch_size:,} row(s) of "
        f"{stage.seq_len:,} tokens, {counts}"
    )
    if substituted:
        who = "guard.skip_batches" if step in config.guard.skip_batches else "A rollback"
        yield f"{who} has put this batch in place of the step's own."
    for number, (row, name, parts) in enumerate(rows, 1):
        padding = stage.seq_len - sum(row.lengths)
        yield ""
        yield _line(
            f"Row {number:,}: entry {row.entry}, source {name}" + f", {padding:,} tokens of padding" * bool(padding)
        )
        for at, (begin, end) in enumerate(pairwise((0, *accumulate(row.lengths)))):
            if parts:
                part, (label, document) = parts[at], origins[name][parts[at].document_start]
                yield _line(
                    f"  {label}, document {document:,}, tokens {part.offset + 1:,} to "
                    f"{part.offset + part.size:,} of {part.document_length:,}"
                )
            else:
                yield "  synthetic"
            if characters != 0:
                text = corpus.tokenizer.decode(row.tokens[begin:end])
                shown = text if characters is None or len(text) <= characters else f"{text[:characters]}[...]"
                yield from (f"    | {line}" for line in escape_control_characters(shown).split("\n"))


def _stage_of(step: int, stages: list[Stage]) -> tuple[Stage, int]:
    """And the steps that it has done before that one."""
    done = step - 1
    for stage in stages:
        if done < stage.steps:
            return stage, done
        done -= stage.steps
    raise UserError(f"step={step} is beyond the recipe, which has steps 1 to {sum(stage.steps for stage in stages)}.")


def _line(text: str) -> str:
    return escape_control_characters(text).replace("\n", "\\n")
