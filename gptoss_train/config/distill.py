"""The settings of distillation, in which a frozen teacher's predictions are a target beside the text's next token."""

from dataclasses import dataclass

from gptoss_train.config.tree import Section
from gptoss_train.config.validation import Fraction, check_fields
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import check_no_credentials


@dataclass(kw_only=True)
class DistillConfig(Section):
    """Distillation from a second, frozen model."""

    teacher: str | None = None
    """The teacher's weights, in the forms of `init_from`. It may have any shape, and must have the run's vocabulary."""
    weight: Fraction = 0.5
    """The loss of a predicted token is (1 - weight) x cross-entropy + weight x KL(teacher, student). A token that lies
    beyond the teacher's context has the cross-entropy alone."""

    def weight_of_stage(self, own_weight: float | None) -> float:
        """Return the weight in a stage whose `distill_weight` is `own_weight`. Without a teacher it is 0."""
        if self.teacher is None:
            return 0.0
        return self.weight if own_weight is None else own_weight

    def check(self) -> None:
        """Refuse a weight that is out of range, and a teacher's name that is empty or holds a secret."""
        check_fields(self, "distill")
        if self.teacher == "":
            raise UserError("distill.teacher is empty. Name the teacher's weights, or use distill.teacher=null.")
        check_no_credentials("distill.teacher", self.teacher)
