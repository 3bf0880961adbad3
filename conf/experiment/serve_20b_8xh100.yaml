# @package _global_
# From OpenAI's release to weights that are served as it is: long text, with conversations mixed in so that it keeps its
# manners, and then a short stage of mostly conversations. The experts stay on MXFP4's grid throughout.
# Name your own text in `data`, and your own conversations in data.sources.chats. See docs/serving.md.
defaults:
  - extend_20b_8xh100
  - _self_

data:
  sources:
    chats:
      kind: chat
      dataset: HuggingFaceH4/Multilingual-Thinking

# Each rank rounds only the four experts that it holds.
parallel:
  zero_stage: 2
  expert: 8
  overlap: true

stages:
  extend:
    quantize: mxfp4
    sequence_parallel: 4
    mixture:
      chats: {weight: 0.002}
  chat:
    seq_len: 8192
    batch_tokens: 131072
    steps: 20
    lr: 5.0e-6
    schedule: linear
    final_lr_ratio: 0.0
    sequence_parallel: 1
    quantize: mxfp4
    mixture:
      chats: {weight: 0.7}
      main: {weight: 0.3}
