# @package _global_
# Trains gpt-oss-20b from scratch on one node, with the recipe `long_131k` on FineWeb-Edu. Whole books are the long
# documents.
defaults:
  - override /model: gpt_oss_20b
  - override /data: fineweb_edu
  - override /tokenizer: o200k_harmony
  - override /recipe: long_131k
  - _self_

# A degree of 8 would take 1.5 GiB more for NCCL, and leave no room for micro-batches of 32,768 tokens.
parallel:
  sequence: 4

# A whole micro-batch goes through the experts at once, which saves summing their gradients over tiles.
memory:
  moe_tile_tokens: 32768

stages:
  extend:
    mixture:
      long: {source: books}

eval:
  every_steps: 1000
  tokens: 2097152
  retrieval: {trials: 8}
