# @package _global_
# Heals a gpt-oss-20b that has lost half of its experts, on one node, with the whole model as its teacher. Make its
# weights first, with `gptoss reshape source=openai/gpt-oss-20b out=gpt-oss-20b-pruned model.num_local_experts=16
# data=fineweb_edu`. Its values are starting points, and none has been tuned at this size.
defaults:
  - override /model: gpt_oss_20b
  - override /data: fineweb_edu
  - override /recipe: heal
  - _self_

init_from: gpt-oss-20b-pruned

# The weights bring their architecture. This stands in for `plan` until they exist.
model:
  num_local_experts: 16

data:
  name: sample-10BT

distill:
  teacher: openai/gpt-oss-20b

# The router of OpenAI's weights is far from balanced, and the loss would pull it away from the teacher's.
loss:
  balance_coef: 0.0

optimizer:
  state_precision: bf16
parallel:
  zero_stage: 3
memory:
  recompute: true
  moe_tile_tokens: 65536

stages:
  heal:
    seq_len: 4096
    batch_tokens: 2097152
    steps: 1000
    lr: 5.0e-5

eval:
  every_steps: 100
  tokens: 2097152
