seed: 0
init_from: null
trainer:
  duration: 12
  stop_at: 6
  monitor: null
  eval_every: 4
  checkpoint_every: null
  checkpoint_minutes: 2
  keep_checkpoints: 1
  micro_batch_size: null
  grad_clip: null
  log_grad_norm: false
  device: cpu
  precision: fp32
  compile: false
  threads: 1
hooks:
  progress:
    _target_: harness.hooks.Progress
    seconds: 10
  tensorboard: null
sweep:
  share_prefixes: true
  rank_by: last
  tune: null
task:
  _target_: harness.tasks.NextToken
  target_key: labels
model:
  _target_: tests.formats.code.Bigram
scheduler:
  _target_: harness.schedules.Cosine
  warmup_steps: 0
  interval: step
  offset: 0
  decay_steps: null
  final_ratio: 0.0
optimizer:
  _target_: harness.optim.Muon
  lr: 0.05
  weight_decay: 0.01
  momentum: 0.95
  betas:
  - 0.9
  - 0.999
  adamw_match:
  - '*embed*'
  - head.*
  groups: {}
data:
  _target_: harness.data.Datasets
  train:
    _target_: tests.formats.code.Padded
  val:
    _target_: tests.formats.code.Padded
  test: null
  collate: null
  batch_size: 4
  workers: 0
  limit: null
  val_fraction: 0.0
  num_classes: null
  tokens_per_example: null
