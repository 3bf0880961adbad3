# @package _global_
# Pretrains for 100B tokens at 4,096, and then extends the context to 131,072 with YaRN x32 for 10B more.
# The layout fits `gpt_oss_20b` on any number of nodes of 8 x 80 GB. On fewer ranks, lower `parallel.sequence`.
# `gptoss plan`, with the same overrides, says what fits and what is fastest.
parallel:
  zero_stage: 3
  sequence: 8
memory:
  recompute: true
stages:
  pretrain:
    seq_len: 4096
    batch_tokens: 4194304
    steps: 24000
    lr: 3.0e-4
    warmup: 0.02
    sequence_parallel: 1
  extend:
    seq_len: 131072
    batch_tokens: 8388608
    steps: 1200
    lr: 3.0e-5
    schedule: linear
    final_lr_ratio: 0.0
    # Both entries draw on `data`. Web text has few long documents: to take them from books or code repositories,
    # name another source in stages.extend.mixture.long.source.
    mixture:
      long: {source: main, weight: 0.7, min_length: 16384}
      short: {source: main, weight: 0.3}
