"""Activation checkpointing of a block: what is kept for its backward pass, and the recomputation from that.

A block keeps its input and its routing plan. A layer with full attention also keeps the kernel's output and
log-sum-exp, so that the quadratic part runs only once. With an `Offloader`, all of these wait in host memory.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptoss_train.kernels.attention.operation import SavedAttention
from gptoss_train.kernels.experts.dispatch import Permutation
from gptoss_train.kernels.experts.routed import RoutingPlan, Tile
from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.offload import Stash

if TYPE_CHECKING:
    from gptoss_train.model.gpt_oss import Block

_checkpoint = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


@dataclass
class RecomputeCache:
    """What a block hands from its forward pass to its recomputation, besides its input."""

    attention: SavedAttention | None = None
    plan: RoutingPlan | None = None


class StashedPlan:
    """A routing plan that has left the tensors that grow with its tokens in a stash.

    The plan is changed in place, because the experts' autograd node refers to it for as long as the graph lives.
    """

    def __init__(self, plan: RoutingPlan | None, stash: Stash, name: Hashable) -> None:
        assert plan is not None
        self._plan = plan
        self._stash = stash
        self._name = name
        self._tiles = [(tile.tokens, tile.permutation.counts, tile.routes) for tile in plan.tiles]
        stash.put((name, "experts"), plan.experts)
        for index, tile in enumerate(plan.tiles):
            stash.put((name, index), tile.permutation.rows, tile.permutation.choices)
        self.release()

    def restore(self) -> RoutingPlan:
        """Give the plan its tensors back, and return it."""
        plan = self._plan
        (plan.experts,) = self._stash.take((self._name, "experts"))
        for index, (tokens, counts, routes) in enumerate(self._tiles):
            rows, choices = self._stash.take((self._name, index))
            plan.tiles.append(Tile(tokens, Permutation(plan.experts[tokens], rows, choices, counts), routes))
        return plan

    def release(self) -> None:
        """Make the plan let go of those tensors."""
        self._plan.experts = self._plan.experts.new_empty(0)
        self._plan.tiles = []


def stash_attention(stash: Stash, name: Hashable, saved: SavedAttention | None) -> None:
    """Move an attention kernel's result to a stash. A sliding window and the reference back end leave none."""
    if saved and saved.result:
        stash.put(name, *saved.result)
        saved.result = None
    else:
        stash.put(name)


def restore_attention(stash: Stash, name: Hashable) -> tuple[Tensor, Tensor] | None:
    """Return the output and the log-sum-exp that `stash_attention` was given, if there were any."""
    tensors = stash.take(name)
    return (tensors[0], tensors[1]) if tensors else None


def has_backward_pass(block: nn.Module, x: Tensor) -> bool:
    """Return whether a block's input or any of its parameters needs a gradient."""
    return x.requires_grad or any(parameter.requires_grad for parameter in block.parameters())


def run_checkpointed(
    block: "Block",
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    execution: ExecutionContext,
) -> tuple[Tensor, ...]:
    """Run a block, and keep only what its recomputation needs. It takes and returns what `Block.forward` does."""
    # Full attention is costly enough to save its output. A sliding window is computed again.
    is_full = block.attention.window is None
    cache = RecomputeCache(attention=SavedAttention() if is_full else None)
    if execution.offloader is None or not has_backward_pass(block, x):
        return _checkpoint(block.compute, x, cos, sin, execution, cache, keep=False)

    with execution.offloader.open_stash(block.attention.layer) as stash:
        return _OffloadedBlock(block, cos, sin, execution, cache, stash).run(x)


class _OffloadedBlock:
    """One pass of a checkpointed block whose kept tensors are in a stash. It runs the same operations as without."""

    def __init__(
        self,
        block: "Block",
        cos: Tensor,
        sin: Tensor,
        execution: ExecutionContext,
        cache: RecomputeCache,
        stash: Stash,
    ) -> None:
        self._block = block
        self._angles = (cos, sin)
        self._execution = execution
        self._cache = cache
        self._stash = stash

    def run(self, x: Tensor) -> tuple[Tensor, ...]:
        """Run the forward pass, and fill the stash."""
        self._stash.put("input", x)
        self._is_input_trained = x.requires_grad
        # `checkpoint` would hold on to a tensor argument. It gets a list, which the forward pass empties.
        outputs = _checkpoint(partial(self._compute, [x]))
        plan = self._plan = StashedPlan(self._cache.plan, self._stash, "plan")
        if x.requires_grad:
            x.register_hook(lambda _: plan.release())
        return outputs

    def _compute(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        """Run the block on the tensor in `inputs`. If that is gone, this is the recomputation."""
        execution = self._execution
        if inputs:
            x = inputs.pop()
            execution = replace(execution, attend=self._attend_and_stash)
        else:
            (x,) = self._stash.take("input")
            x.requires_grad_(self._is_input_trained)
            if self._cache.attention:
                self._cache.attention.result = restore_attention(self._stash, "attention")
            self._plan.restore()
            # A sliding window's backward pass is too short to hide the copies, so they start before the experts'.
            self._stash.prefetch_earlier()
        return self._block.compute(x, *self._angles, execution, self._cache, keep=False)

    def _attend_and_stash(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        window: int | None,
        saved: SavedAttention | None,
    ) -> Tensor:
        """Attend, and stash the result at once, so that it travels while the experts compute."""
        out = self._execution.attend(layer, q, k, v, sinks, window, saved)
        stash_attention(self._stash, "attention", saved)
        return out
