"""Prepares the data of a training run, under the rule that held-out text is never trained on.

Whatever any source of any stage holds out is dropped from the stages that are left, and stays held out for the rest of
the run, even if the source is later changed or removed. Text that is newly held out is first compared with all that the
weights were already trained on. The result is written into a `DataRecord`, from which the next launch continues.

The package's docstring defines the terms, such as table, slice and launch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gptoss_train.config.data import TokenizerConfig, source_key
from gptoss_train.config.stages import Stage
from gptoss_train.data.cache import digest
from gptoss_train.data.corpus import Corpus
from gptoss_train.data.history import DataHistory
from gptoss_train.data.pipeline import (
    drop_held_out,
    exclude_from_held_out,
    list_stage_sources,
    open_sources,
    report_sources,
)
from gptoss_train.data.preparation.duplicates import concatenate_hashes
from gptoss_train.data.preparation.overlap import HeldOutSet, HeldOutText
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.record import DataRecord, HeldOutRecord, StageRecord, TableRecord
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.data.trained_text import (
    TrainedText,
    find_held_out_causing_drops,
    find_held_out_text,
    find_trained_text,
    reopen_source,
)
from gptoss_train.errors import UserError
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

# With these settings of a source, a user chooses its held-out text. Their order is part of a stored digest.
_HELD_OUT_SETTINGS = (
    "paths",
    "val_paths",
    "val_fraction",
    "max_tokens",
    "text_field",
    "dataset",
    "name",
    "val_split",
    "split",
)


def prepare_run_corpus(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    stages: Sequence[Stage],
    scored: Iterable[str],
    demand: DataDemand | None,
    history: DataHistory | None = None,
    parent: DataHistory | None = None,
    summaries: bool = True,
    add_checksums: bool = False,
) -> Corpus:
    """Prepare the data of a run's remaining `stages`, and return it as a corpus that has the run's `DataRecord`.

    Args:
        preparer: Has the data settings, the cache and the callback for progress.
        tokenizer: The tokenizer that came with the weights, or else the settings for making one.
        vocab_size: The rows of the model's embedding.
        stages: The stages from the current one on.
        scored: The sources that every evaluation scores.
        demand: The slices that the run needs, or None if it takes whole sources.
        history: The data history of the checkpoint from which the run resumes.
        parent: For a new run, the data history of the checkpoint of init_from.
        summaries: Whether to report the summary of each source that is new in the cache.
        add_checksums: Whether an index in the cache that has no checksums is built again with them.

    Raises:
        UserError: If held-out text was already trained on, has changed unasked, or is gone and cannot be kept out.
    """
    opened, new_sources = open_sources(
        preparer=preparer,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        trained=list_stage_sources(stages),
        scored=scored,
        add_checksums=add_checksums,
        demand=demand,
    )
    opened.check_has_held_out(opened.scored)
    try:
        corpus = _HeldOutTracker(
            preparer=preparer,
            corpus=opened,
            stages=stages,
            history=history,
            parent=parent,
            run_checks=True,
        ).apply()
    except UserError:
        unchecked = _apply_unchecked_if_stage_changed(preparer, opened, stages, history)
        if unchecked is None:
            raise
        corpus = unchecked

    if summaries:
        report_sources(corpus, new_sources, preparer.report)
    return corpus


def rebuild_stage_corpus(
    preparer: DataPreparer,
    tokenizer: Tokenizer,
    vocab_size: int,
    stage: Stage,
    demand: DataDemand | None,
    history: DataHistory,
) -> Corpus:
    """Return the corpus of a stage that has begun, exactly as its run trained on it.

    Nothing is newly held out or checked. Only what the run's record says that it dropped is dropped again.

    Args:
        preparer: Has the run's data settings.
        tokenizer: The run's tokenizer.
        vocab_size: The rows of the model's embedding.
        stage: The stage, which may be finished.
        demand: The run's demand, which has the slices of that stage, or None if it takes whole sources.
        history: The data history of a checkpoint from that stage or from a later one.
    """
    if demand:
        demand = replace(demand, stages=[stage], current_stage=stage.name)
    corpus, _ = open_sources(
        preparer=preparer,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        trained=stage.sources,
        demand=demand,
    )
    held_out = find_held_out_causing_drops(preparer, tokenizer, history)
    corpus, _ = drop_held_out(preparer, corpus, corpus.indexes, held_out)
    return corpus


def _apply_unchecked_if_stage_changed(
    preparer: DataPreparer,
    opened: Corpus,
    stages: Sequence[Stage],
    history: DataHistory | None,
) -> Corpus | None:
    """Skip the checks of held-out text if they failed only because the current stage's training text has changed.

    Changed training files also change the text that is split off them, so an error about held-out text would hide the
    real cause. The resume finds the changed training text in the corpus that this returns, and refuses it there.

    Returns:
        The unchecked corpus, or None if the stage's training text is the same and the error stands.
    """
    if history is None or history.record is None:
        return None

    recorded = history.record.stages[history.stage]
    if recorded.inputs == _stage_digest(opened, stages[0]):
        return None

    corpus = _HeldOutTracker(
        preparer=preparer,
        corpus=opened,
        stages=stages,
        history=history,
        parent=None,
        run_checks=False,
    ).apply()
    if _stage_digest(corpus, stages[0]) == recorded.rows:
        return None
    return corpus


@dataclass
class _TrackedText:
    """A held-out text with its record. `text` is None if its documents cannot be found."""

    record: HeldOutRecord
    text: HeldOutText | None


class _HeldOutTracker:
    """Works out what one launch holds out, and makes the run's record. Each instance is applied once.

    `apply` takes these steps:

    1. Hold out the text of this launch's sources, and compare it with what the run held out before.
    2. Go on holding out the earlier texts that no source of this launch has.
    3. Refuse newly held-out text that the weights were already trained on.
    4. Drop all held-out text from the training tables of the stages that are left.

    Args:
        preparer: Has the data settings and the cache.
        corpus: The sources of this launch, with nothing dropped yet.
        stages: The stages from the current one on.
        history: The data history of the checkpoint from which the run resumes.
        parent: For a new run, the data history of the checkpoint of init_from.
        run_checks: Whether to refuse held-out text that has changed, was trained on, or is gone.
    """

    def __init__(
        self,
        preparer: DataPreparer,
        corpus: Corpus,
        stages: Sequence[Stage],
        history: DataHistory | None,
        parent: DataHistory | None,
        run_checks: bool,
    ) -> None:
        self._preparer = preparer
        self._corpus = corpus
        self._tokenizer = corpus.tokenizer
        self._stages = stages
        self._history = history
        self._parent = parent
        self._run_checks = run_checks
        self._input_digests = {stage.name: _stage_digest(corpus, stage) for stage in stages}

        self._held_out: dict[str, _TrackedText] = {}  # By source.
        self._replaced: list[_TrackedText] = []  # What sources held out before they were changed.
        self._begun_stages: dict[str, StageRecord] = {}
        self._inherited: list[TableRecord] = []
        self._reopened: dict[str, Corpus] = {}  # For a run with no record, the sources that only finished stages use.
        self._notes: list[str] = []  # They are reported once every check has passed.
        if history and history.record:
            self._begun_stages = {name: history.record.stages[name] for name in history.mixtures}
            self._inherited = history.record.inherited

    def apply(self) -> Corpus:
        """Return the corpus without any held-out text in its training tables, and with its record."""
        history = self._history
        has_record = history is not None and history.record is not None
        earlier_records = self._list_earlier_records()
        newly_held_out = self._track_current_sources(earlier_records)
        if has_record:
            self._track_earlier_texts(earlier_records)
        elif history:
            newly_held_out += self._track_finished_sources(history)

        # A run's first record must list what its weights have seen, even if nothing is newly held out.
        has_trained_weights = history is not None or self._parent is not None
        if self._run_checks and has_trained_weights and (newly_held_out or not has_record):
            self._check_not_trained(newly_held_out)

        corpus, overlapping_texts = self._drop_held_out()
        if self._rebuild_missing_texts(corpus):
            corpus, overlapping_texts = self._drop_held_out()
        self._report()
        return replace(corpus, record=self._make_record(corpus, overlapping_texts))

    def _list_earlier_records(self) -> list[HeldOutRecord]:
        """List what the run has held out so far, oldest first, with `was_scored` brought up to date."""
        if self._history is None or self._history.record is None:
            return []

        data_record = self._history.record
        scored_sources = {*self._history.sources(), *data_record.scored}
        records = list(data_record.replaced)
        for name, record in data_record.held_out.items():
            records.append(replace(record, was_scored=record.was_scored or name in scored_sources))
        return records

    def _track_current_sources(self, earlier_records: list[HeldOutRecord]) -> list[str]:
        """Hold out the text of this launch's sources. Returns those whose held-out text is new to the run."""
        earlier_by_content = {record.fingerprint: record for record in earlier_records}
        earlier_by_source = {record.table.source: record for record in earlier_records}
        newly_held_out = []
        for name in self._corpus.indexes:
            tracked = self._make_tracked_text(self._corpus, name)
            self._held_out[name] = tracked
            fingerprint = tracked.record.fingerprint

            previous = earlier_by_source.get(name)
            if previous is None or previous.fingerprint != fingerprint:
                if previous and previous.was_scored and self._run_checks:
                    self._check_change_was_asked_for(name, previous, tracked.record)
                # The run may have held out the same text under another name.
                previous = earlier_by_content.get(fingerprint)

            if previous:
                tracked.record = replace(
                    tracked.record,
                    has_dropped=previous.has_dropped,
                    was_scored=previous.was_scored,
                    unchecked=previous.unchecked,
                )
                self._exclude_documents(name, previous.skipped)
            elif self._corpus.held_out_table(name):
                newly_held_out.append(name)
        return newly_held_out

    def _make_tracked_text(self, corpus: Corpus, name: str) -> _TrackedText:
        """Describe what a source of `corpus` holds out."""
        text = corpus.held_out_text(name)
        config = corpus.data.settings_of(name)
        settings = [getattr(config, key) for key in _HELD_OUT_SETTINGS]
        tokenizer_fingerprint = corpus.tokenizer.fingerprint_for(self._preparer.sources.kind(name))
        is_whole_table = text.documents is corpus.indexes[name].held_out
        record = HeldOutRecord(
            table=TableRecord.from_table(name, text.documents),
            fingerprint=text.documents.fingerprint,
            choice=digest(settings, config.revision, tokenizer_fingerprint, is_whole_table),
            cut_hash=text.cut_hash,
            cut_at=text.cut_at,
            is_share=text.is_share,
            is_exact=text.is_exact,
        )
        return _TrackedText(record, text)

    def _check_change_was_asked_for(self, name: str, previous: HeldOutRecord, current: HeldOutRecord) -> None:
        """Refuse a scored source whose held-out text has changed since the last launch while its settings have not."""
        assert self._history is not None
        step = self._history.step
        if previous.choice == current.choice:
            raise UserError(
                f"The held-out text of the source '{name}' has changed since step {step}: its settings are "
                "the same, but the text in its files is not. Put it back. To score other text from here on, give that "
                f"text another path and name it in {source_key(name)}.val_paths."
            )

        self._notes.append(
            f"Changed from step {step + 1} on: the held-out text of '{name}'. Its scores cannot be "
            "compared with the earlier ones."
        )

    def _track_earlier_texts(self, earlier_records: list[HeldOutRecord]) -> None:
        """Keep holding out each earlier text that was scored or caused drops, even if its source is gone."""
        assert self._history is not None
        current_fingerprints = {tracked.record.fingerprint for tracked in self._held_out.values()}
        for record in reversed(earlier_records):
            if not record.was_scored and not record.has_dropped:
                continue

            name = record.table.source
            if name in self._held_out and record.fingerprint in current_fingerprints:
                continue

            text = find_held_out_text(record, self._preparer, self._tokenizer, self._history)
            if name in self._held_out:
                self._replaced.insert(0, _TrackedText(record, text))
            else:
                self._held_out[name] = _TrackedText(record, text)

    def _track_finished_sources(self, history: DataHistory) -> list[str]:
        """For a run with no record, hold out the text of the sources that only finished stages use, and list them."""
        for name in history.sources():
            if name in self._held_out:
                continue

            corpus = reopen_source(self._preparer, self._tokenizer, history, name)
            if corpus:
                self._held_out[name] = self._make_tracked_text(corpus, name)
                self._reopened[name] = corpus
        return list(self._reopened)

    def _check_not_trained(self, names: list[str]) -> None:
        """Refuse these sources' held-out text if it was trained on. With data.val_skip_trained, skip such documents."""
        trained_texts = self._find_and_record_trained_text()
        texts = _available_texts(self._held_out[name] for name in names)

        # One pass with all texts together finds the few tables against which each must be compared by itself.
        all_held_out = self._make_held_out_set(texts)
        overlapping = []
        for trained in trained_texts:
            if trained.documents is None:
                self._handle_missing_trained_text(trained, names)
            elif len(all_held_out.find_in_table(trained.documents)):
                overlapping.append(trained)
        if overlapping:
            for text in texts:
                self._check_text_not_trained(text, overlapping)

    def _check_text_not_trained(self, text: HeldOutText, trained_texts: list[TrainedText]) -> None:
        """Refuse or skip the documents of one held-out text that occur in any of `trained_texts`."""
        held_out = self._make_held_out_set([text])
        matching_texts = []
        hash_arrays = []
        for trained in trained_texts:
            assert trained.documents is not None
            hashes = held_out.find_in_table(trained.documents)
            if len(hashes):
                matching_texts.append(trained)
                hash_arrays.append(hashes)

        if not matching_texts:
            return

        trained_hashes = np.unique(concatenate_hashes(hash_arrays))
        count = int(np.isin(text.hashes(), trained_hashes).sum())
        if not self._corpus.data.val_skip_trained:
            raise self._already_trained_error(text, count, matching_texts[0])

        self._exclude_documents(text.source, trained_hashes.tolist())
        self._notes.append(
            f"{count:,} of the {len(text.documents):,} held-out document(s) of '{text.source}' were already "
            "trained on, and are never scored."
        )

    def _find_and_record_trained_text(self) -> list[TrainedText]:
        """Find what the weights were trained on. If the run's record does not have that yet, it is added."""
        if self._parent:
            trained_texts = find_trained_text(
                history=self._parent,
                tokenizer=self._tokenizer,
                preparer=self._preparer,
                is_own_run=False,
            )
            self._inherited = list(dict.fromkeys(trained.record for trained in trained_texts))
            return trained_texts

        assert self._history is not None
        trained_texts = find_trained_text(
            history=self._history,
            tokenizer=self._tokenizer,
            preparer=self._preparer,
            is_own_run=True,
        )
        if self._history.record is None:
            for stage in self._history.mixtures:
                tables = [trained.record for trained in trained_texts if trained.stage == stage]
                self._begun_stages[stage] = StageRecord(tables)
        return trained_texts

    def _handle_missing_trained_text(self, trained: TrainedText, names: list[str]) -> None:
        """Deal with a trained table that is gone, so that the held-out text of `names` cannot be compared with it.

        That is an error for a table in the run's own record. Older checkpoints and the weights of other runs may come
        without their data, so for those the source is only listed as `unchecked`, which gives a warning.
        """
        source = trained.record.source
        if self._history and trained.stage and trained.record.fingerprint:
            key = source_key(names[0])
            raise UserError(
                f"The source '{names[0]}' now holds out text that stage {trained.stage} may have trained on. That "
                f"cannot be checked, as the text of its source '{source}' is gone or has changed. Put it back, or hold "
                f"out nothing new: {key}.val_fraction=0, with no {key}.val_paths."
            )

        for name in names:
            tracked = self._held_out[name]
            unchecked = sorted({*tracked.record.unchecked, source})
            tracked.record = replace(tracked.record, unchecked=unchecked)

    def _already_trained_error(self, text: HeldOutText, count: int, trained: TrainedText) -> UserError:
        """Return the error for `count` held-out documents that were trained on, some of them in `trained`."""
        history = self._history or self._parent
        assert history is not None
        trained_by = f"stage {trained.stage}" if trained.stage else "the run that its weights came from"
        return UserError(
            f"{count:,} of the {len(text.documents):,} held-out document(s) of the source '{text.source}' were already "
            f"trained on: {history.checkpoint} had them in the source '{trained.record.source}' of {trained_by}. A "
            "score on them would be too good. Add data.val_skip_trained=true to go on and score only the others, or "
            f"hold out other text with {source_key(text.source)}.val_paths, or train new weights, which never see them."
        )

    def _exclude_documents(self, name: str, hashes: list[int]) -> None:
        """Take the documents with these hashes out of a source's held-out text, and note them in its record."""
        if not hashes:
            return

        hash_array = np.array(hashes, np.uint64)
        if name in self._corpus.indexes:
            self._corpus = exclude_from_held_out(self._preparer, self._corpus, name, hash_array)
            corpus = self._corpus
        else:
            corpus = exclude_from_held_out(self._preparer, self._reopened[name], name, hash_array)

        documents = corpus.held_out_table(name)
        tracked = self._held_out[name]
        assert tracked.text is not None
        tracked.record = replace(tracked.record, table=TableRecord.from_table(name, documents), skipped=hashes)
        tracked.text = replace(tracked.text, documents=documents)

    def _drop_held_out(self) -> tuple[Corpus, set[str]]:
        """Drop every tracked text from the training tables. Returns the corpus, and the keys of the texts found."""
        texts = _available_texts([*self._held_out.values(), *self._replaced])
        trained = list_stage_sources(self._stages)
        return drop_held_out(self._preparer, self._corpus, trained, self._make_held_out_set(texts))

    def _make_held_out_set(self, texts: list[HeldOutText]) -> HeldOutSet:
        return self._preparer.make_held_out_set(texts, self._tokenizer)

    def _rebuild_missing_texts(self, corpus: Corpus) -> bool:
        """Prepare again the held-out texts that the cache has lost, if needed. Returns whether that was done.

        It is not needed if the record lists all training tables of `corpus`, since an earlier launch has then already
        dropped the held-out text from them.
        """
        history = self._history
        missing = {name: tracked for name, tracked in self._held_out.items() if tracked.text is None}
        if not missing or history is None or history.record is None or not self._run_checks:
            return False

        recorded = _table_fingerprints(stage.tables for stage in history.record.stages.values())
        current = _table_fingerprints(_stage_tables(corpus, stage) for stage in self._stages)
        if current <= recorded:
            return False

        for name, tracked in missing.items():
            tracked.text = find_held_out_text(
                record=tracked.record,
                preparer=self._preparer,
                tokenizer=self._tokenizer,
                history=history,
                may_rebuild=True,
            )
            if tracked.text is None and name in history.sources():
                raise UserError(
                    f"The held-out text of the source '{name}' is gone or has changed, so it cannot be kept out of "
                    "the stages that are left. Put it back, or choose a new run.dir, with "
                    f"init_from={history.checkpoint} to keep the weights."
                )
        return True

    def _report(self) -> None:
        """Report the notes, and warn of each trained source with which held-out text could not be compared."""
        for note in self._notes:
            self._preparer.report(note)
        unchecked_sources: set[str] = set()
        for tracked in self._held_out.values():
            unchecked_sources.update(tracked.record.unchecked)
        for source in sorted(unchecked_sources):
            logger.warning(
                f"The weights were trained on a source '{source}' that is not prepared here, so it is not known "
                "whether that had any of the held-out text. If it had, the held-out losses are too good."
            )

    def _make_record(self, corpus: Corpus, overlapping_texts: set[str]) -> DataRecord:
        """Return the run's record. `overlapping_texts` has the keys of the texts for which documents were dropped."""

        def final_record(tracked: _TrackedText) -> HeldOutRecord:
            if tracked.text is not None and tracked.text.key in overlapping_texts:
                return replace(tracked.record, has_dropped=True)
            return tracked.record

        stages = dict(self._begun_stages)
        for stage in self._stages:
            stages[stage.name] = StageRecord(
                tables=_stage_tables(corpus, stage),
                inputs=self._input_digests[stage.name],
                rows=_stage_digest(corpus, stage),
            )
        return DataRecord(
            tokenizer=self._tokenizer.fingerprint,
            held_out={name: final_record(tracked) for name, tracked in self._held_out.items()},
            replaced=[final_record(tracked) for tracked in self._replaced],
            scored=list(corpus.scored),
            stages=stages,
            inherited=self._inherited,
        )


def _available_texts(tracked_texts: Iterable[_TrackedText]) -> list[HeldOutText]:
    """Return the texts whose documents have been found."""
    return [tracked.text for tracked in tracked_texts if tracked.text]


def _table_fingerprints(table_lists: Iterable[list[TableRecord]]) -> set[str]:
    return {table.fingerprint for tables in table_lists for table in tables}


def _stage_tables(corpus: Corpus, stage: Stage) -> list[TableRecord]:
    """Describe the distinct tables that a stage trains on."""
    records = []
    for label, entry in corpus.entry_tables(stage).items():
        min_length = stage.mixture[label].min_length
        records += [TableRecord.from_table(entry.source, table, min_length) for table in entry.tables]
    return list(dict.fromkeys(records))


def _stage_digest(corpus: Corpus, stage: Stage) -> str:
    """Return a digest of the documents in the first slice of each entry of a stage."""
    entries = corpus.entry_tables(stage)
    fingerprints = []
    for label in sorted(entries):
        first_table = entries[label].tables[0]
        fingerprints.append(first_table.with_min_length(stage.mixture[label].min_length).fingerprint)
    return digest(fingerprints)
