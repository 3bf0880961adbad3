"""Detects incomplete downloads of data, which would otherwise be trained on silently.

A failed download leaves one of three traces: a *placeholder* (a Git LFS pointer or an error page under the file's
name), a *partial file* (such as `a.bin.part`), or a gap in a series of shards named N-of-M. A folder can also hold data
in a format that no reader knows, and this module decides how much of that may be skipped.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_bytes

# How much of a file `check_not_placeholder` needs.
HEAD_BYTES = 512

# For each placeholder, a pattern for its start and its description.
_PLACEHOLDERS = (
    (
        re.compile(rb"version https://(git-lfs|hawser)\S*\s+(ext-\S+ \S+\s+)*oid "),
        "a Git LFS pointer. Fetch it with `git lfs pull`",
    ),
    (
        re.compile(rb"(/|[./]*\.git/)annex/objects/\S+\s*\Z"),
        "a git-annex pointer. Fetch it with `git annex get`",
    ),
    (
        re.compile(rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>"),
        "an object store's error message. Download it again",
    ),
    (
        re.compile(
            rb"(Entry not found|Repository not found|Invalid username or password\.|404: Not Found)\s*\Z"
            rb"|Access to (model|dataset) \S+/\S+ is restricted"
        ),
        "a server's error message. Log in and download it again",
    ),
)
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_UTF8_BOM = b"\xef\xbb\xbf"

_PARTIAL_FILE = re.compile(r"(.+?)(\.(part|partial|crdownload|download|incomplete|aria2|filepart|!qB)|_\.gstmp)")
_SHARD_NAME = re.compile(
    r"(?P<prefix>.*?)(?<!\d)(?P<number>\d{1,6})(?P<of>[-_]of[-_])(?P<total>\d{1,6})(?!\d)(?P<suffix>[^/]*)"
)

# A folder's unreadable files may be skipped if they are at most this share of its bytes, or at most this many bytes.
_MAX_SKIPPED_SHARE = 0.1
_NEGLIGIBLE_BYTES = 1024
# An archive of text unpacks to at least this many times its size.
_MIN_COMPRESSION_RATIO = 3
# Up to _MAX_SCRIPTS scripts in a folder are taken for the tools that made its data. Any more are taken for data.
_SCRIPT_EXTENSIONS = (".py", ".sh", ".ipynb")
_MAX_SCRIPTS = 5

_NON_DATA_FILE = re.compile(
    r"(licen[cs]e|copying|notice|readme|citation|changelog|makefile|_success|\w*sums?)(\.\w+)?|.*\.("
    r"png|jpe?g|gif|webp|svg|bmp|tiff?|ico|mp[34]|wav|flac|ogg|webm|mov|ttf|otf|woff2?"  # media
    r"|pyc|so|o|dll|exe|class|jar"  # compiled programs
    r"|md|ya?ml|toml|cfg|ini|jinja|log|lock|crc|md5|sha\d*|torrent|model|tiktoken"  # notes, settings and checksums
    r")",
    re.IGNORECASE,
)
_ARCHIVE = re.compile(r".*\.(zip|tar|tgz|tbz2?|txz|7z|rar|gz|gzip|zstd?|xz|lzma|bz2|lz4?|br|snappy|z)", re.IGNORECASE)


def check_not_placeholder(name: str, head: bytes, may_be_html: bool = False) -> None:
    """Refuse a file that holds a Git LFS pointer, an error page or the like in place of its data.

    Args:
        name: The file's name, for the message.
        head: Its first HEAD_BYTES.
        may_be_html: Whether a web page is valid content, as it is for a plain text file.
    """
    head = head.removeprefix(_UTF8_BOM)
    for pattern, description in _PLACEHOLDERS:
        if pattern.match(head):
            raise UserError(f"{name} holds {description}, or leave it out.")
    if not may_be_html and _WEB_PAGE.match(head):
        raise UserError(
            f"{name} holds a web page, as a failed download leaves one. Download it again, or leave it out."
        )


def download_target(name: str) -> str | None:
    """Return the name that a partial file will have once it is complete, or None if it is no partial file."""
    match = _PARTIAL_FILE.fullmatch(name)
    return match[1] if match else None


def describe_partial_files(names: Iterable[str]) -> str | None:
    """Return an error message for the partial files among `names`, or None if there are none."""
    partial_files = sorted({name for name in names if download_target(name)})
    if not partial_files:
        return None
    return (
        f"{partial_files[0]} marks an unfinished download ({len(partial_files):,} in all), so data is missing. "
        "Finish it, or remove what it left."
    )


@dataclass(frozen=True)
class ShardSeries:
    """Identifies a set of files that are named N-of-M, such as train-00003-of-00010.parquet."""

    prefix: str
    total: int
    extension: str


@dataclass(frozen=True)
class _ShardName:
    """A file's name of the form N-of-M."""

    match: re.Match[str]

    @staticmethod
    def parse(name: str) -> "_ShardName | None":
        """Return the parsed name, or None if the file is not one of a series."""
        if "of" not in name[-80:]:  # There may be millions of names, and the pattern is slow.
            return None
        match = _SHARD_NAME.fullmatch(name)
        if not match:
            return None
        total = int(match["total"])
        if int(match["number"]) > total:
            return None
        # A large series pads its numbers, which tells it from a name such as best-100-of-2024.
        is_padded = len(match["number"]) == len(match["total"]) or match["number"].startswith("0")
        return _ShardName(match) if is_padded or total < 1000 else None

    @property
    def number(self) -> int:
        return int(self.match["number"])

    @property
    def series(self) -> ShardSeries:
        # Each shard may have a hash of its own before the extension.
        suffix = self.match["suffix"]
        return ShardSeries(
            prefix=self.match["prefix"],
            total=int(self.match["total"]),
            extension=suffix[suffix.find(".") :],
        )

    def with_number(self, number: int) -> str:
        """Return the name of another file of the series."""
        prefix, digits, of, total, suffix = self.match.groups()
        return f"{prefix}{number:0{len(digits)}d}{of}{total}{suffix}"


def find_shard_numbers(names: Iterable[str]) -> dict[ShardSeries, set[int]]:
    """Return, for each series among the files, the numbers that are present."""
    numbers: dict[ShardSeries, set[int]] = defaultdict(set)
    for name in names:
        shard = _ShardName.parse(name)
        if shard:
            numbers[shard.series].add(shard.number)
    return numbers


def describe_missing_shards(
    sizes: Mapping[str, int],
    present: Mapping[ShardSeries, set[int]],
    would_be_read: Callable[[str, str], bool],
) -> Iterator[str]:
    """Yield a message for each series that has a gap, and for each shard that is empty.

    Args:
        sizes: The size in bytes of each file that will be read.
        present: What `find_shard_numbers` returns for all of the source's files.
        would_be_read: Takes the name of a missing file and that of a present one in its series, and returns whether
            the user's path would have included the missing one.
    """
    examples = {shard.series: shard for shard in map(_ShardName.parse, sizes) if shard}
    for series, example in examples.items():
        numbers = present.get(series, set()) | {example.number}
        if len(numbers) >= series.total:
            continue
        first = 1 if series.total in numbers else 0  # Some writers count from 1.
        missing = (number for number in range(first, first + series.total) if number not in numbers)
        example_name = example.with_number(example.number)
        if any(would_be_read(example.with_number(number), example_name) for number in missing):
            pattern = f"{series.prefix}*of*{example.match['total']}{series.extension}"
            yield f"Only {len(numbers):,} of the {series.total:,} files {pattern} are there."

    for name, size in sizes.items():
        if size == 0 and _ShardName.parse(name):
            yield f"{name} is empty."


def is_archive(name: str) -> bool:
    """Return whether a file is compressed or an archive, by its extension."""
    return bool(_ARCHIVE.fullmatch(name))


def is_non_data_file(name: str) -> bool:
    """Return whether a file is of a kind that lies beside data sets and is no part of them, such as a licence."""
    return bool(_NON_DATA_FILE.fullmatch(name.rpartition("/")[2]))


def select_possible_data(names: Iterable[str]) -> list[str]:
    """Return those of a folder's unreadable files that the user may have meant to train on."""
    candidates = [name for name in names if not is_non_data_file(name)]
    without_scripts = [name for name in candidates if not name.endswith(_SCRIPT_EXTENSIONS)]
    script_count = len(candidates) - len(without_scripts)
    return candidates if script_count > _MAX_SCRIPTS else without_scripts


def check_little_is_skipped(
    where: str,
    read: Mapping[str, int],
    skipped: Mapping[str, int],
    advice: str,
    readable_glob: str,
) -> None:
    """Refuse a folder if much of its data is in files that no reader knows.

    Args:
        where: The setting and the path, for the message.
        read: The size in bytes of each file that will be read.
        skipped: The size in bytes of each file that will be skipped.
        advice: A sentence on the formats that can be read.
        readable_glob: A glob that the user can give to take only the readable files.
    """
    skipped_bytes = _estimate_unpacked_bytes(skipped)
    total_bytes = skipped_bytes + _estimate_unpacked_bytes(read)
    if skipped_bytes <= max(_NEGLIGIBLE_BYTES, _MAX_SKIPPED_SHARE * total_bytes):
        return
    largest = max(skipped, key=lambda name: skipped[name])
    raise UserError(
        f"{where} has {len(skipped):,} file(s) of unknown formats, such as {largest}. They hold "
        f"{format_bytes(sum(skipped.values()))}, beside {format_bytes(sum(read.values()))} that can be read. "
        f"Unpack or convert them. {advice} To leave them out, give a glob of the others, such as '{readable_glob}'."
    )


def _estimate_unpacked_bytes(sizes: Mapping[str, int]) -> int:
    total = 0
    for name, size in sizes.items():
        ratio = _MIN_COMPRESSION_RATIO if is_archive(name) else 1
        total += size * ratio
    return total
