seed: 0
init_from: null
trainer:
  duration: 12
  stop_at: 6
  monitor: null
  eval_every: 6
  checkpoint_every: null
  checkpoint_minutes: 2
  keep_checkpoints: 1
  keep_at: null
  micro_batch_size: null
  grad_clip: null
  log_grad_norm: false
  device: cpu
  precision: fp32
  compile: false
  threads: 1
  tf32: null
  deterministic: null
  shard: null
hooks:
  progress:
    _target_: harness.hooks.Progress
    seconds: 10
  tensorboard: null
sweep:
  share_prefixes: true
  rank_by: last
  tune: null
  halving: null
task:
  _target_: tests.formats.code.OwnPredict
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
  _target_: torch.optim.SGD
  lr: 0.05
  momentum: 0
  nesterov: false
  weight_decay: 0.0
  groups: {}
  layer_decay: null
data:
  _target_: harness.data.Datasets
  train:
    _target_: tests.formats.code.Copies
  val:
    _target_: tests.formats.code.Copies
  test: null
  collate: null
  batch_size: 4
  batch_ramp: null
  workers: 0
  limit: null
  val_fraction: 0.0
  val_limit: null
  extra_val: null
  num_classes: null
  tokens_per_example: null
