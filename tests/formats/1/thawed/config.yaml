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
  thaw:
    _target_: tests.formats.code.ThawAndAdd
    step: 3
sweep:
  share_prefixes: true
  rank_by: last
  tune: null
task:
  _target_: harness.tasks.Regression
  criterion: mse
  target_key: labels
model:
  _target_: tests.formats.code.HalfFrozen
scheduler:
  _target_: harness.schedules.Cosine
  warmup_steps: 0
  interval: step
  offset: 0
  decay_steps: null
  final_ratio: 0.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  groups: {}
data:
  _target_: harness.data.Datasets
  train:
    _target_: tests.formats.code.Points
  val:
    _target_: tests.formats.code.Points
  test: null
  collate: null
  batch_size: 4
  workers: 0
  limit: null
  val_fraction: 0.0
  num_classes: null
  tokens_per_example: null
