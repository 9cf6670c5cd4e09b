defaults:
  - sync_schema
  - _self_
