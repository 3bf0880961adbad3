"""What a step minimises: cross-entropy, the routers' auxiliary losses, and the user's own terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from gptoss_train.config.step import LossConfig
from gptoss_train.kernels.fusion import upcast
from gptoss_train.model.tally import Tally


@dataclass(frozen=True)
class Tokens:
    """This rank's shard of a micro-batch, flat. It may begin and end anywhere in a document, and it has padding."""

    hidden: Tensor  # [tokens, hidden]: what the head takes, in the model's precision
    router_logits: Tensor  # [layers, tokens, experts], in fp32
    labels: Tensor  # [tokens]: the next token, or a negative number where none is predicted
    positions: Tensor  # [tokens]: the place in the token's document


# Gives one value for each token. Their mean over the whole batch's predicted tokens joins the loss.
LossTerm = Callable[[Tokens], Tensor]


@dataclass(frozen=True)
class Objective:
    """Of one step. Its methods take this rank's sums, log them, and give their part in what the rank differentiates."""

    config: LossConfig
    terms: Mapping[str, LossTerm]
    totals: Mapping[str, Tensor]  # the whole batch's "predicted", "tokens" and "rows"
    ranks: int
    tally: Tally
    logit_bounds: Tensor | None = None  # [layers, heads], which the passes raise
    modules_tally: Tally = field(default_factory=Tally)  # apart, so that no module can add to a figure of the run's
    entries: Sequence[str] = ()  # of the mixture, if each is to have its own loss

    def built_in(self, cross_entropy: Tensor, balance: Tensor, z: Tensor) -> Tensor:
        return (
            self._part("loss", cross_entropy, "predicted")
            + self._part("balance_loss", balance, "rows", self.config.balance_coef)
            + self._part("router_z_loss", z, "tokens", self.config.router_z_coef)
        )

    def by_entry(self, entries: Sequence[str | None], membership: Tensor, losses: Tensor) -> None:
        """entries: [rows]; membership: [rows, tokens]; losses: [tokens]."""
        for entry, loss in zip(entries, (membership * losses).sum(1), strict=True):
            if entry is not None:
                self.tally.sum(f"loss/entry/{entry}", loss)

    def users(self, tokens: Tokens) -> Tensor:
        # ZeRO-3 needs the same backward pass on every rank, even if a term reads the logits on some ranks only.
        total = tokens.router_logits[:0].sum()
        for name, term in self.terms.items():
            values = upcast(term(tokens)).where(tokens.labels >= 0, 0)
            total = total + self._part(f"loss/{name}", values.sum(), "predicted")
        return total

    def _part(self, name: str, value: Tensor, per: str, coefficient: float = 1.0) -> Tensor:
        self.tally.sum(name, value, per)
        # ZeRO averages gradients over the ranks. Undo that, and divide by the whole batch's count instead.
        return coefficient * self.ranks / self.totals[per] * value
