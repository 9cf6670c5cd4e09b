# @package _global_
# The deep encoder, across records, with sizes that suit from half a million to some tens of millions of words.
defaults:
  - override /softmax: sampled
  - override /optimizer: muon
model:
  encoder: deep
  order: 129
  cross_records: true
  window: 3
  induction: 2
  features: 128
  hidden: 128
  layers: 3
  ngram_rows: 262144
  tied: true
  dropout: 0.12
softmax:
  samples: 1024
  block: 1024
  context_words: 128
optimizer:
  lr: 0.016
train:
  batch_size: 2048
  span: 64
  epochs: 6
  word_dropout: 0.25
  patience: null
