# @package _global_
defaults:
  - override /model: net
  - override /data: dataset
  - override /task: regression

data:
  train: {_target_: waves.Waves, size: 512, noise: 0.02}
  val: {_target_: waves.Waves, size: 100}
  batch_size: 32

optimizer:
  lr: 0.03

trainer:
  duration: 40ep
