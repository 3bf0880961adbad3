"""One pass of a bare model, whole or in pieces, with a loss that reads every output of its blocks."""

from dataclasses import replace

import torch

from gptoss_train.config.lora import Adapters
from gptoss_train.kernels.attention.backend import LogitBounds
from gptoss_train.kernels.documents import Documents
from gptoss_train.model.execution import ExecutionContext, LocalAttention
from gptoss_train.model.gpt_oss import balance_loss
from gptoss_train.model.lora import Adapt
from gptoss_train.model.spec import ModelSpec, build_model
from tests.support.models import SMALL, YARN, NoisyWeights
from tests.support.parity import is_frozen

FOUR_KV_HEADS = replace(SMALL, num_attention_heads=8, num_key_value_heads=4, sliding_window=16)


def make_model(config=FOUR_KV_HEADS, lora=False, freeze=(), dtype=torch.float32, device="cpu"):
    spec = ModelSpec.of(NoisyWeights(config, YARN))
    if lora:
        spec = spec.with_transforms(Adapt(Adapters(3, 5.0, ("attention", "experts"))))
    model = build_model(spec, device, dtype)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("_lora.b"):  # It starts at zero, where `a` would get no gradient.
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
        if is_frozen(name, freeze):
            parameter.requires_grad_(False)
    return model


def compute_loss(model, lengths, groups=None, backend="torch", **options):
    """Return a loss and the bounds on the attention logits. The last three tokens are padding."""
    config, device, count = model.config, model.norm.weight.device, sum(lengths)
    tokens = torch.randint(config.vocab_size, (count,), generator=torch.Generator().manual_seed(1)).to(device)
    index = torch.arange(count, device=device)
    is_text = index < count - 3
    membership = torch.stack([index < count // 3, index >= count // 3]) & is_text
    documents = Documents(tuple(lengths), device)
    bounds = LogitBounds(torch.zeros(config.num_hidden_layers, config.num_attention_heads, device=device), is_text)
    attend = LocalAttention(documents, backend, bounds)
    head_groups = [replace(attend, bounds=each) for each in bounds.split_heads(groups)] if groups else ()
    execution = ExecutionContext(attend, head_groups=head_groups, membership=membership.float(), **options)

    hidden, routing = model.hidden(tokens, documents.positions, execution)
    loss = model.head(hidden, tokens.roll(-1)) / count + 0.01 * routing.z.mean() / count
    loss = loss + 0.1 * balance_loss(routing.counts.detach(), routing.probabilities, config.num_experts_per_tok)
    if routing.logits is not None:
        loss = loss + (routing.logits.square().mean((0, 2)) * index).mean() / count
    return loss, bounds.values


def run_pass(model, lengths, **options):
    """Return the loss, the bounds and every gradient, by name."""
    model.zero_grad()
    loss, bounds = compute_loss(model, lengths, **options)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {"loss": loss.detach(), "bounds": bounds, **gradients}
