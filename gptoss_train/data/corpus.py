"""The data pipeline's front door: check the sources, prepare or open them, and draw rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from gptoss_train.config.data import DataConfig, TokenizerConfig, source_key
from gptoss_train.config.stages import Stage
from gptoss_train.data.preparation.overlap import check_overlap
from gptoss_train.data.preparation.prepare import Preparation
from gptoss_train.data.preparation.tokenizer import settle_tokenizer
from gptoss_train.data.row import Row
from gptoss_train.data.sampling.conversations import epochs_of
from gptoss_train.data.sampling.stream import Stream
from gptoss_train.data.sources.files import FileSource, no_paths
from gptoss_train.data.store.index import Index, Location, open_index
from gptoss_train.data.store.summary import summarize
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.errors import UserError


@dataclass(frozen=True)
class Corpus:
    data: DataConfig
    tokenizer: Tokenizer
    indexes: dict[str, Index]
    scored: Sequence[str] = ()  # the sources that every evaluation scores, whatever the stage trains on

    def stream(self, stage: Stage, seed: int) -> Stream:
        return Stream(stage, seed, self.data, self.indexes, self.tokenizer)

    def held_out(self, seq_len: int, rows: int, names: Iterable[str]) -> list[Row]:
        """Up to `rows` rows, shared evenly between the sources. With enough, every held-out token appears once."""
        sides = [self.indexes[name].held_out for name in self.data.stored(names)]
        sources = sorted((epochs_of(side, seq_len, True, 0) for side in sides if side), key=lambda epochs: epochs.rows)
        chosen: list[Row] = []
        for done, epochs in enumerate(sources):
            chosen += epochs.spread((rows - len(chosen)) // (len(sources) - done))
        return chosen

    def require_held_out(self, names: Iterable[str]) -> None:
        for name in self.data.stored(names):
            if not self.indexes[name].held_out:
                key = source_key(name)
                raise UserError(
                    f"eval.sources has '{name}', which holds nothing out. Set {key}.val_paths or {key}.val_fraction."
                )

    def summary(self) -> list[str]:
        """Each source's documents, tokens, skipped rows and histogram of lengths."""
        return [line for name, index in self.indexes.items() for line in summarize(name, index)]

    def to_json(self) -> dict[str, Any]:
        """What `open_corpus` takes."""
        return {
            "tokenizer": self.tokenizer.to_json(),
            "indexes": {name: asdict(index.location) for name, index in self.indexes.items()},
            "scored": list(self.scored),
        }


def open_corpus(data: DataConfig, described: dict[str, Any]) -> Corpus:
    """What another rank has prepared. This one looks at no input, and writes nothing."""
    tokenizer, indexes = Tokenizer.from_json(described["tokenizer"]), {}
    for name, fields in described["indexes"].items():
        index = open_index(location := Location(**fields), tokenizer)
        in_place = next((shard for shard in index.shards if shard.users_file), None) if index else None
        if index is None or (in_place and not in_place.is_whole()):
            raise UserError(
                f"This rank cannot see {in_place.users_file if in_place else location.folder}. Put data.cache_dir, "
                "prepared folders and binary files of ids on a file system that all nodes share under the same path."
            )
        indexes[name] = index
    return Corpus(data, tokenizer, indexes, described["scored"])


def verify_corpus(preparation: Preparation, corpus: Corpus) -> int:
    """Read every byte against its checksum, and count them. A prepared folder is read whole."""
    parts = {name: preparation.sources.prepared(name) for name in corpus.indexes}
    own = [corpus.indexes[name] for name, part in parts.items() if part is None]
    folders = {part[0].root: part[0] for part in parts.values() if part}
    return sum(index.verify() for index in own) + sum(folder.verify() for folder in folders.values())


def scored_sources(preparation: Preparation, named: Iterable[str]) -> list[str]:
    """`eval.sources`, and the sources that have no other use."""
    return [*named, *preparation.sources.only_held_out()]


def check_sources(preparation: Preparation, names: Iterable[str]) -> None:
    """Refuse missing paths and unknown extensions, without reading any file."""
    for name in preparation.data.stored(names):
        if not preparation.sources.prepared(name):
            preparation.sources.raw(name)


def prepare_corpus(
    preparation: Preparation,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    trained: Iterable[str],
    scored: Iterable[str] = (),
    summaries: bool = True,
    add_checksums: bool = False,
) -> Corpus:
    """Open the named sources, and first tokenize whatever the cache lacks.

    Only that work and warnings are reported. Each new source ends with its summary unless `summaries` is off.
    """
    data, report, indexes = preparation.data, preparation.report, {}
    trained, scored = data.stored(trained), data.stored(scored)
    with _writing(data):
        tokenizer = _begin(preparation, tokenizer, vocab_size, trained, scored)
        for name in sorted({*trained, *scored}):
            indexes[name], is_new = _index(preparation, name, tokenizer, add_checksums)
            if name in trained and not indexes[name].train:
                key = source_key(name)
                raise UserError(f"All the text of {key} is held out. Give it more to train on, or hold out less.")
            for line in summarize(name, indexes[name]) if is_new and summaries else ():
                report(line)
        for warning in {
            kind: text for index in indexes.values() for kind, text in index.record.get("warnings", {}).items()
        }.values():
            report(f"warning: {warning}")
        check_overlap(indexes, trained, preparation.cache, report)
    return Corpus(data, tokenizer, indexes, scored)


def prepare_share(
    preparation: Preparation,
    tokenizer: TokenizerConfig | Tokenizer,
    vocab_size: int,
    names: Iterable[str],
    task: int,
    tasks: int,
) -> None:
    """Tokenize every `tasks`-th shard, from number `task` on. `prepare_corpus` then has only the index to build."""
    names = preparation.data.stored(names)
    with _writing(preparation.data):
        tokenizer = _begin(preparation, tokenizer, vocab_size, [], names)
        for name in names:
            if not preparation.sources.prepared(name) and not preparation.find_index(name, tokenizer):
                preparation.make_shards(name, tokenizer, task, tasks)


def _begin(
    preparation: Preparation, given: TokenizerConfig | Tokenizer, vocab_size: int, trained: list[str], scored: list[str]
) -> Tokenizer:
    names, sources = sorted({*trained, *scored}), preparation.sources
    check_sources(preparation, names)  # a missing path comes before any work
    for name in trained:
        if not sources.prepared(name) and (config := preparation.data.by_name[name]).val_paths and not config.paths:
            raise no_paths(source_key(name))
    return settle_tokenizer(preparation, given, vocab_size, names)


def _index(preparation: Preparation, name: str, tokenizer: Tokenizer, add_checksums: bool) -> tuple[Index, bool]:
    """And whether it is new."""
    if part := preparation.sources.prepared(name):
        return part[0].index(part[1]), False
    source = preparation.sources.raw(name)
    for warning in source.warnings:
        preparation.report(f"warning: {warning}")
    if (index := preparation.find_index(name, tokenizer)) and ("seals" in index.record or not add_checksums):
        return index, False
    index, is_new = preparation.make_index(name, tokenizer)
    if is_new and isinstance(source, FileSource) and (ignored := source.ignored):
        preparation.report(f"{name}: ignored {len(ignored):,} file(s) of unknown formats, such as {min(ignored)}")
    return index, is_new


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
