# The paper's training: the rate and the decay are per example, and a batch sums its examples.
name: sgd
lr: 1.0e-3
weight_decay: 1.0e-4
warmup_steps: 0
schedule: inverse
slowdown: 1.0e-8
