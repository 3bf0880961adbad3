"""The tokenizer and the RoPE with which `eval` and `generate` use a source's weights."""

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


def choose_tokenizer(source: ModelSource, named: TokenizerConfig) -> Tokenizer:
    """The named one, or else the source's own."""
    if named.add_tokens:
        raise UserError("tokenizer.add_tokens is for `train`: the weights must learn those tokens. Drop it here.")
    return apply_tokenizer_config(_named_or_own(source, named), named)


def _named_or_own(source: ModelSource, named: TokenizerConfig) -> Tokenizer:
    if not named.name:
        if source.tokenizer:
            return source.tokenizer
        raise UserError(
            "These weights came without a tokenizer. Name theirs, with tokenizer=o200k_harmony or "
            "tokenizer=hf tokenizer.name=ID_OR_FILE."
        )
    path = Path(named.name).expanduser()
    tokenizer = (
        Tokenizer.load(path, named.separator) if path.exists() else download_tokenizer(named.name, named.separator)
    )
    if tokenizer.size > source.config.vocab_size:
        raise UserError(
            f"tokenizer.name={named.name} has {tokenizer.size} tokens, and these weights know only "
            f"{source.config.vocab_size}. Name the tokenizer that they were trained with."
        )
    return tokenizer


def choose_rope(source: ModelSource, yarn_factor: float | None) -> RopeScaling:
    """Return the source's RoPE with this factor. Plain weights get the betas that their extension would have."""
    if yarn_factor is None:
        return source.rope
    rope = replace(source.rope, yarn_factor=yarn_factor)
    if source.rope.yarn_factor != 1 or yarn_factor == 1:
        return rope
    if isinstance(source, Checkpoint) and (history := source.manifest.training.get("history")):
        settings, stages = history["settings"], history["stages"]
        for name in stages[stages.index(source.manifest.training["progress"]["stage"]) :]:
            # A longer stage on plain RoPE may come first, and the betas are then for its length.
            if settings[f"stages.{name}.yarn_factor"] == 1 and settings[f"stages.{name}.seq_len"] > rope.length:
                break
            if betas := settings.get(f"stages.{name}.yarn_betas"):
                return replace(rope, beta_fast=betas[0], beta_slow=betas[1])
        if defaults_version(settings) == FIRST_DEFAULTS_VERSION:
            return rope
    return with_integer_bounds(source.config, rope)


def context_length_warning(source: ModelSource, yarn_factor: float | None, length: int) -> str | None:
    rope = source.rope
    if yarn_factor is not None or length <= max(rope.length, rope.original_length * rope.yarn_factor):
        return None
    return (
        f"{length:,} tokens is beyond the {rope.length:,} that these weights were trained on. "
        f"To stretch their RoPE that far, add yarn_factor={length / rope.original_length:.4g}."
    )
