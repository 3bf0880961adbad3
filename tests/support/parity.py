"""The same few optimizer steps under any layout, and in one plain torch process."""

import contextlib
import functools
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from gptoss_train.config.model import RopeScaling
from gptoss_train.config.optimization import LossConfig, OptimizerConfig, StepConfig
from gptoss_train.config.parallelism import ExpertsConfig, MemoryConfig, ParallelConfig
from gptoss_train.data.sequence import IGNORE_INDEX, PackedSequence
from gptoss_train.engine.batches import make_micro_batches
from gptoss_train.engine.forward import PassLayout
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.engine.step import TrainStep
from gptoss_train.loading.resolve import build_spec
from gptoss_train.loading.teacher import make_teacher_spec
from gptoss_train.model.spec import ModelSpec, build_model
from tests.support.models import SMALL, NoisyWeights
from tests.support.references import PlainMuon, clip_queries, watch_logits

LR = 1e-4  # routing amplifies rounding, so the steps are few and small
LOSS = LossConfig(balance_coef=0.1, router_z_coef=0.01)
OPTIMIZER = OptimizerConfig(weight_decay=5.0)  # enough for decay on a bias to show
# Context and rows of each step. At sequence degree 4, a shard of the first stage is shorter than the window.
STEPS = [(RopeScaling(160, 160), 4)] * 2 + [(RopeScaling(160, 320, 2.0), 3)] * 2
LITE = {
    "tie_word_embeddings": True, "attention_bias": False, "mlp_bias": False, "num_shared_experts": 1,
    "sink_range": [-1.0, 1.0], "unrotated_fraction": 0.25,
}  # fmt: skip
# Which parameters have each role, written apart from the declarations on purpose.
ROLES = {
    "embedding": r"^embedding", "attention": r"attention\.(qkv|out)", "sinks": r"sinks$", "router": r"router",
    "experts": r"moe\.(gate_up|down|shared)", "norms": r"norm\.weight$", "head": r"^head",
}  # fmt: skip


def is_frozen(name, freeze):
    return any(re.search(ROLES[role], name) for role in freeze)


def own_term(tokens):
    """It uses every field, and differs from token to token."""
    spread = tokens.router_logits.square().mean((0, 2)) * (1 + tokens.positions / 100)
    return 0.5 * tokens.hidden.float().square().mean(-1) * (tokens.labels % 3) + 0.05 * spread


def weights_for(variant):
    changes = {"lite": LITE, "qk_norm": {"qk_norm": True}}.get(variant, {})
    weights = NoisyWeights(replace(SMALL, num_local_experts=8, **changes))
    for name, tensor in weights.tensors.items():
        if name.endswith("router.bias"):
            tensor += torch.linspace(1.5, -1.5, 8) if variant == "skewed" else torch.tensor([0.0] * 4 + [-1e2] * 4)
        if variant == "disjoint" and name.endswith("router.weight"):
            tensor[:4, 0] = torch.tensor([2.0, 2.0, -2.0, -2.0])
    if variant == "disjoint":  # even tokens go to experts 0 and 1, odd ones to 2 and 3, and none to the rest
        weights.tensors["embedding.weight"][:, 0] = 100 - 200 * (torch.arange(SMALL.vocab_size) % 2)
    return weights


def teacher_weights():
    """Of another shape than the student's. Its context ends within the second stage's longest documents."""
    shape = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 8, "sliding_window": 40}
    return NoisyWeights(replace(SMALL, **shape), RopeScaling(100, 200, 2.0), seed=1)


def distill_by_definition(logits, teacher, tokens, labels, weight):
    """Return one document's summed loss, and the KL of each token that has one."""
    with torch.no_grad():
        log_q = teacher(tokens[None])[0].log_softmax(-1)
    divergence = F.kl_div(logits.log_softmax(-1), log_q, reduction="none", log_target=True).sum(-1)
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    is_distilled = (labels != IGNORE_INDEX) & (torch.arange(len(tokens)) < teacher.rope.length)
    blended = (1 - weight) * cross_entropy + weight * divergence
    return torch.where(is_distilled, blended, cross_entropy).sum(), divergence[is_distilled].detach()


def row_for(variant, step, number):
    """Uneven documents. Row 0 is a single one, and row 1 is nearly all padding."""
    rng, seq_len = np.random.default_rng([step, number]), STEPS[step][0].length
    used = [seq_len, 9][number] if number < 2 else int(rng.integers(seq_len * 3 // 4, seq_len))
    ends = [*sorted(rng.choice(np.arange(1, used), number, replace=False).tolist()), used]
    tokens = rng.integers(0, 48, seq_len) * 2 + (number % 2 if variant == "disjoint" else rng.integers(0, 2, seq_len))
    labels = np.roll(tokens, -1)
    labels[np.array(ends) - 1], labels[used:] = IGNORE_INDEX, IGNORE_INDEX
    return PackedSequence(tokens, labels, tuple(np.diff([0, *ends]).tolist()))


@functools.cache
def plain_process(variant, freeze=(), term=False, optimizer=(), distill=None):
    """No DeepSpeed, packing or fused loss: one document at a time, and the auxiliary losses from their definitions."""
    model, logits = build_model(weights_for(variant)), []
    hidden, terms = [], []
    teacher = distill and build_model(teacher_weights())
    model.norm.register_forward_hook(lambda module, args, out: hidden.append(out))
    for block in model.layers:
        block.moe.router.register_forward_hook(lambda module, args, out: logits.append(out))
    named = {name: p.requires_grad_(not is_frozen(name, freeze)) for name, p in model.named_parameters()}
    plain = {name for name in named if "norm" in name or "bias" in name or "sinks" in name}
    settings = replace(OPTIMIZER, **dict(optimizer))
    roles = ["attention", "experts"] if settings.name == "muon" else []
    by_muon = {name for name in named.keys() - plain if any(re.search(ROLES[role], name) for role in roles)}
    muon = PlainMuon({name: named[name] for name in by_muon}, model.config, LR, settings)
    ratio, decay = settings.vector_lr_ratio, OPTIMIZER.weight_decay
    table = set() if model.config.tie_word_embeddings else {"embedding.weight"}
    groups = [
        {"params": [named[name] for name in plain], "weight_decay": 0.0, "lr": LR * ratio},
        {"params": [named[name] for name in table], "weight_decay": decay / ratio, "lr": LR * ratio},
        {"params": [named[name] for name in named.keys() - plain - table - by_muon], "weight_decay": decay},
    ]
    adam, losses, norms = torch.optim.AdamW(groups, LR, (0.9, 0.95), 1e-8), [], []
    bounds, seen_by_step = watch_logits(model), []
    for step, (model.rope, count) in enumerate(STEPS):
        rows, cross_entropy, balance, z = [row_for(variant, step, number) for number in range(count)], 0, 0, []
        own, before = [], {name: p.detach().clone() for name, p in named.items()}
        blended, divergences = 0, []
        bounds.zero_()
        for row in rows:
            logits.clear()
            pieces = (torch.from_numpy(x[: sum(row.lengths)]).split(row.lengths) for x in (row.tokens, row.labels))
            for tokens, labels in zip(*pieces, strict=True):
                predictions = model(tokens[None])[0]
                cross_entropy += F.cross_entropy(predictions, labels, reduction="sum")
                if distill and distill[step]:
                    of_document, divergence = distill_by_definition(predictions, teacher, tokens, labels, distill[step])
                    blended += of_document
                    divergences.append(divergence)
                seen = {"hidden": hidden.pop(), "router_logits": torch.stack(logits[-2:]), "labels": labels}
                own.append(
                    own_term(SimpleNamespace(**seen, positions=torch.arange(len(tokens))))[labels != IGNORE_INDEX]
                )
            for layer in (torch.cat(logits[index::2]) for index in range(2)):
                share = torch.bincount(layer.topk(2).indices.flatten(), minlength=8) / (2 * len(layer))
                balance += 8 * (share * layer.softmax(-1).mean(0)).sum() / 2 / count
                z.append(layer.logsumexp(-1).square())
        predicted = sum(int((row.labels != IGNORE_INDEX).sum()) for row in rows)
        loss = cross_entropy / predicted
        language = blended / predicted if divergences else loss
        model.zero_grad()
        auxiliary = LOSS.balance_coef * balance + LOSS.router_z_coef * torch.cat(z).mean()
        (language + auxiliary + term * torch.cat(own).mean()).backward()
        terms.append(float(torch.cat(own).mean().detach()))
        losses.append(float(loss.detach()))
        gradients = {name: float(p.grad.norm()) for name, p in named.items() if p.grad is not None}
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER.clip_norm)))
        adam.step()
        muon.step()
        kept = {name: 1 - LR * decay * (name not in plain) for name in gradients}
        updates = {name: float((named[name].detach() - kept[name] * before[name]).norm()) for name in gradients}
        seen_by_step.append({"bounds": bounds.clone(), "grad_norm": gradients, "update_norm": updates})
        seen_by_step[-1]["divergence"] = float(torch.cat(divergences).mean()) if divergences else None
        if settings.qk_clip:
            clip_queries(model, bounds, settings.qk_clip)
    state = {name: (p.detach(), muon.momenta.get(name, adam.state[p].get("exp_avg"))) for name, p in named.items()}
    return losses, norms, state, terms, seen_by_step


def make_train_step(
    weights, zero=1, expert=1, offload=False, overlap=False, backend="auto", term=False, optimizer=None, **rest
):
    memory = MemoryConfig(
        offload_optimizer=offload, moe_tile_tokens=100, loss_chunk_tokens=128, **rest.pop("memory", {})
    )
    parallel = ParallelConfig(zero_stage=zero, replicas=rest.pop("replicas", 1), expert=expert, overlap=overlap)
    teacher = rest.pop("teacher", None)
    config = StepConfig(
        parallel=parallel,
        memory=memory,
        experts=ExpertsConfig(backend=backend),
        optimizer=replace(OPTIMIZER, **optimizer or {}),
        loss=LOSS,
        **rest,
    )
    machine = set_up_machine(config)
    terms = {"own": own_term} if term else {}
    return TrainStep(build_spec(weights.config, config), config, machine, terms, teacher=teacher), machine.mesh


def under_layout(
    variant="skewed", sequence=(1, 1), micro_rows=(1, 2), recompute=0, broken=None, distill=None, **layout
):
    """Runs on each rank. `sequence` and `micro_rows` have an entry for each stage, and `distill` a weight for each
    step. `recompute` counts layers.
    """
    weights, results = weights_for(variant), []
    if distill:
        layout["teacher"] = make_teacher_spec(teacher_weights())
    # Small buckets, so that some parameters are larger than one, as at real sizes.
    with mock.patch("gptoss_train.planning.parameter_sizes.bucket_size", lambda _: 6000):
        train_step, mesh = make_train_step(weights, **layout)
    train_step.engine.load(weights.read)
    with BREAKAGES[broken]() if broken else contextlib.nullcontext():
        for step, (rope, count) in enumerate(STEPS):
            degree, rows, seq_len = sequence[step // 2], micro_rows[step // 2], rope.length
            batches = make_micro_batches(functools.partial(row_for, variant, step), count, seq_len, rows, degree, mesh)
            spec = ModelSpec.from_config(weights.config, rope)
            options = {"measure": step == 2, "distill_weight": distill[step] if distill else 0.0}
            results.append(train_step.run(batches, PassLayout(degree, rows, recompute), spec, LR, **options))
    shares = [
        [
            share.name,
            share.start,
            share.tensors["weight"].tolist(),
            *[each.tolist() for kind, each in share.tensors.items() if kind in ("exp_avg", "momentum")],
        ]
        for share in train_step.shards
    ]
    shares += _frozen_shares(train_step, weights)
    assert layout.get("zero") != 3 or train_step.model.layers[0].moe.gate_up.numel() == 0, "it was never released"
    trained = [name for name, p in train_step.model.named_parameters() if p.requires_grad]
    train_step.close()
    return {
        "losses": [result.metrics["loss"] for result in results],
        "terms": [result.metrics.get("loss/own") for result in results],
        "trained": trained,
        "norms": [result.grad_norm for result in results],
        "load": results[0].tables["expert_load"].tolist(),
        "sinks": results[-1].tables["sinks"].tolist(),
        "bounds": [result.tables["attention_logit_bounds"].tolist() for result in results],
        "metrics": [result.metrics for result in results],
        "shares": shares,
    }


def _frozen_shares(train_step, weights):
    """The whole frozen parameters, once this rank's device is seen to hold its part of each, in its own dtype."""
    from gptoss_train.engine.zero.placement import list_local_ranges

    engine, shares = train_step.engine, []
    for local in list_local_ranges(train_step.model, engine._spec, engine._parallel):
        if not local.parameter.requires_grad:
            loaded = ModelSpec.of(weights).read(local.name, local.start, local.stop, local.kind)
            assert torch.equal(local.storage[: len(loaded)].cpu(), loaded.to(local.storage.dtype))
            shares.append([local.name, 0, weights.tensors[local.name].flatten().tolist()])
    return shares


def _halo_without_gradient():
    from gptoss_train.distributed import sequence_parallel as sequence

    real = sequence.all_to_all

    def exchange(x, send, receive, group):
        return real(x if send == [1] * len(send) else x.detach(), send, receive, group)

    return mock.patch.object(sequence, "all_to_all", exchange)


def _sinks_not_sliced_with_heads():
    from gptoss_train.distributed.sequence_parallel import SequenceParallelAttention as Attention

    real = Attention.ulysses_attention

    def ulysses_attention(self, q, k, v, sinks, *rest):
        return real(self, q, k, v, sinks.roll(self.group.rank() * len(sinks) // self.group.size()), *rest)

    return mock.patch.object(Attention, "ulysses_attention", ulysses_attention)


def _rows_not_sorted_by_expert():
    from gptoss_train.kernels.experts import routed as operation

    def as_on_one_rank(experts, count, ranks, real=operation.sort_by_expert):
        return replace(real(experts, count), counts=real(experts, count, ranks).counts)

    return mock.patch.object(operation, "sort_by_expert", as_on_one_rank)


BREAKAGES = {
    "halo": _halo_without_gradient,
    "sinks": _sinks_not_sliced_with_heads,
    "experts": _rows_not_sorted_by_expert,
}


def errors(results, variant="skewed", freeze=(), term=False, optimizer=None, distill=None):
    """The worst relative error against the plain process, of each thing compared.

    Adam's first moment and Muon's momentum are sums of the gradients, so they compare them parameter by parameter.
    """
    optimizer = tuple((optimizer or {}).items())
    losses, norms, state, terms, seen = plain_process(variant, tuple(freeze), term, optimizer, distill)
    start = weights_for(variant).tensors
    found = {name: torch.full((2, weight.numel()), torch.nan) for name, (weight, _) in state.items()}
    for name, offset, *values in (share for result in results for share in result["shares"]):
        assert len(values) == 2 - is_frozen(name, freeze), "only a trained parameter has optimizer state"
        found[name][: len(values), offset : offset + len(values[0])] = torch.tensor(values)
    assert all(result["losses"] == results[0]["losses"] for result in results)
    moved = [name for name in state if not torch.equal(found[name][0], start[name].flatten())]
    assert moved == results[0]["trained"] == [name for name in state if not is_frozen(name, freeze)]
    if term:
        losses, results = losses + terms, [each | {"losses": each["losses"] + each["terms"]} for each in results]

    def worst(pairs):
        return float(torch.stack([(got - want.flatten()).norm() / want.norm() for got, want in pairs]).max())

    return {
        "loss": float(np.abs(np.array(results[0]["losses"]) / losses - 1).max()),
        "norm": max(float(np.abs(np.array(result["norms"]) / norms - 1).max()) for result in results),
        "gradients": worst((found[name][1], moment) for name, (_, moment) in state.items() if name in moved),
        "weights": worst((found[name][0], weight) for name, (weight, _) in state.items()),
        "moves": worst((found[name][0] - start[name].flatten(), state[name][0] - start[name]) for name in moved),
        "bounds": worst(
            zip(torch.tensor(results[-1]["bounds"]), [each["bounds"].amax(1) for each in seen], strict=True)
        ),
    } | {kind: _error_by_group(results[-1]["metrics"][2], kind, seen[2][kind]) for kind in ("grad_norm", "update_norm")}


def _error_by_group(metrics, kind, norms):
    squares = Counter()
    for name, norm in norms.items():
        (role,) = (role for role in ROLES if is_frozen(name, [role]))
        layer = f"layer_0{name.split('.')[1]}/" if name.startswith("layers.") else ""
        squares[f"{kind}/{layer}{role}"] += norm**2
    assert squares.keys() == {key for key in metrics if key.startswith(f"{kind}/")}
    return max(abs(metrics[key] / square**0.5 - 1) for key, square in squares.items())
