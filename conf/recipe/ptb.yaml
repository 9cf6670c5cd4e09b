# @package _global_
# The deep encoder for the Penn Treebank, in at most half an hour on two cores.
defaults:
  - override /softmax: sampled
  - override /optimizer: muon
model:
  encoder: deep
  order: 256
  cross_records: true
  window: 3
  averages: 4
  induction: 2
  features: 192
  hidden: 160
  layers: 4
  ngram_rows: 1048576
  tied: true
  dropout: 0.2
softmax:
  samples: 1024
  block: 1024
  context_words: 64
optimizer:
  lr: 0.013
  weight_decay: 0.11
train:
  batch_size: 4096
  span: 64
  epochs: 22
  word_dropout: 0.5
  patience: null
