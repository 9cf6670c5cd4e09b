defaults:
  - prepare_schema
  - tokenizer: words
  - _self_
