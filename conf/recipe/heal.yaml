# @package _global_
# Trains weights that `gptoss reshape` has changed, for 52M tokens at 2,048. Name what they were made from in
# `distill.teacher`, so that they learn to predict as it does. These values are a starting point for a model of up to
# about 1B parameters on one GPU.
init_from: ???
stages:
  heal:
    seq_len: 2048
    batch_tokens: 65536
    steps: 800
    lr: 1.0e-4
    schedule: linear
    final_lr_ratio: 0.0
