"""Putting low-rank adapters on an empty model's matrices, and taking them off.

The adapter of a parameter P is the module `P_lora` beside it, and the declaration of P names it.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import nn

from gptoss_train.config.lora import Adapters
from gptoss_train.model.gpt_oss import GptOss
from gptoss_train.model.layers import Adapter
from gptoss_train.model.parameters import Declaration, collect_declarations, redeclare

_SUFFIX = "_lora"


def attach_adapters(model: GptOss, adapters: Adapters) -> None:
    """Give each matrix of the adapters' roles a new adapter, in place of any that it has, and freeze those roles."""
    for name, declared in collect_declarations(model).items():
        if declared.role in adapters.roles:
            redeclare(model.get_parameter(name), frozen=True)

    for name, declared in _list_matrices(model, adapters.roles):
        if declared.per_expert:
            experts, inputs, outputs = declared.shape
            a_shape: tuple[int, ...] = (experts, inputs, adapters.rank)
            b_shape: tuple[int, ...] = (experts, adapters.rank, outputs)
        else:
            outputs, inputs = declared.shape
            a_shape = (len(declared.matrices) * adapters.rank, inputs)
            b_shape = (outputs, adapters.rank)
        _set_adapter(model, name, Adapter(a_shape, b_shape, declared.role, adapters.scale))
    model.adapters = adapters


def detach_adapters(model: GptOss, roles: Collection[str]) -> None:
    """Remove the adapters of these roles, whose own parameters can then be trained again."""
    for name, _ in _list_matrices(model, roles):
        _set_adapter(model, name, None)
    for name, declared in collect_declarations(model).items():
        if declared.role in roles:
            redeclare(model.get_parameter(name), frozen=False)

    assert model.adapters is not None
    remaining = tuple(role for role in model.adapters.roles if role not in roles)
    model.adapters = replace(model.adapters, roles=remaining) if remaining else None


def _list_matrices(model: GptOss, roles: Collection[str]) -> Iterator[tuple[str, Declaration]]:
    """Yield the name and the declaration of each matrix of these roles that can have an adapter."""
    for name, declared in collect_declarations(model).items():
        if declared.role in roles and declared.is_hidden_matrix:
            yield name, declared


def _set_adapter(model: nn.Module, name: str, adapter: Adapter | None) -> None:
    """Put an adapter beside the named matrix, or with None remove it."""
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute + _SUFFIX, adapter)
    redeclare(model.get_parameter(name), adapter=None if adapter is None else name + _SUFFIX)
