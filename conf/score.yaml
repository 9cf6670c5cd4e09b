defaults:
  - score_schema
  - _self_
