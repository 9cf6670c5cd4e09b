defaults:
  - rescore_schema
  - _self_
