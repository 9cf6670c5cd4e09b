# @package _global_
# The deep encoder for WikiText-2, in at most half an hour on two cores.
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
  dropout: 0.16
softmax:
  samples: 1024
  block: 1024
  context_words: 64
optimizer:
  lr: 0.013
  weight_decay: 0.08
train:
  batch_size: 4096
  span: 64
  epochs: 11
  word_dropout: 0.4
  patience: null
