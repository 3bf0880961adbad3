defaults:
  - export_schema
  - command
  - _self_
  - data: null
