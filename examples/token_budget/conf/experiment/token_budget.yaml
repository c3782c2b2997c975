# @package _global_
defaults:
  - override /model: custom
  - override /data: dataset
  - override /task: next_token
  - override /scheduler: eden

model: {_target_: sequences.Recurrent}

data:
  train: {_target_: sequences.Counting, size: 400, odd: false}
  val: {_target_: sequences.Counting, size: 64, odd: true}
  batch_sampler: {_target_: sequences.TokenBudget, _partial_: true, tokens: 400}
  collate: {_target_: sequences.pad, _partial_: true}

optimizer:
  lr: 0.02

scheduler:
  lr_batches: 100
  lr_epochs: 3

trainer:
  duration: 6ep
