# @package _global_
# The rates that `refine` derived from a pilot run, times the same warmup as the others.
defaults:
  - override /scheduler: explicit

scheduler:
  file: refined.csv
  stretch: true
  peak: ${peak}
  warmup_steps: 10%
