# @package _global_
# One pass of the default model over tens of millions of words or more, with a batch that suits a cluster.
defaults:
  - override /softmax: sampled
softmax:
  samples: 1024
optimizer:
  lr: 1.2e-2
  warmup_steps: 100
train:
  batch_size: 16384
  span: 32
  epochs: 1
