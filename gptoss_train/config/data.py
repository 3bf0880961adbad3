"""Where text comes from, how it is tokenized, and how a stage mixes its sources.

A source is one body of text. The section `data` is itself the source called `main`, and `data.sources` names further
ones. A stage's mixture has entries, each of which draws on one source.
"""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from annotated_types import Interval

from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    OneOf,
    PositiveFloat,
    PositiveInt,
    check_fields,
)
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.urls import check_local_path, check_no_credentials

MAIN_SOURCE = "main"

# The values of `SourceConfig.reader_version`.
FIRST_READER_VERSION = 1
READER_VERSION = 2

RETRIEVAL_TASKS = ("needle", "passkey")
COPY_TASK = "copy"
"""A further retrieval task, which is for training only."""

# A needle's key is one letter of the alphabet, so there are at most 26.
NeedleCount = Annotated[int, Interval(ge=1, le=26)]

_TEXT_KINDS = ("files", "tokens", "hub", "chat", "stdlib")
_ID_TYPES = ("uint16", "uint32", "int32", "int64", "uint8", "int16", "uint64")

# The kinds of source that use each of these keys. On any other kind the key is refused.
_KINDS_BY_KEY = {
    "paths": ("files", "tokens", "chat"),
    "val_paths": ("files", "tokens", "chat"),
    "extensions": ("files",),
    "dtype": ("tokens",),
    "allow_unclosed": ("tokens",),
    "allow_missing_shards": ("files", "tokens", "chat"),
    "dataset": ("hub", "chat"),
    "val_split": ("hub", "chat"),
}


@dataclass(kw_only=True)
class RetrievalConfig(Section):
    """The synthetic task of a source of kind `retrieval`, which hides facts in the text of the main source."""

    task: Annotated[str, OneOf(*RETRIEVAL_TASKS, COPY_TASK)] = "needle"
    """The task. A sequence of `copy` repeats a passage that is an eighth to a half as long as the sequence."""
    needles: NeedleCount = 4
    """The number of facts in each sequence of the needle task. The other tasks ignore it."""
    answers_only: bool = False
    """Whether the loss counts only the answers or the repeated passage, and not the text around them."""

    def check(self, key: str) -> None:
        """Refuse values that are out of range. `key` is where these settings are, as users type it."""
        check_fields(self, key)


@dataclass(kw_only=True)
class SourceConfig(Section):
    """One source of documents."""

    kind: Annotated[str, OneOf(*_TEXT_KINDS, "retrieval")] = "files"
    """What the source is: text files, token ids, a data set on the Hugging Face Hub, conversations, Python's standard
    library, or a synthetic retrieval task."""
    text_field: str = "text"
    """The field or column that holds the text. Left at the default, it is `input_ids` for the kind `tokens`, and
    `messages` for the kind `chat`."""
    val_fraction: Annotated[float, Interval(ge=0, le=0.5)] | None = None
    """The share to hold out, for a source without `val_paths` or `val_split`. If unset, it is 1%, or up to 5% where 1%
    is less than 256 kB."""
    max_tokens: PositiveFloat | None = None
    """Stop reading after the document that reaches this many tokens, the held-out share included. It caps `val_paths`
    or `val_split` separately."""
    max_document_mb: PositiveFloat = 16.0
    """The size of the largest document that is accepted, in megabytes."""
    split: str = "train"
    """The split to train on, of a Hub data set or among the files of a folder. `all` takes every file."""
    ignore_fields: list[str] = field(default_factory=list)
    """Fields of the rows to ignore, such as loss masks and weights, which would otherwise be applied or refused."""
    reader_version: int = READER_VERSION
    """The version of the file readers. A run keeps the version that it began with, so that an upgrade does not change
    its data. Version 1 ignores splits in folders, loss masks beside token ids, and the headers of token files."""

    paths: list[str] = field(default_factory=list)
    """The files, folders, globs or URLs to train on, for the kinds `files`, `tokens` and `chat`."""
    val_paths: list[str] = field(default_factory=list)
    """The files, folders, globs or URLs to hold out, for the kinds `files`, `tokens` and `chat`."""
    encoding: str = "utf-8"
    """The encoding of text files. It may be any of Python's, such as `cp1252` or `utf-16`."""
    csv_delimiter: str | None = None
    """The one character between the columns of a CSV file, as in `"data.csv_delimiter=';'"`. If unset, it is a comma,
    or a tab in `.tsv` files."""
    allow_missing_shards: bool = False
    """Whether to accept a folder that has only some of its `N-of-M` files."""

    extensions: list[str] = field(default_factory=list)
    """Further file extensions to read as whole documents, as `.txt` is, for the kind `files`."""

    dtype: Annotated[str, OneOf(*_ID_TYPES)] | None = None
    """The type of the ids in raw binary files, for the kind `tokens`."""
    allow_unclosed: bool = False
    """Whether to accept a binary file that has no separator (the end-of-document token), or a raw one that does not
    end in a separator, for the kind `tokens`."""

    dataset: str | None = None
    """The id of a data set on the Hugging Face Hub, for the kinds `hub` and `chat`."""
    name: str | None = None
    """The subset of `dataset`, which `datasets.load_dataset` calls its name."""
    val_split: str | None = None
    """The split of `dataset` to hold out."""
    revision: str | None = None
    """The branch, tag or commit of `dataset`."""
    streaming: bool = True
    """Whether to stream `dataset`. With `false` it is first downloaded into the cache of the `datasets` library."""

    retrieval: RetrievalConfig = field(default_factory=RetrievalConfig)

    @property
    def is_first_reader(self) -> bool:
        """Whether the source belongs to a run that began under version 1 of the file readers, and still uses them."""
        return self.reader_version == FIRST_READER_VERSION

    @property
    def whole_file_extensions(self) -> list[str]:
        """`extensions` in lower case and with one leading dot, however they were typed."""
        return [f".{extension.lstrip('*.').lower()}" for extension in self.extensions]


@dataclass(kw_only=True)
class DataConfig(SourceConfig):
    """The source called `main`, any further sources that mixtures name, and how they are all prepared."""

    kind: Annotated[str, OneOf(*_TEXT_KINDS)] = "files"
    """What the main source is: text files, token ids, a data set on the Hugging Face Hub, conversations, or Python's
    standard library. Choose it through the group, as in `data=files`."""
    cache_dir: str = "data/cache"
    """The local folder for tokenized data and downloads. All nodes must share it."""
    workers: PositiveInt | None = None
    """The number of tokenizing threads. If unset, there is one for each core that the job may use."""
    sources: dict[str, SourceConfig] = field(default_factory=dict)
    """Further sources, by name. Add one with `+`, as in `'+data.sources.code.paths=[repos]'`."""
    prepare_all: bool = False
    """Whether to tokenize whole sources, and not only as much of each as the stages need."""
    max_prepare_minutes: PositiveFloat | None = 10.0
    """The longest that a run may keep its GPUs waiting while it prepares data. If the estimate is longer, the run is
    refused, with the `gptoss prepare` command to run first. `null` means no limit."""
    val_skip_trained: bool = False
    """Whether to leave out of evaluations the held-out documents that the weights were already trained on."""

    @property
    def by_name(self) -> dict[str, SourceConfig]:
        """All sources, beginning with the main one."""
        return {MAIN_SOURCE: self, **self.sources}

    @property
    def cache(self) -> Path:
        """`cache_dir` as an absolute path."""
        return Path(self.cache_dir).expanduser().absolute()

    def is_synthetic(self, name: str) -> bool:
        """Return whether a source makes up its sequences, and has no documents."""
        return name in self.sources and self.sources[name].kind == "retrieval"

    def settings_of(self, name: str) -> SourceConfig:
        """Return a source's settings. One that is defined only inside a prepared folder has the main source's."""
        return self.by_name.get(name, self)

    @property
    def named_sources(self) -> list[str]:
        """The sources for which the user has named text, in a command whose `data` has none by default."""
        names = list(self.sources)
        if self.paths or self.val_paths or self.dataset or self.kind != "files":
            names.insert(0, MAIN_SOURCE)
        return names

    def text_sources(self, names: Iterable[str]) -> list[str]:
        """Return the sources whose documents `names` need. A synthetic source takes its filler from the main one."""
        return sorted({MAIN_SOURCE if self.is_synthetic(name) else name for name in names})

    def may_have_source(self, name: str) -> bool:
        """Return whether a source is defined here, or might be in a folder from `gptoss prepare`, which is not read."""
        return name in self.by_name or self.kind == "tokens"

    def check(self) -> None:
        """Refuse bad settings of any source. No file is read."""
        check_local_path(
            "data.cache_dir", self.cache_dir, "To keep tokens in a store, copy a folder from `prepare out=` there."
        )
        if MAIN_SOURCE in self.sources:
            raise UserError(f"data.sources.{MAIN_SOURCE} is the name of `data` itself. Give this source another.")
        for name, source in self.by_name.items():
            _check_source(source_key(name), source)


@dataclass(kw_only=True)
class TokenizerConfig(Section):
    """The tokenizer. Weights that come with a tokenizer keep it."""

    kind: Annotated[str, OneOf("bpe", "hf")] = "bpe"
    """`bpe` trains a byte-level BPE on the main source, and `hf` loads a Hugging Face tokenizer. Choose it through the
    group, as in `tokenizer=hf`."""
    name: str | None = None
    """A Hub id, a folder or a `tokenizer.json` file, for the kind `hf`."""
    separator: str | None = None
    """The token that ends a document, for the kind `hf`. If unset, it is `<|endoftext|>`, or else the eos token."""
    sample_mb: PositiveFloat = 64.0
    """The megabytes of text to train the tokenizer on, for the kind `bpe`."""
    add_tokens: list[str] = field(default_factory=list)
    """Further special tokens. They are also added to a tokenizer that comes with weights."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's own chat template."""

    @property
    def base(self) -> "TokenizerConfig":
        """These settings without `add_tokens` and `chat_template`, which apply on top of any tokenizer."""
        return replace(self, add_tokens=[], chat_template=None)

    def check(self) -> None:
        """Refuse values that are out of range, missing, or without effect on this kind of tokenizer."""
        check_fields(self, "tokenizer")
        check_local_path("tokenizer.name", self.name, "Download its files, or give its Hub id.")
        check_local_path("tokenizer.chat_template", self.chat_template)
        for token in self.add_tokens:
            if not token.strip():
                raise UserError(f"tokenizer.add_tokens has {token!r}, which is blank. Name tokens such as '<|think|>'.")
        if self.kind == "hf" and not self.name:
            raise UserError("tokenizer.name is not set. Give a Hub id, a folder or a tokenizer.json file.")
        for name in ("name", "separator"):
            value = getattr(self, name)
            if self.kind == "bpe" and value:
                raise UserError(f"tokenizer.{name}={value} has no effect on tokenizer=bpe. Add tokenizer=hf.")


@dataclass(kw_only=True)
class MixtureEntry(Section):
    """One part of a stage's data: a source, or its long documents, with a share of the tokens."""

    source: str | None = None
    """The name of the source to draw on. If unset, it is the entry's own name."""
    weight: NonNegativeFloat = 1.0
    """The entry's share of the stage's tokens, relative to the weights of the other entries."""
    min_length: NonNegativeInt = 0
    """Documents with fewer tokens than this, counting the separator, are left out."""


def source_key(name: str) -> str:
    """Return the dotted key of a source's settings, as users type it."""
    return "data" if name == MAIN_SOURCE else f"data.sources.{name}"


def check_mixture(key: str, mixture: dict[str, MixtureEntry], data: DataConfig) -> None:
    """Refuse a mixture that names an unknown source, or that has nothing to draw. `key` is its dotted key."""
    for label, entry in mixture.items():
        check_fields(entry, f"{key}.{label}")
        source = entry.source or label
        if not data.may_have_source(source):
            raise UserError(
                f"{key}.{label} draws on the source '{source}', which does not exist. "
                f"Set {key}.{label}.source to {format_choices(data.by_name)}, or define data.sources.{source}."
            )
    if not any(entry.weight for entry in mixture.values()):
        raise UserError(f"Every weight in {key} is 0. Give one entry a weight above 0.")


def _check_source(key: str, source: SourceConfig) -> None:
    """Refuse bad settings of the source at the dotted `key`."""
    check_fields(source, key)
    if source.reader_version not in (FIRST_READER_VERSION, READER_VERSION):
        raise UserError(f"{key}.reader_version={source.reader_version} is unknown. Drop the setting.")
    source.retrieval.check(f"{key}.retrieval")
    check_no_credentials(f"{key}.paths", *source.paths)
    check_no_credentials(f"{key}.val_paths", *source.val_paths)
    check_local_path(f"{key}.dataset", source.dataset, f"Give a Hub id there, or the URL in {key}.paths.")
    _check_keys_suit_kind(key, source)

    if source.kind == "hub" and not source.dataset:
        raise UserError(f"{key}.dataset is not set. Give a Hub id, such as HuggingFaceFW/fineweb-edu.")
    if (source.paths or source.val_paths) and (source.dataset or source.val_split):
        raise UserError(f"{key} names both files and a part of a Hub data set. Give each a source of its own.")
    if source.val_split == source.split:
        raise UserError(f"{key}.val_split={source.val_split} is also {key}.split. Name another split, or null.")
    if source.csv_delimiter is not None and len(source.csv_delimiter) != 1:
        raise UserError(f"{key}.csv_delimiter={source.csv_delimiter} must be a single character.")
    try:
        # Unlike codecs.lookup, this also refuses the codecs that are not for text, such as `hex`.
        io.TextIOWrapper(io.BytesIO(), source.encoding)
    except LookupError:
        raise UserError(f"{key}.encoding={source.encoding} is unknown. Use one such as utf-16 or cp1252.") from None


def _check_keys_suit_kind(key: str, source: SourceConfig) -> None:
    """Refuse a setting that the source's kind would ignore."""
    for name, kinds in _KINDS_BY_KEY.items():
        value = getattr(source, name)
        if value and source.kind not in kinds:
            override = f"data={kinds[0]}" if key == "data" else f"{key}.kind={kinds[0]}"
            raise UserError(f"{key}.{name}={value} has no effect on a source of kind {source.kind}. Add {override}.")
