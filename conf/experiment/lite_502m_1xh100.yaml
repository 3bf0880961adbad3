# @package _global_
# Trains `lite_502m` on one GPU, for 10B tokens of FineWeb-Edu at 4,096 and then 0.5B at 131,072. Its tokenizer is a BPE
# that is trained on the corpus.
# For a smaller GPU, take the overrides from `gptoss plan experiment=lite_502m_1xh100 cluster.gpu=rtx_4090`.
defaults:
  - override /model: lite_502m
  - override /data: fineweb_edu
  - override /recipe: long_131k
  - _self_

data:
  name: sample-10BT
tokenizer:
  sample_mb: 512

parallel:
  zero_stage: 1
  sequence: 1

stages:
  pretrain:
    batch_tokens: 524288
    steps: 19000
    lr: 6.0e-4
    recompute: false
  extend:
    batch_tokens: 1048576
    steps: 480
    lr: 6.0e-5
    mixture:
      long: {source: books}

eval:
  every_steps: 1000
  tokens: 1048576
  retrieval: {trials: 8}
