"""Logging to Weights & Biases. This is the only module that imports wandb.

Once imported, W&B runs on a thread of its own, where it can neither stop nor slow training. The trainer's calls are
queued for that thread. If W&B fails, the run warns and goes on without it.
"""

import contextlib
import importlib
import netrc
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from gptoss_train import terminal
from gptoss_train.config.train import TrainConfig, WandbConfig
from gptoss_train.metrics.logger import AlertLevel, MetricEvent, MetricLogger
from gptoss_train.run.directory import RunDir
from gptoss_train.run.state import TrainState
from gptoss_train.secrets import redact_settings
from gptoss_train.terminal import get_logger

logger = get_logger(__name__)

_SECONDS_TO_CONNECT = 30
_SECONDS_TO_FINISH = 60
# With this many calls queued W&B is stuck, and further metrics are dropped. metrics.jsonl has them anyway.
_MAX_QUEUED_CALLS = 10_000
_MAX_ALERT_BYTES = 4000
_MAX_TITLE_CHARACTERS = 60
# This maps W&B's names for its modes to ours. Any other name means offline.
_MODES = {
    "online": "online",
    "run": "online",
    "shared": "online",
    "disabled": "disabled",
}

# A queued call, which W&B's thread makes with the `wandb.Run` as its argument.
_Call = Callable[[Any], object]


class WandbLogger(MetricLogger):
    """Sends a run's settings, metrics, plots and alerts to W&B. Alerts from before it starts are held until then.

    Attributes:
        mode: "online", "offline" or "disabled" once it has started, and empty before.
    """

    def __init__(self) -> None:
        self.mode = ""
        self._exit_code = 0
        self._calls: queue.Queue[_Call | None] = queue.Queue()  # None ends the thread.
        self._thread: threading.Thread | None = None
        self._close_deadline: float | None = None

    def open(self, config: TrainConfig, state: TrainState) -> None:
        """Start W&B under the id that the run folder keeps. After a rollback the same W&B run goes on."""
        if not self.mode:
            self.start(config, RunDir(Path(config.run.dir)).wandb_variables())

    def start(self, config: TrainConfig, variables: dict[str, str]) -> None:
        """Choose the mode, and start W&B's thread.

        Args:
            variables: WANDB_RUN_ID, and any other of W&B's environment variables that say which run this is.
        """
        self.mode = _resolve_mode_or_warn(config.wandb.mode)
        if self.mode == "disabled":
            return
        # The import parses Python, as torch.compile does, and before 3.11.8 two threads that do so at once can fail
        # (CPython's gh-106905). So it happens on this thread. A failure recurs on W&B's thread, which warns of it.
        with contextlib.suppress(Exception):
            importlib.import_module("wandb")
        self._thread = threading.Thread(
            target=self._serve,
            args=(config, variables),
            name="wandb",
            daemon=True,
        )
        self._thread.start()

    def log(self, event: MetricEvent) -> None:
        """Queue an event's scalars."""
        scalars = event.scalars()
        if scalars:
            row = {"step": event.record["step"], **scalars}
            self._submit_unless_stuck(lambda run: run.log(row))

    def image(self, step: int, images: Mapping[str, Path]) -> None:
        """Queue PNG files."""

        def send(run: Any) -> None:
            import wandb

            row = {name: wandb.Image(str(path)) for name, path in images.items()}
            run.log({"step": step, **row})

        self._submit_unless_stuck(send)

    def alert(self, title: str, text: str, level: AlertLevel = "WARN") -> None:
        """Queue an alert, without secrets, and cut to the lengths that W&B accepts."""
        title = terminal.sanitize(title)[:_MAX_TITLE_CHARACTERS]
        encoded = terminal.sanitize(text).encode(errors="replace")
        text = encoded[:_MAX_ALERT_BYTES].decode(errors="ignore")
        self._submit(lambda run: run.alert(title=title, text=text, level=level))

    def mark_preempted(self) -> None:
        """Tell W&B that the run is being preempted."""
        # A sweep hands the run to an agent again only if it then ends with a status other than 0.
        self._exit_code = 1
        self._submit(lambda run: run.mark_preempting())

    def fail(self, message: str) -> None:
        """Send an alert, and finish the W&B run as failed."""
        self._exit_code = 1
        self.alert("The run has failed", message, "ERROR")
        self.close()

    def close(self) -> None:
        """Finish the W&B run. However often it is called, it waits for at most a minute in all."""
        if self._thread is None or not self._is_running:
            return
        if self._close_deadline is None:
            self._close_deadline = time.monotonic() + _SECONDS_TO_FINISH
        self._calls.put(None)
        self._thread.join(max(0.0, self._close_deadline - time.monotonic()))

    @property
    def wants_images(self) -> bool:
        """Whether W&B is running."""
        return self._is_running

    @property
    def status(self) -> str:
        """A sentence that gives the mode."""
        return f"W&B: {self.mode}."

    @property
    def _is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _submit(self, call: _Call) -> None:
        """Queue a call, unless W&B is disabled or has ended."""
        has_started = bool(self.mode)
        if self._is_running or not has_started:
            self._calls.put(call)

    def _submit_unless_stuck(self, call: _Call) -> None:
        """Queue a call, or drop it if W&B has fallen too far behind."""
        if self._calls.qsize() < _MAX_QUEUED_CALLS:
            self._submit(call)

    def _serve(self, config: TrainConfig, variables: dict[str, str]) -> None:
        """Open the W&B run, make the queued calls, and finish it. This is the body of W&B's thread."""
        try:
            import wandb

            # In a sweep's job, the user's script may have opened this very run to read its parameters.
            is_borrowed = wandb.run is not None and wandb.run.id == variables["WANDB_RUN_ID"]
            run: Any = wandb.run if is_borrowed else self._open_run(config, variables)

            # W&B drops a row whose own step goes back, as ours does after a resume. So our step is a plain metric.
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
            for call in iter(self._calls.get, None):
                call(run)
            if not is_borrowed:
                run.finish(exit_code=self._exit_code)
        except Exception as error:
            logger.warning(f"W&B failed, and training goes on without it. metrics.jsonl stays complete. {error!r}")

    def _open_run(self, config: TrainConfig, variables: dict[str, str]) -> Any:
        """Return a W&B run that is online if the mode asks for that and it works, and otherwise offline."""
        import wandb

        if self.mode == "online":
            try:
                if not _has_api_key():
                    # W&B would ask for one on the terminal.
                    raise RuntimeError("no API key is set; run `wandb login`")
                return _init_run(config, variables, mode="online", resume="allow")
            except Exception as error:
                logger.warning(
                    f"W&B cannot go online, so it logs offline. Upload later with `wandb sync`. Cause: {error}"
                )
                # W&B's service still holds the id of the run that failed to start.
                wandb.teardown()
        return _init_run(config, variables, mode="offline")


def _init_run(config: TrainConfig, variables: dict[str, str], **options: Any) -> Any:
    """Call `wandb.init`. Our settings outrank the variables, and W&B itself reads the others, such as WANDB_TAGS."""
    import wandb

    settings = config.wandb
    folder = Path(config.run.dir).absolute()
    project = settings.project
    if project == WandbConfig.project:
        project = variables.get("WANDB_PROJECT") or project
    return wandb.init(
        id=variables["WANDB_RUN_ID"],
        project=project,
        entity=settings.entity or variables.get("WANDB_ENTITY"),
        name=settings.name or variables.get("WANDB_NAME") or folder.name,
        dir=str(folder),
        config=redact_settings(asdict(config)),
        allow_val_change=True,
        reinit="create_new",  # The user's script may have a W&B run of its own.
        settings=wandb.Settings(silent=True, console="off", init_timeout=_SECONDS_TO_CONNECT),
        **options,
    )


def resolve_mode(requested: str) -> str:
    """Return "online", "offline" or "disabled" for the setting wandb.mode.

    "auto" follows WANDB_MODE. Without that it is offline if there is no API key, and else follows W&B's own settings.
    """
    if requested != "auto":
        return requested
    mode = os.environ.get("WANDB_MODE")
    if not mode:
        mode = _read_saved_mode() if _has_api_key() else "offline"
    return _MODES.get(mode, "offline")


def _resolve_mode_or_warn(requested: str) -> str:
    """Return the result of `resolve_mode`, or "offline" with a warning if that fails."""
    try:
        return resolve_mode(requested)
    except Exception as error:
        # The user may have saved `wandb offline`, so nothing must be sent.
        logger.warning(
            f"W&B's settings cannot be read, so it logs offline. wandb.mode=online overrules that. {error!r}"
        )
        return "offline"


def _read_saved_mode() -> str:
    """Return the mode in W&B's settings files, which `wandb offline` and `wandb disabled` write."""
    import wandb

    root_dir = os.environ.get("WANDB_DIR") or str(Path.cwd())
    settings = wandb.Settings(silent=True, root_dir=root_dir)
    settings.update_from_system_settings()
    return str(settings.mode)


def _has_api_key() -> bool:
    """Return whether there is an API key in the environment, or where `wandb login` puts it."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
