defaults:
  - eval_schema
  - command
  - _self_
  - data: null
  - tokenizer: null

# This is more than the evaluations during training take: enough tokens for a whole book, and both retrieval tasks.
eval:
  tokens: 2097152
  retrieval:
    tasks: [needle, passkey]
    tokens: 65536
