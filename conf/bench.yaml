# `gptoss bench` composes all that `train` does. The command gives it a schema that also has `cluster`, `bench` and
# `out`.
defaults:
  - train
  - _self_
