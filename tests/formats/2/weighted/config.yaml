seed: 0
trainer:
  class: Trainer
  duration: 12
  stop_at: 6
  monitor: null
  eval_every: 6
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
  tf32: null
  deterministic: null
  shard: null
  keep_at: null
scheduler:
  class: Linear
  warmup_steps: 0
  interval: step
  offset: 0
  fields: null
  groups: null
  decay_steps: null
  final_ratio: 0.0
data:
  class: Digits
  batch_size: 4
  batch_ramp: null
  limit: 16
  val_fraction: 0.0
  val_limit: null
  extra_val: null
  crop_pad: 0
  flip: false
  mean: null
  std: null
  channels_last: true
  path: null
  task_targets: null
  model_classes: null
task:
  class: Classification
  target_key: labels
  label_smoothing: 0.0
  class_weights:
  - 1
  - 2
  - 3
  - 4
  - 5
  - 1
  - 2
  - 3
  - 4
  - 5
  scores:
  - f1
  - auroc
model:
  class: MLP
optimizer:
  class: SGD
  lr: 0.1
  momentum: 0.5
  dampening: 0.0
  weight_decay: 0.0
  groups:
    '0': {}
hooks:
  progress:
    class: Progress
    seconds: 10.0
