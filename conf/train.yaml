# The top-level config of `gptoss train`: its schema, and the default option of each group.
# A group later in the list may override the values of an earlier one.
defaults:
  - train_schema
  - command
  - _self_
  - model: tiny
  - data: stdlib
  - tokenizer: bpe
  - optimizer: adamw
  - recipe: quickstart
  - experiment: null

run:
  dir: ${default_folder:${hydra:runtime.choices.model},${hydra:runtime.choices.recipe},${run.experiment}}
  experiment: ${hydra:runtime.choices.experiment}
