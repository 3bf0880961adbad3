"""Add the routers' entropy to the training loss, as an example of a custom loss term.

    python examples/own_loss.py [overrides]

The term is logged as `loss/decisive`. The command line can name the same class:

    gptoss train loss.terms.decisive._target_=examples.own_loss.RouterEntropy loss.terms.decisive.scale=0.01
"""

import sys

from torch import Tensor

import gptoss_train


class RouterEntropy:
    """Penalizes the entropy of each token's routing, which makes the routers more decisive."""

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def __call__(self, tokens: gptoss_train.Tokens) -> Tensor:
        """Return one value for each token, averaged over the layers."""
        log_p = tokens.router_logits.log_softmax(-1)  # [layers, tokens, experts]
        entropy = -(log_p.exp() * log_p).sum(-1)
        return self.scale * entropy.mean(0)


if __name__ == "__main__":
    config = gptoss_train.compose(["run.dir=runs/own_loss", *sys.argv[1:]])
    gptoss_train.train(config, loss_terms={"decisive": RouterEntropy(scale=0.01)})
