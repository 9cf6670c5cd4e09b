# @package _global_
# One pass of recipe=auto, which chooses every other setting.
train:
  epochs: 1
