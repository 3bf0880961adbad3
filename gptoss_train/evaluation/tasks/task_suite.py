"""The tasks that `eval.tasks` names: checked once at the start of a job, and then run any number of times.

The tasks are those of lm-evaluation-harness (*the harness*). It is an optional dependency and is slow to import, so it
is imported only where a task is loaded.
"""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train.config.evaluation import MIN_RULER_LENGTH, EvalSuiteConfig
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers
from gptoss_train.engine.inference import Decoder
from gptoss_train.errors import UserError, as_user_error
from gptoss_train.evaluation.tasks import ruler
from gptoss_train.evaluation.tasks.request_runner import answer_requests

if TYPE_CHECKING:
    from gptoss_train.evaluation.tasks.harness import LoadedTasks, TaskRegistry, TaskRunner

_INSTALL_COMMAND = "pip install 'gptoss-train[tasks]', or in a checkout: launch/setup.sh tasks"
_RULER_PACKAGES = ("transformers", "nltk", "wonderwords", "scipy")


@dataclass(frozen=True)
class _TaskUnit:
    """A piece of work that succeeds or fails as a whole: an entry of `eval.tasks`, or a RULER task at one length."""

    name: str
    ruler_length: int | None = None

    def __str__(self) -> str:
        if self.ruler_length:
            return f"{self.name} at {self.ruler_length:,} tokens"
        return self.name


@dataclass(frozen=True)
class _UnitResult:
    """The outcome of running one `_TaskUnit`.

    Attributes:
        metrics: The harness's metrics, by task.
        texts: What `TaskRunner.describe_text` says of the prompts, by task.
        error: The message if the unit failed. The other two are then empty.
    """

    metrics: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def load_task_registry(config: EvalSuiteConfig, peers: Peers) -> "TaskRegistry | None":
    """Load the configured tasks on rank 0. Collective. Returns None on the other ranks, and if there are no tasks.

    This needs no tokenizer, so a wrong name is refused before the data is prepared.
    """
    if not config.tasks:
        return None
    return peers.run_on_rank0(lambda: _load_registry(config))


def _load_registry(config: EvalSuiteConfig) -> "TaskRegistry":
    """Check that the packages and the folder which the tasks need are there, and load the tasks."""
    packages = ["lm_eval"]
    if any(name in ruler.TASKS_BY_NAME for name in config.tasks):
        packages += _RULER_PACKAGES
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise UserError(f"eval.tasks needs the package {package}, which is not installed. Run {_INSTALL_COMMAND}")

    task_dir = Path(config.task_dir).expanduser() if config.task_dir else None
    if task_dir and not task_dir.is_dir():
        raise UserError(f"eval.task_dir={config.task_dir} is not a folder. Name the one with the tasks' files.")

    from gptoss_train.evaluation.tasks.harness import TaskRegistry

    return TaskRegistry(config.tasks, task_dir)


class TaskSuite:
    """All configured tasks, ready to be run. Every rank has one, but only rank 0's holds the tasks."""

    def __init__(
        self,
        config: EvalSuiteConfig,
        registry: "TaskRegistry | None",
        tokenizer: Tokenizer,
        seq_lens: Sequence[int],
        peers: Peers,
        info: ProgressFn,
    ) -> None:
        """Build the tasks' requests, and raise every error that can be found without the model. Collective.

        Args:
            config: The settings `eval.*`.
            registry: What `load_task_registry` returned on this rank.
            tokenizer: The model's tokenizer.
            seq_lens: The sequence lengths that the suite will be run at.
            peers: Carries rank 0's results and errors to the other ranks.
            info: Prints a notice if a task is too long for some of those lengths.
        """
        self._config = config
        self._tokenizer = tokenizer
        self._peers = peers
        self._runners: dict[_TaskUnit, TaskRunner] = {}
        self._ruler_tasks = registry.ruler_tasks if registry else []
        loaded_by_name = registry.loaded if registry else {}
        peers.run_on_rank0(lambda: self._prepare(loaded_by_name, seq_lens, info))

    def run(
        self,
        decoder: Decoder,
        seq_len: int,
        progress: ProgressFn = lambda _: None,
    ) -> dict[str, Any]:
        """Run all tasks with `seq_len` tokens of context. Collective.

        Returns:
            These entries for the evaluation's JSON record. A task that fails does not stop the others.

            - `tasks`: each task's metrics, under the harness's names such as `acc,none`.
            - `task_texts`: a digest of each task's text, and how many of its requests were truncated.
            - `task_errors`: the message of each task that failed.
            - `ruler`: RULER's table and effective length, or None if it was not run.
        """
        metrics: dict[str, Any] = {}
        texts: dict[str, Any] = {}
        errors: dict[str, str] = {}
        ruler_scores: dict[str, dict[int, float | None]] = {}

        for unit in self._broadcast_units(seq_len):
            result = self._run_unit(unit, decoder, seq_len, progress)
            if result.error:
                errors[str(unit)] = result.error
            if unit.ruler_length is None:
                metrics |= result.metrics
                texts |= result.texts
                continue

            # The harness names RULER's metric after the length.
            key = f"{unit.ruler_length},none"
            score = result.metrics.get(unit.name, {}).get(key)
            ruler_scores.setdefault(unit.name, {})[unit.ruler_length] = score
            if score is not None:
                metrics.setdefault(unit.name, {})[key] = score

        return {
            "tasks": metrics,
            "task_texts": texts,
            "task_errors": errors,
            "ruler": ruler.summarize(ruler_scores) if ruler_scores else None,
        }

    def _broadcast_units(self, seq_len: int) -> list[_TaskUnit]:
        """Return rank 0's list of what to run at a sequence length. Collective."""
        units = list(self._runners)
        for length in self._ruler_lengths(seq_len):
            units += [_TaskUnit(task, length) for task in self._ruler_tasks]
        pairs = self._peers.broadcast([(unit.name, unit.ruler_length) for unit in units])
        return [_TaskUnit(name, ruler_length) for name, ruler_length in pairs]

    def _run_unit(
        self,
        unit: _TaskUnit,
        decoder: Decoder,
        seq_len: int,
        progress: ProgressFn,
    ) -> _UnitResult:
        """Answer one unit's requests on all ranks, and score the answers on rank 0. Collective."""

        def find_runner() -> "TaskRunner":
            with as_user_error():
                if unit.ruler_length is None:
                    runner = self._runners[unit]
                else:
                    runner = self._make_ruler_runner(unit, self._config.task_limit)
            _check_fits_context(runner, seq_len)
            return runner

        try:
            runner = self._peers.run_on_rank0(find_runner)
        except UserError as error:
            return _UnitResult(error=str(error))

        def report_batches(done: int, total: int) -> None:
            progress(f"{unit}: {done:,} of {total:,} batches")

        requests = runner.requests if runner else []
        answers = answer_requests(
            requests=requests,
            decoder=decoder,
            tokenizer=self._tokenizer,
            seq_len=seq_len,
            progress=report_batches,
        )

        def score_answers() -> tuple[dict[str, Any], dict[str, Any]]:
            assert runner is not None
            with as_user_error():
                metrics = runner.score(answers)
            texts = {name: runner.describe_text(name, seq_len) for name in metrics}
            return metrics, texts

        try:
            metrics, texts = self._peers.run_and_broadcast(score_answers)
        except UserError as error:
            return _UnitResult(error=str(error))
        return _UnitResult(metrics, texts)

    def _prepare(
        self,
        loaded_by_name: "dict[str, LoadedTasks]",
        seq_lens: Sequence[int],
        info: ProgressFn,
    ) -> None:
        """Build the requests of every task but RULER's, and check that RULER's can be built. It runs on rank 0."""
        from gptoss_train.evaluation.tasks.harness import TaskRunner

        for name, loaded in loaded_by_name.items():
            with as_user_error(f"The task {name} in eval.tasks cannot be used: "):
                runner = TaskRunner(
                    loaded=loaded,
                    tokenizer=self._tokenizer,
                    limit=self._config.task_limit,
                    fewshot=self._config.task_fewshot,
                    as_chat=self._config.task_chat_template,
                )
                _check_fits_context(runner, max(seq_lens))
            self._runners[_TaskUnit(name)] = runner
            needed = runner.min_seq_len
            if needed > min(seq_lens):
                info(f"The task {name} needs {needed:,} tokens of context, so it fails in the stages with less.")

        if self._ruler_tasks:
            self._check_ruler(seq_lens)

    def _check_ruler(self, seq_lens: Sequence[int]) -> None:
        """Refuse RULER unless its lengths fit, and each task can make one text at the shortest length.

        The real texts are made when they are run, since all of them would take too much memory to keep.
        """
        configured_lengths = self._config.ruler_lengths
        longest_seq_len = max(seq_lens)
        lengths = [length for seq_len in seq_lens for length in self._ruler_lengths(seq_len)]
        if max(configured_lengths, default=0) > longest_seq_len or not lengths:
            needed = max(configured_lengths, default=MIN_RULER_LENGTH)
            advice = "Raise seq_len, or lower eval.ruler_lengths." if configured_lengths else "Raise seq_len."
            raise UserError(
                f"RULER needs a context of {needed:,} tokens, and there are only {longest_seq_len:,}. {advice}"
            )

        # The tasks that need a download come first, as they are the likeliest to fail.
        for task in sorted(self._ruler_tasks, key=lambda task: task in ruler.OFFLINE):
            unit = _TaskUnit(task, min(lengths))
            advice = "" if task in ruler.OFFLINE else " It needs a download, and eval.tasks=[ruler_offline] does not."
            with as_user_error(f"RULER's {unit} cannot be used: ", advice):
                self._make_ruler_runner(unit, limit=1)

    def _ruler_lengths(self, seq_len: int) -> list[int]:
        """Return the ascending lengths at which RULER is run with `seq_len` tokens of context."""
        wanted_lengths = self._config.ruler_lengths or ruler.default_lengths(seq_len)
        lengths = sorted(set(wanted_lengths))
        return [length for length in lengths if MIN_RULER_LENGTH <= length <= seq_len]

    def _make_ruler_runner(self, unit: _TaskUnit, limit: int | None) -> "TaskRunner":
        """Make up to `limit` texts of one RULER task at one length, and build their requests."""
        from gptoss_train.evaluation.tasks.harness import TaskRunner
        from gptoss_train.evaluation.tasks.ruler_data import load_ruler

        assert unit.ruler_length is not None
        as_chat = self._config.task_chat_template
        loaded = load_ruler(
            task=unit.name,
            length=unit.ruler_length,
            tokenizer=self._tokenizer,
            limit=limit,
            as_chat=as_chat,
        )
        return TaskRunner(
            loaded=loaded,
            tokenizer=self._tokenizer,
            limit=limit,
            fewshot=0,
            as_chat=as_chat,
        )


def _check_fits_context(runner: "TaskRunner", seq_len: int) -> None:
    """Refuse a task that has a request which cannot be cut to fit `seq_len`."""
    needed = runner.min_seq_len
    if needed > seq_len:
        raise UserError(
            f"its longest answer needs a context of {needed:,} tokens, and seq_len is {seq_len:,}. Raise that, or for "
            "a task that generates, lower its max_gen_toks"
        )
