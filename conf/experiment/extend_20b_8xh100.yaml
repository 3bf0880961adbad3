# @package _global_
# Fine-tunes OpenAI's weights on long text, on one node. They have their context of 131,072 tokens already, so the stage
# named `extend` adds none. To extend your own pretrained weights, use `extend_base_20b`.
# OpenAI's weights are a chat model, so a first loss near 5 on raw text is normal.
defaults:
  - extend_base_20b
  - _self_

run:
  based_on: extend_20b_8xh100

init_from: openai/gpt-oss-20b

# At this learning rate, an MXFP4 export would round the experts back to where they began.
freeze: [experts]

# The router of OpenAI's weights is far from balanced. Either loss would pull it away from what it was trained to do.
loss:
  balance_coef: 0.0
  router_z_coef: 0.0

# A GPU has room for a whole sequence, but with two for each pair of GPUs, long and short documents can be balanced.
# There is no expert parallelism, under which an unbalanced router would leave most GPUs waiting.
parallel:
  sequence: 2

# The experts stay in 4 bits and are decoded for each tile, so a whole micro-batch is one tile.
memory:
  moe_tile_tokens: 65536

# Raw text alone makes a chat model forget how to answer. Its own answers to your prompts are the best thing to replay.
data:
  sources:
    replay:
      kind: chat
      dataset: HuggingFaceH4/Multilingual-Thinking

# These 17M tokens go through the 1,000 conversations about three times. A longer stage needs more conversations.
stages:
  extend:
    batch_tokens: 1048576
    steps: 16
    recompute_layers: 20
    mixture:
      replay: {weight: 0.25}

# The loss on raw text falls whatever becomes of the answers, so judge the run by conversations.
eval:
  every_steps: 8
  sources: [replay]
  task_chat_template: true
