"""The settings of low-rank adapters (LoRA), and the description of the adapters that a model has."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Le

from gptoss_train.config.model import Role
from gptoss_train.config.tree import Section
from gptoss_train.config.validation import MAX_WIDTH, OneOf, PositiveFloat, check_fields
from gptoss_train.errors import UserError

ADAPTABLE_ROLES = (str(Role.ATTENTION), str(Role.EXPERTS))


@dataclass(frozen=True)
class Adapters:
    """A model's adapters. Each matrix W of these roles acts as W + alpha / rank * B A, where A has `rank` rows.

    q, k and v each have an adapter of their own, and so has each of the two matrices of each expert.
    """

    rank: int
    alpha: float
    # Sorted, with no repeats.
    roles: tuple[str, ...]

    @property
    def scale(self) -> float:
        """The factor on the product of an adapter's two matrices."""
        return self.alpha / self.rank


@dataclass(kw_only=True)
class LoraConfig(Section):
    """Low-rank adapters, which are trained in place of the matrices that they adapt."""

    rank: Annotated[int, Ge(1), Le(MAX_WIDTH)] | None = None
    """The rank of each adapter. If unset, there are no adapters."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is multiplied by `alpha / rank`. The best learning rate then hardly depends on the rank."""
    roles: list[Annotated[str, OneOf(*ADAPTABLE_ROLES)]] = field(default_factory=lambda: list(ADAPTABLE_ROLES))
    """The roles whose matrices get adapters, and whose own parameters are frozen. Each expert gets its own adapters.
    The other roles train in full unless `freeze` names them."""

    @property
    def adapters(self) -> Adapters | None:
        """The adapters that these settings ask for."""
        if self.rank is None:
            return None
        return Adapters(self.rank, float(self.alpha), tuple(sorted(set(self.roles))))

    @property
    def adapted_roles(self) -> tuple[str, ...]:
        """The roles that get adapters. There are none without a rank."""
        return self.adapters.roles if self.adapters else ()

    def check(self) -> None:
        """Refuse values that are out of range, and adapters on nothing."""
        check_fields(self, "lora")
        if self.rank is not None and not self.roles:
            raise UserError(
                f"lora.rank={self.rank} has no matrices to adapt, since lora.roles is empty. Name attention or experts "
                "there, or use lora.rank=null."
            )
