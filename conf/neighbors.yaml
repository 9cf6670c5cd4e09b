defaults:
  - neighbors_schema
  - _self_
