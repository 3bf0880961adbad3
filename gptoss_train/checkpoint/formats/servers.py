"""Where a server would load an export and then compute something else."""

from collections.abc import Iterator

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.data.chat import harmony
from gptoss_train.data.tokenizer import Tokenizer
from gptoss_train.model.rope import yarn_bounds

_MOST_EXPERTS = 512  # LLAMA_MAX_EXPERTS


def vllm_notes(departures: list[str], tokenizer: Tokenizer | None) -> Iterator[str]:
    """`departures` are the settings in which the model differs from what vLLM has built in."""
    if departures:
        yield (
            f"vLLM cannot serve this model faithfully: it would load it and ignore {', '.join(departures)}. "
            "transformers does not ignore that."
        )
    if (
        tokenizer
        and tokenizer.conventions.templates
        and tokenizer.backend.token_to_id(harmony.START) != harmony.START_ID
    ):
        yield (
            "vLLM's chat endpoints give every gpt-oss model the ids of o200k_harmony, which is not this "
            "tokenizer. Apply the chat template yourself, and use its completions endpoint."
        )


def llama_cpp_notes(config: ModelConfig, rope: RopeScaling) -> Iterator[str]:
    if config.num_hidden_layers == 1:
        yield "llama.cpp cannot run a model of one layer: it needs a windowed layer and a full one."
    if config.num_local_experts > _MOST_EXPERTS:
        yield f"llama.cpp cannot run a model with more than {_MOST_EXPERTS} experts in a layer."
    if rope.yarn_factor == 1:
        return
    low, high = yarn_bounds(config.head_dim, config.rope_theta, rope)
    yield (
        f"llama.cpp rounds YaRN's bounds, here {low:.2f} and {high:.2f}, outwards. gpt-oss does not, so it computes "
        "a slightly different model. docs/serving.md has the cost."
    )
    if (rope.beta_fast, rope.beta_slow) != (32, 1):
        yield f"give llama.cpp --yarn-beta-fast {rope.beta_fast:g} --yarn-beta-slow {rope.beta_slow:g}."
