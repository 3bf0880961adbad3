# @package _global_
# Fine-tunes OpenAI's gpt-oss-120b as `adapt_20b_1gpu` does the smaller model, on one GPU of 80 GB.
defaults:
  - adapt_20b_1gpu
  - override /model: gpt_oss_120b
  - _self_

run:
  based_on: adapt_120b_1gpu

init_from: openai/gpt-oss-120b

# All 128 experts of a layer are decoded for each tile, so tiles are as large as the GPU allows.
memory:
  moe_tile_tokens: 32768
