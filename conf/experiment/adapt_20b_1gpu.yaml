# @package _global_
# Fine-tunes OpenAI's gpt-oss-20b on long text at 131,072 tokens, on one GPU of 24 GB. Attention, norms and sinks
# are trained, and the experts stay frozen in 4 bits. As in `extend_20b_8xh100`, the stage named `extend` adds no
# context, and a first loss near 5 on raw text is normal.
defaults:
  - extend_20b_8xh100
  - _self_

run:
  based_on: adapt_20b_1gpu

# With lora.rank=16, adapters on attention and on the experts are trained in place of attention's own matrices.
freeze: [embedding, head, router, experts]

# On one GPU, ZeRO-3 is the stage that keeps the sum of the gradients on the host too.
parallel:
  zero_stage: 3
  sequence: 1

# The GPU holds the weights and one layer's work, and the host holds the rest.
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

# An evaluation scores about 2M tokens, which costs about as much as one step.
eval:
  every_steps: 16
  tokens: 262144
  retrieval: {trials: 2}
