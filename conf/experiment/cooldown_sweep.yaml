# @package _global_
# Which cooldown? The six jobs share every update before it.
defaults:
  - override /scheduler: wsd

scheduler:
  warmup_steps: 20

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      scheduler.shape: linear,cosine,sqrt
      scheduler.final_ratio: 0,0.1
