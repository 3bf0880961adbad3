"""Input files, local or in an object store, and how a user's path, folder, glob or URL expands to them.

A source may have millions of files, so names are plain strings, and no local file is stat'ed until it is asked for.
"""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from gptoss_train.data.download_checks import HEAD_BYTES, check_not_placeholder
from gptoss_train.data.store.prepared_folder import PREPARED_MANIFEST, UNFINISHED_MARKER
from gptoss_train.errors import UserError
from gptoss_train.remote.filesystem import RemoteError, RemoteFile, RemotePath, StoreUnreachable
from gptoss_train.remote.urls import is_url

# Files that are never data, though a reader may know their format.
_AUXILIARY_FILE = re.compile(
    r"\..*"  # hidden files
    r"|README\.md|(dataset_(infos?|dict)|state)\.json"  # what the Hub and `datasets` put beside a data set's rows
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"  # the whole copy of the rows that `datasets.map` leaves
    r"|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy"  # the shuffles of Megatron and GPT-NeoX
)


@dataclass(frozen=True, slots=True)
class LocalFile:
    """A local file, with the result of `stat` at the time it was listed."""

    name: str  # its absolute path
    real_path: str  # the same with links resolved
    size: int
    mtime_ns: int
    ctime_ns: int  # Unlike the mtime, no program can set this back.

    @staticmethod
    def at(name: str, real_path: str | None = None) -> "LocalFile":
        """Stat the file at a path. A caller that knows its real path saves the time to resolve it."""
        try:
            # Building a Path takes longer than the call itself.
            status = os.stat(name)  # noqa: PTH116
        except OSError as error:
            raise unreadable_file_error(name, error) from None
        return LocalFile(
            name=name,
            real_path=real_path or os.path.realpath(name),
            size=status.st_size,
            mtime_ns=status.st_mtime_ns,
            ctime_ns=status.st_ctime_ns,
        )

    def open(self) -> BinaryIO:
        """Open the file for reading."""
        return Path(self.name).open("rb")


InputFile = LocalFile | RemoteFile


def file_identity(file: InputFile) -> list[str | int]:
    """Return values that change whenever the file's content may have. They are hashed into cache keys."""
    if isinstance(file, RemoteFile):
        return [file.name, file.size, file.version]
    return [file.real_path, file.size, file.mtime_ns, file.ctime_ns]


def canonical_name(file: InputFile) -> str:
    """Return a name that is the same for all paths that lead to the file."""
    return file.name if isinstance(file, RemoteFile) else file.real_path


def find_sibling(file: InputFile, name: str) -> InputFile | None:
    """Return the file with this full path or URL, which is in the same folder as `file`, or None if it is missing."""
    if isinstance(file, RemoteFile):
        return RemotePath(name).file()
    return LocalFile.at(name) if Path(name).is_file() else None


def open_checked(file: InputFile, may_be_html: bool = False) -> BinaryIO:
    """Open a file for reading, and refuse it if it is only a placeholder that a failed download left."""
    stream = file.open()
    try:
        check_not_placeholder(file.name, stream.read(HEAD_BYTES), may_be_html)
        stream.seek(0)
    except BaseException:
        stream.close()
        raise
    return stream


def unreadable_file_error(name: str, error: Exception) -> UserError:
    """Turn an error of the operating system or of a parser into a `UserError` that names the file."""
    cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    return UserError(f"{name} cannot be read: {cause}. Replace it, or leave it out.")


def base_name(name: str) -> str:
    """Return the last part of a path or a URL."""
    return name.rpartition("/")[2]


def parent_folder(name: str) -> str:
    """Return all but the last part of a path or a URL."""
    return name.rpartition("/")[0]


def list_folder(folder: str) -> list[str]:
    """Return the full names of the files in one folder. It is empty where listing is not allowed or not possible."""
    try:
        if not is_url(folder):
            return [f"{folder}/{path.name}" for path in Path(folder or "/").iterdir()]
        if folder.startswith("http"):
            return []
        return [match.name for match in RemotePath(f"{folder}/*").matches() if isinstance(match, RemoteFile)]
    except StoreUnreachable:
        raise
    except (OSError, RemoteError):
        return []


class PathListing:
    """The files that one of the user's paths expands to. Iterating yields their absolute paths or URLs.

    Attributes:
        exists: Whether the path matches anything.
        is_one_file: Whether the path is that of a single file.
        root: The folder that the path names. For a file or a glob, it is the last folder before any wildcard.
        named: The files that the path or the glob itself matches, as opposed to those found within a folder.

    For example:

    | Path             | root         | named               | Listed                     |
    | ---------------- | ------------ | ------------------- | -------------------------- |
    | /data/web/a.txt  | /data/web    | a.txt               | a.txt                      |
    | /data/web        | /data/web    | none                | all files under the folder |
    | /data/web/*.txt  | /data/web    | every matching file | every matching file        |
    """

    def __init__(self, pattern: str, excluded_prefixes: tuple[str, ...]) -> None:
        """List a path, a glob or a URL. Local files whose real path has one of the prefixes are left out."""
        self.exists = True
        self.is_one_file = False
        self.root = ""
        self.named: set[str] = set()
        # What follows the root: the rest of a glob, or the name of the one file.
        self._tail = ""
        # For each name, the real path of a local file, or else the remote file.
        self._files: dict[str, str | RemoteFile] = {}
        if is_url(pattern):
            self._list_remote(RemotePath(pattern))
        else:
            self._list_local(pattern, excluded_prefixes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def file(self, name: str) -> InputFile:
        """Return one of the listed files."""
        entry = self._files[name]
        return LocalFile.at(name, real_path=entry) if isinstance(entry, str) else entry

    def size(self, name: str) -> int:
        """Return a listed file's size in bytes, which is 0 for a link that leads nowhere."""
        entry = self._files[name]
        if isinstance(entry, str) and not Path(entry).exists():
            return 0
        return self.file(name).size

    def relative_name(self, name: str) -> str:
        """Return the part of a listed file's name that follows the root."""
        prefix = f"{self.root}/"
        return name.removeprefix(prefix) if name.startswith(prefix) else base_name(name)

    @property
    def is_folder(self) -> bool:
        """Whether the path is that of a folder, with no wildcards."""
        return not self._tail

    @property
    def path_ending(self) -> str:
        """The text in which to look for a split's keyword: the glob without wildcards, and then the root's name."""
        return re.sub(r"[][*?]", "/", self._tail) + "/" + base_name(self.root)

    def matches_sibling(self, name: str) -> bool:
        """Return whether the path also refers to `name`, a file in the same folder as the files in `named`.

        That is so if the file fits the last part of a glob, or if it belongs to the one named file, as an index does.
        """
        candidate = base_name(name)
        pattern = base_name(self._tail)
        if not self.is_one_file:
            return fnmatchcase(candidate, pattern)
        stem = pattern.rpartition(".")[0]
        is_in_megatron_pair = candidate in (f"{stem}.bin", f"{stem}.idx")
        has_further_extension = candidate.startswith(f"{pattern}.")  # as a.ds.index has for a.ds
        return candidate == pattern or is_in_megatron_pair or has_further_extension

    def would_list(self, missing: str, sibling: str) -> bool:
        """Return whether a missing file would have been listed, given a listed one in the same folder."""
        return sibling not in self.named or self.matches_sibling(missing)

    def _list_local(self, pattern: str, excluded_prefixes: tuple[str, ...]) -> None:
        """List a local file, a folder with all that is under it, or the files and folders that a glob matches."""
        path = Path(pattern).expanduser()
        if not pattern:
            matches = []
        elif path.exists():
            # A name that exists is never a glob, so brackets in it need no escape.
            matches = [path]
        else:
            matches = _expand_glob(path)
        self.exists = bool(matches)
        self.is_one_file = matches == [path] and not path.is_dir()
        root = path if path.is_dir() else _nearest_existing_parent(path)
        self.root = str(root.absolute())
        self._tail = "" if root == path else str(path.relative_to(root))

        real_paths: dict[str, str] = {}
        for match in sorted(matches):
            name = str(match.absolute())
            if match.is_dir():
                real_paths.update(_walk(name, visited=set()))
            else:
                real_paths[name] = os.path.realpath(match)
                self.named.add(name)
        for name, real_path in real_paths.items():
            if not real_path.startswith(excluded_prefixes):
                self._files[name] = real_path

    def _list_remote(self, remote: RemotePath) -> None:
        """List a URL, which is tried as a file, then as a folder, and only then as a glob."""
        matches: list[RemoteFile | RemotePath]
        one_file = remote.file()
        if one_file:
            self.is_one_file = True
            self.root = parent_folder(remote.url)
            self._tail = base_name(remote.url)
            matches = [one_file]
        elif glob.has_magic(remote.url) and not remote.files():
            self.root = parent_folder(re.split(r"[*?[]", remote.url)[0])
            self._tail = remote.url.removeprefix(f"{self.root}/")
            matches = [match for match in remote.matches() if not _is_auxiliary_remote(match)]
        else:
            self.root = remote.url
            matches = [remote]

        for match in matches:
            if isinstance(match, RemoteFile):
                self.named.add(match.name)
                self._files[match.name] = match
            else:
                self._files.update(_walk_remote(match))
        self.exists = bool(self._files)


def _walk(folder: str, visited: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the real path of each file under a folder.

    It follows links, and leaves out hidden folders, auxiliary files and the output of `gptoss prepare`.
    """
    real_folder = os.path.realpath(folder)
    if real_folder in visited:
        return
    visited.add(real_folder)
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except OSError as error:
        raise unreadable_file_error(folder, error) from None
    has_manifest = any(entry.name in (PREPARED_MANIFEST, UNFINISHED_MARKER) for entry in entries)
    if has_manifest and Path(folder, "shards").is_dir():
        return

    subfolders = []
    for entry in entries:
        if entry.is_dir():
            if not entry.name.startswith("."):
                subfolders.append(entry.path)
        elif _AUXILIARY_FILE.fullmatch(entry.name):
            continue
        elif entry.is_symlink():
            yield entry.path, os.path.realpath(entry.path)
        else:
            yield entry.path, f"{real_folder.rstrip('/')}/{entry.name}"
    for subfolder in sorted(subfolders):
        yield from _walk(subfolder, visited)


def _walk_remote(folder: RemotePath) -> Iterator[tuple[str, RemoteFile]]:
    """Yield each file under a remote folder, with its URL. It leaves out the same files as `_walk`."""
    files = folder.files()
    prepared_folders = tuple(
        path.removesuffix(PREPARED_MANIFEST) for path in files if path.endswith(f"/{PREPARED_MANIFEST}")
    )
    for path, file in files.items():
        is_hidden = "/." in f"/{path}"
        if not (is_hidden or _is_auxiliary_remote(file) or path.startswith(prepared_folders)):
            yield file.name, file


def _is_auxiliary_remote(match: RemoteFile | RemotePath) -> bool:
    url = match.name if isinstance(match, RemoteFile) else match.url
    return bool(_AUXILIARY_FILE.fullmatch(base_name(url)))


def _nearest_existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.is_dir())


def _expand_glob(pattern: Path) -> list[Path]:
    """Return a glob's matches. Leading folders that exist are taken literally, and wildcards skip _AUXILIARY_FILE."""
    root = _nearest_existing_parent(pattern)
    relative_pattern = str(pattern.relative_to(root))
    names = glob.glob(relative_pattern, root_dir=root, recursive=True)  # noqa: PTH207
    matches = []
    for name in names:
        match = root / name
        is_named_in_full = match.name == pattern.name
        if is_named_in_full or not _AUXILIARY_FILE.fullmatch(match.name):
            matches.append(match)
    return matches
