"""Finding the text that a checkpoint's run trained on or held out, from its record or else from its settings."""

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
from gptoss_train.data.record import HeldOutRecord, TableRecord
from gptoss_train.data.slices import DataDemand
from gptoss_train.data.store.index import DocumentTable
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import is_url

_CHEAP_BYTES = 64 * 10**6  # of another run's files, which are tokenized again in about a minute of CPU time


@dataclass(frozen=True)
class TrainedText:
    """One table of documents that some weights were trained on."""

    stage: str | None  # None for what came before the run, through init_from
    record: TableRecord  # with no fingerprint if only its source is known
    documents: DocumentTable | None  # None if it cannot be found


def find_trained_text(
    history: DataHistory, tokenizer: Tokenizer, preparer: DataPreparer, is_own_run: bool
) -> list[TrainedText]:
    """Find the tables of every stage that has begun, and those of the run's ancestors.

    A recorded table that the cache has lost is prepared again if `preparation` is the run's own, or if that is cheap.
    """
    if history.record is None:
        return list(_from_settings(history, tokenizer, preparer, is_own_run))

    @cache
    def made_again(source: str) -> dict[str, DocumentTable]:
        maker = preparer if is_own_run else _cheap_preparation(history, preparer)
        return _make_again(maker, tokenizer, history, source) if maker else {}

    listed: dict[TableRecord, str | None] = {}
    for stage in history.mixtures:
        listed |= {table: stage for table in history.record.stages[stage].tables if table not in listed}
    listed |= {table: None for table in history.record.inherited if table not in listed}
    found = []
    for record, trainer in listed.items():
        table = record.find(preparer.cache, tokenizer) if record.fingerprint else None
        if table is None and trainer and record.fingerprint:
            table = made_again(record.source).get(record.fingerprint)
        found.append(TrainedText(trainer, record, None if table is None else table.with_min_length(record.min_length)))
    return found


def find_held_out(
    record: HeldOutRecord, preparer: DataPreparer, tokenizer: Tokenizer, history: DataHistory, reopen: bool = False
) -> HeldOutText | None:
    """Find a recorded held-out text. With `reopen`, its source is prepared again if the cache has lost it."""
    name = record.table.source
    documents = record.table.find(preparer.cache, tokenizer)
    if documents is None and reopen:
        corpus = reopen_source(preparer, tokenizer, history, name, may_tokenize=True, with_slices=False)
        if corpus and corpus.held_out_table(name).fingerprint == record.fingerprint:
            skipped = np.array(record.skipped, np.uint64)
            documents = exclude_from_held_out(preparer, corpus, name, skipped).held_out_table(name)
    if documents is None:
        return None
    return HeldOutText(name, documents, record.cut_hash, record.cut_at, record.is_share, record.is_exact)


def reopen_source(
    preparer: DataPreparer,
    tokenizer: Tokenizer,
    history: DataHistory,
    name: str,
    may_tokenize: bool = False,
    with_slices: bool = True,
) -> Corpus | None:
    """Open one source as a run took it. Returns None if its inputs are gone, or are not tokenized and may not be."""
    slices = (history.slices or {}).get(name)
    demand = DataDemand([], {name: slices}, with_taken=with_slices) if slices else None
    try:
        if not may_tokenize and not preparer.sources.find_prepared(name):
            has_sample = slices and preparer.find_index(name, tokenizer, slices.blocks)
            if not has_sample and not preparer.find_index(name, tokenizer):
                return None
        return open_sources(preparer, tokenizer, tokenizer.size, [], [name], False, demand)[0]
    except UserError:
        return None


def _cheap_preparation(history: DataHistory, current: DataPreparer) -> DataPreparer | None:
    """Return a preparer of another run's sources in the current cache, if their files are local and small."""
    names = set(history.sources())
    if history.record:
        held_out = [*history.record.held_out.values(), *history.record.replaced]
        names.update(each.table.source for each in held_out if each.has_dropped)
    try:
        data = replace(history.data(), cache_dir=current.data.cache_dir, workers=current.data.workers)
    except UserError:
        return None
    preparer = DataPreparer(data, lambda _: None)
    if not all(_is_local(preparer, name) for name in names):
        return None
    size = 0
    for name in names:
        with suppress(UserError):  # a source that is gone costs nothing
            if not preparer.sources.find_prepared(name):
                size += sum(item.size for side in preparer.sources.open_raw(name).inputs() for item in side)
    return preparer if size <= _CHEAP_BYTES else None


def _from_settings(
    history: DataHistory, tokenizer: Tokenizer, current: DataPreparer, is_own_run: bool
) -> Iterator[TrainedText]:
    """Yield what a checkpoint with no record was trained on, as far as its sources are prepared or cheap."""
    corpora: dict[str, Corpus | None] = {}
    with suppress(UserError):
        preparer = current if is_own_run else DataPreparer(history.data(), lambda _: None)
        for name in history.sources():
            if is_own_run or _is_local(preparer, name):
                corpora[name] = reopen_source(preparer, tokenizer, history, name)
        missing = [name for name, corpus in corpora.items() if corpus is None]
        if missing and not is_own_run and (cheap := _cheap_preparation(history, current)):
            corpora |= {name: reopen_source(cheap, tokenizer, history, name, may_tokenize=True) for name in missing}
    for stage, mixture in history.mixtures.items():
        for label, entry in mixture.items():
            name = str(entry.source)
            tables = corpus.tables(name, stage, label) if (corpus := corpora.get(name)) else []
            if not tables or _has_changed(tables, history, stage, label):
                yield TrainedText(stage, TableRecord(name, "", ""), None)
                continue
            for table in tables:
                record = TableRecord.of(name, table, entry.min_length)
                yield TrainedText(stage, record, table.with_min_length(entry.min_length))


def _is_local(preparer: DataPreparer, name: str) -> bool:
    """Return whether a source can be looked at without the network."""
    config = preparer.data.settings_of(name)
    return not config.dataset and not any(map(is_url, [*config.paths, *config.val_paths, *preparer.data.paths]))


def _has_changed(tables: list[DocumentTable], history: DataHistory, stage: str, label: str) -> bool:
    """Compare an entry's tables with its slices, whose fingerprints checkpoints have from format 4 on."""
    source = (history.slices or {}).get(str(history.mixtures[stage][label].source))
    parts = source.stages.get(stage, {}).get(label, []) if source else []
    return any(part.fingerprint != table.fingerprint for part, table in zip(parts, tables, strict=False))


def _make_again(
    preparer: DataPreparer, tokenizer: Tokenizer, history: DataHistory, name: str
) -> dict[str, DocumentTable]:
    """Prepare a source's training tables again, without what the run dropped. Returns them by their fingerprints."""
    if (corpus := reopen_source(preparer, tokenizer, history, name, may_tokenize=True)) is None:
        return {}
    texts = find_dropping_texts(preparer, tokenizer, history)
    corpus, _ = drop_held_out(preparer, corpus, [name], texts)
    return {table.fingerprint: table for table in corpus.trained_tables(name).values()}


def find_dropping_texts(preparer: DataPreparer, tokenizer: Tokenizer, history: DataHistory) -> HeldOutSet:
    """Find the held-out texts to which a run's training tables have lost documents."""
    records = [*history.record.held_out.values(), *history.record.replaced] if history.record else []
    found = [find_held_out(each, preparer, tokenizer, history, reopen=True) for each in records if each.has_dropped]
    return preparer.make_held_out_set([text for text in found if text], tokenizer)
