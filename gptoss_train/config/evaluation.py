"""What is measured on held-out data. The defaults are cheap, as training uses them; conf/eval.yaml asks for more."""

import math
from dataclasses import dataclass, field

from gptoss_train.config import limits
from gptoss_train.config.data import MOST_NEEDLES, RETRIEVAL_TASKS, DataConfig
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import check_choice, require_at_most, require_positive, require_range
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.urls import check_local_path

MIN_RULER_LENGTH = 1024  # its prompts and answers take up to half of that


@dataclass(kw_only=True)
class RetrievalGridConfig(Section):
    """Retrieval by length and depth."""

    tasks: list[str] = field(default_factory=lambda: ["needle"])  # empty turns retrieval off
    lengths: list[int] = field(default_factory=list)  # empty: the row's length, halved down to the pretrained one
    depths: int = 4  # equal bands of the text
    needles: int = 4  # in each text of the needle task
    trials: int | None = None  # for each length and depth; unset: what `tokens` pays for, from 1 to 25
    tokens: int = 4096  # for each task and length


@dataclass(kw_only=True)
class EvalSuiteConfig(Section):
    tokens: int = 16_384  # held-out tokens to score, in whole rows
    retrieval: RetrievalGridConfig = field(default_factory=RetrievalGridConfig)
    sources: list[str] = field(default_factory=list)  # each is also scored by itself, trained on or not
    tasks: list[str] = field(default_factory=list)  # of lm-evaluation-harness: tasks, groups or tags
    task_dir: str | None = None  # a folder of one's own tasks
    task_limit: int | None = None  # documents of each task; for RULER, at each length
    task_fewshot: int | None = None  # unset: each task's own number of examples
    task_chat_template: bool = False  # each prompt is a user's message
    ruler_lengths: list[int] = field(default_factory=list)  # empty: 4,096, doubled up to the context

    @property
    def is_enabled(self) -> bool:
        return bool(self.tokens or self.tasks)

    def check_sources(self, data: DataConfig) -> None:
        for name in self.sources:
            if not data.may_have_source(name) or data.is_synthetic(name):
                known = format_choices(each for each in data.by_name if not data.is_synthetic(each))
                raise UserError(
                    f"eval.sources has '{name}', which is no source of text. Use {known}, or define it with "
                    f"+data.sources.{name}.val_paths=[...]"
                )

    def check(self) -> None:
        require_range("eval", self, 0, math.inf, "tokens")
        require_positive("eval", self, "task_limit")
        require_range("eval", self, 0, math.inf, "task_fewshot")
        check_local_path("eval.task_dir", self.task_dir)
        if not all(MIN_RULER_LENGTH <= length <= limits.ROW_TOKENS for length in self.ruler_lengths):
            raise UserError(
                f"eval.ruler_lengths={self.ruler_lengths} must all be from {MIN_RULER_LENGTH:,} to "
                f"{limits.ROW_TOKENS:,}."
            )
        grid = self.retrieval
        require_positive("eval.retrieval", grid, "depths", "tokens")
        require_range("eval.retrieval", grid, 0, math.inf, "trials")
        require_range("eval.retrieval", grid, 1, MOST_NEEDLES, "needles")
        require_at_most("eval", self, limits.SCORED_TOKENS, "tokens")
        require_at_most("eval.retrieval", grid, limits.ROW_TOKENS, "depths", "trials")
        for task in grid.tasks:
            check_choice("eval.retrieval.tasks", task, RETRIEVAL_TASKS)
        if not all(0 < length <= limits.ROW_TOKENS for length in grid.lengths):
            raise UserError(
                f"eval.retrieval.lengths={grid.lengths} must all be greater than 0, and at most {limits.ROW_TOKENS:,}."
            )


@dataclass(kw_only=True)
class EvalConfig(EvalSuiteConfig):
    """During training, where `tokens=0` leaves only the tasks."""

    every_steps: int | None = None  # training also evaluates at each stage's end
    task_every_steps: int | None = None  # the tasks also run at each stage's end

    def check(self) -> None:
        super().check()
        require_positive("eval", self, "every_steps", "task_every_steps")
