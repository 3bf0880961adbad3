"""What an evaluation measures: held-out loss, retrieval, and the tasks of lm-evaluation-harness.

The defaults are cheap, since training uses them. conf/eval.yaml gives `gptoss eval` larger ones.
"""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt, Interval, Le

from gptoss_train.config.data import RETRIEVAL_TASKS, DataConfig, NeedleCount
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import (
    MAX_EVAL_TOKENS,
    MAX_SEQ_LEN,
    NonNegativeInt,
    OneOf,
    PositiveInt,
    check_fields,
)
from gptoss_train.errors import UserError
from gptoss_train.formatting import format_choices
from gptoss_train.remote.urls import check_local_path

# RULER's prompts and answers take up to half of this length.
MIN_RULER_LENGTH = 1024


@dataclass(kw_only=True)
class RetrievalGridConfig(Section):
    """The retrieval test, which hides facts in held-out text over a grid of lengths and depths."""

    tasks: list[Annotated[str, OneOf(*RETRIEVAL_TASKS)]] = field(default_factory=lambda: ["needle"])
    """The retrieval tasks. `[]` turns retrieval off."""
    lengths: list[Annotated[int, Gt(0), Le(MAX_SEQ_LEN)]] = field(default_factory=list)
    """The lengths to test, in tokens. If empty, they are `seq_len`, halved up to five times, down to the pretrained
    length. A length that is too short for a task is left out."""
    depths: Annotated[int, Gt(0), Le(MAX_SEQ_LEN)] = 4
    """The number of depths to test. The text is cut into this many equal bands, and a fact goes at a random place in
    its band."""
    needles: NeedleCount = 4
    """The number of facts in each text of the needle task. The question about one fact is one trial."""
    trials: Annotated[int, Ge(0), Le(MAX_SEQ_LEN)] | None = None
    """The number of trials for each length and depth. If unset, it is as many as `eval.retrieval.tokens` allows, but
    at least 1 and at most 25."""
    tokens: PositiveInt = 4096
    """The budget of tokens for each task and length. Each text is scored a second time as a control, with other facts,
    which doubles the cost."""


@dataclass(kw_only=True)
class EvalSuiteConfig(Section):
    """What each evaluation measures."""

    tokens: Annotated[int, Ge(0), Le(MAX_EVAL_TOKENS)] = 16_384
    """The most held-out tokens to score. It is rounded up to whole sequences, which are spread evenly over the text.
    0 turns off everything but `eval.tasks`."""
    retrieval: RetrievalGridConfig = field(default_factory=RetrievalGridConfig)
    sources: list[str] = field(default_factory=list)
    """The names of data sources that each also get a score of their own, whether or not they are trained on."""
    tasks: list[str] = field(default_factory=list)
    """The names of tasks, groups or tags of lm-evaluation-harness."""
    task_dir: str | None = None
    """A folder of your own tasks. They win over the harness's tasks of the same name."""
    task_limit: PositiveInt | None = None
    """Use only the first so many documents of each task. For RULER, it is the number at each length."""
    task_fewshot: NonNegativeInt | None = None
    """The number of examples in each prompt. If unset, each task has its own number. A task that sets 0 keeps 0."""
    task_chat_template: bool = False
    """Whether each task's prompt goes through the chat template, as a user's message."""
    ruler_lengths: list[Annotated[int, Interval(ge=MIN_RULER_LENGTH, le=MAX_SEQ_LEN)]] = field(default_factory=list)
    """The lengths at which RULER's tasks run. If empty, they are 4,096, doubled up to the model's context."""

    @property
    def is_enabled(self) -> bool:
        """Whether there is anything to measure."""
        return bool(self.tokens or self.tasks)

    def check(self) -> None:
        """Refuse values that are out of range."""
        check_fields(self, "eval")
        check_fields(self.retrieval, "eval.retrieval")
        check_local_path("eval.task_dir", self.task_dir)

    def check_sources(self, data: DataConfig) -> None:
        """Refuse a name in `sources` that is not a source of text in `data`."""
        for name in self.sources:
            if data.may_have_source(name) and not data.is_synthetic(name):
                continue
            text_sources = [source for source in data.by_name if not data.is_synthetic(source)]
            raise UserError(
                f"eval.sources has '{name}', which is no source of text. Use {format_choices(text_sources)}, or "
                f"define it with +data.sources.{name}.val_paths=[...]"
            )


@dataclass(kw_only=True)
class EvalConfig(EvalSuiteConfig):
    """The evaluations during training. One runs at the end of each stage."""

    every_steps: PositiveInt | None = None
    """Also evaluate every so many steps within a stage."""
    task_every_steps: PositiveInt | None = None
    """Also run `eval.tasks` every so many steps, and not only at each stage's end. The evaluation on held-out text
    then runs with them."""
