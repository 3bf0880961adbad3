"""LoRA as transforms of a `ModelSpec`: adding adapters, and merging them into their matrices.

Weights may come with adapters of their own. A run goes on training those where they fit into the adapters that it
asks for. Those of frozen matrices stay beside them, frozen too, and the rest are merged. In each case the model starts
as the function that the weights were.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gptoss_train.config.lora import Adapters
from gptoss_train.model.adapters import attach_adapters, detach_adapters
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.parameters import PACKED, Declaration, collect_declarations, redeclare
from gptoss_train.model.spec import Freeze, ModelSpec, Transform
from gptoss_train.model.weights import draw_initial_values, read_encoded


def adapt_and_freeze(spec: ModelSpec, wanted: Adapters | None, freeze: Collection[str]) -> ModelSpec:
    """Return the same function, with the `wanted` adapters to train and with these roles frozen."""
    kept_frozen = _list_roles_with_frozen_adapters(spec.adapters, wanted, freeze)
    held = wanted
    if spec.adapters and kept_frozen:
        trained = wanted.roles if wanted else ()
        held = replace(wanted or spec.adapters, roles=tuple(sorted((*trained, *kept_frozen))))

    spec = merge_adapters(spec, keeping=held)
    if freeze:
        spec = spec.with_transforms(Freeze(tuple(freeze)))
    if held:
        spec = spec.with_transforms(Adapt(held))
    if kept_frozen:
        spec = spec.with_transforms(Freeze(kept_frozen))
    return spec


def _list_roles_with_frozen_adapters(
    stored: Adapters | None,
    wanted: Adapters | None,
    freeze: Collection[str],
) -> tuple[str, ...]:
    """Return the frozen roles whose stored adapters are not trained, and stay apart since the rank allows that.

    Rounding a merged matrix to bf16 or MXFP4 can undo its adapter, and merged experts could not be packed.
    """
    if stored is None:
        return ()
    frozen = tuple(role for role in stored.roles if role in freeze)
    if wanted is None:
        return frozen
    if wanted.rank < stored.rank:
        return ()
    return tuple(role for role in frozen if role not in wanted.roles)


def list_merged_roles(stored: Adapters | None, wanted: Adapters | None) -> tuple[str, ...]:
    """Return the roles whose stored adapters cannot go on as the wanted ones, which need at least their rank."""
    if stored is None:
        return ()
    if wanted is None or wanted.rank < stored.rank:
        return stored.roles
    return tuple(role for role in stored.roles if role not in wanted.roles)


def merge_adapters(spec: ModelSpec, keeping: Adapters | None = None) -> ModelSpec:
    """Return the same function with no adapters, apart from those that can go on as `keeping`."""
    roles = list_merged_roles(spec.adapters, keeping)
    return spec.with_transforms(MergeAdapters(roles)) if roles else spec


@dataclass(frozen=True)
class Adapt(Transform):
    """Freezes the adapters' roles, and gives their matrices adapters to train.

    An adapter that a matrix has already is kept. It may have another alpha, and a lower rank.
    """

    adapters: Adapters

    def edit_model(self, model: GptOss) -> None:
        """Attach the adapters."""
        assert not list_merged_roles(model.adapters, self.adapters), "those have to be merged first"
        attach_adapters(model, self.adapters)

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range. An adapter of another rank or alpha is converted, so that its product stays the same."""
        stored = inner.adapters
        declared = inner.declarations[name]
        is_converted = stored and (stored.rank, stored.alpha) != (self.adapters.rank, self.adapters.alpha)
        if not (stored and is_converted and declared.is_adapter):
            return inner.read(name, start, stop, kind)
        assert kind is None, "a resume keeps its adapters, so no optimizer state is converted"

        is_a = name.endswith(".a")
        # The rank is the last axis of an expert's a and of a linear layer's b.
        is_rank_last = is_a == declared.per_expert
        trailing = 1 if is_rank_last else declared.shape[-1]
        old = inner.read(name, 0, declared.size).view(-1, stored.rank, trailing)
        if not is_a:
            old = old * (stored.scale / self.adapters.scale)

        # The further ranks start as those of a new adapter do.
        size = len(old) * self.adapters.rank * trailing
        values = draw_initial_values(name, declared.init, inner.seed, 0, size).view(len(old), -1, trailing)
        values[:, : stored.rank] = old
        return values.flatten()[start:stop]


@dataclass(frozen=True)
class MergeAdapters(Transform):
    """Adds the adapters of these roles to their matrices, and removes them."""

    roles: tuple[str, ...]

    def edit_model(self, model: GptOss) -> None:
        """Detach the adapters."""
        for name, declared in collect_declarations(model).items():
            if self._is_merged(declared):
                assert not declared.is_packed, "experts are packed after their adapters are merged"
                redeclare(model.get_parameter(name), is_on_grid=False)
        detach_adapters(model, self.roles)

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read a range of a matrix, with its adapter's product added."""
        declared = inner.declarations[name]
        if not self._is_merged(declared) or start == stop:
            return inner.read(name, start, stop, kind)
        if kind == PACKED:
            return read_encoded(partial(self.read, inner, name, kind=None), declared, start, stop)
        assert kind is None, "a matrix with an adapter has no optimizer state"
        assert inner.adapters is not None

        width = declared.shape[-1]
        first_row = start // width
        products = list(_multiply_adapter(inner, declared, first_row, math.ceil(stop / width)))
        offset = first_row * width
        product = torch.cat(products).flatten()[start - offset : stop - offset]
        values = inner.read(name, start, stop)
        return values + product.to(values.device)

    def _is_merged(self, declared: Declaration) -> bool:
        return declared.adapter is not None and declared.role in self.roles


def _multiply_adapter(spec: ModelSpec, declared: Declaration, first_row: int, stop_row: int) -> Iterator[Tensor]:
    """Yield the rows of a matrix's scaled adapter product, for one expert or one projection at a time.

    The products are taken in float64, so that a value does not depend on the range that it is read with.
    """
    assert spec.adapters is not None
    rank = spec.adapters.rank
    if declared.per_expert:
        heights = [declared.shape[1]] * declared.shape[0]
        left, right = f"{declared.adapter}.a", f"{declared.adapter}.b"
    else:
        heights = list(declared.matrices)
        left, right = f"{declared.adapter}.b", f"{declared.adapter}.a"

    # The left factor has a row for each of the matrix's rows, and the right one has `rank` rows for each part.
    right_size = rank * declared.shape[-1]
    edges = itertools.accumulate(heights, initial=0)
    for part, (part_start, part_stop) in enumerate(itertools.pairwise(edges)):
        low = max(part_start, first_row)
        high = min(part_stop, stop_row)
        if low >= high:
            continue
        rows = spec.read(left, low * rank, high * rank).view(-1, rank)
        columns = spec.read(right, part * right_size, (part + 1) * right_size).view(rank, -1)
        yield (spec.adapters.scale * rows.double() @ columns.double()).float()
