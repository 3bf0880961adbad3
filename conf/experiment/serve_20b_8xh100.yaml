# @package _global_
# Fine-tunes OpenAI's weights into weights that can be served in the same way. The first stage has long text with
# conversations mixed in, and a short second one has mostly conversations. As in `extend_20b_8xh100`, the stage named
# `extend` adds no context, and a first loss near 5 on raw text is normal.
# Name your own text in `data`, and your own conversations in `data.sources.chats`.
defaults:
  - extend_base_20b
  - _self_

run:
  based_on: serve_20b_8xh100

init_from: openai/gpt-oss-20b

# At these learning rates, MXFP4 would round the experts back to where they began. Frozen, they are exported unchanged.
freeze: [experts]

# The router of OpenAI's weights is far from balanced. Either loss would pull it away from what it was trained to do.
loss:
  balance_coef: 0.0
  router_z_coef: 0.0

data:
  sources:
    chats:
      kind: chat
      dataset: HuggingFaceH4/Multilingual-Thinking

# A GPU has room for a whole sequence, but with two for each pair of GPUs, long and short documents can be balanced.
# There is no expert parallelism, under which an unbalanced router would leave most GPUs waiting.
parallel:
  sequence: 2

# The experts stay in 4 bits and are decoded for each tile, so a whole micro-batch is one tile.
memory:
  moe_tile_tokens: 65536

stages:
  # These 17M tokens go through the 1,000 conversations about three times. A longer stage needs more conversations.
  extend:
    batch_tokens: 1048576
    steps: 16
    recompute_layers: 20
    quantize: mxfp4
    mixture:
      chats: {weight: 0.25}
  chat:
    seq_len: 8192
    batch_tokens: 131072
    steps: 20
    lr: 5.0e-6
    schedule: linear
    final_lr_ratio: 0.0
    sequence_parallel: 1
    recompute: false
    quantize: mxfp4
    mixture:
      chats: {weight: 0.7}
      main: {weight: 0.3}

# The loss on raw text falls whatever becomes of the answers, so judge the run by conversations.
eval:
  every_steps: 8
  task_chat_template: true
