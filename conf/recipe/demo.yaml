# @package _global_
# What `distlm demo` trains: small enough to finish in about a minute on two cores.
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
