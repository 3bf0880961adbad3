"""Small models with every parameter random, and their counterparts in transformers."""

import zlib
from dataclasses import dataclass, replace

import torch

from gptoss_train.config.model import ModelConfig, RopeScaling
from gptoss_train.model.spec import build_model
from gptoss_train.model.weights import parameter_declarations

# No two sizes are equal, so a transposed matrix cannot pass.
SMALL = ModelConfig(
    vocab_size=97, hidden_size=40, intermediate_size=24, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=16, num_local_experts=4, num_experts_per_tok=2,
)  # fmt: skip
PLAIN = RopeScaling(64, 64)
YARN = RopeScaling(64, 512, 8.0)


@dataclass
class NoisyWeights:
    """Unlike a fresh initialisation, these have sinks, biases and norms that matter, and they reach the clamps."""

    config: ModelConfig = None
    rope: RopeScaling = PLAIN
    seed: int = 0

    def __post_init__(self):
        self.config = self.config or SMALL
        self.tensors = {}
        for name, declared in parameter_declarations(self.config).items():
            noise = torch.randn(
                declared.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()) + self.seed)
            )
            scale = 1.5 if name.endswith("sinks") else 0.6 if name.endswith("gate_up") else 0.2
            self.tensors[name] = noise * scale + name.endswith("norm.weight")

    def read(self, name, start, stop):
        return self.tensors[name].flatten()[start:stop]


def noisy_model(rope=PLAIN, seed=0, **changes):
    return build_model(NoisyWeights(replace(SMALL, **changes), rope, seed))


def relative_error(got, want):
    return float((got.detach().double() - want.detach().double()).norm() / want.detach().double().norm())


def in_transformers_layout(config, tensors):
    """Our parameters, or their gradients, under transformers' names. Written apart from the exporter on purpose."""

    def interleave(x):
        return torch.stack(x.chunk(2, dim=-1), dim=-1).flatten(-2)

    out = {
        "model.embed_tokens.weight": tensors["embedding.weight"],
        "model.norm.weight": tensors["norm.weight"],
        "lm_head.weight": tensors["head.weight"],
    }
    sizes = [config.head_dim * n for n in (config.num_attention_heads, *[config.num_key_value_heads] * 2)]
    for index in range(config.num_hidden_layers):
        ours = {k.split(".", 2)[2]: v for k, v in tensors.items() if k.startswith(f"layers.{index}.")}
        theirs = {
            "input_layernorm.weight": ours["attention_norm.weight"],
            "post_attention_layernorm.weight": ours["moe_norm.weight"],
            "self_attn.sinks": ours["attention.sinks"],
            "mlp.experts.gate_up_proj": interleave(ours["moe.gate_up"]),
            "mlp.experts.gate_up_proj_bias": interleave(ours["moe.gate_up_bias"]),
            "mlp.experts.down_proj": ours["moe.down"],
            "mlp.experts.down_proj_bias": ours["moe.down_bias"],
        }
        for kind in ("weight", "bias"):
            theirs[f"self_attn.o_proj.{kind}"] = ours[f"attention.out.{kind}"]
            theirs[f"mlp.router.{kind}"] = ours[f"moe.router.{kind}"]
            for letter, part in zip("qkv", ours[f"attention.qkv.{kind}"].split(sizes), strict=True):
                theirs[f"self_attn.{letter}_proj.{kind}"] = part
        out |= {f"model.layers.{index}.{name}": value for name, value in theirs.items()}
    return out


def transformers_reference(model):
    from transformers import GptOssConfig, GptOssForCausalLM

    config, rope = model.config, model.rope
    scaling = {"rope_type": "default", "rope_theta": config.rope_theta}
    if rope.yarn_factor != 1:
        scaling |= {
            "rope_type": "yarn", "factor": rope.yarn_factor, "truncate": False, "beta_fast": rope.beta_fast,
            "beta_slow": rope.beta_slow, "original_max_position_embeddings": rope.original_length,
        }  # fmt: skip
    names = (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim",
        "num_key_value_heads", "num_local_experts", "num_experts_per_tok", "sliding_window", "layer_types",
    )  # fmt: skip
    theirs = GptOssForCausalLM._from_config(
        GptOssConfig(
            **{name: getattr(config, name) for name in names},
            rope_parameters=scaling,
            max_position_embeddings=rope.length,
        ),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    theirs.load_state_dict(in_transformers_layout(config, model.state_dict()))
    return theirs.eval()
