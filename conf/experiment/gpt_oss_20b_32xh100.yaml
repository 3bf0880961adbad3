# @package _global_
# Trains the run of `gpt_oss_20b_8xh100` on four nodes. Either experiment resumes the other's run folder.
defaults:
  - gpt_oss_20b_8xh100
  - _self_

# With the state sharded over 32 GPUs, each has room for half a sequence of 131,072 tokens, and at 4,096 for the
# activations of most layers. A whole sequence would fit too, but two sequences for each GPU are too few to balance the
# work between long and short documents.
parallel:
  sequence: 2
memory:
  offload_activations: false

stages:
  pretrain:
    micro_batch_tokens: null
    recompute_layers: 9
  extend:
    recompute_layers: 20
