"""Claiming a run folder for one job, and refusing a file system on which the run would not be safe.

The lock is the kernel's `flock`, held by rank 0. It is released when that process ends, however that happens, so a
killed job leaves no stale lock behind.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator

from gptoss_train.distributed.peers import Peers, check_shared_folder
from gptoss_train.errors import UserError
from gptoss_train.run.directory import RunDir

# Besides the ranks' files, a checkpoint has its manifest and the tokenizer's files.
_OTHER_FILES_IN_CHECKPOINT = 4

_NO_LOCKS_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_USE_ANOTHER_DISK = "Put run.dir on an ordinary disk, and let checkpoint.upload=URL copy the checkpoints elsewhere."


@contextlib.contextmanager
def claim_run_dir(run_dir: RunDir, peers: Peers, hint: str = "") -> Iterator[None]:
    """Lock a run folder for this job, for as long as the context lasts. All ranks must call it.

    It refuses a folder that another job holds, that not all ranks see, or whose file system cannot lock it or commit
    a checkpoint. If the folder is already locked and there is a `hint`, the error gives that as the likely cause.
    """
    is_rank0 = peers.rank == 0
    with contextlib.ExitStack() as stack:
        peers.run_on_all_ranks(lambda: _acquire_lock(run_dir, stack, hint) if is_rank0 else None)
        peers.run_on_all_ranks(lambda: _check_can_commit(run_dir, peers.size) if is_rank0 else None)
        check_shared_folder("run.dir", run_dir.path, peers)
        yield


def _acquire_lock(run_dir: RunDir, stack: contextlib.ExitStack, hint: str) -> None:
    """Create the folder if need be, and lock it until `stack` is closed."""
    run_dir.check_usable()
    try:
        is_new = not run_dir.path.exists()
        run_dir.path.mkdir(parents=True, exist_ok=True)
        lock = stack.enter_context(run_dir.lock_file.open("a"))
    except OSError as error:
        raise UserError(f"run.dir={run_dir.path} cannot be written: {error}. Choose another folder.") from None

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _already_locked_error(run_dir, hint) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS_ERRNOS:
            raise
        if is_new:
            _remove_if_unused(run_dir)
        raise UserError(
            f"The file system of run.dir={run_dir.path} has no locks ({error.strerror}), so two jobs could write "
            f"the same run. {_USE_ANOTHER_DISK} On Lustre, mounting with `-o flock` gives locks."
        ) from None

    if os.fstat(lock.fileno()).st_nlink == 0:
        # A job that was refused has just removed the file, so a lock on it keeps nobody out.
        _acquire_lock(run_dir, stack, hint)
    elif is_new:
        stack.callback(_remove_if_unused, run_dir)


def _already_locked_error(run_dir: RunDir, hint: str) -> UserError:
    if hint:
        return UserError(f"Another process is training in {run_dir.path}. {hint}")
    return UserError(
        f"Another job is training in {run_dir.path}. Wait for it, stop it by creating {run_dir.stop_file}, "
        "or choose another run.dir."
    )


def _remove_if_unused(run_dir: RunDir) -> None:
    """Remove a folder that holds only the lock, so that a run that was refused leaves nothing behind."""
    with contextlib.suppress(OSError):
        if list(run_dir.path.iterdir()) == [run_dir.lock_file]:
            run_dir.lock_file.unlink()
            run_dir.path.rmdir()


def _check_can_commit(run_dir: RunDir, world_size: int) -> None:
    """Check that the file system can rename a folder with as many files as a checkpoint has, which commits a save.

    The number matters because gcsfuse renames a folder only up to a limit of files.
    """
    # The folder of checkpoints may be a mount of its own.
    parent = run_dir.checkpoints if run_dir.checkpoints.is_dir() else run_dir.path
    probe = parent / f".probe-{uuid.uuid4().hex}"
    renamed = probe.with_name(f"{probe.name}-renamed")
    try:
        probe.mkdir()
        for number in range(world_size + _OTHER_FILES_IN_CHECKPOINT):
            (probe / str(number)).touch()
    except OSError as error:
        shutil.rmtree(probe, ignore_errors=True)
        raise UserError(f"{parent} cannot be written: {error}. Make room, or choose another run.dir.") from None

    try:
        probe.rename(renamed)
    except OSError as error:
        raise UserError(
            f"The file system of run.dir={run_dir.path} cannot rename a folder ({error.strerror}), so no checkpoint "
            f"could be saved there. {_USE_ANOTHER_DISK}"
        ) from None
    finally:
        shutil.rmtree(probe, ignore_errors=True)
        shutil.rmtree(renamed, ignore_errors=True)
