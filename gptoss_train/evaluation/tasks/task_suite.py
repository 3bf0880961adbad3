"""The tasks that `eval.tasks` names: checked at the start, and then run any number of times."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gptoss_train.config.evaluation import MIN_RULER_LENGTH, EvalSuiteConfig
from gptoss_train.data.cache import ProgressFn
from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.distributed.peers import Peers
from gptoss_train.engine.decoding import Decoder
from gptoss_train.errors import UserError, as_user_error
from gptoss_train.evaluation.tasks import ruler
from gptoss_train.evaluation.tasks.inference import answer_requests
from gptoss_train.evaluation.tasks.requests import least_length

if TYPE_CHECKING:
    from gptoss_train.evaluation.tasks.harness import TaskRegistry, TaskRunner


_INSTALL = "pip install 'gptoss-train[tasks]', or in a checkout: launch/setup.sh tasks"
_RULER_NEEDS = ("transformers", "nltk", "wonderwords", "scipy")


@dataclass(frozen=True)
class _Unit:
    """What is run, and fails, as one: an entry of `eval.tasks`, or one of RULER's tasks at one length."""

    name: str
    length: int | None = None

    def __str__(self) -> str:
        return self.name + (f" at {self.length:,} tokens" if self.length else "")


def load_task_registry(config: EvalSuiteConfig, peers: Peers) -> "TaskRegistry | None":
    """Loads them, which needs no tokenizer and so can come before the data's preparation. Rank 0 has the result."""

    def find() -> "TaskRegistry":
        for module in ("lm_eval", *_RULER_NEEDS * any(name in ruler.NAMES for name in config.tasks)):
            if importlib.util.find_spec(module) is None:
                raise UserError(f"eval.tasks needs the package {module}, which is not installed. Run {_INSTALL}")
        folder = Path(config.task_dir).expanduser() if config.task_dir else None
        if folder and not folder.is_dir():
            raise UserError(f"eval.task_dir={config.task_dir} is not a folder. Name the one with the tasks' files.")
        from gptoss_train.evaluation.tasks.harness import TaskRegistry

        return TaskRegistry(config.tasks, folder)

    return peers.run_on_rank0(find) if config.tasks else None


class TaskSuite:
    """All ranks call each method. The harness itself runs on rank 0 alone."""

    def __init__(
        self,
        config: EvalSuiteConfig,
        catalogue: "TaskRegistry | None",
        tokenizer: Tokenizer,
        seq_lens: Sequence[int],
        peers: Peers,
        say: ProgressFn,
    ) -> None:
        """`seq_lens` are the contexts that it will be run with. Whatever can fail without the model fails here."""
        self._config, self._tokenizer, self._peers, self._say = config, tokenizer, peers, say
        self._exams: dict[_Unit, TaskRunner] = {}
        self._ruler = catalogue.ruler if catalogue else []
        peers.run_on_rank0(lambda: self._load(catalogue.loaded if catalogue else {}, sorted(set(seq_lens))))

    def run(self, decoder: Decoder, seq_len: int, progress: Callable[[str], None] = lambda _: None) -> dict[str, Any]:
        """The keys of an evaluation's record. A task that fails is listed, and the others go on."""
        found: dict[str, Any] = {"tasks": {}, "task_texts": {}, "task_errors": {}, "ruler": None}
        scores: dict[str, dict[int, float | None]] = {}
        units = [*self._exams, *(_Unit(task, length) for length in self._lengths(seq_len) for task in self._ruler)]
        for name, length in self._peers.broadcast([(unit.name, unit.length) for unit in units]):
            unit = _Unit(name, length)
            results, texts, error = self._run_unit(unit, decoder, seq_len, progress)
            if error:
                found["task_errors"][str(unit)] = error
            if length is None:
                found["tasks"] |= results
                found["task_texts"] |= texts
                continue
            scores.setdefault(name, {})[length] = score = results.get(name, {}).get(f"{length},none")
            if score is not None:
                found["tasks"].setdefault(name, {})[f"{length},none"] = score
        return found | {"ruler": ruler.summary(scores) if scores else None}

    def _run_unit(
        self, unit: _Unit, decoder: Decoder, seq_len: int, progress: Callable[[str], None]
    ) -> tuple[dict[str, Any], dict[str, Any], str | None]:
        """Run one unit. Returns the results and the texts of its tasks, or else why there are none."""

        def ready() -> "TaskRunner":
            with as_user_error():
                exam = self._exams.get(unit) or self._ruler_exam(unit, self._config.task_limit)
            _require_room(exam, seq_len)
            return exam

        def score_answers() -> tuple[dict[str, Any], dict[str, Any]]:
            assert exam is not None
            with as_user_error():
                results = exam.score(answers)
            return results, {name: exam.describe_text(name, seq_len) for name in results}

        def show(done: int, total: int) -> None:
            progress(f"{unit}: {done:,} of {total:,} batches")

        try:
            exam = self._peers.run_on_rank0(ready)
        except UserError as error:
            return {}, {}, str(error)
        answers = answer_requests(exam.requests if exam else [], decoder, self._tokenizer, seq_len, show)
        try:
            results, texts = self._peers.run_and_broadcast(score_answers)
        except UserError as error:
            return {}, {}, str(error)
        return results, texts, None

    def _load(self, loaded: dict[str, Any], seq_lens: list[int]) -> None:
        from gptoss_train.evaluation.tasks.harness import TaskRunner

        config = self._config
        for name, tasks in loaded.items():
            with as_user_error(f"The task {name} in eval.tasks cannot be used: "):
                exam = TaskRunner(
                    tasks, self._tokenizer, config.task_limit, config.task_fewshot, config.task_chat_template
                )
                _require_room(exam, seq_lens[-1])
            self._exams[_Unit(name)] = exam
            if (needed := max(map(least_length, exam.requests))) > seq_lens[0]:
                self._say(f"The task {name} needs {needed:,} tokens of context, so it fails in the stages with less.")
        if self._ruler:
            self._check_ruler(seq_lens)

    def _check_ruler(self, seq_lens: list[int]) -> None:
        """One text of each task, at the shortest length. The rest would take too much memory to keep."""
        lengths = sorted({length for seq_len in seq_lens for length in self._lengths(seq_len)})
        if max(self._config.ruler_lengths, default=0) > seq_lens[-1] or not lengths:
            wanted = max(self._config.ruler_lengths, default=MIN_RULER_LENGTH)
            raise UserError(
                f"RULER needs a context of {wanted:,} tokens, and there are only {seq_lens[-1]:,}. Raise seq_len"
                f"{', or lower eval.ruler_lengths' * bool(self._config.ruler_lengths)}."
            )
        for task in sorted(self._ruler, key=lambda task: task in ruler.OFFLINE):
            way_out = "" if task in ruler.OFFLINE else " It needs a download, and eval.tasks=[ruler_offline] does not."
            with as_user_error(f"RULER's {_Unit(task, lengths[0])} cannot be used: ", way_out):
                self._ruler_exam(_Unit(task, lengths[0]), 1)

    def _lengths(self, seq_len: int) -> list[int]:
        lengths = sorted(set(self._config.ruler_lengths or ruler.usual_lengths(seq_len)))
        return [length for length in lengths if MIN_RULER_LENGTH <= length <= seq_len]

    def _ruler_exam(self, unit: _Unit, limit: int | None) -> "TaskRunner":
        from gptoss_train.evaluation.tasks.harness import TaskRunner
        from gptoss_train.evaluation.tasks.ruler_data import load_ruler

        as_chat = self._config.task_chat_template
        loaded = load_ruler(unit.name, unit.length or 0, self._tokenizer, limit, as_chat)
        return TaskRunner(loaded, self._tokenizer, limit, 0, as_chat)


def _require_room(exam: "TaskRunner", seq_len: int) -> None:
    if (needed := max(map(least_length, exam.requests))) > seq_len:
        raise UserError(
            f"its longest answer needs a context of {needed:,} tokens, and seq_len is {seq_len:,}. Raise that, or for "
            "a task that generates, lower its max_gen_toks"
        )
