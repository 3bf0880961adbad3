# @package _global_
# Trains the model of `experiment=retrieval` on to 4,096 tokens with plain RoPE, and extends it 32x to 131,072.
# Set `init_from` to that run's checkpoint at the end of its stage `pretrain`.
defaults:
  - override /recipe: null
  - _self_

run:
  dir: runs/retrieval_131k
init_from: ???

data:
  sources:
    needles:
      kind: retrieval
      retrieval: {needles: 1, answers_only: true}

eval:
  retrieval: {needles: 1}

stages:
  lengthen:
    seq_len: 1024
    yarn_factor: 1
    batch_tokens: 1024
    steps: 400
    lr: 1.0e-3
    schedule: wsd
    mixture: {main: {weight: 1}, needles: {weight: 1}}
  pretrain:
    seq_len: 4096
    yarn_factor: 1
    batch_tokens: 4096
    steps: 400
    lr: 1.0e-3
    schedule: wsd
    decay: 0.5
    mixture: {main: {weight: 1}, needles: {weight: 1}}
  # Most of the steps that adapt it to YaRN x32 are taken on sequences that cost 1/64 as much attention.
  adapt:
    seq_len: 16384
    yarn_factor: 32
    batch_tokens: 16384
    steps: 60
    lr: 5.0e-4
    schedule: wsd
    decay: 0.5
    mixture: {main: {weight: 1}, needles: {weight: 1}}
  extend:
    seq_len: 131072
    batch_tokens: 131072
    steps: 4
    lr: 2.0e-4
    schedule: linear
    mixture: {main: {weight: 1}, needles: {weight: 1}}
