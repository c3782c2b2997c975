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
  class: Jsonl
  batch_size: 4
  batch_ramp: null
  limit: null
  val_fraction: 0.25
  val_limit: 1024
  extra_val: null
  path: rows.jsonl
  val_path: null
  tokenizer: tokenizer
  max_length: null
  add_eos: true
task:
  class: NextToken
  target_key: labels
model:
  class: Sequential
optimizer:
  class: SGD
  lr: 0.1
  momentum: 0.0
  dampening: 0.0
  weight_decay: 0.0
  groups:
    '0': {}
hooks:
  progress:
    class: Progress
    seconds: 10.0
