# @package _global_
# A good Brown model in about half a minute on one core.
defaults:
  - override /model: mlp9
  - override /softmax: sampled
model:
  features: 48
optimizer:
  lr: 1.2e-2
train:
  batch_size: 1024
  epochs: 2
  count_floor: 6
validation:
  max_tokens: 50000
