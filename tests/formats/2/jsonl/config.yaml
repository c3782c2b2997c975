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
  _target_: harness.tasks.NextToken
  target_key: labels
model:
  _target_: harness.models.GPT
  width: 4
  depth: 1
  heads: 1
  dropout: 0.0
  norm: pre
scheduler:
  _target_: harness.schedules.Cosine
  warmup_steps: 0
  interval: step
  offset: 0
  decay_steps: null
  final_ratio: 0.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.03
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  groups: {}
  layer_decay: null
data:
  _target_: harness.data.Jsonl
  path: /tmp/fixture/rows.jsonl
  tokenizer: tokenizer
  max_length: 16
  add_eos: true
  batch_size: 4
  batch_ramp: null
  limit: null
  val_path: null
  val_fraction: 0.25
  val_limit: 1024
  extra_val: null
