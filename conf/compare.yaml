defaults:
  - compare_schema
  - command
  - _self_
