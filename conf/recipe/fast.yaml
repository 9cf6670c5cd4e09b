# @package _global_
# A shallow network that scores at about an n-gram model's speed. recipe=auto chooses every other setting.
model:
  fast: true
  encoder: tanh
  order: 9
  features: 64
  hidden: 96
  tied: false
