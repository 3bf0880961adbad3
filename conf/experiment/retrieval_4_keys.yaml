# @package _global_
# A very small model learns to tell four keys apart at 256 tokens, and is extended 32x. Give it any prose as `data`.
defaults:
  - override /recipe: null
  - override /optimizer: muon
  - _self_

model:
  vocab_size: 384
  hidden_size: 64
  intermediate_size: 32
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 4
  head_dim: 32
  rope_theta: 150000.0
  initializer_range: 0.05

optimizer:
  beta1: 0.8

data:
  sources:
    copies:
      kind: retrieval
      retrieval: {task: copy, answers_only: true}
    needles:
      kind: retrieval
      retrieval: {needles: 4, answers_only: true}
    many_needles:
      kind: retrieval
      retrieval: {needles: 16, answers_only: true}

eval:
  tokens: 65536
  retrieval: {needles: 4, lengths: [256, 2048, 8192], trials: 16}

stages:
  # Needles alone never teach a key: the model settles for guessing among the answers in sight. Repeated passages
  # reward looking up what followed the same few tokens before, at almost every token, and that carries over.
  copy:
    seq_len: 64
    batch_tokens: 1536
    steps: 800
    lr: 3.0e-3
    final_lr_ratio: 1.0
    mixture: {copies: {weight: 1}}
  recall:
    steps: 300
    lr: 2.0e-3
    final_lr_ratio: 1.0
    mixture: {needles: {weight: 7}, copies: {weight: 1}}
  pretrain:
    seq_len: 256
    yarn_factor: 1
    batch_tokens: 2048
    steps: 1600
    schedule: wsd
    mixture: {main: {weight: 2}, needles: {weight: 1}, many_needles: {weight: 3}}
  # Each step has one sequence. Beside a sequence of text, the few answers would carry almost none of the loss.
  extend:
    seq_len: 8192
    batch_tokens: 8192
    steps: 200
    lr: 5.0e-4
    schedule: wsd
    decay: 0.5
    mixture: {main: {weight: 2}, needles: {weight: 1}, many_needles: {weight: 1}}
