defaults:
  - train_schema
  - model: default
  - softmax: exact
  - optimizer: adamw
  - parallel: mesh
  - _self_
  - recipe: null
