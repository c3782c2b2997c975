# @package _global_
# The CIFAR-10 recipe in any duration: its phases take 1.25%, 48.75%, 25% and 25% of the run.
defaults:
  - cifar10_explicit

trainer:
  duration: 12ep

scheduler:
  stretch: true
