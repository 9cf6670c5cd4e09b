# @package _global_
# The paper's best Brown model, with the exact softmax.
defaults:
  - override /model: mlp9
optimizer:
  lr: 8.0e-3
train:
  batch_size: 1024
  epochs: 4
  count_floor: 6
