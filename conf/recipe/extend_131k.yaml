# @package _global_
# Trains the weights of `init_from` in one stage of 2B tokens at 131,072. Weights that were pretrained at 4,096 are
# extended with YaRN x32. Weights that have that context already keep their YaRN, and are only fine-tuned.
# The layout is that of `long_131k`.
init_from: ???
parallel:
  zero_stage: 3
  sequence: 8
memory:
  recompute: true
stages:
  extend:
    seq_len: 131072
    batch_tokens: 4194304
    steps: 480
    lr: 1.0e-5
    schedule: linear
    final_lr_ratio: 0.0
    mixture:
      long: {source: main, weight: 0.7, min_length: 16384}
      short: {source: main, weight: 0.3}
