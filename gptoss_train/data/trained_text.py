"""Finds again the text that a checkpoint's run trained on or held out, so that new text can be compared with it.

A checkpoint's `DataRecord` (record.py) names the tables of those documents. A table that the cache has lost is prepared
again from the run's settings, and is accepted if it has the recorded fingerprint. An older checkpoint has no record, so
its sources are opened from its settings alone. The functions for that case have "unrecorded" in their names.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gptoss_train.data.corpus import Corpus
from gptoss_train.data.history import DataHistory
from gptoss_train.data.pipeline import drop_held_out, exclude_from_held_out, open_sources
from gptoss_train.data.preparation.overlap import HeldOutSet, HeldOutText
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.shard_builder import total_size
from gptoss_train.data.record import DataRecord, HeldOutRecord, TableRecord
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.store.index import DocumentTable
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import is_url

# Another run's files are tokenized again only up to this size, which takes about a minute of CPU time.
_MAX_RETOKENIZED_BYTES = 64 * 10**6


@dataclass(frozen=True)
class TrainedText:
    """One table of documents that some weights were trained on.

    Attributes:
        stage: The stage that trained on it, or None if the weights saw it before the run, through init_from.
        record: The table's fingerprint and path.
        documents: The documents that were long enough to be used, or None if the table cannot be found.
    """

    stage: str | None
    record: TableRecord
    documents: DocumentTable | None


def find_trained_text(
    history: DataHistory,
    tokenizer: Tokenizer,
    preparer: DataPreparer,
    is_own_run: bool,
) -> list[TrainedText]:
    """Find the tables of every stage of a run that has begun, and those of the runs that its weights came from.

    Args:
        history: The data history of one of the run's checkpoints.
        tokenizer: The tokenizer in use.
        preparer: The preparer of the present command.
        is_own_run: Whether `preparer` has the settings of that same run. A recorded table that the cache has lost is
            then prepared again. For another run, that is done only if it is cheap.

    Returns:
        One entry for each table, including the tables that cannot be found.
    """
    if history.record is None:
        corpora = _reopen_unrecorded_sources(history, tokenizer, preparer, is_own_run)
        return list(_list_unrecorded_tables(history, corpora))

    @cache
    def rebuild_tables(source: str) -> dict[str, DocumentTable]:
        rebuilder = preparer if is_own_run else _make_preparer_if_cheap(history, preparer)
        if rebuilder is None:
            return {}
        return _rebuild_training_tables(rebuilder, tokenizer, history, source)

    texts = []
    for record, stage in _list_recorded_tables(history, history.record).items():
        table = None
        if record.fingerprint:
            table = record.find(preparer.cache.root, tokenizer)
            if table is None and stage:
                table = rebuild_tables(record.source).get(record.fingerprint)
        documents = None if table is None else table.with_min_length(record.min_length)
        texts.append(TrainedText(stage, record, documents))
    return texts


def find_held_out_text(
    record: HeldOutRecord,
    preparer: DataPreparer,
    tokenizer: Tokenizer,
    history: DataHistory,
    may_rebuild: bool = False,
) -> HeldOutText | None:
    """Find a held-out text that the checkpoint of `history` has recorded. Returns None if it is gone or has changed.

    `preparer` and `tokenizer` are the run's own. With `may_rebuild`, the source is prepared again if the cache has lost
    the text.
    """
    name = record.table.source
    documents = record.table.find(preparer.cache.root, tokenizer)
    if documents is None and may_rebuild:
        corpus = reopen_source(preparer, tokenizer, history, name, may_tokenize=True, with_slices=False)
        if corpus and corpus.held_out_table(name).fingerprint == record.fingerprint:
            skipped = np.array(record.skipped, np.uint64)
            corpus = exclude_from_held_out(preparer, corpus, name, skipped)
            documents = corpus.held_out_table(name)

    if documents is None:
        return None

    return HeldOutText(
        source=name,
        documents=documents,
        cut_hash=record.cut_hash,
        cut_at=record.cut_at,
        is_share=record.is_share,
        is_exact=record.is_exact,
    )


def find_held_out_causing_drops(preparer: DataPreparer, tokenizer: Tokenizer, history: DataHistory) -> HeldOutSet:
    """Find the held-out texts whose copies a run has dropped from its training tables."""
    records = history.record.list_held_out_causing_drops() if history.record else []
    texts = [find_held_out_text(record, preparer, tokenizer, history, may_rebuild=True) for record in records]
    return preparer.make_held_out_set([text for text in texts if text], tokenizer)


def reopen_source(
    preparer: DataPreparer,
    tokenizer: Tokenizer,
    history: DataHistory,
    name: str,
    may_tokenize: bool = False,
    with_slices: bool = True,
) -> Corpus | None:
    """Open one source as a run took it, with nothing dropped from it.

    Args:
        preparer: Has the run's data settings and the cache.
        tokenizer: The run's tokenizer.
        history: The data history of a checkpoint of the run, which has its slices.
        name: The source.
        may_tokenize: Whether to tokenize what the cache lacks.
        with_slices: Whether the tables of the run's slices are needed, and not only the held-out text.

    Returns:
        A corpus of that one source, or None if its inputs are gone, or would need tokenizing without `may_tokenize`.
    """
    slices = (history.slices or {}).get(name)
    demand = None
    if slices:
        demand = DataDemand(stages=[], assigned={name: slices}, needs_all_assigned=with_slices)
    try:
        if not may_tokenize and not preparer.sources.find_prepared(name):
            has_partial_index = slices and preparer.find_index(name, tokenizer, slices.blocks)
            if not has_partial_index and not preparer.find_index(name, tokenizer):
                return None
        corpus, _ = open_sources(
            preparer=preparer,
            tokenizer=tokenizer,
            vocab_size=tokenizer.size,
            trained=[],
            scored=[name],
            demand=demand,
        )
    except UserError:
        return None
    return corpus


def _list_recorded_tables(history: DataHistory, record: DataRecord) -> dict[TableRecord, str | None]:
    """Map each table that the weights have seen to the first stage that trained on it, or to None if inherited."""
    stage_by_table: dict[TableRecord, str | None] = {}
    for stage in history.mixtures:
        for table in record.stages[stage].tables:
            stage_by_table.setdefault(table, stage)
    for table in record.inherited:
        stage_by_table.setdefault(table, None)
    return stage_by_table


def _rebuild_training_tables(
    preparer: DataPreparer,
    tokenizer: Tokenizer,
    history: DataHistory,
    name: str,
) -> dict[str, DocumentTable]:
    """Prepare a source's training tables again, without what the run dropped. Returns them by their fingerprints."""
    corpus = reopen_source(preparer, tokenizer, history, name, may_tokenize=True)
    if corpus is None:
        return {}
    held_out = find_held_out_causing_drops(preparer, tokenizer, history)
    corpus, _ = drop_held_out(preparer, corpus, [name], held_out)
    return {table.fingerprint: table for table in corpus.trained_tables(name).values()}


def _make_preparer_if_cheap(history: DataHistory, current: DataPreparer) -> DataPreparer | None:
    """Return a preparer of the sources of another run, or None unless their files are local and small.

    It has the data settings in `history`, but the cache and the workers of `current`. It reports no progress.
    """
    names = set(history.sources())
    if history.record:
        names.update(record.table.source for record in history.record.list_held_out_causing_drops())
    try:
        data = replace(history.data(), cache_dir=current.data.cache_dir, workers=current.data.workers)
    except UserError:
        return None
    preparer = DataPreparer(data, report=lambda _: None)
    if not all(_is_local(preparer, name) for name in names):
        return None

    size = 0
    for name in names:
        # A source that is gone costs nothing.
        with suppress(UserError):
            if not preparer.sources.find_prepared(name):
                size += sum(map(total_size, preparer.sources.open_raw(name).inputs()))
    return preparer if size <= _MAX_RETOKENIZED_BYTES else None


def _is_local(preparer: DataPreparer, name: str) -> bool:
    """Return whether a source can be looked at without the network."""
    config = preparer.data.settings_of(name)
    # The main source's paths count too, as a prepared folder there may bring this source.
    paths = [*config.paths, *config.val_paths, *preparer.data.paths]
    return not config.dataset and not any(map(is_url, paths))


def _reopen_unrecorded_sources(
    history: DataHistory,
    tokenizer: Tokenizer,
    current: DataPreparer,
    is_own_run: bool,
) -> dict[str, Corpus | None]:
    """Open the sources of a checkpoint that has no record, as far as they are already prepared or cheap.

    Returns:
        A corpus of one source for each name, or None if that cannot be opened. A source that would need the network may
        be missing altogether.
    """
    corpora: dict[str, Corpus | None] = {}
    with suppress(UserError):
        preparer = current if is_own_run else DataPreparer(history.data(), report=lambda _: None)
        for name in history.sources():
            if is_own_run or _is_local(preparer, name):
                corpora[name] = reopen_source(preparer, tokenizer, history, name)

        missing = [name for name, corpus in corpora.items() if corpus is None]
        if missing and not is_own_run:
            rebuilder = _make_preparer_if_cheap(history, current)
            if rebuilder:
                for name in missing:
                    corpora[name] = reopen_source(rebuilder, tokenizer, history, name, may_tokenize=True)
    return corpora


def _list_unrecorded_tables(history: DataHistory, corpora: dict[str, Corpus | None]) -> Iterator[TrainedText]:
    """Yield what each entry of a checkpoint with no record trained on. `corpora` has one source each, by name."""
    for stage, mixture in history.mixtures.items():
        for label, entry in mixture.items():
            name = str(entry.source)
            corpus = corpora.get(name)
            tables = corpus.tables(name, stage, label) if corpus else []
            if not tables or _have_slices_changed(tables, history, name, stage, label):
                yield TrainedText(stage, TableRecord(name, fingerprint="", path=""), documents=None)
                continue
            for table in tables:
                record = TableRecord.from_table(name, table, entry.min_length)
                yield TrainedText(stage, record, table.with_min_length(entry.min_length))


def _have_slices_changed(
    tables: list[DocumentTable],
    history: DataHistory,
    name: str,
    stage: str,
    label: str,
) -> bool:
    """Return whether an entry's tables differ from the fingerprints of its slices, stored from format 4 on."""
    source_slices = (history.slices or {}).get(name)
    if source_slices is None:
        return False
    entry_slices = source_slices.stages.get(stage, {}).get(label, [])
    pairs = zip(entry_slices, tables, strict=False)
    return any(part.fingerprint != table.fingerprint for part, table in pairs)
