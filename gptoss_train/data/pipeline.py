"""The data pipeline's front door: check the sources, and prepare or open them as a corpus."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gptoss_train.config.data import DataConfig, TokenizerConfig, source_key
from gptoss_train.config.stages import Stage
from gptoss_train.data.cache import ProgressFn, digest
from gptoss_train.data.corpus import HELD_OUT, WHOLE, Corpus, slice_key
from gptoss_train.data.preparation.indexing import make_selection
from gptoss_train.data.preparation.overlap import HeldOutSet
from gptoss_train.data.preparation.pending import Pending
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.data.preparation.run_tokenizer import find_settled_tokenizer, prepare_run_tokenizer
from gptoss_train.data.preparation.shard_builder import REPORT_SECONDS
from gptoss_train.data.preparation.slicing import Slicer
from gptoss_train.data.preparation.sorting import Chunk
from gptoss_train.data.slices import DataDemand, SlicesBySource, may_be_sampled
from gptoss_train.data.sources.file_source import FileSource, no_paths_error
from gptoss_train.data.store.index import Selection, SourceIndex
from gptoss_train.data.store.summary import describe_drops
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError

logger = logging.getLogger(__name__)

_MANY_DOCUMENTS = 10**7  # that take some seconds to compare


def verify_corpus(preparer: DataPreparer, corpus: Corpus) -> int:
    """Read every byte against its checksum, and count them. A prepared folder is read whole."""
    parts = {name: preparer.sources.find_prepared(name) for name in corpus.indexes}
    own = [corpus.indexes[name] for name, part in parts.items() if part is None]
    folders = {part[0].root: part[0] for part in parts.values() if part}
    selections = [selection for each in corpus.selections.values() for selection in each.values()]
    counts = [index.verify() for index in own] + [folder.verify() for folder in folders.values()]
    return sum(counts) + sum(selection.verify() for selection in selections)


def list_eval_sources(preparer: DataPreparer, named: Iterable[str], stages: Sequence[Stage] = ()) -> list[str]:
    """List `eval.sources`, and the sources that name held-out text while none of a run's `stages` draws on them."""
    data = preparer.data
    trained = data.text_sources(name for stage in stages for name in stage.sources)
    # A preset may define further Hub sources for other recipes, so only the main source's val_split counts.
    naming = [name for name, config in data.by_name.items() if config.val_paths or (config is data and data.val_split)]
    unused = [name for name in naming if name not in trained and not data.by_name[name].is_first_reader]
    return list(dict.fromkeys([*named, *preparer.sources.only_held_out(), *(unused if stages else [])]))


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
    with _writing(preparer.data):
        check_sources(preparer, names)
        found = find_settled_tokenizer(preparer, tokenizer, vocab_size, names)
        _check_least_work(preparer, found, vocab_size, names, demand)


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
    """Open the named sources, and drop from those that are `trained` whatever any of them holds out.

    Only work and warnings are reported. Each new source ends with its summary unless `summaries` is off.
    """
    trained = list(trained)
    corpus, new = open_sources(preparer, tokenizer, vocab_size, trained, scored, add_checksums, demand)
    has_held_out_inputs = any(use["held_out"] for index in corpus.indexes.values() for use in index.record["shards"])
    if trained and (len(corpus.indexes) > 1 or has_held_out_inputs):
        held_out = preparer.make_held_out_set([corpus.held_out_text(name) for name in corpus.indexes], corpus.tokenizer)
        corpus, _ = drop_held_out(preparer, corpus, trained, held_out)
    if summaries:
        report_sources(corpus, new, preparer.report)
    return corpus


def open_sources(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    trained: Iterable[str],
    scored: Iterable[str],
    add_checksums: bool,
    demand: DataDemand | None,
) -> tuple[Corpus, list[str]]:
    """Open the named sources, and first tokenize whatever the cache lacks: all of them, or what `demand` needs.

    Returns the corpus and the sources that are new in the cache. It is not fit to train on before `drop_held_out`.
    """
    data = preparer.data
    indexes: dict[str, SourceIndex] = {}
    new: list[str] = []
    trained, scored = data.text_sources(trained), data.text_sources(scored)
    names = sorted({*trained, *scored})
    slices: SlicesBySource = dict(demand.assigned) if demand else {}
    selections: dict[str, dict[str, Selection]] = {}
    with _writing(data):
        tokenizer = _begin(preparer, tokenizer, vocab_size, trained, scored)
        _check_least_work(preparer, tokenizer, vocab_size, names, demand)
        for name in names:
            _warn_of_inputs(preparer, name)
            if demand and _is_sliced(preparer, name, demand):
                whole = _whole_for_slicing(preparer, name, tokenizer, add_checksums)
                sliced = Slicer(preparer, name, tokenizer, demand, whole).prepare()
                indexes[name], slices[name], is_new = sliced.index, sliced.record, sliced.is_new
                selections[name] = {slice_key(*key): selection for key, selection in sliced.selections.items()}
                if sliced.held_out:
                    selections[name][HELD_OUT] = sliced.held_out
            else:
                indexes[name], is_new = _index(preparer, name, tokenizer, add_checksums)
                slices.pop(name, None)
            if is_new:
                new.append(name)
                _report_ignored(preparer, name)
            if name in trained and not indexes[name].train:
                raise _all_held_out(name)
        for warning in {
            kind: text for index in indexes.values() for kind, text in index.record.get("warnings", {}).items()
        }.values():
            logger.warning(warning)
    return Corpus(data, tokenizer, indexes, scored, slices if demand else None, selections), new


def drop_held_out(
    preparer: DataPreparer, corpus: Corpus, names: Iterable[str], held_out: HeldOutSet
) -> tuple[Corpus, set[str]]:
    """Take held-out text out of the named sources' training tables. A table that has none stays as it is.

    Returns the corpus, and the keys of the held-out texts to which it has lost documents.
    """
    names = corpus.data.text_sources(names)
    selections = dict(corpus.selections)
    dropped: dict[str, int] = {}
    owners: set[str] = set()
    reported_at = time.monotonic()
    for number, name in enumerate(names, 1):
        index, own = corpus.indexes[name], corpus.held_out_table(name).fingerprint
        is_alone = all(text.documents.fingerprint == own and text.source == name for text in held_out.texts)
        if is_alone and all(text.is_share or text.is_exact for text in held_out.texts):
            continue  # its index has already divided it
        counts = {}
        for key, table in corpus.trained_tables(name).items():
            if len(table) > _MANY_DOCUMENTS or time.monotonic() - reported_at > REPORT_SECONDS:
                preparer.report(f"Looking for held-out text in {name}, source {number:,} of {len(names):,}")
                reported_at = time.monotonic()
            overlap = held_out.overlap(table, preparer.cache)
            if overlap.documents:
                folder = preparer.cache / "indexes" / digest(index.record, table.fingerprint, overlap.key)
                with _writing(corpus.data):
                    selection = make_selection(folder, index, partial(held_out.trainable, table), preparer.report)
                if not selection.documents:
                    raise _all_held_out(name)
                selections[name] = selections.get(name, {}) | {key: selection}
                counts[key] = overlap.documents
                owners.update(overlap.owners)
        if counts:
            dropped[name] = counts.get(WHOLE) or sum(counts.values())
    return replace(corpus, selections=selections, dropped=dropped), owners


def exclude_from_held_out(preparer: DataPreparer, corpus: Corpus, name: str, hashes: NDArray[np.uint64]) -> Corpus:
    """Take the documents with these hashes out of a source's held-out text."""
    if not len(hashes):
        return corpus
    index, table = corpus.indexes[name], corpus.held_out_table(name)

    def chunks() -> Iterator[Chunk]:
        for found, starts, lengths in table.chunks():
            is_kept = ~np.isin(found, hashes)
            yield found[is_kept], starts[is_kept], lengths[is_kept]

    folder = preparer.cache / "indexes" / digest(index.record, table.fingerprint, HELD_OUT, hashes.tolist())
    with _writing(corpus.data):
        selection = make_selection(folder, index, chunks, preparer.report)
    selections = corpus.selections.get(name, {}) | {HELD_OUT: selection}
    return replace(corpus, selections=corpus.selections | {name: selections})


def report_sources(corpus: Corpus, new: Sequence[str], report: ProgressFn) -> None:
    """Give the summary of each `new` source, and say what the others have lost to held-out text."""
    for line in corpus.summary(new):
        report(line)
    for name, count in corpus.dropped.items():
        if name not in new:
            report(f"{name}: {describe_drops(count)}")


def _all_held_out(name: str) -> UserError:
    return UserError(f"All the text of {source_key(name)} is held out. Give it more to train on, or hold out less.")


def prepare_array_task(
    preparer: DataPreparer,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    names: Iterable[str],
    task: int,
    tasks: int,
    demand: DataDemand | None = None,
) -> None:
    """Tokenize every `tasks`-th shard, from number `task` on. `prepare_corpus` then has only the index to build."""
    names = preparer.data.text_sources(names)
    with _writing(preparer.data):
        tokenizer = _begin(preparer, tokenizer, vocab_size, [], names)
        _check_least_work(preparer, tokenizer, vocab_size, names, demand)
        for name in names:
            if preparer.sources.find_prepared(name) or preparer.find_index(name, tokenizer):
                continue
            if demand is None or not may_be_sampled(preparer.data.by_name[name]):
                preparer.make_shards(name, tokenizer, task, tasks)
            elif extent := Slicer(preparer, name, tokenizer, demand, None).next_extent():
                preparer.make_shards(name, tokenizer, task, tasks, extent)


def _check_least_work(
    preparer: DataPreparer, tokenizer: Tokenizer | None, vocab_size: int, names: list[str], demand: DataDemand | None
) -> None:
    """Judge all sources together. A source with few long documents may need more, and is then judged again."""
    data = preparer.data
    wanted = {
        name: demand.min_tokens(name, data) if demand else data.by_name[name].max_tokens or math.inf
        for name in names
        if not preparer.sources.find_prepared(name)
    }
    Pending(preparer, tokenizer, vocab_size).check(wanted)


def _is_sliced(preparer: DataPreparer, name: str, demand: DataDemand) -> bool:
    """A run that began on text keeps its slices if it goes on with the same documents as ids or a prepared folder."""
    if name in demand.whole:
        return False
    if preparer.sources.find_prepared(name):
        return name in demand.assigned
    config = preparer.data.by_name[name]
    return may_be_sampled(config) or (name in demand.assigned and config.max_tokens is None)


def _whole_for_slicing(
    preparer: DataPreparer, name: str, tokenizer: Tokenizer, add_checksums: bool
) -> SourceIndex | None:
    """Return the index of the whole source, unless that would mean tokenizing text."""
    is_text = not preparer.sources.find_prepared(name) and may_be_sampled(preparer.data.by_name[name])
    if is_text and ((found := preparer.find_index(name, tokenizer)) is None or not add_checksums):
        return found
    return _index(preparer, name, tokenizer, add_checksums)[0]


def _begin(
    preparer: DataPreparer, given: TokenizerConfig | Tokenizer, vocab_size: int, trained: list[str], scored: list[str]
) -> Tokenizer:
    names, sources = sorted({*trained, *scored}), preparer.sources
    check_sources(preparer, names)  # a missing path comes before any work
    for name in trained:
        if not sources.find_prepared(name) and (config := preparer.data.by_name[name]).val_paths and not config.paths:
            raise no_paths_error(source_key(name))
    return prepare_run_tokenizer(preparer, given, vocab_size, names)


def _index(preparer: DataPreparer, name: str, tokenizer: Tokenizer, add_checksums: bool) -> tuple[SourceIndex, bool]:
    """Open or build the index of a whole source. Returns it, and whether this call built it."""
    if part := preparer.sources.find_prepared(name):
        return part[0].index(part[1]), False
    if (index := preparer.find_index(name, tokenizer)) and ("seals" in index.record or not add_checksums):
        return index, False
    return preparer.make_index(name, tokenizer)


def _warn_of_inputs(preparer: DataPreparer, name: str) -> None:
    if not preparer.sources.find_prepared(name):
        for warning in preparer.sources.open_raw(name).warnings:
            logger.warning(warning)


def _report_ignored(preparer: DataPreparer, name: str) -> None:
    source = preparer.sources.open_raw(name)
    if isinstance(source, FileSource) and (ignored := source.ignored):
        preparer.report(f"{name}: ignored {len(ignored):,} file(s) of unknown formats, such as {min(ignored)}")


@contextmanager
def _writing(data: DataConfig) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # from `report`
        raise
    except OSError as error:  # the readers explain their own
        raise UserError(
            f"data.cache_dir={data.cache_dir} cannot be written: {error}. Free some space or choose another folder. "
            "The same command goes on from where it stopped."
        ) from None
