"""What a failed or unfinished download leaves in place of a file, or beside it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from gptoss_train.errors import UserError

HEAD_BYTES = 512
_STAND_INS = {
    rb"version https://(git-lfs|hawser)\S*\s+(ext-\S+ \S+\s+)*oid ": "a Git LFS pointer. Fetch it with `git lfs pull`",
    rb"(/|[./]*\.git/)annex/objects/\S+\s*\Z": "a git-annex pointer. Fetch it with `git annex get`",
    rb"(<\?xml[^>]*>\s*)?<Error>\s*<Code>": "an object store's error message. Download it again",
    rb"(Entry not found|Repository not found|Invalid username or password\.|404: Not Found)\s*\Z"
    rb"|Access to (model|dataset) \S+/\S+ is restricted": "a server's error message. Log in and download it again",
}
_STAND_IN = re.compile(b"|".join(b"(?P<n%d>%s)" % pair for pair in enumerate(_STAND_INS)))
_WEB_PAGE = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)
_UNFINISHED = re.compile(r"(.+?)(\.(part|partial|crdownload|download|incomplete|aria2|filepart|!qB)|_\.gstmp)")
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,6})([-_]of[-_])(\d{1,6})(?!\d)([^/]*)")

Series = tuple[str, int, str]  # the start of its names, the number of its files, and their extension


def check_head(name: str, head: bytes, may_be_html: bool = False) -> None:
    """Refuse a file whose first HEAD_BYTES show that it is not what its name says."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    if match := _STAND_IN.match(head):
        raise UserError(f"{name} holds {list(_STAND_INS.values())[int(str(match.lastgroup)[1:])]}, or leave it out.")
    if not may_be_html and _WEB_PAGE.match(head):
        raise UserError(
            f"{name} holds a web page, as a failed download leaves one. Download it again, or leave it out."
        )


def finished_name(name: str) -> str | None:
    """Return the name of the file whose unfinished download this one marks. None if it marks none."""
    found = _UNFINISHED.fullmatch(name)
    return found[1] if found else None


def unfinished_download(names: Iterable[str]) -> str | None:
    """Describe the marks of unfinished downloads among some files, if there are any."""
    if not (marks := sorted(set(filter(finished_name, names)))):
        return None
    return (
        f"{marks[0]} marks an unfinished download ({len(marks):,} in all), so data is missing. "
        "Finish it, or remove what it left."
    )


def shard_numbers(names: Iterable[str]) -> dict[Series, set[int]]:
    """Return the numbers that are there of each series of files named N-of-M."""
    numbers: dict[Series, set[int]] = defaultdict(set)
    for shard in filter(None, map(_Shard.parse, names)):
        numbers[shard.series].add(shard.number)
    return numbers


def missing_shards(
    read: Mapping[str, int], present: Mapping[Series, set[int]], is_wanted: Callable[[str, str], bool]
) -> Iterator[str]:
    """Describe the gaps in the series of some files, which come with their sizes.

    `is_wanted` takes the name of a missing file and that of one in its series, and says whether the user's path would
    have found it.
    """
    samples = {shard.series: shard for shard in map(_Shard.parse, read) if shard}
    for series, sample in samples.items():
        there = present.get(series, set()) | {sample.number}
        first = 1 if sample.total in there else 0
        missing = (sample.name_of(number) for number in range(first, first + sample.total) if number not in there)
        if len(there) < sample.total and any(is_wanted(name, sample.name_of(sample.number)) for name in missing):
            start, total, extension = series
            yield f"Only {len(there):,} of the {total:,} files {start}*of*{sample.parts[4]}{extension} are there."
    for name, size in read.items():
        if not size and _Shard.parse(name):
            yield f"{name} is empty."


@dataclass(frozen=True)
class _Shard:
    parts: re.Match[str]

    @staticmethod
    def parse(name: str) -> "_Shard | None":
        if "of" not in name[-80:] or not (parts := _NUMBERED.fullmatch(name)):
            return None
        shard = _Shard(parts)
        is_padded = len(parts[2]) == len(parts[4]) or parts[2].startswith("0")  # unlike best-100-of-2024
        return shard if shard.number <= shard.total and (is_padded or shard.total < 1000) else None

    @property
    def number(self) -> int:
        return int(self.parts[2])

    @property
    def total(self) -> int:
        return int(self.parts[4])

    @property
    def series(self) -> Series:
        ending = self.parts[5]
        return self.parts[1], self.total, ending[ending.find(".") :]  # each shard may have a hash of its own before it

    def name_of(self, number: int) -> str:
        start, own, of, total, ending = self.parts.groups()
        return f"{start}{number:0{len(own)}d}{of}{total}{ending}"
