# @package _global_
# The long encoder for WikiText-2, in about half an hour on two cores.
defaults:
  - override /softmax: sampled
model:
  encoder: long
  order: 129
  cross_records: true
  features: 192
  hidden: 224
  layers: 5
  tied: true
  dropout: 0.2
softmax:
  samples: 1024
  context_words: 128
optimizer:
  lr: 3.0e-3
  weight_decay: 0.06
train:
  batch_size: 1024
  span: 64
  epochs: 11
  word_dropout: 0.35
  patience: null
