# @package _global_
# Shows what a slow decay gains.
defaults:
  - override /scheduler: cosine
