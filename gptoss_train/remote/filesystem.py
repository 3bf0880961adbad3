"""Files under a URL, through fsspec. A "store" is whatever serves them: S3, GCS, Azure, a web server and so on.

Each of fsspec's file systems has errors of its own. Here every failure becomes a `RemoteError` whose message holds no
credential. A transient failure, such as a dropped connection, is retried for a while and then raised as
`StoreUnreachable`. A refusal or a wrong name is raised at once.
"""

import io
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from gptoss_train.background import run_in_background
from gptoss_train.errors import ExitStatus, UserError
from gptoss_train.remote.retry import backoff_seconds, call_with_retries
from gptoss_train.secrets import redact

R = TypeVar("R")

# fsspec's `info` dict for one file or folder.
_Info = dict[str, Any]

# A request is retried for this long.
PATIENCE_SECONDS = 30.0

# A download or an upload transfers at most this many files at a time.
MAX_PARALLEL_FILES = 8

# s3fs transfers this many parts of each file at a time, by default.
_S3_PARALLEL_PARTS = 10

# gcsfs repeats a 401 "Invalid Credentials" for up to 36 s before it raises it.
_GCS_EXTRA_SECONDS = 15.0

_MIN_WAIT_SECONDS = 5.0
_MAX_READ_AHEAD_BYTES = 2**23
_MAX_CAUSE_CHARACTERS = 400

# The stores' names for something that changes with a file's content, best first.
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified", "last_modified", "Last-Modified")

_PACKAGES_BY_SCHEME = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
}
_REFUSAL_STATUSES = (401, 403, 404)
_REFUSAL_CLASS_NAME_PARTS = ("Credential", "ClientAuthentication", "ParamValidation")

# gcsfs logs a traceback for each error that it goes on to raise.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class RemoteError(UserError):
    """A request to a store has failed, or its URL cannot be used."""


class StoreUnreachable(RemoteError):
    """A request has failed for a reason that may be transient, unlike a refusal or a wrong name."""

    status = ExitStatus.STORE_UNREACHABLE


class RemotePath:
    """A file, a folder or a glob under a URL. Its methods take names relative to it.

    It connects only when it is first used. Without `retries`, a request is made once and has no time limit, which suits
    a caller that has its own loop of attempts.
    """

    def __init__(self, url: str, retries: bool = True) -> None:
        self.url = url.rstrip("/")
        self._retries = retries
        self._package = _PACKAGES_BY_SCHEME.get(url.partition(":")[0])
        self._system, path = _open_file_system(url, self._package)
        self._path = path.rstrip("/")

    @property
    def max_parallel_files(self) -> int:
        """How many files may be sent at a time. The clients of FTP and SFTP have one connection for all threads."""
        if self._system.async_impl or self._is_local:
            return MAX_PARALLEL_FILES
        return 1

    def file(self, name: str = "") -> "RemoteFile | None":
        """Look up one file. Returns None if there is nothing of that name, or a folder."""
        path = self._join(name)
        info: _Info = self._request(lambda: self._system.info(path), name, if_missing=dict, is_quick=True)
        if info.get("type") != "file":
            return None
        return self._make_file(path, info)

    def files(self, name: str = "") -> "dict[str, RemoteFile]":
        """List all the files in a folder, to any depth, by their names within it."""
        folder = self._join(name)
        if self._retries:
            self._check_reachable(name)
        infos: dict[str, _Info] = self._request(lambda: self._system.find(folder, detail=True), name, if_missing=dict)

        prefix = f"{folder}/"
        files = {}
        for path, info in sorted(infos.items()):
            # The stores' web consoles make an object for each folder, whose name ends in a slash.
            if path.startswith(prefix) and not path.endswith("/"):
                files[path.removeprefix(prefix)] = self._make_file(path, info)
        return files

    def matches(self) -> "list[RemoteFile | RemotePath]":
        """List the files and folders that match this glob."""
        infos: dict[str, _Info] = self._request(lambda: self._system.glob(self._path, detail=True), if_missing=dict)
        matches: list[RemoteFile | RemotePath] = []
        for path, info in sorted(infos.items()):
            if info["type"] == "file":
                matches.append(self._make_file(path, info))
            else:
                matches.append(RemotePath(self._url_of(path)))
        return matches

    def check_bucket(self) -> None:
        """Raise if the S3 or GCS bucket does not exist. A listing would just show it as an empty folder."""
        if not self.url.startswith(("s3:", "s3a:", "gs:", "gcs:")):
            return
        bucket = self._path.partition("/")[0]
        if not self._request(lambda: self._system.exists(bucket)):
            raise RemoteError(f"{self.url} cannot be used: there is no bucket {bucket}, or no access to it.")

    def is_folder(self, folder: Path) -> bool:
        """Return whether this is a file:// URL of the local `folder`."""
        return self._is_local and Path(self._path).resolve() == folder.resolve()

    def content(self, name: str) -> bytes | None:
        """Read a small file in one request. Returns None if there is no such file."""
        path = self._join(name)
        return self._request(
            lambda: self._system.cat_file(path),
            name,
            if_missing=lambda: None,
            is_quick=True,
        )

    def read(self, file: "RemoteFile", start: int, stop: int) -> bytes:
        """Read a range of a file's bytes."""
        if start >= stop:
            return b""

        def read_range() -> bytes:
            data = self._system.cat_file(file.path, start=start, end=stop)
            if len(data) == file.size:  # A plain web server ignores the range.
                return data[start:stop]
            if len(data) != stop - start:
                raise ConnectionError(f"it sent {len(data):,} bytes in place of {stop - start:,}")
            return data

        return self._request(read_range, url=file.name)

    def put(self, path: Path, name: str, on_progress: Callable[[], None]) -> None:
        """Upload a local file. A reader sees either the old content or all of the new."""
        from fsspec.callbacks import Callback

        target = self._join(name)

        def send() -> None:
            callback = Callback(hooks={"progress": lambda *_, **__: on_progress()})
            if self._shows_partial_files:
                temporary = f"{target}.part"
                self._make_parent(target)
                self._system.put_file(str(path), temporary, callback=callback)
                self._system.mv(temporary, target)
            else:
                self._system.put_file(str(path), target, callback=callback)

        self._request(send, name)

    def write(self, name: str, data: bytes) -> None:
        """Write a small file. A reader sees the old content or all of the new, even if two jobs write at once."""
        target = self._join(name)

        def send() -> None:
            if self._shows_partial_files:
                temporary = f"{target}.{uuid.uuid4().hex[:8]}.part"
                self._make_parent(target)
                self._system.pipe_file(temporary, data)
                self._system.mv(temporary, target)
            else:
                self._system.pipe_file(target, data)

        self._request(send, name, is_quick=True)

    def rename(self, name: str, new_name: str) -> None:
        """Rename a file, by copying it and then removing the original."""
        source = self._join(name)
        target = self._join(new_name)
        self._request(lambda: self._system.cp_file(source, target), name)
        self.remove(name)

    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""
        path = self._join(name)
        self._request(lambda: self._system.rm_file(path), name, if_missing=lambda: None)

    @property
    def _is_local(self) -> bool:
        return "file" in self._system.protocol

    @property
    def _shows_partial_files(self) -> bool:
        """Whether this is a file system, which unlike an object store shows a file while it is being written."""
        return self._is_local or "sftp" in self._system.protocol

    def _join(self, name: str) -> str:
        return f"{self._path}/{name}" if name else self._path

    def _make_parent(self, path: str) -> None:
        self._system.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _url_of(self, path: str) -> str:
        """Return the URL of one of the file system's paths, spelled like this object's own where that is possible."""
        if self.url.endswith(self._path):
            return self.url.removesuffix(self._path) + path
        return self._system.unstrip_protocol(path)

    def _make_file(self, path: str, info: _Info) -> "RemoteFile":
        """Turn fsspec's `info` into a `RemoteFile`, with one more request if it lacks the size."""
        url = self._url_of(path)
        if info.get("size") is None:  # A web server's listing has no sizes.
            info = self._request(lambda: self._system.info(path), url=url)
        if info.get("size") is None:
            raise RemoteError(f"{url} does not tell its size. Download it, and give the local path.")
        versions = (str(info[field]) for field in _VERSION_FIELDS if info.get(field))
        return RemoteFile(
            remote=self,
            path=path,
            name=url,
            size=info["size"],
            version=next(versions, ""),
        )

    def _check_reachable(self, name: str) -> None:
        """Find out with a quick request whether the store answers, since a listing may rightly take long."""
        try:
            self.file(name)
        except StoreUnreachable:
            raise
        except RemoteError:
            pass  # An access policy may forbid the folder's own name, and still allow the files under it.

    def _request(
        self,
        request: Callable[[], R],
        name: str = "",
        *,
        if_missing: Callable[[], R] | None = None,
        url: str = "",
        is_quick: bool = False,
    ) -> R:
        """Make a request, with retries, and turn its failure into a `RemoteError`.

        Args:
            request: Calls the file system.
            name: The file or folder that it concerns, for the error's message.
            if_missing: Gives the result for a file that does not exist. Without it, that is an error.
            url: What the message names in place of `name`.
            is_quick: Whether the request should never take long, so that silence counts as a failure.
        """
        start_time = time.monotonic()
        deadline = start_time + PATIENCE_SECONDS
        if self._package == "gcsfs":
            deadline += _GCS_EXTRA_SECONDS

        def attempt() -> R:
            if is_quick and self._retries:
                return _call_with_deadline(request, deadline)
            return request()

        def choose_pause(error: Exception, failures: int) -> float | None:
            if not self._retries or isinstance(error, RemoteError) or _is_permanent(error):
                return None
            pause = backoff_seconds(failures)
            if time.monotonic() + pause - start_time > PATIENCE_SECONDS:
                return None
            return pause

        try:
            return call_with_retries(attempt, choose_pause)
        except RemoteError:  # It comes from the caller's own progress callback.
            raise
        except Exception as error:
            if if_missing and isinstance(error, FileNotFoundError) and _is_permanent(error):
                return if_missing()
            url = url or f"{self.url}/{name}".rstrip("/")
            raise _to_remote_error(error, url) from None


@dataclass(frozen=True)
class RemoteFile:
    """One version of a file in a store.

    Attributes:
        remote: Makes the requests for it.
        path: Its path, as fsspec's file system has it.
        name: Its URL.
        size: Its size in bytes.
        version: An ETag, a modification time or the like, which changes with the content. Empty if the store has none.
    """

    remote: RemotePath
    path: str
    name: str
    size: int
    version: str

    def read(self) -> bytes:
        """Read the whole file in one request."""
        return self.remote.read(self, 0, self.size)

    def open(self) -> BinaryIO:
        """Open the file for reading and seeking."""
        return io.BufferedReader(_RangeReader(self))


class _RangeReader(io.RawIOBase):
    """Reads a remote file by range requests, which grow as the reading goes on.

    Each request stands alone, so a dropped connection costs only that request.
    """

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0
        self._block_start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {
            io.SEEK_SET: 0,
            io.SEEK_CUR: self._position,
            io.SEEK_END: self._file.size,
        }
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._block_start < len(self._block):
            self._fetch_block(min_bytes=len(buffer))
        offset = self._position - self._block_start
        data = self._block[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch_block(self, min_bytes: int) -> None:
        """Replace the buffered block with one that begins at the current position."""
        read_ahead = min(8 * len(self._block), _MAX_READ_AHEAD_BYTES)
        block_bytes = max(min_bytes, read_ahead)
        stop = min(self._position + block_bytes, self._file.size)
        data = self._file.remote.read(self._file, self._position, stop)
        self._block = memoryview(data)
        self._block_start = self._position


def _open_file_system(url: str, package: str | None) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the URL's path in it. `package` is the one that provides it."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if package == "s3fs":
        # By default all files would share 10 connections.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": MAX_PARALLEL_FILES * _S3_PARALLEL_PARTS} | configured

    try:
        return fsspec.url_to_fs(url, **options)
    except ImportError as error:
        if package is None and url.startswith("http"):
            package = "aiohttp"
        advice = f"Install it with `pip install {package}`." if package else str(error)
        raise RemoteError(f"{url} needs a package that is missing. {advice}") from None
    except Exception as error:
        raise RemoteError(redact(f"{url} cannot be used: {error}.")) from None


def _call_with_deadline(request: Callable[[], R], deadline: float) -> R:
    """Raise `TimeoutError` if a request outlasts the deadline. A client's own retries can take many minutes."""
    future = run_in_background(request, "store")
    seconds = max(deadline - time.monotonic(), _MIN_WAIT_SECONDS)
    if not wait([future], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return future.result()


def _to_remote_error(error: Exception, url: str) -> RemoteError:
    """Describe a client's error in one line, without credentials."""
    one_line = " ".join(str(error).split())
    cause = one_line[:_MAX_CAUSE_CHARACTERS].rstrip(".")
    failure = f"{url} failed ({type(error).__name__}: {cause})."
    if _is_permanent(error):
        return RemoteError(redact(f"{failure} Check the name and the credentials."))
    return StoreUnreachable(redact(f"{failure} Check the network and the store."))


def _is_permanent(error: BaseException) -> bool:
    """Return whether an error is a refusal or a wrong name, as opposed to a transient failure."""
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP client raises this for every failure, with the true one as its cause.
        cause = error.__cause__
        is_network_error = isinstance(cause, ConnectionError | TimeoutError) or "Connect" in type(cause).__name__
        status = _http_status(cause)
        is_server_busy = status == 429 or status >= 500
        return not (is_network_error or is_server_busy)
    if isinstance(error, PermissionError | ValueError | NotADirectoryError | FileExistsError):
        return True
    if isinstance(error, RuntimeError) and error.__cause__:  # adlfs wraps Azure's errors in some of its methods.
        return _is_refusal(error.__cause__)
    return _is_refusal(error)


def _is_refusal(error: BaseException) -> bool:
    """Recognize each client's way to say 401 or 403, or that it has no credentials, without importing the client."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # This is gcsfs's 403.
        return True
    class_names = " ".join(base.__name__ for base in type(error).__mro__)
    if "RefreshError" in class_names:
        # Google's login has expired or was revoked, unless its token server was just busy.
        return not getattr(error, "retryable", False)
    if _http_status(error) in _REFUSAL_STATUSES:
        return True
    return any(part in class_names for part in _REFUSAL_CLASS_NAME_PARTS)


def _http_status(error: BaseException | None) -> int:
    """Return an error's HTTP status, or 0. aiohttp calls it `status`, Azure `status_code` and Google `code`."""
    for name in ("status", "status_code", "code"):
        value = getattr(error, name, None)
        if isinstance(value, int):
            return value
    return 0
