"""Small dense models as transformers saves them, and running `gptoss reshape` in the test's own process."""

import re

import torch

from tests.convert.published import small_tokenizer
from tests.support.runs import command

SIZES = {
    "vocab_size": 300, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 4, "num_attention_heads": 6,
    "num_key_value_heads": 2, "max_position_embeddings": 256,
}  # fmt: skip
TOKENS = torch.randint(300, (2, 150), generator=torch.Generator().manual_seed(0))


def save_dense(folder, model_type="llama", dtype=torch.float32, edit=None, shard_size="1GB", **changes):
    """Every parameter is random, and the MLPs' activations pass 7. `edit` may change the model before it is saved."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=float("norm" in name), std=0.6 if "gate" in name or "up" in name else 0.15)
        if edit:
            edit(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    small_tokenizer().save(folder)
    return folder


def text_settings(corpus_file):
    return [
        "data=files",
        f"data.paths=['{corpus_file}']",
        f"data.cache_dir='{corpus_file.parent / 'cache'}'",
        "text.fit_tokens=2048",
        "text.seq_len=128",
    ]


def attempt(ranks, source, out, *overrides, fault=None):
    arguments = [f"source='{source}'", f"out='{out}'", *overrides]
    (outcome,) = ranks(1, command, name="reshape", arguments=arguments, fault=fault)
    return outcome


def reshape(ranks, source, out, *overrides, **options):
    """Return what the command printed."""
    outcome = attempt(ranks, source, out, *overrides, **options)
    assert outcome["error"] is None, outcome["error"]
    return outcome["out"]


def refusal(ranks, source, out, *overrides, **options):
    """Return the command's error, once it is seen to have written nothing."""
    error = attempt(ranks, source, out, *overrides, **options)["error"]
    assert error and not out.exists()
    return error


@torch.no_grad()
def largest_difference(first, second):
    """Of the logits of two models of transformers."""
    return float((first(TOKENS).logits - second(TOKENS).logits).abs().max())


def held_out_losses(out):
    """The two that the command has printed."""
    return [float(loss) for loss in re.search(r"is (\S+) before, and (\S+) after", out).groups()]
