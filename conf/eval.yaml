defaults:
  - eval_schema
  - _self_
