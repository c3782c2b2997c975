# @package _global_
# Warmup, then a hold, and a linear cooldown over the last 20%.
defaults:
  - override /scheduler: wsd

optimizer:
  lr: ${peak}
scheduler:
  warmup_steps: 10%
