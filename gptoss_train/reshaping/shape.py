"""The architecture that `gptoss reshape` is asked for: deriving it, refusing an impossible one, and describing it."""

from dataclasses import replace

from gptoss_train.config.model import ModelConfig
from gptoss_train.config.reshape import ShapeConfig
from gptoss_train.errors import UserError
from gptoss_train.model.counts import ModelCounts

# With one expert for each token, the language loss would give a new router no gradient.
_EXPERTS_PER_TOKEN_FROM_DENSE = 2


def change_attention_and_clamp(source: ModelConfig, shape: ShapeConfig, is_dense: bool) -> ModelConfig:
    """Return the source's architecture with the windows and the clamp that are asked for, which change no shape."""
    layer_types = source.layer_types if shape.layer_types == [] else shape.layer_types
    if shape.layer_types and len(shape.layer_types) != source.num_hidden_layers:
        raise UserError(
            f"model.layer_types has {len(shape.layer_types)} entries for the source's {source.num_hidden_layers} "
            "layers. Give one for each, or null to alternate. An added layer is of the kind that it copies."
        )
    if shape.sliding_window and shape.layer_types == [] and (is_dense or not any(source.windows)):
        layer_types = None
    return replace(
        source,
        layer_types=layer_types,
        sliding_window=shape.sliding_window or source.sliding_window,
        swiglu_limit=shape.swiglu_limit or source.swiglu_limit,
    )


def choose_target(source: ModelConfig, shape: ShapeConfig, is_dense: bool) -> ModelConfig:
    """Return the whole architecture that is asked for, or refuse it."""
    experts = shape.num_local_experts or source.num_local_experts
    target = replace(
        change_attention_and_clamp(source, shape, is_dense),
        num_local_experts=experts,
        num_experts_per_tok=shape.num_experts_per_tok or _choose_experts_per_token(source, experts),
    )
    target.check()
    target = with_layers(target, shape.num_hidden_layers or source.num_hidden_layers)
    if not is_dense and not _list_changes(source, target):
        raise UserError(
            "The source already has this shape. Name what to change, as in model.num_local_experts="
            f"{2 * source.num_local_experts}. To write it as it is, use `gptoss export`."
        )
    return target


def _choose_experts_per_token(source: ModelConfig, experts: int) -> int:
    """Return the number of experts for each token that keeps the function, or else the source's."""
    if source.num_local_experts == 1:
        return min(_EXPERTS_PER_TOKEN_FROM_DENSE, experts)
    copies, rest = divmod(experts, source.num_local_experts)
    return source.num_experts_per_tok if rest else copies * source.num_experts_per_tok


def with_layers(source: ModelConfig, layers: int) -> ModelConfig:
    """Return an architecture with pairs of layers added, up to `layers`."""
    origins = list_layer_origins(source.num_hidden_layers, layers)
    layer_types = source.layer_types and [source.layer_types[origin] for origin in origins]
    return replace(source, num_hidden_layers=layers, layer_types=layer_types)


def list_layer_origins(old_layers: int, layers: int) -> list[int]:
    """Return the source's layer that each layer comes from. The first to come from one is that layer itself.

    The added pairs are spread evenly, and each follows the pair that it copies.
    """
    added_pairs, rest = divmod(layers - old_layers, 2)
    old_pairs = old_layers // 2
    setting = f"model.num_hidden_layers={layers}"
    if added_pairs < 0:
        raise UserError(f"{setting} is fewer than the source's {old_layers}, and layers can only be added.")
    if rest:
        raise UserError(
            f"{setting} adds an odd number of layers to the source's {old_layers}. They go in pairs, of one with a "
            f"window and one without. Use {layers - 1} or {layers + 1}."
        )
    if added_pairs and not old_pairs:
        raise UserError(f"{setting} needs a pair of layers to copy, and the source has one layer.")

    origins = []
    for pair in range(old_pairs):
        copies = (pair + 1) * added_pairs // old_pairs - pair * added_pairs // old_pairs
        origins += [2 * pair, 2 * pair + 1] * (1 + copies)
    return origins + list(range(2 * old_pairs, old_layers))


def routing_keeps_function(source: ModelConfig, target: ModelConfig) -> bool:
    """Return whether copies of the source's experts, routed as in `target`, give each token the same mixture."""
    return source.num_local_experts == 1 or takes_all_copies(source, target)


def takes_all_copies(source: ModelConfig, target: ModelConfig) -> bool:
    """Return whether every expert has equally many copies, of which a token takes all or none."""
    copies, rest = divmod(target.num_local_experts, source.num_local_experts)
    return not rest and target.num_experts_per_tok == copies * source.num_experts_per_tok


def describe_changes(source: ModelConfig, target: ModelConfig) -> list[str]:
    """Return lines that say what changes, and whether the function does."""
    before = ModelCounts.of(source)
    after = ModelCounts.of(target)
    lines = [f"  {change}" for change in _list_changes(source, target)]
    lines.append(f"  parameters: {before.total:,} -> {after.total:,}, active: {before.active:,} -> {after.active:,}")

    causes = []
    if not routing_keeps_function(source, target):
        causes.append("the experts")
    if _has_other_windows(source, target):
        causes.append("the window")
    if target.swiglu_limit != source.swiglu_limit:
        causes.append("the clamp")
    if causes:
        return [*lines, f"The function changes, through {' and '.join(causes)}. Train the result before you use it."]
    return [*lines, "The function is kept."]


def _list_changes(source: ModelConfig, target: ModelConfig) -> list[str]:
    """Describe each difference, as "what: old -> new"."""
    changes = []
    for name in ("num_local_experts", "num_experts_per_tok", "num_hidden_layers", "swiglu_limit"):
        old = getattr(source, name)
        new = getattr(target, name)
        if old != new:
            changes.append(f"model.{name}: {old:g} -> {new:g}")
    if _has_other_windows(source, target):
        changes.append(f"attention: {_describe_windows(source)} -> {_describe_windows(target)}")
    return changes


def _has_other_windows(source: ModelConfig, target: ModelConfig) -> bool:
    return with_layers(source, target.num_hidden_layers).windows != target.windows


def _describe_windows(config: ModelConfig) -> str:
    windowed = sum(window is not None for window in config.windows)
    if not windowed:
        return "full on every layer"
    return f"a window of {config.sliding_window} on {windowed} of {config.num_hidden_layers} layers"
