"""Running a model over some text with only one of its layers in memory.

All of the text goes through a layer before the next layer is loaded. So the device holds one layer, and the residual
stream of every token.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gptoss_train.data.sequence import PackedSequence
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.inference import INFERENCE_TOKENS
from gptoss_train.engine.machine import Machine
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import Block
from gptoss_train.model.packing import pack_stored
from gptoss_train.model.rope import rope_cos_sin
from gptoss_train.model.spec import ModelSpec, load_module
from gptoss_train.model.weights import Weights


@dataclass
class TextBatch:
    """Some sequences, laid end to end, on their way through the model. All tensors are on the device."""

    hidden: Tensor  # [tokens, hidden]: the residual stream before the present layer
    labels: Tensor
    positions: Tensor
    is_text: Tensor  # [tokens]: false in padding
    attend: LocalAttention


class LayerwiseModel:
    """One pass of a model over some sequences. Iterate over `layers`, and call `run` for each batch in each layer."""

    def __init__(
        self,
        weights: Weights,
        sequences: Sequence[PackedSequence],
        machine: Machine,
        progress: Callable[[str], None],
    ) -> None:
        """Embed the sequences. `progress` gets a phrase for each layer."""
        self._spec = pack_stored(ModelSpec.of(weights), frozen_only=False)
        self._machine = machine
        self._progress = progress
        self._meta_model = self._spec.build_meta_model()

        seq_len = len(sequences[0].tokens)
        micro_batches = make_micro_batches(
            sequences.__getitem__,
            count=len(sequences),
            seq_len=seq_len,
            micro_batch_size=max(1, INFERENCE_TOKENS // seq_len),
            sequence_degree=1,
            mesh=machine.mesh,
        )
        embedding = self._load("embedding")
        self.batches = []
        for batch in micro_batches:
            tokens, labels, positions, _ = batch.columns.to(machine.device)
            attend = LocalAttention(Documents(batch.lengths, machine.device), machine.attention.backend)
            self.batches.append(
                TextBatch(embedding(tokens), labels, positions, batch.is_text.to(machine.device), attend)
            )
        embedding.to("meta")

    def layers(self) -> Iterator[Block]:
        """Yield each layer with its weights, which are freed when the next one is asked for."""
        count = self._spec.config.num_hidden_layers
        for index in range(count):
            self._progress(f"layer {index + 1} of {count}")
            block = self._load(f"layers.{index}")
            assert isinstance(block, Block)
            yield block
            block.to("meta")

    def run(self, block: Block, batch: TextBatch, execution: ExecutionContext | None = None) -> None:
        """Take a batch through a layer. `execution` is `make_context(batch)`, or a changed copy of that."""
        cos, sin = rope_cos_sin(self._spec.config, self._spec.rope, batch.positions, False, batch.hidden.dtype)
        with torch.no_grad():
            (batch.hidden,) = block(batch.hidden, cos, sin, execution or self.make_context(batch))

    def make_context(self, batch: TextBatch) -> ExecutionContext:
        """Return how a layer is run on a batch."""
        return ExecutionContext(batch.attend, tile_tokens=self._machine.config.memory.moe_tile_tokens)

    def compute_loss(self) -> float:
        """Take the batches through the whole model, and return the mean loss of their predicted tokens."""
        for block in self.layers():
            for batch in self.batches:
                self.run(block, batch)

        norm = self._load("norm")
        head = self._load("head")
        chunk_tokens = self._machine.loss_chunk_tokens(self._spec.config)
        total = 0.0
        predicted = 0
        for batch in self.batches:
            losses, _ = head(norm(batch.hidden), batch.labels, chunk_tokens, per_token=True)
            total += float(losses.double().sum())
            predicted += int((batch.labels >= 0).sum())
        return total / predicted

    def _load(self, name: str) -> nn.Module:
        """Return one of the model's modules, with its weights."""
        module = self._meta_model.get_submodule(name)
        load_module(self._spec, module, name, self._machine.device, self._machine.dtype)
        return module.requires_grad_(False)
