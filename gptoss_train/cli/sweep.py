"""Names the jobs of a `--multirun` sweep, for their folders and files, and keeps the sweep going when one fails.

A job is named by the overrides that vary, as in `seed=1+stages.pretrain.lr=0.01`. Hydra's own numbering would give a
job another's folder as soon as the sweep is widened or narrowed.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from gptoss_train import terminal
from gptoss_train.cli.main import show_error
from gptoss_train.cli.overrides import USER_CODE_PREFIXES, parse_overrides, prepare_overrides
from gptoss_train.cli.provenance import job_overrides
from gptoss_train.config.train import MAX_FILE_NAME_BYTES
from gptoss_train.errors import (
    NO_RESTART_SAME_ERROR,
    NO_RESTART_STOPPED,
    AllRanksError,
    NotUploadedError,
    UserError,
    exit_status,
    is_on_every_rank,
    most_severe_status,
)
from gptoss_train.launcher import get_rank_info

_MAX_CAUSE_CHARACTERS = 100


def sweep_job_name(arguments: list[str]) -> str:
    """Return the running job's name, which is fit for a folder. Outside a sweep it is empty.

    `arguments` is the whole sweep's command line, which shows which overrides vary.
    """
    if not _is_sweep():
        return ""
    swept_keys = _find_swept_keys(arguments)
    name = "+".join(part for key, part in _overrides_as_name_parts() if key in swept_keys)
    encoded = name.encode()
    if len(encoded) <= MAX_FILE_NAME_BYTES:
        return name
    # The digest keeps apart long names that begin alike.
    digest = hashlib.sha256(encoded).hexdigest()
    head = encoded[: MAX_FILE_NAME_BYTES // 2].decode(errors="ignore")
    return f"{head}-{digest[:12]}"


def find_run_subfolder(arguments: list[str], root: str) -> str:
    """Return the name of the running job's run folder under `root`. Outside a sweep it is empty.

    A sweep that is narrowed to some of its jobs varies fewer keys, so their names get shorter. Such a job resumes in an
    existing folder whose name lists all the overrides that vary in this sweep, and only overrides that the job has. For
    example, `--multirun seed=1,2 optimizer=muon` finds the folders `seed=1+optimizer=muon` and `seed=2+optimizer=muon`
    of an earlier sweep over both keys.
    """
    if not _is_sweep():
        return ""
    name = sweep_job_name(arguments)
    existing: list[str] = []
    # A folder that cannot be read is refused later, with a better message.
    with contextlib.suppress(OSError):
        existing = [path.parent.name for path in Path(root).expanduser().glob("*=*/run.json")]
    if name in existing:
        return name

    all_parts = {part for _, part in _overrides_as_name_parts()}
    matches = sorted(folder for folder in existing if _split_name(name) <= _split_name(folder) <= all_parts)
    if len(matches) > 1:
        raise AllRanksError(
            f"This job could be any of {', '.join(matches)} in {root}. Give the run.dir of one of them."
        )
    return matches[0] if matches else name


def with_sweep_job_name(out: str, arguments: list[str]) -> str:
    """Return the path `out` with the job's name added, as in `plan-seed=1.json`. Outside a sweep it is unchanged."""
    name = sweep_job_name(arguments)
    if not name:
        return out
    path = Path(out)
    return str(path.parent / f"{path.stem}-{name}{path.suffix}")


@dataclass(frozen=True)
class _JobOutcome:
    """How one job of a sweep ended. It holds no exception, whose traceback would keep the job's tensors alive."""

    name: str
    cause: str | None = None
    """A short line on why the job failed, or None if it is done."""
    status: int = 0
    is_worth_restart: bool = False
    """Whether the job failed in a way that a restart by torchrun might get past."""


class Sweep:
    """Runs the jobs that Hydra starts for one command, and reports their failures together at the end."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._outcomes: list[_JobOutcome] = []

    def run(self, job: Callable[[], object]) -> None:
        """Run one job. In a sweep, a failure is shown and kept for `finish`.

        A failure of only some ranks is raised at once, since the others may be waiting in a collective.
        """
        name = sweep_job_name(self._arguments)
        # Hydra's other launchers run a job in another process, where nothing that is kept here would be seen.
        if not name or "BasicLauncher" not in HydraConfig.get().launcher._target_:
            job()
            return

        try:
            job()
        except Exception as error:
            if get_rank_info().size > 1 and not is_on_every_rank(error):
                raise
            if get_rank_info().is_node_reporter or not isinstance(error, UserError):
                show_error(error)
            self._outcomes.append(_describe_failure(name, error))
            if isinstance(error, NotUploadedError) and error.interrupted:
                # A request to stop ends the sweep, and `finish` then gives the exit status.
                raise SystemExit from None
        else:
            self._outcomes.append(_JobOutcome(name))

    def finish(self, stopped: bool = False) -> None:
        """If any job failed, show a table of all jobs and raise. With `stopped`, tell torchrun not to restart."""
        failures = [outcome for outcome in self._outcomes if outcome.cause is not None]
        if not failures:
            return
        if get_rank_info().rank == 0:
            self._show_outcomes()

        names = ", ".join(failure.name for failure in failures)
        error = AllRanksError(f"{len(failures)} of the sweep's {len(self._outcomes)} job(s) failed: {names}.")
        error.status = most_severe_status(failure.status for failure in failures)
        if stopped:
            error.no_restart = NO_RESTART_STOPPED
        elif not any(failure.is_worth_restart for failure in failures):
            error.no_restart = NO_RESTART_SAME_ERROR
        raise error

    def _show_outcomes(self) -> None:
        width = max(len(outcome.name) for outcome in self._outcomes)
        terminal.write(f"{'Job':<{width}}  Result")
        for outcome in self._outcomes:
            result = "done" if outcome.cause is None else f"failed: {outcome.cause}"
            terminal.write(f"{outcome.name:<{width}}  {result}")


def _describe_failure(name: str, error: Exception) -> _JobOutcome:
    """Return the outcome of the job `name`, which raised `error`."""
    cause = str(error) if isinstance(error, UserError) else repr(error)
    # Secrets go first, since cutting the text could leave a part of one that is no longer recognized.
    cause = terminal.sanitize(" ".join(cause.split()))
    if len(cause) > _MAX_CAUSE_CHARACTERS:
        cause = cause[:_MAX_CAUSE_CHARACTERS] + "..."
    forbids_restart = isinstance(error, UserError) and error.no_restart
    return _JobOutcome(
        name=name,
        cause=cause,
        status=exit_status(error),
        is_worth_restart=not forbids_restart,
    )


def _is_sweep() -> bool:
    return HydraConfig.get().mode == RunMode.MULTIRUN


def _find_swept_keys(arguments: list[str]) -> set[str]:
    """Return the keys that the sweep varies, on the command line or in a file's `hydra.sweeper.params`."""
    overrides = []
    for argument in prepare_overrides(arguments):
        if "=" in argument and not argument.startswith("-"):
            overrides.append(argument)
    swept_in_file = HydraConfig.get().sweeper.get("params") or {}
    for key, values in swept_in_file.items():
        overrides.append(f"{key}={values}")
    return {override.key_or_group for override in parse_overrides(overrides) if override.is_sweep_override()}


def _overrides_as_name_parts() -> list[tuple[str, str]]:
    """Return the key of each of the job's overrides, with the override as it would stand in a folder's name."""
    parts = []
    for index, override in enumerate(parse_overrides(job_overrides())):
        key = override.key_or_group
        value = override.get_value_element_as_str()
        # The name takes the resolved value of ${...}, except for callbacks and loss terms, where it may be a secret.
        if "${" in value and not key.startswith(USER_CODE_PREFIXES):
            with contextlib.suppress(OmegaConfBaseException):
                value = HydraConfig.get().overrides.task[index].partition("=")[2]
        parts.append((key, re.sub(r"[^\w.=+-]", "_", f"{key}={value}")))
    return parts


def _split_name(name: str) -> set[str]:
    """Return the `key=value` parts of a job's name. A `+` inside a value, as in `1e+20`, does not split it."""
    return set(re.split(r"\+(?=[\w.-]+=)", name)) - {""}
