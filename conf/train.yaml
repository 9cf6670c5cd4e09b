defaults:
  - train_schema
  - model: default
  - softmax: exact
  - optimizer: adamw
  - _self_
  - recipe: null
