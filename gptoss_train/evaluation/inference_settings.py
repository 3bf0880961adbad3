"""The tokenizer and the RoPE scaling with which `gptoss eval` and `gptoss generate` run trained weights.

Both are the weights' own, unless the settings `tokenizer.*` and `yarn_factor` say otherwise.
"""

from dataclasses import replace
from pathlib import Path

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.data import TokenizerConfig
from gptoss_train.config.model import RopeScaling, with_integer_bounds
from gptoss_train.config.train import FIRST_DEFAULTS_VERSION, defaults_version
from gptoss_train.data.tokenizer.additions import apply_tokenizer_config
from gptoss_train.data.tokenizer.core import Tokenizer, download_tokenizer
from gptoss_train.errors import UserError
from gptoss_train.loading.sources import ModelSource
from gptoss_train.run.state import RunState


def choose_tokenizer(source: ModelSource, config: TokenizerConfig) -> Tokenizer:
    """Return the tokenizer that `config` names, or else the one that came with the weights.

    Raises:
        UserError: If there is neither, or if the tokenizer would have tokens that the weights lack.
    """
    if config.add_tokens:
        raise UserError("tokenizer.add_tokens is for `train`: the weights must learn those tokens. Drop it here.")

    if config.name:
        tokenizer = _load_named_tokenizer(config.name, config.separator, source.config.vocab_size)
    elif source.tokenizer:
        tokenizer = source.tokenizer
    else:
        raise UserError(
            "These weights came without a tokenizer. Name theirs, with tokenizer=o200k_harmony or "
            "tokenizer=hf tokenizer.name=ID_OR_FILE."
        )
    return apply_tokenizer_config(tokenizer, config)


def _load_named_tokenizer(name: str, separator: str | None, vocab_size: int) -> Tokenizer:
    """Load a tokenizer from a path or from the Hub, and refuse it if it has more tokens than the model."""
    path = Path(name).expanduser()
    tokenizer = Tokenizer.load(path, separator) if path.exists() else download_tokenizer(name, separator)
    if tokenizer.size > vocab_size:
        raise UserError(
            f"tokenizer.name={name} has {tokenizer.size} tokens, and these weights know only {vocab_size}. "
            "Name the tokenizer that they were trained with."
        )
    return tokenizer


def choose_rope(source: ModelSource, yarn_factor: float | None) -> RopeScaling:
    """Return the weights' RoPE scaling, with `yarn_factor` in place of their own factor if it is set.

    If this adds YaRN to weights that were trained without it, YaRN's `beta_fast` and `beta_slow` are the ones that a
    context-extension stage would use. So the evaluation shows the model as that stage would start from it.
    """
    if yarn_factor is None:
        return source.rope
    rope = replace(source.rope, yarn_factor=yarn_factor)
    adds_yarn = source.rope.yarn_factor == 1 and yarn_factor != 1
    if not adds_yarn:
        return rope

    state = RunState.from_manifest(source.manifest) if isinstance(source, Checkpoint) else None
    if state is not None:
        betas = _find_planned_betas(state, rope.length)
        if betas:
            return replace(rope, beta_fast=betas[0], beta_slow=betas[1])
        if defaults_version(state.settings) == FIRST_DEFAULTS_VERSION:
            # A run that began under the first version of the defaults keeps the usual betas when it extends.
            return rope
    # By default, the betas are nudged so that YaRN's ramp starts and ends at whole frequency indices.
    return with_integer_bounds(source.config, rope)


def _find_planned_betas(state: RunState, trained_length: int) -> list[float] | None:
    """Return the `yarn_betas` of the next stage of a checkpoint's run that has them, or None if no stage does."""
    settings = state.settings
    current_and_later_stages = state.stages[state.stages.index(state.stage) :]
    for name in current_and_later_stages:
        prefix = f"stages.{name}"
        has_plain_rope = settings[f"{prefix}.yarn_factor"] == 1
        if has_plain_rope and settings[f"{prefix}.seq_len"] > trained_length:
            # A longer stage on plain RoPE comes first, so any later betas are for its length and not for this one.
            return None
        betas = settings.get(f"{prefix}.yarn_betas")
        if betas:
            return betas
    return None


def context_length_warning(
    source: ModelSource,
    yarn_factor: float | None,
    length: int,
) -> str | None:
    """Return a warning if `length` tokens are beyond what the weights' RoPE covers and `yarn_factor` is not set."""
    rope = source.rope
    covered_length = max(rope.length, rope.original_length * rope.yarn_factor)
    if yarn_factor is not None or length <= covered_length:
        return None
    return (
        f"{length:,} tokens is beyond the {rope.length:,} that these weights were trained on. "
        f"To stretch their RoPE that far, add yarn_factor={length / rope.original_length:.4g}."
    )
