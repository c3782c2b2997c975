seed: 0
trainer:
  class: Trainer
  duration: 12
  stop_at: 6
  monitor: null
  eval_every: 1ep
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
scheduler:
  class: Explicit
  warmup_steps: 0
  interval: step
  offset: 0
  fields: null
  groups: null
  phases: null
  rates: null
  file: rates.csv
  stretch: false
  peak: null
data:
  class: Digits
  batch_size: 4
  limit: 16
  val_fraction: 0.0
  crop_pad: 0
  flip: false
  mean: null
  std: null
  channels_last: true
  path: null
task:
  class: Classification
  target_key: labels
  label_smoothing: 0.0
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
    '1':
      lr_scale: 5.0
hooks:
  progress:
    class: Progress
    seconds: 10.0
  mean:
    class: WeightAverage
    decay: 0.5
    refresh_batches: 20
