defaults:
  - ngram_schema
  - _self_
