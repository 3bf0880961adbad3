defaults:
  - reshape_schema
  - command
  - _self_
  - data: null
