# @package _global_
# Shows how fast the loss answers a sudden drop. Up to there it is the constant run.
defaults:
  - override /scheduler: multistep

scheduler:
  milestones: [60%]
  gamma: 0.3
