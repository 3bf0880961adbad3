# `gptoss plan` composes all that `train` does. The command gives it a schema that also has `cluster` and `out`.
defaults:
  - train
  - _self_
