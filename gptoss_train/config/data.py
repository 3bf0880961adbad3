"""The synthetic retrieval tasks, as a source of training rows.

Where text comes from, how it is tokenized, and how sources are mixed.
"""

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gptoss_train.config.tree import Section
from gptoss_train.config.validation import check_choice, require_positive, require_range
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.urls import check_local_path, check_no_credentials

RETRIEVAL_TASKS = ("needle", "passkey")
COPY_TASK = "copy"  # for training only
MOST_NEEDLES = 26  # each has a letter for its key


@dataclass(kw_only=True)
class RetrievalConfig(Section):
    task: str = "needle"
    needles: int = 4  # in each row of the needle task; the others ignore it
    answers_only: bool = False  # predict the answers alone, and not the text around them

    def check(self, key: str) -> None:
        """`key` is where these settings are, as users type it."""
        check_choice(f"{key}.task", self.task, (*RETRIEVAL_TASKS, COPY_TASK))
        require_range(key, self, 1, MOST_NEEDLES, "needles")


MAIN_SOURCE = "main"
FIRST_READER_VERSION, READER_VERSION = 1, 2  # version 1 knew no splits in folders, no loss masks and no headers of ids
ID_TYPES = ("uint16", "uint32", "int32", "int64", "uint8", "int16", "uint64")
_KINDS_OF_KEYS = {
    "paths": ("files", "tokens", "chat"), "val_paths": ("files", "tokens", "chat"), "extensions": ("files",),
    "dtype": ("tokens",), "allow_unclosed": ("tokens",), "allow_missing_shards": ("files", "tokens", "chat"),
    "dataset": ("hub", "chat"), "val_split": ("hub", "chat"),
}  # fmt: skip


@dataclass(kw_only=True)
class SourceConfig(Section):
    kind: str = "files"  # files, tokens, hub, chat, stdlib or retrieval
    text_field: str = "text"
    val_fraction: float | None = None  # without held-out text of its own; unset: 1%, and up to 5% of a small source
    max_tokens: float | None = None  # stop reading the source after this many
    max_document_mb: float = 16.0
    split: str = "train"  # of a Hub data set, or among the files of a folder; all: every file
    ignore_fields: list[str] = field(default_factory=list)  # masks and weights of rows that are not to be heeded
    reader_version: int = READER_VERSION  # a run keeps the one that it began with

    # kind: files, tokens or chat
    paths: list[str] = field(default_factory=list)
    val_paths: list[str] = field(default_factory=list)
    encoding: str = "utf-8"
    csv_delimiter: str | None = None  # unset: a comma, or a tab in .tsv files
    allow_missing_shards: bool = False  # take a folder that has only some of its N-of-M files

    # kind: files
    extensions: list[str] = field(default_factory=list)  # further ones, read whole as .txt is

    # kind: tokens
    dtype: str | None = None  # of the ids in raw files
    allow_unclosed: bool = False  # take a binary file that has no separator, or a raw one that does not end in one

    # kind: hub or chat
    dataset: str | None = None
    name: str | None = None  # the subset, as `datasets.load_dataset` calls it
    val_split: str | None = None
    revision: str | None = None
    streaming: bool = True

    # kind: retrieval
    retrieval: RetrievalConfig = field(default_factory=RetrievalConfig)

    @property
    def is_first_reader(self) -> bool:
        """Whether the source belongs to a run that began under version 1 of the readers, and keeps its rows."""
        return self.reader_version == FIRST_READER_VERSION

    @property
    def whole_file_extensions(self) -> list[str]:
        return [f".{each.lstrip('*.').lower()}" for each in self.extensions]


@dataclass(kw_only=True)
class DataConfig(SourceConfig):
    """The source called `main`, and any further sources that mixtures name."""

    cache_dir: str = "data/cache"
    workers: int | None = None  # tokenizing threads; unset: one for each core
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    prepare_all: bool = False  # take whole sources, and not only what the stages need
    max_prepare_minutes: float | None = 10.0  # for which a run may keep its GPUs waiting
    val_skip_trained: bool = False  # never score held-out documents that the weights were already trained on

    @property
    def by_name(self) -> dict[str, SourceConfig]:
        return {MAIN_SOURCE: self, **self.sources}

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir).expanduser().absolute()

    def is_synthetic(self, name: str) -> bool:
        return name in self.sources and self.sources[name].kind == "retrieval"

    def settings_of(self, name: str) -> SourceConfig:
        """Return a source's settings. One that a prepared folder brings has those of the main source."""
        return self.by_name.get(name, self)

    def text_sources(self, names: Iterable[str]) -> list[str]:
        """The sources with documents that `names` need. A synthetic source fills its rows from the main one."""
        return sorted({MAIN_SOURCE if self.is_synthetic(name) else name for name in names})

    def may_have_source(self, name: str) -> bool:
        """A prepared folder brings sources of its own."""
        return name in self.by_name or self.kind == "tokens"

    def check(self) -> None:
        require_positive("data", self, "workers", "max_prepare_minutes")
        check_local_path(
            "data.cache_dir", self.cache_dir, "To keep tokens in a store, copy a folder from `prepare out=` there."
        )
        if MAIN_SOURCE in self.sources:
            raise UserError(f"data.sources.{MAIN_SOURCE} is the name of `data` itself. Give this source another.")
        check_choice("data.kind", self.kind, ("files", "tokens", "hub", "chat", "stdlib"))
        for name, source in self.by_name.items():
            _check_source(source_key(name), source)


@dataclass(kw_only=True)
class TokenizerConfig(Section):
    kind: str = "bpe"  # bpe or hf
    name: str | None = None  # hf: a Hub id, a folder or a tokenizer.json
    separator: str | None = None  # hf: the token that ends a document; unset: <|endoftext|>, or else the eos token
    sample_mb: float = 64.0  # bpe: the text to learn from
    add_tokens: list[str] = field(default_factory=list)  # further special tokens
    chat_template: str | None = None  # a Jinja file, in place of the tokenizer's own

    @property
    def base(self) -> "TokenizerConfig":
        """Without the settings that add to a tokenizer, and so also apply to the one that weights bring."""
        return replace(self, add_tokens=[], chat_template=None)

    def check(self) -> None:
        check_choice("tokenizer.kind", self.kind, ("bpe", "hf"))
        require_positive("tokenizer", self, "sample_mb")
        check_local_path("tokenizer.name", self.name, "Download its files, or give its Hub id.")
        check_local_path("tokenizer.chat_template", self.chat_template)
        if blank := [token for token in self.add_tokens if not token.strip()]:
            raise UserError(f"tokenizer.add_tokens has {blank[0]!r}, which is blank. Name tokens such as '<|think|>'.")
        if self.kind == "hf" and not self.name:
            raise UserError("tokenizer.name is not set. Give a Hub id, a folder or a tokenizer.json file.")
        for key in ("name", "separator"):
            if self.kind == "bpe" and (value := getattr(self, key)):
                raise UserError(f"tokenizer.{key}={value} has no effect on tokenizer=bpe. Add tokenizer=hf.")


@dataclass(kw_only=True)
class MixtureEntry(Section):
    source: str | None = None  # unset: the entry's own name
    weight: float = 1.0  # share of the stage's tokens, relative to the other entries
    min_length: int = 0  # documents with fewer tokens are left out


def source_key(name: str) -> str:
    """Where the settings of a source are, as users type it."""
    return "data" if name == MAIN_SOURCE else f"data.sources.{name}"


def check_mixture(key: str, mixture: dict[str, MixtureEntry], data: DataConfig) -> None:
    for label, entry in mixture.items():
        require_range(f"{key}.{label}", entry, 0, math.inf, "weight", "min_length")
        if not data.may_have_source(name := entry.source or label):
            raise UserError(
                f"{key}.{label} draws on the source '{name}', which does not exist. "
                f"Set {key}.{label}.source to {format_choices(data.by_name)}, or define data.sources.{name}."
            )
    if not any(entry.weight for entry in mixture.values()):
        raise UserError(f"Every weight in {key} is 0. Give one entry a weight above 0.")


def _check_source(key: str, source: SourceConfig) -> None:
    check_choice(f"{key}.kind", source.kind, ("files", "tokens", "hub", "chat", "stdlib", "retrieval"))
    require_positive(key, source, "max_tokens", "max_document_mb")
    require_range(key, source, 0, 0.5, "val_fraction")
    if source.reader_version not in (FIRST_READER_VERSION, READER_VERSION):
        raise UserError(f"{key}.reader_version={source.reader_version} is unknown. Drop the setting.")
    source.retrieval.check(f"{key}.retrieval")
    for name in ("paths", "val_paths"):
        check_no_credentials(f"{key}.{name}", *getattr(source, name))
    check_local_path(f"{key}.dataset", source.dataset, f"Give a Hub id there, or the URL in {key}.paths.")
    if source.dtype is not None:
        check_choice(f"{key}.dtype", source.dtype, ID_TYPES)
    for name, kinds in _KINDS_OF_KEYS.items():
        if (value := getattr(source, name)) and source.kind not in kinds:
            choice = f"data={kinds[0]}" if key == "data" else f"{key}.kind={kinds[0]}"
            raise UserError(f"{key}.{name}={value} has no effect on a source of kind {source.kind}. Add {choice}.")
    if source.kind == "hub" and not source.dataset:
        raise UserError(f"{key}.dataset is not set. Give a Hub id, such as HuggingFaceFW/fineweb-edu.")
    if (source.paths or source.val_paths) and (source.dataset or source.val_split):
        raise UserError(f"{key} names both files and a part of a Hub data set. Give each a source of its own.")
    if source.val_split == source.split:
        raise UserError(f"{key}.val_split={source.val_split} is also {key}.split. Name another split, or null.")
    if source.csv_delimiter is not None and len(source.csv_delimiter) != 1:
        raise UserError(f"{key}.csv_delimiter={source.csv_delimiter} must be a single character.")
    try:
        io.TextIOWrapper(io.BytesIO(), source.encoding)
    except LookupError:
        raise UserError(f"{key}.encoding={source.encoding} is unknown. Use one such as utf-16 or cp1252.") from None
