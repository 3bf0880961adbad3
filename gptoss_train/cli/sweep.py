"""The jobs of a `--multirun`: what tells them apart, and going on when one fails."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from gptoss_train import terminal
from gptoss_train.cli.main import show_error
from gptoss_train.cli.overrides import prepare_overrides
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

_DONE = "done"
_CAUSE_CHARACTERS = 100


def sweep_subfolder(arguments: list[str]) -> str:
    """In a sweep, a folder name made of the overrides that vary. Otherwise empty."""
    settings, parser = HydraConfig.get(), OverridesParser.create()
    if settings.mode != RunMode.MULTIRUN:
        return ""
    given = [each for each in prepare_overrides(arguments) if "=" in each and not each.startswith("-")]
    given += [f"{key}={values}" for key, values in (settings.sweeper.get("params") or {}).items()]
    swept = {each.key_or_group for each in parser.parse_overrides(given) if each.is_sweep_override()}
    name = "+".join(part for key, part in _name_parts() if key in swept)
    if len(encoded := name.encode()) <= MAX_FILE_NAME_BYTES:
        return name
    return f"{encoded[: MAX_FILE_NAME_BYTES // 2].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:12]}"


def run_subfolder(arguments: list[str], root: str) -> str:
    """Return the folder under `root` of this job's run. A sweep that is narrowed to some of its jobs finds theirs."""
    own = sweep_subfolder(arguments)
    if HydraConfig.get().mode != RunMode.MULTIRUN:
        return own
    begun: list[str] = []
    with contextlib.suppress(OSError):  # a folder that cannot be used is refused later
        begun = [path.parent.name for path in Path(root).expanduser().glob("*=*/run.json")]
    if own in begun:
        return own
    parts = {part for _, part in _name_parts()}
    found = sorted(name for name in begun if _parts_of(own) <= _parts_of(name) <= parts)
    if len(found) > 1:
        raise AllRanksError(f"This job could be any of {', '.join(found)} in {root}. Give the run.dir of one of them.")
    return found[0] if found else own


def _name_parts() -> list[tuple[str, str]]:
    """Return the key of each of the job's overrides, and the override as it would stand in a folder's name."""
    parts = []
    for place, override in enumerate(OverridesParser.create().parse_overrides(job_overrides())):
        key, value = override.key_or_group, override.get_value_element_as_str()
        if "${" in value and not key.startswith(("callbacks.", "loss.terms.")):  # which may be given secrets
            with contextlib.suppress(OmegaConfBaseException):
                value = HydraConfig.get().overrides.task[place].partition("=")[2]
        parts.append((key, re.sub(r"[^\w.=+-]", "_", f"{key}={value}")))
    return parts


def _parts_of(name: str) -> set[str]:
    return set(re.split(r"\+(?=[\w.-]+=)", name)) - {""}


def file_of_this_job(out: str, arguments: list[str]) -> str:
    """Return the name of an output file, to which a sweep's job adds the overrides that vary."""
    if not (varied := sweep_subfolder(arguments)):
        return out
    path = Path(out)
    return str(path.parent / f"{path.stem}-{varied}{path.suffix}")


class Sweep:
    def __init__(self, arguments: list[str]) -> None:
        self._arguments = arguments
        self._outcomes: list[tuple[str, str]] = []
        self._statuses: list[int] = []  # of the jobs that failed
        self._worth_a_restart = False

    def run(self, job: Callable[[], object]) -> None:
        """A failure is shown and kept for `finish`, unless it has left the ranks out of step."""
        # Hydra's other launchers run a job in another process, where nothing that is kept here would be seen.
        if not (name := sweep_subfolder(self._arguments)) or "BasicLauncher" not in HydraConfig.get().launcher._target_:
            job()
            return
        try:
            job()
        except Exception as error:
            if get_rank_info().size > 1 and not is_on_every_rank(error):
                raise
            if get_rank_info().is_node_reporter or not isinstance(error, UserError):
                show_error(error)
            self._statuses.append(exit_status(error))
            self._worth_a_restart |= not (isinstance(error, UserError) and error.no_restart)
            cause = str(error) if isinstance(error, UserError) else repr(error)
            cause = terminal.sanitize(" ".join(cause.split()))  # before it is cut, which could hide a secret's shape
            self._outcomes.append(
                (name, f"failed: {cause[:_CAUSE_CHARACTERS]}{'...' * (len(cause) > _CAUSE_CHARACTERS)}")
            )
            if isinstance(error, NotUploadedError) and error.interrupted:
                raise SystemExit from None  # `finish` gives the status
        else:
            self._outcomes.append((name, _DONE))

    def finish(self, stopped: bool = False) -> None:
        """Raise if any job failed. A sweep that was `stopped` on request is not to be restarted."""
        if not (failed := [name for name, outcome in self._outcomes if outcome != _DONE]):
            return
        width = max(len(name) for name, _ in self._outcomes)
        if get_rank_info().rank == 0:
            for name, outcome in [("Job", "Result"), *self._outcomes]:
                terminal.write(f"{name:<{width}}  {outcome}")
        error = AllRanksError(f"{len(failed)} of the sweep's {len(self._outcomes)} job(s) failed: {', '.join(failed)}.")
        error.status = most_severe_status(self._statuses)
        if stopped:
            error.no_restart = NO_RESTART_STOPPED
        elif not self._worth_a_restart:
            error.no_restart = NO_RESTART_SAME_ERROR
        raise error
