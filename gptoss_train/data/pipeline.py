"""The entry points of the data pipeline: check the sources, and prepare or open them as a `Corpus`.

Preparing has two steps. `open_sources` tokenizes and indexes each source by itself, as far as the cache lacks it.
`drop_held_out` then removes from every training table whatever any source holds out. `prepare_corpus` does both. A
training run goes through run_corpus.py instead, which also compares the result with the run's earlier checkpoints.

In these functions, `tokenizer` is the one that came with the weights, or else the settings for making one. With a
`demand`, only the slices that it needs are tokenized. Without one, sources are prepared whole.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import DataConfig, TokenizerConfig, source_key
from gptoss_train.config.stages import Stage
from gptoss_train.data import migrate
from gptoss_train.data.cache import ProgressFn, ReportTimer, digest
from gptoss_train.data.corpus import HELD_OUT_KEY, WHOLE_KEY, Corpus, describe_dropped
from gptoss_train.data.preparation.indexing import make_selection
from gptoss_train.data.preparation.overlap import HeldOutSet
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.run_tokenizer import find_run_tokenizer, prepare_run_tokenizer
from gptoss_train.data.preparation.slicing import SourceSlicer
from gptoss_train.data.preparation.workload import WorkEstimator
from gptoss_train.data.slices import DataDemand, SlicesBySource, may_be_sliced
from gptoss_train.data.sources.file_source import FileSource, no_paths_error
from gptoss_train.data.store.index import DocumentChunk, DocumentTable, Selection, SourceIndex
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

logger = logging.getLogger(__name__)

_SLOW_TABLE_DOCUMENTS = 10**7  # A table of so many documents takes some seconds to compare with held-out text.


def list_eval_sources(preparer: DataPreparer, named: Iterable[str], stages: Sequence[Stage] = ()) -> list[str]:
    """List the sources that every evaluation scores, whatever the current stage trains on.

    They are those `named` in eval.sources, those with nothing but held-out text, and those that name held-out text
    while none of a run's `stages` trains on them.
    """
    data = preparer.data
    names = [*named, *preparer.sources.list_held_out_only()]
    if stages:
        trained = data.text_sources(list_stage_sources(stages))
        for name, config in data.by_name.items():
            # A preset may define further Hub sources for other recipes, so only the main source's val_split counts.
            names_held_out_text = config.val_paths or (config is data and data.val_split)
            if names_held_out_text and name not in trained and not config.is_first_reader:
                names.append(name)
    return list(dict.fromkeys(names))


def list_stage_sources(stages: Iterable[Stage]) -> list[str]:
    """List the sources in the mixtures of some stages. A source may be listed more than once."""
    return [name for stage in stages for name in stage.sources]


def check_sources(preparer: DataPreparer, names: Iterable[str]) -> None:
    """Refuse missing paths and unknown extensions, without reading any file."""
    for name in preparer.data.text_sources(names):
        if not preparer.sources.find_prepared(name):
            preparer.sources.open_raw(name)


def check_workload(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    names: Iterable[str],
    demand: DataDemand | None,
) -> None:
    """Refuse what `prepare_corpus` would for lack of disk or time, without training a tokenizer or tokenizing."""
    names = preparer.data.text_sources(names)
    with _explain_write_errors(preparer.data):
        check_sources(preparer, names)
        existing_tokenizer = find_run_tokenizer(preparer, tokenizer, vocab_size, names)
        _check_min_workload(preparer, existing_tokenizer, vocab_size, names, demand)


def prepare_corpus(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    trained: Iterable[str],
    scored: Iterable[str] = (),
    summaries: bool = True,
    add_checksums: bool = False,
    demand: DataDemand | None = None,
) -> Corpus:
    """Prepare the `trained` and the `scored` sources, and drop from the former whatever any of them holds out.

    Only real work and warnings are reported. Each new source ends with its summary, unless `summaries` is off. With
    `add_checksums`, an index in the cache that has no checksums is built again with them.
    """
    trained = list(trained)
    corpus, new_sources = open_sources(
        preparer,
        tokenizer,
        vocab_size,
        trained=trained,
        scored=scored,
        add_checksums=add_checksums,
        demand=demand,
    )
    # The index of a single source has already divided it, unless its held-out inputs have copies in other forms.
    may_overlap = len(corpus.indexes) > 1 or any(index.has_held_out_inputs for index in corpus.indexes.values())
    if trained and may_overlap:
        texts = [corpus.held_out_text(name) for name in corpus.indexes]
        held_out = preparer.make_held_out_set(texts, corpus.tokenizer)
        corpus, _ = drop_held_out(preparer, corpus, trained, held_out)
    if summaries:
        report_sources(corpus, new_sources, preparer.report)
    return corpus


def prepare_array_task(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    names: Iterable[str],
    task: int,
    tasks: int,
    demand: DataDemand | None = None,
) -> None:
    """Tokenize every `tasks`-th shard from number `task` on. After all tasks, only the indexes are left to build."""
    names = preparer.data.text_sources(names)
    with _explain_write_errors(preparer.data):
        check_sources(preparer, names)
        tokenizer = prepare_run_tokenizer(preparer, tokenizer, vocab_size, names)
        _check_min_workload(preparer, tokenizer, vocab_size, names, demand)
        for name in names:
            if preparer.sources.find_prepared(name) or preparer.find_index(name, tokenizer):
                continue
            if demand is None or not may_be_sliced(preparer.data.by_name[name]):
                preparer.make_task_shards(name, tokenizer, task, tasks)
                continue
            extent = SourceSlicer(preparer, name, tokenizer, demand, whole_index=None).next_extent()
            if extent:
                preparer.make_task_shards(name, tokenizer, task, tasks, extent)


def open_sources(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    trained: Iterable[str],
    scored: Iterable[str] = (),
    add_checksums: bool = False,
    demand: DataDemand | None = None,
) -> tuple[Corpus, list[str]]:
    """Open the named sources, and first tokenize whatever the cache lacks of them.

    Returns the corpus, and the sources that are new in the cache. Do not train on the corpus before `drop_held_out`.
    """
    data = preparer.data
    trained = data.text_sources(trained)
    scored = data.text_sources(scored)
    names = sorted({*trained, *scored})

    indexes: dict[str, SourceIndex] = {}
    slices: SlicesBySource = dict(demand.assigned) if demand else {}
    selections: dict[str, dict[str, Selection]] = {}
    new_sources = []
    with _explain_write_errors(data):
        # A missing path must be reported before any work is done.
        check_sources(preparer, names)
        _check_has_training_paths(preparer, trained)
        tokenizer = prepare_run_tokenizer(preparer, tokenizer, vocab_size, names)
        _check_min_workload(preparer, tokenizer, vocab_size, names, demand)

        for name in names:
            _warn_about_inputs(preparer, name)
            if demand and _is_sliced(preparer, name, demand):
                whole_index = _find_whole_index(preparer, name, tokenizer, add_checksums)
                sliced = SourceSlicer(preparer, name, tokenizer, demand, whole_index).prepare()
                indexes[name] = sliced.index
                slices[name] = sliced.slices
                selections[name] = sliced.selections
                if sliced.held_out:
                    selections[name][HELD_OUT_KEY] = sliced.held_out
                is_new = sliced.is_new
            else:
                indexes[name], is_new = _open_or_build_index(preparer, name, tokenizer, add_checksums)
                slices.pop(name, None)

            if is_new:
                new_sources.append(name)
                _report_ignored_files(preparer, name)
            if name in trained and not indexes[name].train:
                raise _all_held_out_error(name)
        _warn_about_documents(indexes.values())

    corpus = Corpus(
        data=data,
        tokenizer=tokenizer,
        indexes=indexes,
        scored=scored,
        slices=slices if demand else None,
        selections=selections,
    )
    return corpus, new_sources


def drop_held_out(
    preparer: DataPreparer, corpus: Corpus, names: Iterable[str], held_out: HeldOutSet
) -> tuple[Corpus, set[str]]:
    """Take held-out text out of the training tables of the named sources. A table that has none stays as it is.

    Returns the corpus, and the keys of the held-out texts because of which documents were dropped.
    """
    names = corpus.data.text_sources(names)
    dropped: dict[str, int] = {}
    overlapping_texts: set[str] = set()
    timer = ReportTimer()
    for number, name in enumerate(names, 1):
        if _is_divided_by_its_index(corpus, name, held_out):
            continue
        dropped_by_table = {}
        for key, table in corpus.trained_tables(name).items():
            if len(table) > _SLOW_TABLE_DOCUMENTS or timer.is_due():
                preparer.report(f"Looking for held-out text in {name}, source {number:,} of {len(names):,}")
                timer.restart()
            overlap = held_out.find_overlap(table)
            if not overlap.documents:
                continue
            selection = _select_trainable(preparer, corpus.indexes[name], table, held_out, overlap.key)
            if not selection.documents:
                raise _all_held_out_error(name)
            corpus = corpus.with_selection(name, key, selection)
            dropped_by_table[key] = overlap.documents
            overlapping_texts.update(overlap.owners)
        if dropped_by_table:
            # The whole source contains its slices, so their documents are not counted again.
            dropped[name] = dropped_by_table.get(WHOLE_KEY) or sum(dropped_by_table.values())
    return replace(corpus, dropped=dropped), overlapping_texts


def exclude_from_held_out(preparer: DataPreparer, corpus: Corpus, name: str, hashes: NDArray[np.uint64]) -> Corpus:
    """Take the documents with these hashes out of a source's held-out text, so that they are not scored."""
    if not len(hashes):
        return corpus
    index = corpus.indexes[name]
    table = corpus.held_out_table(name)

    def read_chunks() -> Iterator[DocumentChunk]:
        for chunk in table.chunks():
            yield chunk.select(~np.isin(chunk.hashes, hashes))

    key = digest(index.record, table.fingerprint, HELD_OUT_KEY, hashes.tolist())
    with _explain_write_errors(corpus.data):
        selection = make_selection(preparer.cache, key, index, read_chunks)
    return corpus.with_selection(name, HELD_OUT_KEY, selection)


def report_sources(corpus: Corpus, new_sources: Sequence[str], report: ProgressFn) -> None:
    """Report the summary of each new source, and how many documents the others have lost to held-out text."""
    for line in corpus.summary(new_sources):
        report(line)
    for name, count in corpus.dropped.items():
        if name not in new_sources:
            report(f"{name}: {describe_dropped(count)}")


def verify_corpus(preparer: DataPreparer, corpus: Corpus) -> int:
    """Check every byte of a corpus against its checksum, and return their number. A prepared folder is read whole."""
    total_bytes = 0
    folders = {}
    for name, index in corpus.indexes.items():
        prepared = preparer.sources.find_prepared(name)
        if prepared:
            folders[prepared.folder.root] = prepared.folder
        else:
            total_bytes += index.verify()
    for folder in folders.values():
        total_bytes += folder.verify()
    for selections in corpus.selections.values():
        total_bytes += sum(selection.verify() for selection in selections.values())
    return total_bytes


def _check_has_training_paths(preparer: DataPreparer, trained: list[str]) -> None:
    """Refuse to train on a source that has only val_paths."""
    for name in trained:
        if preparer.sources.find_prepared(name):
            continue
        config = preparer.data.by_name[name]
        if config.val_paths and not config.paths:
            raise no_paths_error(source_key(name))


def _check_min_workload(
    preparer: DataPreparer,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    names: list[str],
    demand: DataDemand | None,
) -> None:
    """Check the least work of all sources together. One with few long documents may need more, and is checked again."""
    data = preparer.data
    wanted_tokens = {}
    for name in names:
        if preparer.sources.find_prepared(name):
            continue
        if demand:
            wanted_tokens[name] = demand.min_tokens(name, data)
        else:
            wanted_tokens[name] = data.by_name[name].max_tokens or math.inf
    WorkEstimator(preparer, tokenizer, vocab_size).check(wanted_tokens)


def _is_sliced(preparer: DataPreparer, name: str, demand: DataDemand) -> bool:
    """Return whether a run takes slices of a source.

    A run that began on text keeps its slices if it resumes with the same documents as ids or as a prepared folder.
    """
    if name in demand.whole:
        return False
    has_slices = name in demand.assigned
    if preparer.sources.find_prepared(name):
        return has_slices
    config = preparer.data.by_name[name]
    return may_be_sliced(config) or (has_slices and config.max_tokens is None)


def _find_whole_index(
    preparer: DataPreparer, name: str, tokenizer: Tokenizer, add_checksums: bool
) -> SourceIndex | None:
    """Return the index of all of a source that is to be sliced, or None if that would mean tokenizing text."""
    is_raw_text = not preparer.sources.find_prepared(name) and may_be_sliced(preparer.data.by_name[name])
    if is_raw_text and preparer.find_index(name, tokenizer) is None:
        return None
    index, _ = _open_or_build_index(preparer, name, tokenizer, add_checksums)
    return index


def _open_or_build_index(
    preparer: DataPreparer, name: str, tokenizer: Tokenizer, add_checksums: bool
) -> tuple[SourceIndex, bool]:
    """Return the index of a whole source, and whether this call built it."""
    prepared = preparer.sources.find_prepared(name)
    if prepared:
        return prepared.folder.open_index(prepared.name), False
    index = preparer.find_index(name, tokenizer)
    if index is None or (add_checksums and not migrate.has_checksums(index.record)):
        return preparer.make_index(name, tokenizer)
    return index, False


def _is_divided_by_its_index(corpus: Corpus, name: str, held_out: HeldOutSet) -> bool:
    """Return whether `held_out` has only the source's own text, all copies of which its index has already dropped."""
    fingerprint = corpus.held_out_table(name).fingerprint
    for text in held_out.texts:
        if text.source != name or text.documents.fingerprint != fingerprint:
            return False
        # The index compares only hashes, so held-out inputs may still have copies in other forms.
        if not text.is_share and not text.is_exact:
            return False
    return True


def _select_trainable(
    preparer: DataPreparer, index: SourceIndex, table: DocumentTable, held_out: HeldOutSet, overlap_key: str
) -> Selection:
    """Return a training table without its held-out text, as a selection in the cache."""
    key = digest(index.record, table.fingerprint, overlap_key)
    with _explain_write_errors(preparer.data):
        return make_selection(preparer.cache, key, index, partial(held_out.trainable_chunks, table))


def _warn_about_inputs(preparer: DataPreparer, name: str) -> None:
    """Log the warnings that arose while a raw source's files were listed."""
    if not preparer.sources.find_prepared(name):
        for warning in preparer.sources.open_raw(name).warnings:
            logger.warning(warning)


def _warn_about_documents(indexes: Iterable[SourceIndex]) -> None:
    """Log one warning of each kind that arose while the sources were tokenized, by this job or by an earlier one."""
    warnings: dict[str, str] = {}
    for index in indexes:
        warnings.update(index.warnings)
    for warning in warnings.values():
        logger.warning(warning)


def _report_ignored_files(preparer: DataPreparer, name: str) -> None:
    source = preparer.sources.open_raw(name)
    if isinstance(source, FileSource) and source.ignored:
        count = len(source.ignored)
        preparer.report(f"{name}: ignored {count:,} file(s) of unknown formats, such as {min(source.ignored)}")


def _all_held_out_error(name: str) -> UserError:
    return UserError(f"All the text of {source_key(name)} is held out. Give it more to train on, or hold out less.")


@contextmanager
def _explain_write_errors(data: DataConfig) -> Iterator[None]:
    """Report an `OSError` as a failure to write the cache. The readers of inputs explain their own errors."""
    try:
        yield
    except BrokenPipeError:  # This one comes from reporting progress.
        raise
    except OSError as error:
        raise UserError(
            f"data.cache_dir={data.cache_dir} cannot be written: {error}. Free some space or choose another folder. "
            "The same command goes on from where it stopped."
        ) from None
