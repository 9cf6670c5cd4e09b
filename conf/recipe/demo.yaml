# @package _global_
# A small model under the exact softmax, divided between two workers as in the paper.
model:
  order: 4
  features: 48
  hidden: 96
optimizer:
  lr: 6.0e-3
parallel:
  vocab: 2
train:
  batch_size: 512
  epochs: 4
