# @package _global_
# Trains gpt-oss-20b from scratch on one node, with the recipe `long_131k` on FineWeb-Edu. Whole books are the long
# documents.
defaults:
  - override /model: gpt_oss_20b
  - override /data: fineweb_edu
  - override /tokenizer: o200k_harmony
  - override /recipe: long_131k
  - _self_

# Moments in bf16 save 9.7 GiB on each GPU.
optimizer:
  state_precision: bf16

# ZeRO's traffic is the same for a micro-batch of any size. With the activations in host memory, each GPU takes a whole
# sequence of 131,072 tokens. A node then needs 392 GiB of host memory. With less, set memory.offload_activations=false
# and add the overrides that `gptoss plan` prints.
parallel:
  sequence: 1
memory:
  offload_activations: true
  moe_tile_tokens: 65536

stages:
  pretrain:
    micro_batch_tokens: 65536
    recompute_layers: 22
  extend:
    mixture:
      long: {source: books}

eval:
  every_steps: 1000
  tokens: 2097152
  retrieval: {trials: 8}
