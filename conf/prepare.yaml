# The top-level config of `gptoss prepare`. It makes the same choices as train.yaml, so that the same overrides give the
# same data.
defaults:
  - prepare_schema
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
