"""Whether the model's vocabulary holds the tokenizer, as far as that can be told without the data or a download."""

from pathlib import Path

from gptoss_train.config.train import TrainConfig
from gptoss_train.data.preparation.prepare import Preparation, check_bpe_size
from gptoss_train.data.preparation.tokenizer import check_vocabulary

_KNOWN_SIZES = {"openai/gpt-oss-20b": 200_019, "openai/gpt-oss-120b": 200_019}


def check_tokenizer(config: TrainConfig) -> str:
    """Raises what `train` would. Returns a note if it cannot tell."""
    preparation, chosen, size = Preparation(config.data, lambda _: None), config.tokenizer, config.model.vocab_size
    if chosen.kind == "bpe":
        if config.data.kind != "tokens":
            check_bpe_size(size)
        elif all(Path(path).expanduser().is_dir() for path in config.data.paths) and (
            part := preparation.sources.prepared("main")
        ):
            check_vocabulary(part[0].tokenizer.own_size, size)
        return ""
    tokenizer = preparation.tokenizer_at_hand(chosen)
    if not (tokens := tokenizer.own_size if tokenizer else _KNOWN_SIZES.get(str(chosen.name))):
        return (
            f"tokenizer.name={chosen.name} has not been downloaded, so the plan cannot tell whether it fits "
            f"model.vocab_size={size}. `train` refuses one with more tokens."
        )
    check_vocabulary(tokens, size)
    return ""
