# @package _global_
# Your text file, as byte tokens. It brings the task, the model and the lengths that suit it.
defaults:
  - override /task: next_token
  - override /model: gpt

data:
  _target_: harness.data.Text
  path: null
  context: 64  # bytes in an example
  batch_size: 32
  batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
  limit: null
  val_fraction: 0.1  # the end of the file
  val_limit: null  # at most this many examples of each validation set
  extra_val: null  # more validation sets: {name: FILE}

trainer:
  duration: 3000
  eval_every: 250
