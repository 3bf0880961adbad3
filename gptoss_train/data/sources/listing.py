"""From users' paths, folders, globs and URLs to files."""

import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from gptoss_train.data.sources.input_file import File, LocalFile, unreadable_file_error
from gptoss_train.data.store.prepared_folder import PREPARED_MANIFEST, UNFINISHED_MARKER
from gptoss_train.remote.filesystem import RemoteError, RemoteFile, RemotePath, StoreUnreachable
from gptoss_train.remote.urls import is_url

# Hidden files, what `datasets` and the Hub put beside a data set's rows (`map` leaves a whole copy of them), and the
# shuffles that Megatron and GPT-NeoX save beside their tokens.
SIDE_FILE = re.compile(
    r"\..*|README\.md|(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"
    r"|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy"
)


class Listing:
    """What one path of the user's stands for. A local file is not looked at until `file` asks for it."""

    def __init__(self, pattern: str, cached: tuple[str, ...]) -> None:
        """Whatever begins with one of `cached` is left out."""
        self.named: set[str] = set()  # by the path or the glob itself, and not found in a folder
        self.exists = True
        self.is_one_file = False  # whether the path is a file's own
        self.root = ""  # the folder, or the one where the glob's wildcards begin
        self._wildcards = ""  # the rest of a glob, or the name of the one file
        self._found: dict[str, str | RemoteFile] = {}  # for each name, the real path or the remote file
        if is_url(pattern):
            self._list_remote(RemotePath(pattern))
        else:
            self._list_local(pattern)
            self._found = {name: real for name, real in self._found.items() if not str(real).startswith(cached)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def file(self, name: str) -> File:
        found = self._found[name]
        return LocalFile.at(name, found) if isinstance(found, str) else found

    def size(self, name: str) -> int:
        """Return a file's bytes, which are 0 for a link that leads nowhere."""
        found = self._found[name]
        if isinstance(found, RemoteFile):
            return found.size
        return LocalFile.at(name, found).size if Path(found).exists() else 0

    def relative(self, name: str) -> str:
        """Return the part of a file's name that the user did not spell."""
        return name.removeprefix(f"{self.root}/") if name.startswith(f"{self.root}/") else name.rpartition("/")[2]

    @property
    def own_name(self) -> str:
        """The end of the path, which says what the user is after: the last folder, and any wildcards."""
        return re.sub(r"[][*?]", "/", self._wildcards) + "/" + self.root.rpartition("/")[2]

    def matches(self, name: str) -> bool:
        """Return whether a file beside those that the path names fits its last part, or is the one file's companion."""
        last, pattern = name.rpartition("/")[2], self._wildcards.rpartition("/")[2]
        if not self.is_one_file:
            return fnmatchcase(last, pattern)
        stem = pattern.rpartition(".")[0]
        return last in (pattern, f"{stem}.bin", f"{stem}.idx") or last.startswith(f"{pattern}.")

    @property
    def is_folder(self) -> bool:
        return not self._wildcards

    def would_find(self, name: str, beside: str) -> bool:
        """Return whether a missing file would have been found, in the folder of one that was."""
        return beside not in self.named or self.matches(name)

    def _list_local(self, pattern: str) -> None:
        path = Path(pattern).expanduser()
        # A name that exists is never a glob, so brackets in it need no escape.
        matches = [path] if pattern and path.exists() else _glob(path) if pattern else []
        self.exists = bool(matches)
        self.is_one_file = matches == [path] and not path.is_dir()
        root = path if path.is_dir() else _existing_parent(path)
        self.root, self._wildcards = str(root.absolute()), "" if root == path else str(path.relative_to(root))
        for match in sorted(matches):
            if match.is_dir():
                self._found.update(_walk(str(match.absolute()), set()))
            else:
                self._found[name := str(match.absolute())] = os.path.realpath(match)
                self.named.add(name)

    def _list_remote(self, remote: RemotePath) -> None:
        matches: list[RemoteFile | RemotePath] = [remote.file() or remote]
        self.is_one_file = matches != [remote]
        self.root = remote.url
        if self.is_one_file:
            self.root, _, self._wildcards = remote.url.rpartition("/")
        elif glob.has_magic(remote.url) and not remote.files():
            self.root = re.split(r"[*?[]", remote.url)[0].rpartition("/")[0]
            self._wildcards = remote.url.removeprefix(f"{self.root}/")
            matches = [each for each in remote.matches() if not SIDE_FILE.fullmatch(_last_part(each))]
        for match in matches:
            if isinstance(match, RemoteFile):
                self.named.add(match.name)
                self._found[match.name] = match
                continue
            files = match.files()
            prepared = tuple(
                name.removesuffix(PREPARED_MANIFEST) for name in files if name.endswith(f"/{PREPARED_MANIFEST}")
            )
            for name, file in files.items():
                if not ("/." in f"/{name}" or SIDE_FILE.fullmatch(_last_part(file)) or name.startswith(prepared)):
                    self._found[file.name] = file
        self.exists = bool(self._found)


def names_in(folder: str) -> list[str]:
    """List the files of one folder by their whole names. It is empty where listing is not allowed or not possible."""
    try:
        if not is_url(folder):
            return [f"{folder}/{path.name}" for path in Path(folder or "/").iterdir()]
        if folder.startswith("http"):
            return []
        return [each.name for each in RemotePath(f"{folder}/*").matches() if isinstance(each, RemoteFile)]
    except StoreUnreachable:
        raise
    except (OSError, RemoteError):
        return []


def _last_part(found: RemoteFile | RemotePath) -> str:
    return (found.name if isinstance(found, RemoteFile) else found.url).rpartition("/")[2]


def _walk(folder: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """Names and real paths. It follows links, and leaves out hidden folders, side files and prepared data."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as found:
            entries = list(found)
    except OSError as error:
        raise unreadable_file_error(folder, error) from None
    if {PREPARED_MANIFEST, UNFINISHED_MARKER} & {entry.name for entry in entries} and Path(folder, "shards").is_dir():
        return
    folders = []
    for entry in entries:
        if entry.is_dir():
            folders += [entry.path] * (not entry.name.startswith("."))
        elif not SIDE_FILE.fullmatch(entry.name):
            yield entry.path, os.path.realpath(entry.path) if entry.is_symlink() else f"{real.rstrip('/')}/{entry.name}"
    for each in sorted(folders):
        yield from _walk(each, seen)


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.is_dir())


def _glob(pattern: Path) -> list[Path]:
    """Leading folders that exist are taken as they are spelt. A wildcard matches no side file."""
    root = _existing_parent(pattern)
    matches = map(root.joinpath, glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True))  # noqa: PTH207
    return [match for match in matches if match.name == pattern.name or not SIDE_FILE.fullmatch(match.name)]
