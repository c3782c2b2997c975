# @package _global_
# Warmup, then Noam's inverse square root.
defaults:
  - override /scheduler: noam

scheduler:
  peak: ${peak}
  warmup_steps: 10%
