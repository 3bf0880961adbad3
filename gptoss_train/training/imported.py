"""What a new run may ask of the weights of `init_from`. Every check here comes before any weight is read."""

from gptoss_train.checkpoint.store import Checkpoint
from gptoss_train.config.model import ModelConfig, Role, RopeScaling
from gptoss_train.config.stated import StatedKeys
from gptoss_train.config.train import TrainConfig
from gptoss_train.data.preparation.preparer import DataPreparer
from gptoss_train.errors import UserError
from gptoss_train.loading.resolve import restated_model
from gptoss_train.loading.sources import ModelSource
from gptoss_train.model.weights import parameter_declarations

_FOR_THE_RELEASE = ("extend_20b_8xh100", "serve_20b_8xh100")
_DEFAULT_RECIPE = "recipe/quickstart"
# Over ten times the default model. A large vocabulary alone does not make the default learning rate unsuitable.
_MOST_PARAMETERS_IN_LAYERS = 15_000_000
_CHOOSING_A_TOKENIZER = ("tokenizer", "tokenizer.kind", "tokenizer.name", "tokenizer.separator", "tokenizer.sample_mb")


def model_to_train(config: TrainConfig, stated: StatedKeys, found: ModelConfig, rope: RopeScaling) -> ModelConfig:
    """Return the weights' architecture with the stated settings applied. Refuse settings that do not suit them."""
    model = restated_model(found, config.model, stated, str(config.init_from))
    _check_experiment(config, stated, rope)
    _check_learning_rates(config, stated, model)
    return model


def check_tokenizer(config: TrainConfig, stated: StatedKeys, source: ModelSource, preparation: DataPreparer) -> None:
    """Refuse a stated tokenizer that is not the one which the weights bring."""
    chosen = config.tokenizer
    if source.tokenizer is None or not any(key in stated for key in _CHOOSING_A_TOKENIZER):
        return
    if isinstance(source, Checkpoint):
        recorded = source.manifest.training.get("history", {}).get("settings", {})
        keys = ("kind", "name", "separator", "sample_mb")
        if all(recorded.get(f"tokenizer.{key}", ...) == getattr(chosen, key) for key in keys):
            return
    if chosen.kind == "hf":
        if chosen.name == config.init_from and chosen.separator is None:
            return
        named = preparation.make_tokenizer(chosen, source.config.vocab_size, names=[], for_chat=False)
        own = source.tokenizer
        is_same_separator = chosen.separator is None or named.separator == own.separator
        if is_same_separator and named.backend.get_vocab(False) == own.backend.get_vocab(False):
            return
    which = f"tokenizer.name={chosen.name}" if chosen.name else f"tokenizer={chosen.kind}"
    separator = f" with tokenizer.separator={chosen.separator}" if chosen.separator else ""
    raise UserError(
        f"The weights of init_from={config.init_from} were trained with their own tokenizer, and {which}{separator} "
        "is another. Drop that setting. tokenizer.add_tokens and tokenizer.chat_template do apply to theirs."
    )


def describe_misfit(config: TrainConfig, rope: RopeScaling) -> str | None:
    """Say so if an experiment for OpenAI's release is given base weights."""
    if config.run.based_on not in _FOR_THE_RELEASE or rope.yarn_factor != 1:
        return None
    return (
        f"experiment={config.run.based_on} fine-tunes OpenAI's release, with frozen experts, no balance loss and "
        f"few steps. The weights of init_from={config.init_from} have plain RoPE: to extend them, use "
        "experiment=extend_base_20b."
    )


def _check_experiment(config: TrainConfig, stated: StatedKeys, rope: RopeScaling) -> None:
    """Refuse to extend base weights in the few steps that suit OpenAI's release, unless the user chose a length."""
    chose_length = "stages.extend.steps" in stated or "stages.extend.tokens" in stated
    if not chose_length and (misfit := describe_misfit(config, rope)):
        raise UserError(misfit)


def _check_learning_rates(config: TrainConfig, stated: StatedKeys, model: ModelConfig) -> None:
    """Refuse the default recipe's learning rates for a large model, whose training they would undo."""
    outside_layers = (Role.EMBEDDING, Role.HEAD)
    size = sum(each.size for each in parameter_declarations(model).values() if each.role not in outside_layers)
    if size <= _MOST_PARAMETERS_IN_LAYERS or stated.is_chosen("recipe"):
        return
    writers = stated.provenance.writers
    unchosen = [name for name in config.stages if writers.get(f"stages.{name}.lr") == _DEFAULT_RECIPE]
    if unchosen:
        rates = " and ".join(f"stages.{name}.lr={config.stages[name].lr:g}" for name in unchosen)
        raise UserError(
            f"The weights of init_from={config.init_from} have {size / 1e6:,.0f}M parameters in their layers, and the "
            f"default recipe's {rates} would undo their training: it is made for model=tiny. Choose a recipe or an "
            f"experiment, or state the learning rate, as in stages.{unchosen[0]}.lr=1e-5, with a seq_len to suit."
        )
