# @package _global_
# Shows what the updates gain by themselves.
defaults:
  - override /scheduler: constant
