# @package _global_
# Warmup, then a constant rate.
defaults:
  - override /scheduler: constant

optimizer:
  lr: ${peak}
scheduler:
  warmup_steps: 10%
