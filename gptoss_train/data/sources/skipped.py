"""The files of a folder that no reader knows: which of them hold no data, and how much of the rest may be left out."""

import re
from collections.abc import Iterable, Mapping

from gptoss_train.errors import UserError
from gptoss_train.formatting import format_bytes

_MOST_SKIPPED_SHARE = 0.1  # of a folder's bytes
_NEGLIGIBLE_BYTES = 1024
_SCRIPTS, _MOST_SCRIPTS = (".py", ".sh", ".ipynb"), 5  # a few have made the data, and many are the data
_PACKING = 3  # the least by which an archive of text unpacks

_HARMLESS = re.compile(
    r"(licen[cs]e|copying|notice|readme|citation|changelog|makefile|_success|\w*sums?)(\.\w+)?|.*\.("
    r"png|jpe?g|gif|webp|svg|bmp|tiff?|ico|mp[34]|wav|flac|ogg|webm|mov|ttf|otf|woff2?"  # media
    r"|pyc|so|o|dll|exe|class|jar"  # compiled programs
    r"|md|ya?ml|toml|cfg|ini|jinja|log|lock|crc|md5|sha\d*|torrent|model|tiktoken"  # notes, settings and checksums
    r")",
    re.IGNORECASE,
)
_ARCHIVE = re.compile(r".*\.(zip|tar|tgz|tbz2?|txz|7z|rar|gz|gzip|zstd?|xz|lzma|bz2|lz4?|br|snappy|z)", re.IGNORECASE)


def holds_no_data(name: str) -> bool:
    """Return whether a file is of a kind that lies beside data sets and is no part of them."""
    return bool(_HARMLESS.fullmatch(name.rpartition("/")[2]))


def possible_data(names: Iterable[str]) -> list[str]:
    """Return those of a folder's unread files that the user may have meant to train on."""
    others = [name for name in names if not holds_no_data(name)]
    if sum(name.endswith(_SCRIPTS) for name in others) > _MOST_SCRIPTS:
        return others
    return [name for name in others if not name.endswith(_SCRIPTS)]


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name))


def check_skipped(where: str, read: Mapping[str, int], skipped: Mapping[str, int], advice: str, glob: str) -> None:
    """Refuse a folder of which much would be left out. The files come with their sizes. `glob` takes those read."""
    left_out = _unpacked_bytes(skipped)
    if left_out <= max(_NEGLIGIBLE_BYTES, _MOST_SKIPPED_SHARE * (left_out + _unpacked_bytes(read))):
        return
    largest = max(skipped, key=skipped.__getitem__)
    raise UserError(
        f"{where} has {len(skipped):,} file(s) of unknown formats, such as {largest}. They hold "
        f"{format_bytes(sum(skipped.values()))}, beside {format_bytes(sum(read.values()))} that can be read. "
        f"Unpack or convert them. {advice} To leave them out, give a glob of the others, such as '{glob}'."
    )


def _unpacked_bytes(sizes: Mapping[str, int]) -> int:
    return sum(size * _PACKING if is_archive(name) else size for name, size in sizes.items())
