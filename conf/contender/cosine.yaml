# @package _global_
# Warmup, then cosine decay.
defaults:
  - override /scheduler: cosine

optimizer:
  lr: ${peak}
scheduler:
  warmup_steps: 10%
