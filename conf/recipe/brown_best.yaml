# @package _global_
# The lowest perplexity on Brown that has been found within 20 minutes on two cores.
defaults:
  - override /softmax: sampled
model:
  order: 6
  features: 96
  hidden: 256
  dropout: 0.25
  layers: 3
  tied: true
  subwords: true
train:
  batch_size: 1024
  epochs: 8
  count_floor: 6
validation:
  max_tokens: 50000
