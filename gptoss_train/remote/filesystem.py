"""Files under a URL, through fsspec. Every failure becomes a `RemoteError` that holds no credential."""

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
from gptoss_train.remote.retry import backoff_seconds
from gptoss_train.secrets import redact

R = TypeVar("R")

PATIENCE_SECONDS = 30.0  # for one request, over all its attempts
MAX_PARALLEL_FILES = 8  # in a download or an upload
_S3_PARTS_AT_ONCE = 10  # s3fs's default, for each file
_GCS_EXTRA_SECONDS = 15.0  # gcsfs repeats a 401 "Invalid Credentials" for up to 36 s before it raises it
_LEAST_WAIT_SECONDS = 5.0
_READ_AHEAD_BYTES = 2**23
_VERSION_FIELDS = ("ETag", "etag", "blob_id", "generation", "mtime", "LastModified", "last_modified", "Last-Modified")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_REFUSAL_STATUSES = (401, 403, 404)
_REFUSAL_CLASSES = ("Credential", "ClientAuthentication", "ParamValidation")  # parts of their names

# gcsfs logs a traceback for each error that it goes on to raise.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class RemoteError(UserError):
    pass


class StoreUnreachable(RemoteError):
    """A failure that may pass, unlike a refusal or a wrong name."""

    status = ExitStatus.STORE_UNREACHABLE


class RemotePath:
    """A file, a folder or a glob. Its methods take names relative to it."""

    def __init__(self, url: str, patient: bool = True) -> None:
        """It connects only when it is used. Unless `patient`, a failed request is left to the caller to repeat."""
        import fsspec

        self.url, self._patient = url.rstrip("/"), patient
        self._package = _PACKAGES.get(url.partition(":")[0])
        options: dict[str, Any] = {"use_listings_cache": False}
        if self._package == "s3fs":  # by default all files would share 10 connections
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": MAX_PARALLEL_FILES * _S3_PARTS_AT_ONCE} | configured
        try:
            self._system, path = fsspec.url_to_fs(url, **options)
        except ImportError as error:
            package = self._package or ("aiohttp" if url.startswith("http") else None)
            advice = f"Install it with `pip install {package}`." if package else str(error)
            raise RemoteError(f"{url} needs a package that is missing. {advice}") from None
        except Exception as error:  # each of fsspec's file systems has errors of its own
            raise RemoteError(redact(f"{url} cannot be used: {error}.")) from None
        self._path = path.rstrip("/")

    @property
    def files_at_once(self) -> int:
        """How many files may be sent at a time. The clients of FTP and SFTP have one connection for all threads."""
        return MAX_PARALLEL_FILES if self._system.async_impl or "file" in self._system.protocol else 1

    def file(self, name: str = "") -> "RemoteFile | None":
        path = self._join(name)
        found: dict[str, Any] = self._attempt(lambda: self._system.info(path), name, missing=dict, is_quick=True)
        return self._described(path, found) if found.get("type") == "file" else None

    def files(self, name: str = "") -> "dict[str, RemoteFile]":
        """All in a folder, to any depth, by their names within it."""
        path = self._join(name)
        if self._patient:
            self._require_answer(name)
        found: dict[str, Any] = self._attempt(lambda: self._system.find(path, detail=True), name, missing=dict)
        return {
            each.removeprefix(f"{path}/"): self._described(each, info)
            for each, info in sorted(found.items())
            if each.startswith(f"{path}/") and not each.endswith("/")  # consoles make an object for each folder
        }

    def matches(self) -> "list[RemoteFile | RemotePath]":
        """The files and folders that match this glob."""
        found: dict[str, Any] = self._attempt(lambda: self._system.glob(self._path, detail=True), missing=dict)
        return [
            self._described(path, info) if info["type"] == "file" else RemotePath(self._url_of(path))
            for path, info in sorted(found.items())
        ]

    def check_bucket(self) -> None:
        """A listing does not tell a wrong bucket from an empty folder."""
        if self.url.startswith(("s3:", "s3a:", "gs:", "gcs:")):
            bucket = self._path.partition("/")[0]
            if not self._attempt(lambda: self._system.exists(bucket)):
                raise RemoteError(f"{self.url} cannot be used: there is no bucket {bucket}, or no access to it.")

    def put(self, path: Path, name: str, on_progress: Callable[[], None]) -> None:
        """Afterwards it has the old content or all of the new."""
        from fsspec.callbacks import Callback

        target = self._join(name)

        def send() -> None:
            progress = Callback(hooks={"progress": lambda *_, **__: on_progress()})
            if self._has_folders:
                self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._system.put_file(str(path), f"{target}.part", callback=progress)
                self._system.mv(f"{target}.part", target)
            else:
                self._system.put_file(str(path), target, callback=progress)

        self._attempt(send, name)

    def write(self, name: str, data: bytes) -> None:
        """Write a small file, so that it has the old content or all of the new even if two jobs write at once."""
        target = self._join(name)

        def send() -> None:
            if self._has_folders:
                self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
                draft = f"{target}.{uuid.uuid4().hex[:8]}.part"
                self._system.pipe_file(draft, data)
                self._system.mv(draft, target)
            else:
                self._system.pipe_file(target, data)

        self._attempt(send, name, is_quick=True)

    def content(self, name: str) -> bytes | None:
        """Read a small file in one request. Returns None if there is no such file."""
        return self._attempt(lambda: self._system.cat_file(self._join(name)), name, missing=lambda: None, is_quick=True)

    def is_folder(self, folder: Path) -> bool:
        """Return whether this URL names that local folder."""
        return "file" in self._system.protocol and Path(self._path).resolve() == folder.resolve()

    def rename(self, name: str, new: str) -> None:
        self._attempt(lambda: self._system.cp_file(self._join(name), self._join(new)), name)
        self.remove(name)

    def remove(self, name: str) -> None:
        self._attempt(lambda: self._system.rm_file(self._join(name)), name, missing=lambda: None)

    def read(self, file: "RemoteFile", start: int, stop: int) -> bytes:
        def fetch() -> bytes:
            data = self._system.cat_file(file.path, start=start, end=stop)
            if len(data) == file.size:  # a plain web server ignores the range
                return data[start:stop]
            if len(data) != stop - start:
                raise ConnectionError(f"it sent {len(data):,} bytes in place of {stop - start:,}")
            return data

        return self._attempt(fetch, url=file.name) if start < stop else b""

    @property
    def _has_folders(self) -> bool:
        """Whether this is a file system, which unlike an object store shows a file while it is being written."""
        return "file" in self._system.protocol or "sftp" in self._system.protocol

    def _join(self, name: str) -> str:
        return f"{self._path}/{name}" if name else self._path

    def _url_of(self, path: str) -> str:
        return (
            self.url.removesuffix(self._path) + path
            if self.url.endswith(self._path)
            else self._system.unstrip_protocol(path)
        )

    def _described(self, path: str, info: dict[str, Any]) -> "RemoteFile":
        url = self._url_of(path)
        if info.get("size") is None:  # a web server's listing has no sizes
            info = self._attempt(lambda: self._system.info(path), url=url)
        if info.get("size") is None:
            raise RemoteError(f"{url} does not tell its size. Download it, and give the local path.")
        version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), "")
        return RemoteFile(self, path, url, info["size"], version)

    def _require_answer(self, name: str) -> None:
        """A listing may rightly take long, and this tells sooner whether the store answers."""
        try:
            self.file(name)
        except StoreUnreachable:
            raise
        except RemoteError:
            pass  # a policy may allow only what lies under the name

    def _attempt(
        self,
        work: Callable[[], R],
        name: str = "",
        missing: Callable[[], R] | None = None,
        url: str = "",
        is_quick: bool = False,
    ) -> R:
        began, failures = time.monotonic(), 0
        deadline = began + PATIENCE_SECONDS + (_GCS_EXTRA_SECONDS if self._package == "gcsfs" else 0)
        while True:
            try:
                return _until(deadline, work) if is_quick and self._patient else work()
            except RemoteError:  # from the caller's own callback
                raise
            except Exception as error:  # each of fsspec's file systems has errors of its own
                lasting = _is_lasting(error)
                if missing and lasting and isinstance(error, FileNotFoundError):
                    return missing()
                pause = backoff_seconds(failures := failures + 1)
                if lasting or not self._patient or time.monotonic() + pause - began > PATIENCE_SECONDS:
                    cause = " ".join(str(error).split())[:400].rstrip(".")
                    where = url or f"{self.url}/{name}".rstrip("/")
                    advice = "the name and the credentials" if lasting else "the network and the store"
                    message = redact(f"{where} failed ({type(error).__name__}: {cause}). Check {advice}.")
                    raise (RemoteError if lasting else StoreUnreachable)(message) from None
            time.sleep(pause)


@dataclass(frozen=True)
class RemoteFile:
    remote: RemotePath
    path: str  # as its file system has it
    name: str  # its URL
    size: int
    version: str  # changes with the content; empty where the store tells nothing of the kind

    def read(self) -> bytes:
        return self.remote.read(self, 0, self.size)

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Ranges(self))


class _Ranges(io.RawIOBase):
    """Each request stands alone, so a dropped connection costs only that request. They grow as reading goes on."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0
        self._start, self._held = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._start < len(self._held):
            wanted = max(len(buffer), min(8 * len(self._held), _READ_AHEAD_BYTES))
            stop = min(self._position + wanted, self._file.size)
            self._start, self._held = (
                self._position,
                memoryview(self._file.remote.read(self._file, self._position, stop)),
            )
        part = self._held[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


def _until(deadline: float, work: Callable[[], R]) -> R:
    """With a store that never answers, the clients' own retries take many minutes."""
    outcome = run_in_background(work, "store")
    seconds = max(deadline - time.monotonic(), _LEAST_WAIT_SECONDS)
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:.0f} s")
    return outcome.result()


def _is_lasting(error: BaseException) -> bool:
    """Tell a refusal or a wrong name from a failure that may pass."""
    if isinstance(error, FileNotFoundError):
        cause = error.__cause__  # fsspec's HTTP raises this for every failure, with the true one as its cause
        is_network = isinstance(cause, ConnectionError | TimeoutError) or "Connect" in type(cause).__name__
        status = _status(cause)
        return not (is_network or status == 429 or status >= 500)
    if isinstance(error, PermissionError | ValueError | NotADirectoryError | FileExistsError):
        return True
    if isinstance(error, RuntimeError) and error.__cause__:  # adlfs wraps Azure's errors in some of its methods
        return _is_refusal(error.__cause__)
    return _is_refusal(error)


def _is_refusal(error: BaseException) -> bool:
    """Recognise each client's way to say 401 or 403, or that it has no credentials, without importing the client."""
    classes = " ".join(kind.__name__ for kind in type(error).__mro__)
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs's 403
        return True
    if "RefreshError" in classes:  # Google's login has expired or was revoked, unless its token server was busy
        return not getattr(error, "retryable", False)
    return _status(error) in _REFUSAL_STATUSES or any(name in classes for name in _REFUSAL_CLASSES)


def _status(error: BaseException | None) -> int:
    """Return an error's HTTP status, or 0. aiohttp calls it `status`, Azure `status_code` and Google `code`."""
    values = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((value for value in values if isinstance(value, int)), 0)
