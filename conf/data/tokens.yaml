# @package _global_
# Shards of token ids, as .npy or raw .bin files. They may be larger than memory.
defaults:
  - override /task: next_token
  - override /model: gpt

data:
  _target_: harness.data.Tokens
  path: null  # a file, a folder, or a pattern such as shards/train_*.bin
  dtype: null  # of raw files, such as uint16
  vocab_size: null  # null is the pretrained model's
  context: 256  # tokens in an example
  batch_size: 32
  batch_ramp: null  # smaller batches first, such as [[16,10%],[32,20%]]
  limit: null
  val_path: null
  val_fraction: null  # the end of the shards; null is 0.01, unless there is a val_path
  val_limit: 1024  # at most this many examples of each validation set
  extra_val: null  # more validation sets: {name: PATTERN}

trainer:
  duration: 3000
  eval_every: 250
