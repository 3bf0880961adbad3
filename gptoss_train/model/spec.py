"""The one description of the model that a command works with: base weights, and a list of transforms.

A transform may change the architecture's settings, edit the empty model (add a parameter, freeze one, mark one to be
rounded in the forward pass), and change what reading a parameter gives. Overrides of a loaded model's `model.*`
settings, `freeze`, adapters, packing, added tokens and the `quantize` of a stage (a phase of training) are all
transforms. With none, a spec is the model as its base stores it, with any adapters that the base has.

Training, checkpointing, planning and export read only the result: `config`, `rope`, `declarations`, `read` and
`build_meta_model`. So a new way to adapt a model is one `Transform`, and a line in
`gptoss_train.loading.resolve.build_spec` that turns its settings into it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from gptoss_train.config.lora import Adapters
from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.config.stages import Stage
from gptoss_train.model.adapters import attach_adapters
from gptoss_train.model.gpt_oss import GptOss, MixtureOfExperts
from gptoss_train.model.parameters import PACKED, Declaration, collect_declarations, redeclare
from gptoss_train.model.weights import (
    PLAIN_ROPE,
    AdaptedWeights,
    PackedWeights,
    RandomWeights,
    Weights,
    allocate,
    build_meta_model,
    draw_initial_values,
    fill,
    held_dtype,
    read_encoded,
)

# A grown vocabulary is a multiple of this, for the head's matmuls.
_VOCABULARY_MULTIPLE = 64
# The rows of an embedding that are read at once to take their mean.
_MEAN_CHUNK_ROWS = 4096


class Transform:
    """One change to a model. A subclass overrides only the methods that it needs."""

    def edit_config(self, config: ModelConfig) -> ModelConfig:
        """Return the architecture's settings as this transform leaves them."""
        return config

    def edit_model(self, model: GptOss) -> None:
        """Change an empty model in place. This runs on the meta device, each time that the model is built.

        Add a parameter with `parameter`, and put it to use by replacing a module or hooking its `forward`. Unless the
        base weights hold it, it is drawn from its `init`. Change an existing declaration with `redeclare`.
        """

    def read(
        self,
        inner: "ModelSpec",
        name: str,
        start: int,
        stop: int,
        kind: str | None,
    ) -> Tensor:
        """Return elements start..stop of a parameter after this transform. `inner` is the model before it."""
        return inner.read(name, start, stop, kind)


@dataclass(frozen=True)
class NoWeights:
    """The base of a model that is only planned or counted: an architecture with no values."""

    config: ModelConfig
    rope: RopeScaling = PLAIN_ROPE
    # What the weights that it stands for store in MXFP4, and their adapters.
    packed: frozenset[str] = frozenset()
    adapters: Adapters | None = None
    # Their matrices into which an adapter has been merged.
    merged: frozenset[str] = frozenset()

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Raise, since there is nothing to read."""
        raise TypeError(f"{name} cannot be read, because this model was described by its settings alone.")

    read_packed = read


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Base weights under a list of transforms. It is itself a `Weights`, and immutable: `with_*` return a copy."""

    base: Weights
    # They apply in order, so the last one sees the work of all the others.
    transforms: tuple[Transform, ...] = ()
    # The seed from which the parameters and the rows that transforms add are drawn.
    seed: int = 0
    # The RoPE to use in place of the base's.
    rope_override: RopeScaling | None = None
    # The parameters that a checkpoint holds beyond its model and its adapters. A parameter that a transform adds is
    # read from the base if it is among them, and is otherwise drawn anew.
    stored_parameters: frozenset[str] = frozenset()

    @staticmethod
    def from_config(config: ModelConfig, rope: RopeScaling | None = None) -> "ModelSpec":
        """Describe an architecture that has no weights. Everything but `read` works."""
        return ModelSpec(NoWeights(config, rope or PLAIN_ROPE))

    @staticmethod
    def of(weights: Weights) -> "ModelSpec":
        """Wrap weights in a spec with no transforms. A `ModelSpec` is returned unchanged."""
        return weights if isinstance(weights, ModelSpec) else ModelSpec(weights)

    @cached_property
    def config(self) -> ModelConfig:
        """The architecture."""
        config = self.base.config
        for transform in self.transforms:
            config = transform.edit_config(config)
        return config

    @property
    def rope(self) -> RopeScaling:
        """The RoPE scaling of the forward pass."""
        return self.rope_override or self.base.rope

    @cached_property
    def declarations(self) -> dict[str, Declaration]:
        """Every parameter of the whole model, by name and in order. A tied head has no entry of its own."""
        return collect_declarations(self.build_meta_model())

    @cached_property
    def adapters(self) -> Adapters | None:
        """The model's adapters, if it has any."""
        return self.build_meta_model().adapters

    @property
    def adapted_matrices(self) -> frozenset[str]:
        """The names of the matrices that have an adapter."""
        return frozenset(name for name, declared in self.declarations.items() if declared.adapter)

    @cached_property
    def quantize(self) -> str | None:
        """The format to which the forward pass rounds some parameters. None if it rounds none."""
        if not self.transforms:
            # Only a transform can quantize, so the model need not be built.
            return None
        for declared in self.declarations.values():
            if declared.quantize:
                return declared.quantize
        return None

    @cached_property
    def frozen_roles(self) -> frozenset[Role]:
        """The roles that have a frozen parameter."""
        return frozenset(declared.role for declared in self.declarations.values() if declared.frozen)

    @property
    def has_weights(self) -> bool:
        """Whether `read` works."""
        return not isinstance(self.base, NoWeights)

    def build_meta_model(self, expert_degree: int = 1) -> GptOss:
        """Build the transformed model on the meta device, with one rank's share of the experts."""
        model = build_meta_model(self.config, self.rope, expert_degree)
        for name in self._stored_packed:
            redeclare(model.get_parameter(name), is_on_grid=True)
        with torch.device("meta"):
            if isinstance(self.base, AdaptedWeights) and self.base.adapters:
                attach_adapters(model, self.base.adapters)
            for transform in self.transforms:
                transform.edit_model(model)
        return model

    def read(self, name: str, start: int, stop: int, kind: str | None = None) -> Tensor:
        """Return elements start..stop of a flattened parameter, in fp32.

        `kind` asks for another tensor than the weights. `PACKED` gives a range of the bytes of an experts' matrix in
        MXFP4: as the base stores them, or else rounded. Any other kind is an optimizer state, such as "exp_avg", and
        needs a checkpoint as the base. The state of a parameter that a transform has just added is zero.
        """
        if not self.transforms:
            return self._read_base(name, start, stop, kind)
        if name not in self._new_parameters:
            return self.transforms[-1].read(self._inner, name, start, stop, kind)
        if kind is not None:
            return torch.zeros(stop - start)
        return draw_initial_values(name, self.declarations[name].init, self.seed, start, stop)

    def with_transforms(self, *transforms: Transform) -> "ModelSpec":
        """Return this model with further transforms, which apply after its own."""
        return replace(self, transforms=(*self.transforms, *transforms))

    def with_rope(self, rope: RopeScaling) -> "ModelSpec":
        """Return this model with another RoPE scaling."""
        return replace(self, rope_override=rope)

    def with_vocabulary(self, tokens: int) -> "ModelSpec":
        """Return this model with a vocabulary of at least `tokens`. That is `self` if they already fit."""
        if tokens <= self.config.vocab_size:
            return self
        padding = -tokens % _VOCABULARY_MULTIPLE
        vocab_size = tokens + padding
        if isinstance(self.base, RandomWeights):
            # A new model has learnt nothing, so its new rows are drawn like the others.
            config = replace(self.base.config, vocab_size=vocab_size)
            return replace(self, base=replace(self.base, config=config))
        return self.with_transforms(ResizeEmbeddings(vocab_size))

    def for_stage(self, stage: Stage) -> "ModelSpec":
        """Return this model as a stage computes with it: with that stage's RoPE and quantization. It is cached."""
        key = (stage.rope, stage.quantize)
        if key not in self._stage_specs:
            transforms = [transform for transform in self.transforms if not isinstance(transform, Quantize)]
            if stage.quantize:
                transforms.append(Quantize(stage.quantize))
            self._stage_specs[key] = replace(self, transforms=tuple(transforms), rope_override=stage.rope)
        return self._stage_specs[key]

    def _read_base(self, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read from the base, which need not know every kind."""
        read: Callable[..., Tensor] = self.base.read
        if kind is None:
            return read(name, start, stop)
        if kind != PACKED:
            return read(name, start, stop, kind)
        if isinstance(self.base, PackedWeights) and name in self.base.packed:
            return self.base.read_packed(name, start, stop)
        return read_encoded(partial(read, name), self.declarations[name], start, stop)

    @property
    def _stored_packed(self) -> frozenset[str]:
        """The matrices that the base stores in MXFP4."""
        return self.base.packed if isinstance(self.base, PackedWeights) else frozenset()

    @cached_property
    def _stage_specs(self) -> dict[tuple[RopeScaling, str | None], "ModelSpec"]:
        """What `for_stage` has returned, by RoPE and quantization."""
        return {}

    @cached_property
    def _inner(self) -> "ModelSpec":
        """This model without its last transform."""
        return replace(self, transforms=self.transforms[:-1])

    @cached_property
    def _new_parameters(self) -> set[str]:
        """The parameters that the last transform adds, and that the base does not hold."""
        return self.declarations.keys() - self._inner.declarations.keys() - self.stored_parameters


@dataclass(frozen=True)
class Reconfigure(Transform):
    """Uses the same tensors under other settings, which must change no parameter's shape."""

    config: ModelConfig

    def edit_config(self, config: ModelConfig) -> ModelConfig:
        """Replace all the settings."""
        return self.config


@dataclass(frozen=True)
class Freeze(Transform):
    """Freezes the parameters that have one of these roles. Parameters that later transforms add are not frozen."""

    roles: Collection[str]

    def edit_model(self, model: GptOss) -> None:
        """Mark the parameters as frozen."""
        for name, declared in collect_declarations(model).items():
            if declared.role in self.roles:
                redeclare(model.get_parameter(name), frozen=True)


@dataclass(frozen=True)
class Quantize(Transform):
    """Has the forward pass round the routed experts' two matrices to this format. With None it rounds nothing.

    The weights themselves stay exact, and their gradients pass straight through the rounding.
    """

    format: str | None

    def edit_model(self, model: GptOss) -> None:
        """Mark each layer's two matrices with the format."""
        for module in model.modules():
            if isinstance(module, MixtureOfExperts):
                redeclare(module.gate_up, quantize=self.format)
                redeclare(module.down, quantize=self.format)


@dataclass(frozen=True)
class ResizeEmbeddings(Transform):
    """Adds rows to the embedding and the head, for tokens that a run adds.

    A new row is the mean of the old ones, so its logit is the mean logit and takes almost no probability. An embedding
    that is not also the head gets random values on top of that mean, so that the new tokens differ from the start. The
    optimizer's state for the new rows is zero.
    """

    vocab_size: int
    # The mean old row of each matrix, by name. It takes a pass over the whole matrix, so it is kept.
    _mean_rows: dict[str, Tensor] = field(default_factory=dict, init=False, compare=False)

    def edit_config(self, config: ModelConfig) -> ModelConfig:
        """Set the larger vocabulary."""
        return replace(config, vocab_size=self.vocab_size)

    def read(self, inner: ModelSpec, name: str, start: int, stop: int, kind: str | None) -> Tensor:
        """Read the old rows from `inner`, and compute the new ones."""
        declared = inner.declarations.get(name)
        if declared is None or stop <= declared.size:
            return inner.read(name, start, stop, kind)

        # The new rows come last, so the old values keep their indices.
        first_new = max(declared.size, start)
        new = torch.zeros(stop - first_new) if kind else self._read_new_rows(inner, name, first_new, stop)
        if start == first_new:
            return new
        return torch.cat([inner.read(name, start, first_new, kind), new])

    def _read_new_rows(self, inner: ModelSpec, name: str, start: int, stop: int) -> Tensor:
        """Return elements start..stop of a matrix, all of which lie in its new rows."""
        declared = inner.declarations[name]
        if name not in self._mean_rows:
            self._mean_rows[name] = _compute_mean_row(inner, name)
        columns = torch.arange(start, stop) % declared.shape[1]
        values = self._mean_rows[name][columns]
        if declared.role is Role.EMBEDDING and not inner.config.tie_word_embeddings:
            return values + draw_initial_values(name, declared.init, inner.seed, start, stop)
        return values


def _compute_mean_row(spec: ModelSpec, name: str) -> Tensor:
    """Return the mean of a matrix's rows, summed in float64 a chunk at a time."""
    declared = spec.declarations[name]
    rows, width = declared.shape
    chunk_values = _MEAN_CHUNK_ROWS * width
    sums = []
    for start in range(0, declared.size, chunk_values):
        chunk = spec.read(name, start, min(start + chunk_values, declared.size))
        sums.append(chunk.view(-1, width).double().sum(0))
    return torch.stack(sums).sum(0).div_(rows).float()


def build_model(weights: Weights, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> GptOss:
    """Build the whole model on one device, and fill it from plain weights or a `ModelSpec`."""
    spec = ModelSpec.of(weights)
    model = spec.build_meta_model()
    load_module(spec, model, "", device, dtype)
    return model


def load_module(spec: ModelSpec, module: nn.Module, name: str, device: torch.device | str, dtype: torch.dtype) -> None:
    """Give one module of the spec's meta model its weights. `name` is its place there, such as "layers.3"."""
    for full_name, parameter in module.named_parameters(name):
        declared = spec.declarations[full_name]
        values = torch.empty(parameter.shape, device=device, dtype=held_dtype(parameter, dtype))
        fill(values.view(-1), spec.read, full_name, 0, values.numel(), declared.held_kind)
        allocate(parameter, values, requires_grad=not declared.frozen)
