# @package _global_
# Pretrains for 0.82M tokens, and extends the context 8x for 0.18M more. With `model=tiny` it takes a few minutes on two
# CPU cores.
stages:
  pretrain:
    seq_len: 256
    batch_tokens: 2048
    steps: 400
    lr: 3.0e-3
    schedule: wsd
    warmup: 0.15
    decay: 0.5
    final_lr_ratio: 0.25
  extend:
    seq_len: 2048
    batch_tokens: 2048
    steps: 88
    lr: 7.0e-4
    schedule: linear
    final_lr_ratio: 0.0
