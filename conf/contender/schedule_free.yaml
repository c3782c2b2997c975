# @package _global_
# Schedule-Free AdamW: warmup, and no decay.
defaults:
  - override /scheduler: constant
  - override /optimizer: schedule_free

optimizer:
  lr: ${peak}
scheduler:
  warmup_steps: 10%
