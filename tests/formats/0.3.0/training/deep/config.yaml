data: words
run: training/deep
seed: 0
device: cpu
model:
  order: 12
  features: 4
  hidden: 5
  direct: false
  dropout: 0.15
  layers: 2
  tied: true
  subwords: false
  buckets: 65536
  nonnegative: false
  encoder: deep
  window: 2
  averages: 3
  induction: 2
  cross_records: true
  ngram_rows: 64
  fast: false
softmax:
  name: sampled
  samples: 8
  block: 16
  context_words: 0
  normalizer_penalty: 0.0
  precision: auto
  scratch_mib: null
optimizer:
  name: muon
  lr: null
  weight_decay: null
  warmup_steps: 100
  schedule: linear
  slowdown: 1.0e-08
parallel:
  scheme: mesh
  vocab: 2
  data: 1
  threads: 1
  shard_features: false
  placement: packed
  min_workers: null
  max_workers: null
train:
  batch_size: 32
  span: 1
  streams: 2
  late_rows: true
  epochs: 3
  tokens: null
  budget: null
  weights: []
  count_floor: 1.0
  word_dropout: 0.0
  join_records: 0.5
  patience: 2.0
  max_steps: 20
  max_time: null
  log_every: 5
  init_from: null
  init_features: null
  freeze_features: false
validation:
  every_steps: null
  max_tokens: null
checkpoint:
  every_steps: null
  every_seconds: 300.0
  buffer_mib: 1024.0
recovery:
  max_restarts: 3
  silence_seconds: 20.0
ray:
  address: null
  wait_seconds: 60.0
tracking:
  enabled: false
  uri: null
  experiment: null
  run_name: null
  tags: {}
  log_model: false
  register_as: null
