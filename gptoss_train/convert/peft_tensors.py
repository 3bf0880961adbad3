"""The tensors in an adapter_model.safetensors: the two factors of each adapter, and tensors that are stored whole.

peft names a pair of factors after its module. For a linear layer, lora_A is [rank, inputs] and lora_B is
[outputs, rank]. For a stack of experts' matrices, the rank's axis holds all the experts: in lora_A an expert's rows are
consecutive, and in lora_B the experts' columns alternate.

A pair is *swapped* if lora_A is on the side of the outputs. That is so for the embedding, and for the experts under
some versions of peft and transformers.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from gptoss_train.convert.model_files import ADAPTER_CONFIG_FILE, MERGE_ADVICE
from gptoss_train.convert.peft_config import KEY_PREFIX, WRAPPED_MODULE, PeftConfig, Target, module_of
from gptoss_train.convert.reader import format_first_three
from gptoss_train.convert.tensor_files import FLOAT_DTYPES, StoredTensor, read_header
from gptoss_train.convert.tensor_mapping import deinterleave
from gptoss_train.errors import UserError

_FACTOR_NAME = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<letter>[AB])(\.weight)?")

# With the embeddings, peft also saves these copies of the `modules_to_save`, which it never uses.
_UNUSED_COPY = re.compile(r"\.(original_module|modules_to_save)\.")


class Pair(NamedTuple):
    """The stored tensors that peft calls lora_A and lora_B."""

    a: StoredTensor
    b: StoredTensor

    @property
    def is_of_embedding(self) -> bool:
        """Whether they are named as the factors of an embedding are."""
        return self.a.name.endswith("lora_embedding_A")


@dataclass(frozen=True)
class Factors:
    """One stored adapter."""

    target: Target
    pair: Pair
    is_swapped: bool

    def read(self) -> tuple[Tensor, Tensor]:
        """Return `a` and `b` as our `Adapter` lays them out, in fp32 and without the scale."""
        a = _read_factor(self.pair.a)
        b = _read_factor(self.pair.b)
        mapping = self.target.mapping
        if not mapping.is_expert_matrix:
            return (b.T, a.T) if self.is_swapped else (a, b)

        # Both become [experts, rank, features].
        experts = mapping.shape[0]
        rank = self.target.rank
        a = a.view(experts, rank, -1)
        b = b.view(-1, rank, experts).permute(2, 1, 0)
        if self.is_swapped:
            a, b = b, a
        if mapping.is_interleaved:
            b = deinterleave(b)
        return a.mT, b

    def read_product(self, start: int, stop: int) -> Tensor:
        """Return elements start..stop of what the adapter adds to a two-dimensional tensor, flattened."""
        a, b = self.read()
        width = a.shape[1]
        first_row = start // width
        rows = b[first_row : math.ceil(stop / width)]
        product = self.target.scale * rows.double() @ a.double()
        if self.target.mapping.is_interleaved:
            product = deinterleave(product)

        offset = first_row * width
        return product.flatten()[start - offset : stop - offset].float()


def sort_tensors(path: Path) -> tuple[dict[str, Pair], dict[str, StoredTensor]]:
    """Return a file's pairs of factors by their wrapped module, and its other tensors by transformers' names."""
    factors: dict[str, dict[str, StoredTensor]] = {}
    whole = {}
    problems = []
    for tensor in read_header(path):
        name = tensor.name.removeprefix(KEY_PREFIX)
        match = _FACTOR_NAME.fullmatch(name)
        if tensor.dtype not in FLOAT_DTYPES:
            problems.append(f"{tensor.name} is {tensor.dtype}")
        elif match:
            by_letter = factors.setdefault(match["module"], {})
            by_letter[match["letter"]] = tensor
        elif not _UNUSED_COPY.search(name):
            whole[name.replace(WRAPPED_MODULE, "")] = tensor

    pairs = {}
    for module, by_letter in factors.items():
        dimensions = [len(tensor.shape) for tensor in by_letter.values()]
        if dimensions == [2, 2]:
            pairs[module] = Pair(by_letter["A"], by_letter["B"])
        else:
            problems.append(f"the lora_A and lora_B of {module} are not two matrices")
    if problems:
        raise misfit_error(path.parent, problems)
    return pairs, whole


def match_factors(
    folder: Path,
    settings: PeftConfig,
    targets: list[Target],
    pairs: dict[str, Pair],
) -> dict[str, Factors]:
    """Find each target's factors, and refuse a file that has other factors than the settings ask for.

    Args:
        folder: The adapter's folder, for the messages.
        settings: The adapter's settings.
        targets: The tensors that have an adapter according to the settings.
        pairs: The factors in the file.

    Returns:
        The factors, by transformers' name for the tensor that they adapt.
    """
    unused = dict(pairs)
    matches = []
    problems = []
    for target in targets:
        module = _find_module(target, unused)
        if module is None:
            problems.append(f"{target.mapping.name} has no factors of rank {target.rank} that fit it")
        else:
            matches.append((target, unused.pop(module)))
    for pair in unused.values():
        problems.append(f"{pair.a.name} is {list(pair.a.shape)}, which the settings do not ask for")
    if not targets:
        problems.append("no matrix of the model has an adapter")
    if problems:
        raise misfit_error(folder, problems)

    are_experts_swapped = _are_experts_swapped(folder, settings, matches)
    factors = {}
    for target, pair in matches:
        is_swapped = are_experts_swapped if target.mapping.is_expert_matrix else pair.is_of_embedding
        factors[target.mapping.name] = Factors(target, pair, is_swapped)
    return factors


def _find_module(target: Target, pairs: dict[str, Pair]) -> str | None:
    """Return the wrapped module that has a target's factors.

    The adapters of one module are nested, so their names do not say which matrix each belongs to. Their shapes do.
    """
    for wrapped_module, pair in pairs.items():
        module = wrapped_module.replace(WRAPPED_MODULE, "")
        if module == module_of(target.mapping) and _list_orientations(target, pair):
            return wrapped_module
    return None


def _are_experts_swapped(folder: Path, settings: PeftConfig, matches: list[tuple[Target, Pair]]) -> bool:
    """Return whether the experts' factors are swapped, which they all are or none.

    Those of a square matrix fit either way round. If there are no others, the libraries' versions decide.
    """
    fitting = [_list_orientations(target, pair) for target, pair in matches if target.mapping.is_expert_matrix]
    if not fitting:
        return False

    orientations = set.intersection(*fitting)
    if not orientations:
        raise misfit_error(folder, ["the experts' factors are transposed for some matrices and not for others"])
    if len(orientations) == 1:
        return orientations.pop()
    return settings.was_saved_swapped()


def _list_orientations(target: Target, pair: Pair) -> set[bool]:
    """Return the values of `is_swapped` with which a pair of factors fits a target."""
    if target.mapping.is_expert_matrix:
        experts, inputs, outputs = target.mapping.shape
        # peft takes a single expert for a linear layer, whose axes are the other way round.
        possible = {True} if experts == 1 else {False, True}
    else:
        experts = 1
        outputs, inputs = target.mapping.shape
        possible = {pair.is_of_embedding}

    inner = experts * target.rank
    stored_shapes = (pair.a.shape, pair.b.shape)
    fitting = set()
    if stored_shapes == ((inner, inputs), (outputs, inner)):
        fitting.add(False)
    if stored_shapes == ((inner, outputs), (inputs, inner)):
        fitting.add(True)
    return fitting & possible


def _read_factor(stored: StoredTensor) -> Tensor:
    values = stored.read().float()
    check_finite(values, stored)
    return values


def check_finite(values: Tensor, stored: StoredTensor) -> None:
    """Refuse values from a tensor of the adapter's file if they hold NaN or infinity."""
    if not values.isfinite().all():
        raise UserError(f"{stored.file}: {stored.name} holds NaN or infinity. Use an earlier checkpoint of it.")


def misfit_error(folder: Path, problems: list[str]) -> UserError:
    """Build the error for an adapter whose tensors are not those that its settings and its base imply."""
    return UserError(
        f"The adapter in {folder} does not fit its {ADAPTER_CONFIG_FILE} and its base: {format_first_three(problems)}. "
        f"Check that these belong together. {MERGE_ADVICE}"
    )
