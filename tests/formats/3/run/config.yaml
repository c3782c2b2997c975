seed: 0
init_from: null
trainer:
  duration: 12
  seconds_per_update: null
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
  thaw:
    _target_: harness.hooks.Thaw
    match: null
    at: 8
sweep:
  share_prefixes: true
  rank_by: last
  tune: null
  halving: null
task:
  _target_: harness.tasks.Classification
  label_smoothing: 0.0
  target_key: labels
  class_weights: null
  scores: null
  count: null
model:
  _target_: harness.models.MLP
  width: 2
  depth: 1
  dropout: 0.0
  batch_norm: false
scheduler:
  _target_: harness.schedules.Cosine
  warmup_steps: 0
  interval: step
  offset: 0
  decay_steps: null
  final_ratio: 0.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  decay_norms_and_biases: null
  groups: {}
  layer_decay: null
  head: null
data:
  _target_: harness.data.Digits
  batch_size: 4
  batch_ramp: null
  limit: 16
  val_fraction: null
  val_limit: null
  crop_pad: 0
  flip: false
  mean: null
  std: null
  channels_last: true
