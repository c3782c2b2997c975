# @package _global_
# Warmup, then linear decay.
defaults:
  - override /scheduler: linear

optimizer:
  lr: ${peak}
scheduler:
  warmup_steps: 10%
