# @package _global_
# Schedule-Free AdamW, from its authors' package (the `schedule-free` extra). It needs no decay.
defaults:
  - override /scheduler: constant

optimizer:
  _target_: schedulefree.AdamWScheduleFree
  lr: 0.003
  betas: [0.9, 0.999]
  eps: 1.0e-8
  weight_decay: 0.01
  decay_norms_and_biases: null  # null is false for a pretrained model, and otherwise true
  groups: {}
  layer_decay: null
  head: null  # the output layer, for layer_decay and hooks=thaw; null works it out

hooks:
  schedule_free:
    _target_: harness.hooks.ScheduleFreeWeights
    refresh_batches: 20  # for batch-norm statistics
