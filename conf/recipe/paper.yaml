# @package _global_
# The paper's best Brown model, trained the paper's way.
defaults:
  - override /model: mlp9
  - override /optimizer: sgd
train:
  epochs: 20
