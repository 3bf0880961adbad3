# @package _global_
# Trains the run of `gpt_oss_20b_8xh100` with Muon. Its values are starting points, and none has been tuned at this
# size.
defaults:
  - gpt_oss_20b_8xh100
  - override /optimizer: muon
  - _self_

optimizer:
  # Muon lets attention logits grow. This is the limit with which Kimi K2 was trained.
  qk_clip: 100

stages:
  pretrain:
    # As a number of steps, the warm-up stays the same when the stage is lengthened, shortened or branched.
    warmup_steps: 480
