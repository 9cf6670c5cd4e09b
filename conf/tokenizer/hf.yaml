# @package _global_
tokenizer:
  name: hf
vocab:
  min_count: 0
