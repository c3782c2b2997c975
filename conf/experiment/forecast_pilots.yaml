# @package _global_
# Three short runs from which `forecast` predicts other schedules. Set the peak and length yourself.
defaults:
  - override /pilot: constant

scheduler:
  warmup_steps: 5%
trainer:
  eval_every: 4%
  monitor: val_loss
sweep:
  pilots: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      pilot: constant,cosine,drop
