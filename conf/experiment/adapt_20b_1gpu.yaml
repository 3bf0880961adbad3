# @package _global_
# Fine-tunes OpenAI's gpt-oss-20b on long text at 131,072 tokens, on one GPU of 24 GB. The experts stay in 4 bits, and
# adapters learn in their place. As in `extend_20b_8xh100`, the stage named `extend` adds no context, and a first loss
# near 5 on raw text is normal.
defaults:
  - extend_20b_8xh100
  - _self_

run:
  based_on: adapt_20b_1gpu

# The norms and the sinks train in full.
lora:
  rank: 16
freeze: [embedding, head, router]

parallel:
  zero_stage: 3
  sequence: 1

memory:
  offload_optimizer: true
  offload_activations: true
  attention_head_groups: 8
  moe_tile_tokens: 8192
  loss_chunk_tokens: 1024

# A step has four sequences, so that most steps have both long text and conversations.
stages:
  extend:
    batch_tokens: 524288
    steps: 32
    recompute_layers: null

# An evaluation costs about as much as a step and a half.
eval:
  every_steps: 16
  tokens: 262144
  retrieval: {trials: 2}
