"""The settings of `gptoss reshape`."""

from dataclasses import dataclass, field
from typing import Annotated

from annotated_types import Ge, Gt, Le

from gptoss_train.config.data import DataConfig
from gptoss_train.config.model import FULL_ATTENTION, SLIDING_ATTENTION
from gptoss_train.config.parallelism import DeviceName, Precision
from gptoss_train.config.validation import (
    MAX_BATCH_TOKENS,
    MAX_EXPERTS,
    MAX_LAYERS,
    OneOf,
    PositiveFloat,
    PositiveInt,
    Seed,
    SequenceLength,
    check_fields,
)
from gptoss_train.errors import UserError
from gptoss_train.remote.urls import check_local_path, check_no_credentials

DEFAULT_TEXT_SEQ_LEN = 2048


@dataclass(kw_only=True)
class ShapeConfig:
    """The parts of the architecture that can change. Whatever is unset stays as the source has it."""

    num_local_experts: Annotated[int, Gt(0), Le(MAX_EXPERTS)] | None = None
    """The experts in each layer. For fewer, the source's are ranked on `data`. For more, they are copied."""
    num_experts_per_tok: PositiveInt | None = None
    """The experts that each token is routed to. If unset, it grows with the copies of each expert, which keeps the
    function. A dense model that gets several experts has 2."""
    num_hidden_layers: Annotated[int, Gt(0), Le(MAX_LAYERS)] | None = None
    """The layers. They are added in pairs, and add nothing to the output until they are trained."""
    sliding_window: PositiveInt | None = None
    """The keys that a query sees on a sliding-window layer. A dense model then gets that window on its even layers,
    and full attention on the others. gpt-oss has 128."""
    layer_types: list[Annotated[str, OneOf(SLIDING_ATTENTION, FULL_ATTENTION)]] | None = field(default_factory=list)
    """The kind of attention of each of the source's layers. `null` alternates them, as gpt-oss does."""
    swiglu_limit: PositiveFloat | None = None
    """The clamp of the experts' activations. llama.cpp and vLLM always use gpt-oss's 7."""


@dataclass(kw_only=True)
class ReshapeTextConfig:
    """How much of `data` goes through the model."""

    fit_tokens: Annotated[int, Gt(0), Le(MAX_BATCH_TOKENS)] = 65_536
    """The tokens of training text on which experts are ranked, or a dense model is fitted to a window and a clamp."""
    score_tokens: Annotated[int, Ge(0), Le(MAX_BATCH_TOKENS)] = 32_768
    """The tokens of held-out text on which the loss is taken, before and after. It is rounded up to whole
    sequences, and 0 takes none."""
    seq_len: SequenceLength | None = None
    """The tokens in a sequence. If unset, it is 2,048, or the source's context if that is shorter."""


@dataclass(kw_only=True)
class ReshapeConfig:
    """The settings of `gptoss reshape`."""

    source: str | None = None
    """The weights to start from, which must be given: those that `eval` takes, or a dense model of the type `llama`,
    `mistral` or `qwen2`, in a folder or on the Hub."""
    out: str | None = None
    """The local folder to write, in Hugging Face's format, which must be given."""
    model: ShapeConfig = field(default_factory=ShapeConfig)
    data: DataConfig = field(default_factory=DataConfig)
    """Text like that which the model will be trained on, with the keys of `train`. Cutting experts needs it."""
    text: ReshapeTextConfig = field(default_factory=ReshapeTextConfig)
    device: DeviceName = "auto"
    """Where the text goes through the model: on one device, a layer at a time. `auto` takes a GPU if it can."""
    seed: Seed = 0
    """The seed of the sample of text, and of a dense model's new router."""
    precision: Precision = "auto"
    """The dtype of the tensors that are not in MXFP4. `auto` loses nothing, as in `export`."""
    shard_gib: Annotated[float, Gt(0)] = 4.0
    """The largest size of one file, in GiB. A larger tensor gets a file to itself."""
    overwrite: bool = False
    """Whether `out` may hold files, by the same rules as in `export`."""

    def check(self) -> None:
        """Refuse a missing or misplaced path, and values that are out of range."""
        if not self.source:
            raise UserError("source is not set. Name the weights to reshape, as in source=runs/tiny-quickstart.")
        if not self.out:
            raise UserError("out is not set. Name the folder to write, as in out=reshaped.")
        check_no_credentials("source", self.source)
        check_local_path("out", self.out, "Write a folder, and then copy that to the store.")
        check_local_path("data.cache_dir", self.data.cache_dir)
        check_fields(self)
        check_fields(self.model, "model")
        check_fields(self.text, "text")
        if self.data.named_sources:
            self.data.check()
