# @package _global_
# Schedule three things together: one cycle for the rate, the momentum moving against it, and a
# weight decay that rises tenfold along a cosine.
defaults:
  - override /scheduler: one_cycle

optimizer:
  weight_decay: 0.001

scheduler:
  fields:
    weight_decay: {_target_: harness.schedules.Cosine, final_ratio: 10}
