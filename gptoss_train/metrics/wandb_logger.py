"""Weights & Biases. Once imported, it runs on a thread of its own, where it cannot stop or slow training."""

import importlib
import logging
import netrc
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from gptoss_train import terminal
from gptoss_train.config.train import TrainConfig, WandbConfig
from gptoss_train.run.journal import Record
from gptoss_train.secrets import redact_settings

logger = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 30
_SECONDS_TO_FINISH = 60
_MOST_WAITING = 10_000  # rows; past that W&B is stuck, and metrics.jsonl has them anyway
_ALERT_BYTES = 4000
_TITLE_CHARACTERS = 60
_MODES = {"online": "online", "run": "online", "shared": "online", "disabled": "disabled"}  # any other stays offline


def resolve_mode(requested: str) -> str:
    if requested != "auto":
        return requested
    if chosen := os.environ.get("WANDB_MODE"):
        return _MODES.get(chosen, "offline")
    return _MODES.get(_saved_mode(), "offline") if _has_key() else "offline"


def _saved_mode() -> str:
    """What `wandb offline` or `wandb disabled` has left in W&B's settings files."""
    import wandb

    settings = wandb.Settings(silent=True, root_dir=os.environ.get("WANDB_DIR") or str(Path.cwd()))
    settings.update_from_system_settings()
    return str(settings.mode)


def _has_key() -> bool:
    """In the environment, or where `wandb login` puts it."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class WandbLogger:
    """Sends a run's settings, metrics and alerts to W&B. Alerts from before it is started wait for that."""

    def __init__(self) -> None:
        self._exit_code = 0
        self._calls: queue.Queue[Callable[[Any, Any], object] | None] = queue.Queue()  # each takes wandb and the run
        self._thread: threading.Thread | None = None
        self.mode = ""

    @property
    def active(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, config: TrainConfig, variables: dict[str, str]) -> None:
        """Only the first call counts."""
        if not self.mode:
            self.mode = self._choose_mode(config.wandb.mode)
            if self.mode != "disabled":
                # Its import parses Python, as torch.compile does, and before 3.11.8 two threads that do so at once
                # can fail (CPython's gh-106905). If the import fails, the thread meets that again, and warns.
                with suppress(Exception):
                    importlib.import_module("wandb")
                self._thread = threading.Thread(target=self._serve, args=(config, variables), name="wandb", daemon=True)
                self._thread.start()

    def log(self, row: Record) -> None:
        """`row` has a `step`. A value that is a path is sent as a picture."""
        if self._calls.qsize() < _MOST_WAITING:
            self._ask(
                lambda wandb, run: run.log(
                    {k: wandb.Image(str(v)) if isinstance(v, Path) else v for k, v in row.items()}
                )
            )

    def image(self, step: int, images: dict[str, Path]) -> None:
        self.log({"step": step, **images})

    def alert(self, title: str, text: str, level: str = "WARN") -> None:
        title = terminal.sanitize(title)[:_TITLE_CHARACTERS]
        text = terminal.sanitize(text).encode(errors="replace")[:_ALERT_BYTES].decode(errors="ignore")
        self._ask(lambda _, run: run.alert(title=title, text=text, level=level))

    def mark_preempted(self) -> None:
        """A sweep hands the run to an agent again only if it then ends with a status other than 0."""
        self._exit_code = 1
        self._ask(lambda _, run: run.mark_preempting())

    def fail(self, message: str) -> None:
        self._exit_code = 1
        self.alert("The run has failed", message, "ERROR")
        self.close()

    def close(self) -> None:
        if self._thread and self.active:
            self._calls.put(None)
            self._thread.join(_SECONDS_TO_FINISH)

    def _choose_mode(self, requested: str) -> str:
        try:
            return resolve_mode(requested)
        except Exception as error:  # the user may have saved `wandb offline`, so nothing is sent
            logger.warning(
                f"W&B's settings cannot be read, so it logs offline. wandb.mode=online overrules that. {error!r}"
            )
            return "offline"

    def _ask(self, call: Callable[[Any, Any], object]) -> None:
        if self.active or not self.mode:
            self._calls.put(call)

    def _serve(self, config: TrainConfig, variables: dict[str, str]) -> None:
        try:
            import wandb

            # In a sweep's job, the user's script may have opened this very run to read its parameters.
            borrowed = wandb.run if wandb.run is not None and wandb.run.id == variables["WANDB_RUN_ID"] else None
            run = borrowed or self._start(wandb, config, variables)
            # W&B drops a row whose own step goes back, as ours does after a resume. So the step is a plain metric.
            run.define_metric("step")
            run.define_metric("*", step_metric="step")
            while call := self._calls.get():
                call(wandb, run)
            if not borrowed:
                run.finish(exit_code=self._exit_code)
        except Exception as error:
            logger.warning(f"W&B failed, and training goes on without it. metrics.jsonl stays complete. {error!r}")

    def _start(self, wandb: Any, config: TrainConfig, variables: dict[str, str]) -> Any:
        if self.mode == "online":
            try:
                if not _has_key():  # W&B would ask for one on the terminal
                    raise RuntimeError("no API key is set; run `wandb login`")
                return _init(wandb, config, variables, mode="online", resume="allow")
            except Exception as error:
                logger.warning(
                    f"W&B cannot go online, so it logs offline. Upload later with `wandb sync`. Cause: {error}"
                )
                wandb.teardown()  # its service still holds the id of the run that failed to start
        return _init(wandb, config, variables, mode="offline")


def _init(wandb: Any, config: TrainConfig, variables: dict[str, str], **options: str) -> Any:
    """W&B reads its other variables, such as WANDB_RUN_GROUP and WANDB_TAGS, by itself."""
    settings, folder = config.wandb, Path(config.run.dir).absolute()
    from_variable = settings.project == WandbConfig.project and variables.get("WANDB_PROJECT")
    return wandb.init(
        id=variables["WANDB_RUN_ID"],
        project=from_variable or settings.project,
        entity=settings.entity or variables.get("WANDB_ENTITY"),
        name=settings.name or variables.get("WANDB_NAME") or folder.name,
        dir=str(folder),
        config=redact_settings(asdict(config)),
        allow_val_change=True,
        reinit="create_new",  # the user's script may have a W&B run of its own
        settings=wandb.Settings(silent=True, console="off", init_timeout=_SECONDS_TO_CONNECT),
        **options,
    )
