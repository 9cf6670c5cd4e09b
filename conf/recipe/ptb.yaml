# @package _global_
# The long encoder for the Penn Treebank, in about half an hour on two cores.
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
  dropout: 0.23
softmax:
  samples: 1024
  context_words: 128
optimizer:
  lr: 3.5e-3
  weight_decay: 0.08
train:
  batch_size: 1024
  span: 64
  epochs: 20
  word_dropout: 0.5
  patience: null
