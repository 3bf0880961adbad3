"""Small models with experts on MXFP4's grid and with adapters, and the plain matrices that those stand for."""

import zlib
from dataclasses import dataclass, replace

import torch

from gptoss_train.config.lora import Adapters
from gptoss_train.model.spec import ModelSpec
from tests.support.models import SMALL, NoisyWeights

# Its widths are multiples of MXFP4's block, and differ.
PACKABLE = replace(SMALL, hidden_size=64, intermediate_size=96, num_local_experts=16)
BOTH = Adapters(rank=3, alpha=5.0, roles=("attention", "experts"))
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def random_bytes(experts, inputs, outputs, generator, scales=(120, 124)):
    """Packed matrices with any codes, so that most blocks are not as our encoder would write them."""
    codes = torch.randint(256, (experts, inputs // 32, 16, outputs), dtype=torch.uint8, generator=generator)
    exponents = torch.randint(*scales, (experts, inputs // 32, 1, outputs), dtype=torch.uint8, generator=generator)
    return torch.cat([codes, exponents], dim=2)


def values_of(packed):
    """Decodes by the format's definition, in float64."""
    experts, bands, _, outputs = packed.shape
    values = torch.empty(experts, bands, 32, outputs, dtype=torch.float64)
    values[:, :, 0::2] = FP4[packed[:, :, :16].long() % 16]
    values[:, :, 1::2] = FP4[packed[:, :, :16].long() // 16]
    return (values * 2.0 ** (packed[:, :, 16:].double() - 127)).flatten(1, 2)


@dataclass
class AdaptedNoise(NoisyWeights):
    """Its experts are on the grid, and stored packed unless `is_packed` is off. No part of an adapter is zero."""

    adapters: Adapters = None
    is_packed: bool = True

    def __post_init__(self):
        self.config = self.config or PACKABLE
        super().__post_init__()
        self.bytes, self.packed = {}, frozenset()
        for name, declared in ModelSpec(self).declarations.items():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + self.seed)
            if name.endswith(("moe.gate_up", "moe.down")):
                self.bytes[name] = random_bytes(*declared.shape, generator)
                self.tensors[name] = values_of(self.bytes[name]).float()
            elif "_lora." in name:
                self.tensors[name] = 0.1 * torch.randn(declared.shape, generator=generator)
        self.packed = frozenset(self.bytes if self.is_packed else ())

    def read_packed(self, name, start, stop):
        return self.bytes[name].flatten()[start:stop]


def merged(config, tensors, adapters):
    """W + alpha / rank * B A for each adapted matrix, differentiably. Written apart from the product on purpose."""
    plain = {name: tensor for name, tensor in tensors.items() if "_lora." not in name}
    for name in [name for name in plain if f"{name}_lora.a" in tensors]:
        a, b = tensors[f"{name}_lora.a"], tensors[f"{name}_lora.b"]
        if a.ndim == 3:
            product = a @ b
        else:
            heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
            heights = (
                [config.head_dim * count for count in heads] if "qkv" in name else len(b) * adapters.rank // len(a)
            )
            product = torch.cat([up @ down for up, down in zip(b.split(heights), a.split(adapters.rank), strict=True)])
        plain[name] = plain[name] + adapters.alpha / adapters.rank * product
    return plain
