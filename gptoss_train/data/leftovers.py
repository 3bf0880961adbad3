"""What a failed or unfinished download leaves in place of a file, or beside it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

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
_NUMBERED = re.compile(r"(.*?)(\d{3,})[-_]of[-_](\d{3,})([^/]*)")


def check_head(name: str, head: bytes, may_be_html: bool = False) -> None:
    """Refuse a file whose first HEAD_BYTES show that it is not what its name says."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    if match := _STAND_IN.match(head):
        raise UserError(f"{name} holds {list(_STAND_INS.values())[int(str(match.lastgroup)[1:])]}, or leave it out.")
    if not may_be_html and _WEB_PAGE.match(head):
        raise UserError(
            f"{name} holds a web page, as a failed download leaves one. Download it again, or leave it out."
        )


def is_unfinished(name: str) -> bool:
    return bool(_UNFINISHED.fullmatch(name))


def unfinished_downloads(read: Iterable[str], ignored: Iterable[str]) -> Iterator[str]:
    """Warnings about the files of a folder or a glob: those that are read, and the rest."""
    if unfinished := sorted(name for name in ignored if is_unfinished(name)):
        yield (
            f"{unfinished[0]} marks an unfinished download ({len(unfinished):,} in all), so data is missing. "
            "Finish it, or remove what it left."
        )
    series: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for name in read:
        if "of" in name[-80:] and (match := _NUMBERED.fullmatch(name)):
            extension = match[4][match[4].find(".") :]  # each shard may have a hash of its own before it
            series[match[1], match[3], extension].add(int(match[2]))
    for (start, total, extension), numbers in series.items():
        if len(numbers) < int(total):
            yield (
                f"Only {len(numbers):,} of the {int(total):,} files {start}*of*{total}{extension} are there. "
                "If you meant to take them all, finish the download."
            )
