# @package _global_
# A very small model learns to recall one needle at 256 tokens, and is extended 32x. It takes a few minutes on one CPU
# core. `retrieval_131k` goes on from it.
defaults:
  - override /recipe: null
  - _self_

run:
  dir: runs/retrieval

model:
  vocab_size: 384
  hidden_size: 64
  intermediate_size: 32
  num_hidden_layers: 2
  num_attention_heads: 2
  num_key_value_heads: 2
  rope_theta: 150000.0
  initializer_range: 0.05

data:
  sources:
    needles:
      kind: retrieval
      retrieval: {needles: 1, answers_only: true}

eval:
  retrieval: {needles: 1}

stages:
  # In sequences this short the needle is most of the text, so recall is learned in a few hundred steps.
  recall:
    seq_len: 32
    batch_tokens: 640
    steps: 700
    lr: 6.0e-3
    schedule: wsd
    mixture: {main: {weight: 1}, needles: {weight: 4}}
  pretrain:
    seq_len: 256
    yarn_factor: 1
    batch_tokens: 2048
    steps: 1600
    lr: 4.0e-3
    schedule: wsd
    mixture: {main: {weight: 1}, needles: {weight: 1}}
  # Each step has one sequence. Beside a sequence of text, a needle's single answer would carry 1/8,192 of the loss.
  extend:
    seq_len: 8192
    batch_tokens: 8192
    steps: 120
    lr: 7.0e-4
    schedule: wsd
    decay: 0.5
    mixture: {main: {weight: 2}, needles: {weight: 1}}
